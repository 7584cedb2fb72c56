"""Readers of GPU logs."""
