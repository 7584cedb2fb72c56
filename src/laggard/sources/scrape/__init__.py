"""Reads pages of Prometheus text."""
