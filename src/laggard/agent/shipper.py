"""Sends the spool to the collector, oldest first, on its own thread."""

import logging
import threading
from collections import deque

from laggard.client import Client, Refused, Unavailable
from laggard.spool import Entry, Spool

RETRY_S = 0.5
MAX_RETRY_S = 2.0
QUIET_TRIES = 10  # A collector that starts beside the agent needs a moment.

log = logging.getLogger(__name__)


class Shipper:
    def __init__(self, spool: Spool, client: Client) -> None:
        self._spool, self._client = spool, client
        self._wake = threading.Event()
        self._stopping = False
        self._refused: deque[int] = deque()
        self._thread = threading.Thread(target=self._run, name="shipper", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def take_refused(self) -> int:
        return sum(self._refused.popleft() for _ in range(len(self._refused)))

    def stop(self, timeout_s: float) -> bool:
        """Whether the spool was emptied in time. What is left goes out at the next start."""
        self._stopping = True
        self.wake()
        self._thread.join(timeout_s)
        return self._spool.oldest() is None

    def _run(self) -> None:
        failures = 0
        while True:
            self._wake.clear()
            stopping, entry = self._stopping, self._spool.oldest()
            if entry is None and stopping:
                return
            if entry is None:
                self._wake.wait()
                continue
            try:
                self._ship(entry)
            except Unavailable as error:
                if stopping:
                    return
                failures += 1
                if failures == QUIET_TRIES:
                    log.warning("keeping batches in the spool: %s", error)
                self._wake.wait(RETRY_S if failures < QUIET_TRIES else MAX_RETRY_S)
            else:
                if failures >= QUIET_TRIES:
                    log.warning("the collector takes batches again")
                failures = 0

    def _ship(self, entry: Entry) -> None:
        try:
            self._client.send(entry.path.read_bytes())
            self._spool.remove(entry)
        except (Refused, OSError) as error:
            # One bad batch must not hold up those behind it.
            if self._spool.remove(entry):
                log.warning("dropped batch %d with %d rows: %s", entry.number, entry.rows, error)
                self._refused.append(entry.rows)
