"""The one error that a user is meant to read."""


class LaggardError(Exception):
    """One line that names the cause and the fix. The CLI prints it and exits 2."""
