"""The one error that a user is meant to read."""

import difflib
from collections.abc import Collection


class LaggardError(Exception):
    """One line that names the cause and the fix. The CLI prints it and exits 2."""


def suggestion(name: str, known: Collection[str]) -> str:
    """The fix for a name that is not among the known ones."""
    close = difflib.get_close_matches(name[:40], known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
