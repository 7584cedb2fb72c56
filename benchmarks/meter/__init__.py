"""Loaded into a real engine, to count what the hooks cost there."""
