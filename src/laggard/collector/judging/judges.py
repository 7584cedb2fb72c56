"""A process for the diagnosis, so that it uses other cores and never holds the lock that ingest needs."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from math import inf

from cachetools import LRUCache

from laggard.collector import memory
from laggard.collector.judging.job import Job, Judge, Judged

SLOW_S = 0.9  # An agent has a batch a second to send, so one that is answered more slowly cannot catch up.
IN_A_ROW = 3  # Fewer such answers are a hiccup of the disk.
AT_ONCE_S = 0.15
MAX_SENDERS = 2000
LASTS_S = 2.0


_judge = Judge()  # In a judge's process.


class JudgeProcess:
    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin)

    def submit(self, job: Job) -> Callable[[], list[Judged]]:
        """Returns a function that waits for the answer. Jobs are done in the order in which they come."""
        return self._pool.submit(_do, job).result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _do(job: Job) -> list[Judged]:
    try:
        return _judge.do(job)
    finally:
        gc.collect(0)
        memory.give_back()


def _begin() -> None:
    gc.set_threshold(1_000_000)  # A job makes many objects and few cycles.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The collector ends it.
    threading.Thread(target=_end_with_the_collector, daemon=True).start()


def _end_with_the_collector() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


class Pressure:
    """Lets all verdicts but the tail's give way while batches are answered too slowly for agents to keep up."""

    def __init__(self) -> None:
        self._until_s = 0.0
        self._answered = LRUCache[str, tuple[float, int]](MAX_SENDERS)  # When last, and how often slowly in a row.

    def answered(self, sender: str, after_s: float) -> None:
        """A sender that came back at once is behind."""
        now_s, (before_s, slow) = time.monotonic(), self._answered.get(sender, (-inf, 0))
        slow = slow + 1 if after_s > SLOW_S and now_s - after_s - before_s < AT_ONCE_S else 0
        if slow >= IN_A_ROW:
            self._until_s = now_s + after_s + LASTS_S
        self._answered[sender] = now_s, slow

    @property
    def is_high(self) -> bool:
        return time.monotonic() < self._until_s
