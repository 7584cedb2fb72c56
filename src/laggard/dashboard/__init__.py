"""Draws what the collector answers. No SQL and no statistics live here."""
