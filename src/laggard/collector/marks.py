"""Notes the engines' latest changes in the store, where Grafana's SQL and /metrics find them.

What counts as a change is worked out in Python, and a later row can alter it, so the note is rewritten whole.
"""

import time

import msgspec

from laggard.records.summary import TimeRange
from laggard.records.times import DAY, MINUTE, SECOND
from laggard.reports import stored
from laggard.runtime.background import Repeating
from laggard.store import notes
from laggard.store.database import Database

MAX_MARKS = 200
OPEN_NS = 30 * MINUTE  # A rollout may go on after a pause, and a new replica turn out to replace an old one.
EVERY_S = 10
MAX_BUSY_SHARE = 0.02


class Mark(msgspec.Struct):
    t_ns: int
    until_ns: int
    model: str
    replicas: list[str]
    sentence: str


def noted_marks(database: Database) -> list[Mark]:
    note = notes.latest(database, notes.ENGINE_CHANGES)
    return msgspec.json.decode(note[0], type=list[Mark]) if note else []


def note_marks(database: Database, time: TimeRange) -> None:
    """Those of earlier times stay as they are."""
    known, start_ns = noted_marks(database), time.start_ns
    for mark in sorted(known, key=lambda mark: -mark.until_ns):
        if mark.until_ns >= start_ns:  # Or the rest of its rollout would seem to be another.
            start_ns = min(start_ns, mark.t_ns)
    marks = [mark for mark in known if mark.t_ns < start_ns] + [
        Mark(each["t_ns"], each["until_ns"], each["model"] or "", each["replicas"], each["sentence"])
        for each in stored.changes(database, time._replace(start_ns=start_ns))
    ]
    if marks[-MAX_MARKS:] != known:
        notes.put(database, notes.ENGINE_CHANGES, msgspec.json.encode(marks[-MAX_MARKS:]).decode())


class Marker(Repeating):
    def __init__(self, database: Database) -> None:
        super().__init__("marking", "Grafana's marks for restarts and changes must wait")
        self._database, self._from_ns = database, time.time_ns() - DAY
        self._read_at: object = None  # A write mark.

    def _work(self, last: bool) -> float:
        began_ns, written = time.time_ns(), self._database.write_mark("processes")
        if not last and written != self._read_at:
            note_marks(self._database, TimeRange(self._from_ns, began_ns + MINUTE))
            self._from_ns, self._read_at = began_ns - OPEN_NS, written
        return min(max(EVERY_S, (time.time_ns() - began_ns) / SECOND / MAX_BUSY_SHARE), 10 * EVERY_S)
