"""Readers of load tools' results. `docs/reference/file-formats.md` says how the tools differ."""
