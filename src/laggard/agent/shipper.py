"""Sends the spool to the collector, oldest first, on its own thread."""

import logging
import threading

from laggard.client import Client, Denied, Refused
from laggard.errors import LaggardError
from laggard.spool import Entry, Spool

RETRY_S = 0.5
MAX_RETRY_S = 2.0
LAST_TRIES = 2
QUIET_TRIES = 10  # A collector that starts beside the agent needs a moment.

log = logging.getLogger(__name__)


class Shipper:
    def __init__(self, spool: Spool, client: Client) -> None:
        self._spool, self._client = spool, client
        self._wake = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="shipper", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self, timeout_s: float) -> bool:
        """Whether the spool was emptied in time. What is left goes out at the next start."""
        self._stopping = True
        self.wake()
        self._thread.join(timeout_s)
        return self._spool.oldest() is None

    def _run(self) -> None:
        failures = last_tries = 0
        while True:
            self._wake.clear()
            stopping, oldest = self._stopping, self._spool.oldest()
            if oldest is None and stopping:
                return
            if oldest is None:
                self._wake.wait()
                continue
            try:
                self._ship(*oldest)
            except LaggardError as error:
                # A pod's spool goes with it, and behind a load balancer the next try may reach another collector.
                if (last_tries := last_tries + stopping) > LAST_TRIES:
                    return
                failures = max(failures + 1, QUIET_TRIES * isinstance(error, Denied))  # Waiting mends no token.
                if failures == QUIET_TRIES:
                    log.warning("keeping batches in the spool: %s", error)
                self._wake.wait(RETRY_S if failures < QUIET_TRIES or stopping else MAX_RETRY_S)
            else:
                if failures >= QUIET_TRIES:
                    log.warning("the collector takes batches again")
                failures = 0

    def _ship(self, entry: Entry, batch: bytes) -> None:
        try:
            self._client.send(batch)
            self._spool.shipped(entry)
        except Refused as error:
            # One bad batch must not hold up those behind it.
            log.warning("dropped batch %d: %s", entry.number, error)
            self._spool.refused(entry)
