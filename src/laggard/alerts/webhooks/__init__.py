"""Delivers alerts to their receivers."""
