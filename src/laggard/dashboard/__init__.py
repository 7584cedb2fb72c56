"""Draws what the collector answers. No SQL and no statistics live here."""

FILES_ENV = "LAGGARD_OPENED_FILES"  # The path of a JSON file with the fields of `state.Files`.
FILE_LABEL = "file"  # Says which file a request is from, where several were opened as sides to compare.
