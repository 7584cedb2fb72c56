"""Finds out in the background whether the collector can store, so that a probe never waits for the store."""

import logging
import time

from laggard.runtime.background import Background
from laggard.store import notes
from laggard.store.database import Database

EVERY_S = 2.0
MAX_LOOK_S = 15
_NOTE = "writable"

log = logging.getLogger(__name__)


class Readiness(Background):
    def __init__(self, database: Database) -> None:
        super().__init__("readiness")
        self._database = database
        self._found: str | None = None
        self._looking_since: float | None = None
        self.look()

    def obstacle(self) -> str | None:
        """Why it cannot store, if it cannot."""
        if (since := self._looking_since) is not None and time.monotonic() - since > MAX_LOOK_S:
            return f"{self._database.place} has not answered for {MAX_LOOK_S} s; check that it is up, and its load"
        return self._found

    def look(self) -> None:
        before, self._looking_since = self._found, time.monotonic()
        try:
            self._try_the_store()
            self._found = None
        except Exception as error:  # Or this thread would end, and its last answer stand for good.
            self._found = str(error) or repr(error)
        finally:
            self._looking_since = None
        if bool(self._found) != bool(before):
            log.warning("%s", f"cannot store: {self._found}" if self._found else "can store again")

    def _try_the_store(self) -> None:
        """Only a write shows that a server takes writes again. A store that is well gets none."""
        database = self._database
        if database.check_room:
            database.check_room("requests", 0)
        with database.confirmed():
            database.rows("SELECT max(number) FROM migrations")
        if database.last_insert_failed:
            notes.put(database, _NOTE, "")

    def _run(self) -> None:
        while not self._stop.wait(EVERY_S):
            self.look()
