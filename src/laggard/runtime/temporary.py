"""An SQLite database for rows that must be sorted or looked up, and are too many to hold in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from laggard.errors import LaggardError

_ABOUT_THE_DISK = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    """In memory up to 2 MB, and then in a file without a name, which is gone however the process ends."""
    try:
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            yield database
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode & 0xFF not in _ABOUT_THE_DISK:
            raise
        raise LaggardError(f"cannot write a temporary file ({error}); set TMPDIR to a folder that has room") from None
