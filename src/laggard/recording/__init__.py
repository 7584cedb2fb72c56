"""Recording folders: one run as JSON Lines files. `docs/recordings.md` describes the format."""
