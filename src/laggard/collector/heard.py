"""Which sources have told of requests lately, to this collector or to another."""

import threading
import time

from laggard.records.rows import Source
from laggard.sources.pending import EXPECTED_FOR_NS
from laggard.store import inbox
from laggard.store.database import Database

ASK_EVERY_NS = 10**9


class Heard:
    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._heard_ns: dict[Source, int] = {}
        self._asked_ns: int | None = None

    def note(self, source: Source) -> None:
        self._heard_ns[source] = time.monotonic_ns()

    def lately(self) -> dict[Source, int]:
        """When each was last heard, on the monotonic clock."""
        with self._lock:
            now_ns = time.monotonic_ns()
            if self._asked_ns is None or now_ns - self._asked_ns >= ASK_EVERY_NS:
                for source, age_s in inbox.heard(self._database, EXPECTED_FOR_NS):
                    self._heard_ns[source] = max(now_ns - age_s * 10**9, self._heard_ns.get(source, -(2**63)))
                self._asked_ns = now_ns
        return {source: t for source, t in list(self._heard_ns.items()) if now_ns - t < EXPECTED_FOR_NS[source]}
