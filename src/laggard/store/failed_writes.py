"""Notices and mends the embedded engine's failed writes.

Unlike a server, it ignores a write that fails, as on a disk that has just filled, and commits the torn part. It does
count the failure. So nothing is acknowledged across one, and the tables are loaded again: that sets torn parts aside,
and brings back the parts that a torn merge was made from.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from laggard.background import Background
from laggard.store.database import Database, StoreError
from laggard.store.tokens import forget_torn_tokens

EVERY_S = 0.5  # Well within the time for which merged parts are kept.
_FAILURES = "SELECT sum(value) FROM system.events WHERE event = 'WriteBufferFromFileDescriptorWriteFailed'"
_TABLES = "SELECT name FROM system.tables WHERE database = currentDatabase() ORDER BY engine = 'MaterializedView'"
_SET_ASIDE = "SELECT 1 FROM system.detached_parts WHERE database = currentDatabase() AND reason = 'broken-on-start'"

log = logging.getLogger(__name__)


class FailedWrites(Background):
    def __init__(self, database: Database, folder: Path) -> None:
        super().__init__("failed-writes")
        self._database, self._folder = database, folder
        self._tables = [name for (name,) in database.rows(_TABLES)]
        self._mended = self._seen = self._failures()
        self._writers, self._idle, self._thread_is = 0, threading.Condition(), threading.local()
        if database.rows(_SET_ASIDE):
            self._reload()
        database.confirmed = self.confirmed

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._try_to_mend()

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
        return int(self._database.rows(_FAILURES)[0][0])

    def _run(self) -> None:
        while not self._stop.wait(EVERY_S):
            self._try_to_mend()

    def _try_to_mend(self) -> None:
        try:
            self._seen = self._failures()
            if self._seen > self._mended:
                self._database.command("SYSTEM STOP CLEANUP")  # Until each table is loaded again.
                with self._idle:
                    self._idle.wait_for(lambda: not self._writers)
                log.warning("a write in %s failed, so the tables are loaded again", self._folder)
                self._reload()
                self._mended = self._seen
        except StoreError as error:
            log.warning("mending the store must wait: %s", error)

    def _reload(self) -> None:
        """The first round finds the torn parts, and the second forgets their tokens."""
        for _ in range(2):
            for table in reversed(self._tables):
                self._database.command("DETACH TABLE IF EXISTS {table:Identifier} SYNC", table=table)
            for part in forget_torn_tokens(self._folder):
                log.warning("%s was not whole and is set aside; delete it once the disk is well", part)
            for table in self._tables:
                self._database.command("ATTACH TABLE IF NOT EXISTS {table:Identifier}", table=table)
