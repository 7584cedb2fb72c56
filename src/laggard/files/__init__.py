"""Reads the files that people already have. `docs/files.md` lists them."""
