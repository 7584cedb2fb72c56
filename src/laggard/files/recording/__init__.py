"""Recording folders: one run as JSON Lines files. `docs/reference/file-formats.md` describes the format."""
