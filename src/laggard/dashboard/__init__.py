"""Draws what the collector answers. No SQL and no statistics live here."""

FILES_ENV = "LAGGARD_OPENED_FILES"  # JSON with the fields of `state.Files`, set by `laggard dashboard FILE`.
