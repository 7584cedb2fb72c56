"""Processes for the diagnosis, so that it uses other cores and never holds the lock that ingest needs."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

NICENESS = 10  # A verdict can wait; a batch should not.

Job = TypeVar("Job")
Result = TypeVar("Result")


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
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads spin, and the matrices are small.
    gc.set_threshold(1_000_000)  # A job makes many objects and few cycles.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The collector ends it.
    threading.Thread(target=_end_with_the_collector, daemon=True).start()


def _end_with_the_collector() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
