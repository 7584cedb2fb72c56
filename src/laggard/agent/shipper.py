"""Sends the spool to the collector, oldest first and a backlog merged, on its own thread."""

import logging
import threading
from contextlib import suppress

from laggard.agent.clock import Clock
from laggard.agent.spool import Spool
from laggard.agent.spool.shifting import ClockSetting
from laggard.errors import LaggardError
from laggard.records.rows import Records
from laggard.records.times import SECOND
from laggard.runtime import codec
from laggard.runtime.client import Client, Denied, Refused, TooLarge

RETRY_S = 0.5
MAX_RETRY_S = 2.0
LAST_TRIES = 2
QUIET_TRIES = 10  # A collector that starts beside the agent needs a moment.
ASK_THE_TIME_EVERY_NS = 10 * SECOND  # The answer to a batch may be too slow to set a clock by.

log = logging.getLogger(__name__)


class Shipper:
    def __init__(self, spool: Spool, client: Client, clock: Clock) -> None:
        self._spool, self._client, self._clock = spool, client, clock
        self._asked_ns = clock.monotonic_ns()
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
        return self._spool.is_empty

    def _run(self) -> None:
        failures = last_tries = 0
        with suppress(LaggardError):
            self._ask_the_time()
        while True:
            self._wake.clear()
            stopping, is_empty = self._stopping, self._spool.is_empty
            if is_empty and stopping:
                return
            if is_empty:
                self._wake.wait()
                continue
            try:
                self._ship()
            except LaggardError as error:
                # A pod's spool goes with it, and behind a load balancer the next try may reach another collector.
                if (last_tries := last_tries + stopping) > LAST_TRIES:
                    return
                # Waiting mends no token, so that is said at once.
                failures = max(failures + 1, QUIET_TRIES if isinstance(error, Denied) else 0)
                if failures == QUIET_TRIES:
                    log.warning("keeping batches in the spool: %s", error)
                self._wake.wait(RETRY_S if failures < QUIET_TRIES or stopping else MAX_RETRY_S)
            else:
                if failures >= QUIET_TRIES:
                    log.warning("the collector takes batches again")
                failures = 0

    def _ship(self) -> None:
        if not (oldest := self._spool.oldest(self._checked_clock())):
            return
        entries, body = oldest
        try:
            self._send(body)
            self._spool.shipped(entries)
        except TooLarge:
            if not self._spool.split(entries):
                raise
        except Refused as error:
            # One bad batch must not hold up those behind it, nor take others with it.
            if not self._spool.split(entries):
                log.warning("dropped batch %d: %s", entries[0].number, error)
                self._spool.refused(entries)

    def _send(self, body: bytes) -> None:
        asked_ns, is_stored = self._clock.monotonic_ns(), False
        try:
            is_stored = bool(self._client.send(body))
        finally:
            if is_stored or self._client.told_ns is not None:
                self._clock.heard(asked_ns, self._client.told_ns)

    def _checked_clock(self) -> ClockSetting:
        """Rows keep for good the times with which they are first sent."""
        if self._clock.checked() and self._clock.monotonic_ns() - self._asked_ns >= ASK_THE_TIME_EVERY_NS:
            with suppress(LaggardError):
                self._ask_the_time()
        while not (setting := self._clock.checked()):
            self._ask_the_time()
        return setting

    def _ask_the_time(self) -> None:
        self._asked_ns = self._clock.monotonic_ns()
        if self._client.is_up() or self._client.told_ns is not None:
            self._clock.heard(self._asked_ns, self._client.told_ns)
        else:  # A proxy in front of the collector may pass only batches.
            self._send(codec.pack(codec.Batch("", 0, Records())))
