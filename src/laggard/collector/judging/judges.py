"""Processes for the diagnosis, so that it uses other cores and never holds the lock that ingest needs."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from math import inf
from typing import TypeVar

from cachetools import LRUCache

NICENESS = 10  # A verdict can wait; a batch should not.

Job = TypeVar("Job")
Result = TypeVar("Result")
SLOW_S = 0.4  # An agent has a batch a second to send, and one that is behind must send them much faster.
AT_ONCE_S = 0.15
MAX_SENDERS = 2000
LASTS_S = 2.0
MAX_WAIT_S = 30.0  # Verdicts slow down, and never stop.


class Judges:
    """None is started before it is needed."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._pool: ProcessPoolExecutor | None = None

    def run(self, work: Callable[[Job], Result], job: Job) -> Result:
        with self._lock:
            pool = self._pool = self._pool or ProcessPoolExecutor(
                self._most, multiprocessing.get_context("spawn"), _begin
            )
        try:
            return pool.submit(_then_tidy, work, job).result()
        except BrokenExecutor:
            with self._lock:
                self._pool = None if self._pool is pool else self._pool
            raise

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _then_tidy(work: Callable[[Job], Result], job: Job) -> Result:
    """Or a judge would keep the memory of its largest job."""
    try:
        return work(job)
    finally:
        gc.collect(0)
        with contextlib.suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)


def _begin() -> None:
    os.nice(NICENESS)
    gc.set_threshold(1_000_000)  # A job makes many objects and few cycles.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The collector ends it.
    threading.Thread(target=_end_with_the_collector, daemon=True).start()


def _end_with_the_collector() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class Pressure:
    """Lets verdicts give way while batches are answered too slowly for agents to keep up."""

    def __init__(self) -> None:
        self._until_s = 0.0
        self._answered_s: LRUCache[str, float] = LRUCache(MAX_SENDERS)

    def answered(self, sender: str, after_s: float) -> None:
        """A sender that came back at once is behind."""
        now_s = time.monotonic()
        if after_s > SLOW_S and now_s - after_s - self._answered_s.get(sender, -inf) < AT_ONCE_S:
            self._until_s = now_s + LASTS_S
        self._answered_s[sender] = now_s

    def give_way(self, stop: threading.Event) -> None:
        latest_s = time.monotonic() + MAX_WAIT_S
        while (left_s := min(self._until_s, latest_s) - time.monotonic()) > 0 and not stop.wait(left_s):
            pass
