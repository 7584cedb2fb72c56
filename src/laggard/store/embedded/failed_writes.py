"""Notices and mends the embedded engine's failed writes.

Unlike a server, it ignores a write that fails, as on a disk that has just filled, and commits the torn part. It does
count the failure. So nothing is acknowledged across one, and the tables are loaded again: that sets torn parts aside,
and brings back the parts that a torn merge was made from.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from laggard.runtime.background import Repeating
from laggard.store.database import Database, StoreError
from laggard.store.embedded.packed_parts import expose_torn_parts
from laggard.store.schema.tables import BY_STORAGE, FEEDS

EVERY_S = 0.5
COUNT_EVERY_S = 3  # Well within the time for which merged parts are kept. Each insert counts the failures too.
_FAILURES = "SELECT sum(value) FROM system.events WHERE event = 'WriteBufferFromFileDescriptorWriteFailed'"
_TABLES = (*BY_STORAGE, *(feed.name for feed in FEEDS))
_SET_ASIDE = "SELECT path FROM system.detached_parts WHERE database = currentDatabase() AND reason = 'broken-on-start'"

log = logging.getLogger(__name__)


class FailedWrites(Repeating):
    def __init__(self, database: Database, folder: Path) -> None:
        super().__init__("failed-writes", "mending the store must wait", retry_s=EVERY_S)
        self._database, self._system, self._folder = database, database.system(), folder
        self._writers, self._idle, self._thread_is = 0, threading.Condition(), threading.local()
        self._seen, self._counted_s = 0, 0.0
        expose_torn_parts(folder)  # The engine starts with the first question.
        self._mended = self._failures()
        self._set_aside: set[str] = set()
        database.confirmed = self.confirmed

    @contextmanager
    def confirmed(self) -> Iterator[None]:
        """Raises unless all that was written within it is whole. Asking takes 3 ms, so only the outermost does."""
        if getattr(self._thread_is, "writing", False):
            yield
            return
        with self._idle:
            self._refuse_past(self._seen)
            self._writers += 1
        self._thread_is.writing = True
        try:
            yield
            self._refuse_past(self._failures())
        finally:
            self._thread_is.writing = False
            with self._idle:
                self._writers -= 1
                self._idle.notify()

    def _refuse_past(self, failures: int) -> None:
        if failures > self._mended:
            raise StoreError(f"a write in {self._folder} failed; check that its disk is well and has room")

    def _failures(self) -> int:
        self._counted_s, failures = time.monotonic(), int(self._system.rows(_FAILURES)[0][0])
        with self._idle:
            self._seen = max(self._seen, failures)
        return failures

    def _work(self, last: bool) -> float:
        if last or time.monotonic() - self._counted_s >= COUNT_EVERY_S:
            self._failures()
        if self._seen > self._mended:
            self._database.command("SYSTEM STOP CLEANUP")  # Until each table is loaded again.
            with self._idle:
                self._idle.wait_for(lambda: not self._writers)
            log.warning("a write in %s failed, so the tables are loaded again", self._folder)
            failures = self._seen
            self._reload()
            self._mended = failures
        return EVERY_S

    def _reload(self) -> None:
        for table in reversed(_TABLES):
            self._database.command("DETACH TABLE IF EXISTS {table:Identifier} SYNC", table=table)
        expose_torn_parts(self._folder)
        for table in _TABLES:
            self._database.command("ATTACH TABLE IF NOT EXISTS {table:Identifier}", table=table)
        self.name_torn_parts()

    def name_torn_parts(self) -> None:
        for path in {path for (path,) in self._database.rows(_SET_ASIDE)} - self._set_aside:
            log.warning("%s was not whole and is set aside; delete it once the disk is well", path)
            self._set_aside.add(path)
