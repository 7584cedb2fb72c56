"""How far each background job has got, and the rows that were written since.

The notes are what a collector tells the others, and its own next start.
"""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from laggard.store.conditions import stretches, within_any
from laggard.store.database import Database
from laggard.store.schema.tables import SCHEMA

# Each of these is a second of the store's clock. All rows that were stored before it are joined, judged or rolled up.
JOINED, JUDGED, ROLLED_UP = "joined_until", "judged_until", "rolled_up_until"
EXPIRED = "expired_until"  # Requests that were stored before this second may be gone.
ENGINE_CHANGES = "engine_changes"  # A JSON list: see `collector.marks`.


def put(database: Database, name: str, value: object) -> None:
    database.insert("notes", pa.table({"name": [name], "value": [str(value)], "revision": [database.next_revision()]}))


def withdraw(database: Database, name: str) -> None:
    database.insert("notes", pa.table({"name": [name], "deleted": [True], "revision": [database.next_revision()]}))


def starting_with(database: Database, prefix: str) -> list[tuple[str, str, int]]:
    """Each one's name, value and age in seconds."""
    sql = "SELECT name, value, toInt64(now() - stored) FROM notes WHERE startsWith(name, {prefix:String})"
    return database.rows(sql, prefix=prefix)


def latest(database: Database, name: str) -> tuple[str, int] | None:
    """Its value, and its age in seconds."""
    sql = "SELECT value, toInt64(now() - stored) FROM notes WHERE name = {name:String}"
    return next(((value, age_s) for value, age_s in database.rows(sql, name=name)), None)


def second(database: Database, name: str) -> int:
    note = latest(database, name)
    return int(note[0]) if note else 0


NOTE_EVERY_S = 10


class Change(NamedTuple):
    """What one table got in one second. A second is listed again if more of its rows become readable."""

    stored_s: int
    table: str
    rows: int
    checksum: int


class Changes:
    def __init__(self, database: Database, note: str, conditions: dict[str, str], oldest_s: int = 0) -> None:
        """`conditions` chooses the rows of each table that matter. The `note` keeps the place across a restart."""
        self._database, self._note, self._conditions = database, note, conditions
        self._noted_s = second(database, note)
        self._from_s = max(self._noted_s, oldest_s)
        self._handled: set[Change] = set()
        self._noted_at = time.monotonic()
        self._last_change_s = 0
        self._nothing_pending_at: object = None  # A write mark.

    def pending(self) -> list[Change]:
        """Oldest first. It asks the store nothing while these tables get no rows."""
        settled_s, mark = self._database.settled_s(), self._database.write_mark(*self._conditions)
        if mark == self._nothing_pending_at:
            self._from_s = settled_s
            return []
        from_s = min(self._from_s, settled_s)  # The store's clock may have been set back.
        counts = (
            f"SELECT toInt64(stored), '{table}', count(), sum(toUInt64({SCHEMA[table].time})) "
            f"FROM {SCHEMA[table].storage} WHERE stored >= {from_s:d} AND {condition} GROUP BY stored"
            for table, condition in self._conditions.items()
        )
        found = {Change(*row) for row in self._database.rows(" UNION ALL ".join(counts))}
        self._handled &= found
        pending = sorted(found - self._handled)
        self._from_s = min([settled_s, *(change.stored_s for change in pending)])
        self._nothing_pending_at = None if pending else mark
        return pending

    def handled(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self._handled.add(change)
            self._last_change_s = max(self._last_change_s, change.stored_s)

    def done_until_s(self, unfinished_s: Iterable[int]) -> int:
        """`unfinished_s` are the seconds whose work is only in the reader's memory."""
        return min([self._from_s, *unfinished_s])

    def save(self, unfinished_s: Iterable[int], at_once: bool = False) -> None:
        """An idle store gets no write."""
        from_s = self.done_until_s(unfinished_s)
        is_news = from_s < self._noted_s or self._noted_s <= self._last_change_s
        if is_news and from_s != self._noted_s and (at_once or time.monotonic() - self._noted_at >= NOTE_EVERY_S):
            put(self._database, self._note, from_s)
            self._noted_s, self._noted_at = from_s, time.monotonic()


def stored_in(changes: Sequence[Change], table: str) -> str | None:
    """A condition for the rows of these changes in one table, if it has any."""
    seconds = [change.stored_s for change in changes if change.table == table]
    return within_any("stored", stretches(seconds, 1)) if seconds else None
