"""Reads the spans of serving engines: one file for each, listed in `table`."""
