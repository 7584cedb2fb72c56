"""Reads what waits in the store to be joined, each entry once, and remembers how far that got."""

import logging
import time
from collections.abc import Iterator

import msgspec

from laggard.records.rows import Request, Trace
from laggard.sources.spans import Span
from laggard.store import inbox, notes
from laggard.store.database import Database
from laggard.store.verdicts import now_s

OVERLAP_S = 60  # An entry is stamped before it can be read, on a cluster perhaps by seconds.
SAVE_EVERY_S, REPEAT_EVERY_S = 10, 600
AT_ONCE = 2000
_NOTE = "inbox"

log = logging.getLogger(__name__)


class Entry(msgspec.Struct, omit_defaults=True):
    requests: list[Request] = []
    traces: list[Trace] = []
    spans: list[Span] = []


class _Progress(msgspec.Struct):
    from_s: int = 0  # All that was stored before is joined,
    done: dict[int, int] = {}  # and so are these, by key, with when each was stored.


class Waiting:
    def __init__(self, database: Database) -> None:
        self._database = database
        note = notes.latest(database, _NOTE)
        self._saved = msgspec.json.decode(note[0], type=_Progress) if note else _Progress()
        self._from_s, self._saved_at = self._saved.from_s, time.monotonic()
        self._read = {key: (stored_s, -(2**63)) for key, stored_s in self._saved.done.items()}
        self._old_from_ns = inbox.old_entries_from_ns(database)
        self.lag_s = 0  # The age of the oldest entry that is left unread.
        self.caught_up = False

    def read(self, now_ns: int) -> Iterator[Entry | None]:
        """Oldest first, for as long as the caller takes them. None for one that cannot be read."""
        store_s, limit = now_s(self._database), len(self._read) + AT_ONCE
        self._from_s = min(self._from_s, store_s - OVERLAP_S)  # The store's clock may have been set back.
        listed = inbox.listed(self._database, self._from_s, self._old_from_ns, limit)
        self.caught_up = False
        for each, payload in inbox.payloads(self._database, [each for each in listed if each.key not in self._read]):
            self._read[each.key], self.lag_s = (each.stored_s, now_ns), store_s - each.stored_s
            self._from_s = max(self._from_s, min(each.stored_s, store_s) - OVERLAP_S)
            try:
                entry = msgspec.json.decode(payload, type=Entry)
            except msgspec.DecodeError as error:
                log.warning("left out what waited to be joined, as another version wrote it: %s", error)
                entry = None
            yield entry
        if len(listed) < limit:
            self._from_s, self.lag_s, self.caught_up = max(self._from_s, store_s - OVERLAP_S), 0, True

    def settled(self, before_ns: int, last: bool) -> None:
        """What was read before then is in its own table by now."""
        if not last and time.monotonic() - self._saved_at < SAVE_EVERY_S:
            return
        from_s = min([self._from_s, *(stored_s for stored_s, read_ns in self._read.values() if read_ns >= before_ns)])
        self._read = {key: times for key, times in self._read.items() if times[0] >= from_s}
        done = {key: stored_s for key, (stored_s, read_ns) in self._read.items() if read_ns < before_ns}
        # Said again now and then, since old notes go before the entries that they speak of.
        is_stale = self._saved.from_s and abs(from_s - self._saved.from_s) > REPEAT_EVERY_S
        if is_stale or done.keys() - self._saved.done.keys():
            notes.put(self._database, _NOTE, msgspec.json.encode(progress := _Progress(from_s, done)).decode())
            self._saved = progress
        self._saved_at = time.monotonic()
