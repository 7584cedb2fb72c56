"""Reads the files that people already have. `docs/ways-in/files.md` lists them."""
