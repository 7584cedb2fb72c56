"""What the evaluating collector tells the others, and its own next start."""

import pyarrow as pa

from laggard.store.database import Database

# Each of these is a second of the store's clock. All rows that were stored before it are joined, judged or rolled up.
JOINED, JUDGED, ROLLED_UP = "joined_until", "judged_until", "rolled_up_until"
EXPIRED = "expired_until"  # Requests that were stored before this second may be gone.


def put(database: Database, name: str, value: object) -> None:
    database.insert("notes", pa.table({"name": [name], "value": [str(value)], "revision": [database.next_revision()]}))


def latest(database: Database, name: str) -> tuple[str, int] | None:
    """Its value, and its age in seconds."""
    sql = "SELECT value, toInt64(now() - stored) FROM notes WHERE name = {name:String}"
    return next(((value, age_s) for value, age_s in database.rows(sql, name=name)), None)


def second(database: Database, name: str) -> int:
    note = latest(database, name)
    return int(note[0]) if note else 0
