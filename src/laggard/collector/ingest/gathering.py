"""Writes the batches that several agents send at about the same time together, for the embedded store.

An insert costs about the same for 20 rows as for 2,000, so this is several times cheaper.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import accumulate
from typing import NamedTuple

from laggard.collector.ingest.intake import Stored
from laggard.runtime.codec import Batch

WRITE_EVERY_S = 0.45  # An agent sends a batch a second and one at a time, so it must be answered well within that.
MAX_GATHER_S, LULL_S = 0.3, 0.06
MAX_REQUESTS = 6000  # So many fit the store's least memory.


class _Waiting(NamedTuple):
    batch: Batch
    stored: Future[Stored]


class Gatherer:
    """Writes the batches that several agents send at about the same time together, for the embedded store.

    An insert costs about the same for 20 rows as for 2,000, so this is several times cheaper.
    """

    def __init__(self, take: Callable[[Sequence[Batch]], list[Stored]]) -> None:
        self._take = take
        self._waiting: list[_Waiting] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="gatherer")
        self._thread.start()

    def submit(self, batch: Batch) -> Future[Stored]:
        waiting = _Waiting(batch, Future())
        waiting.stored.set_running_or_notify_cancel()
        with self._changed:
            self._waiting.append(waiting)
            self._changed.notify()
        return waiting.stored

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        next_s, senders, overran, left_over = 0.0, set[str](), False, False

        def is_hurried() -> bool:
            """A sender that is back so soon has a spool or a file to get through."""
            return self._closed or left_over or any(each.batch.sender in senders for each in self._waiting)

        while True:
            with self._changed:
                self._changed.wait_for(is_hurried, next_s - time.monotonic())
                self._changed.wait_for(lambda: self._closed or self._waiting)
                # After a long write, those just answered come straight back. Without them groups stay half full.
                until_s = time.monotonic() + MAX_GATHER_S * overran
                while time.monotonic() < until_s and self._changed.wait(LULL_S):
                    pass
                if self._closed:
                    return
                sizes = accumulate(len(each.batch.records.requests) for each in self._waiting)
                count = max(1, sum(size <= MAX_REQUESTS for size in sizes))
                waiting, self._waiting = self._waiting[:count], self._waiting[count:]
                left_over = bool(self._waiting)
            next_s, senders = time.monotonic() + WRITE_EVERY_S, {each.batch.sender for each in waiting}
            self._answer(waiting)
            overran = len(senders) > 1 and time.monotonic() > next_s - MAX_GATHER_S / 2
            del waiting

    def _answer(self, waiting: list[_Waiting]) -> None:
        """An import is compared with what is stored, so each is written by itself."""
        together = [each for each in waiting if not each.batch.imported]
        for group in filter(None, [together, *([each] for each in waiting if each.batch.imported)]):
            try:
                stored = self._take([each.batch for each in group])
            except Exception as error:
                for each in group:
                    each.stored.set_exception(error)
            else:
                for each, counts in zip(group, stored, strict=True):
                    each.stored.set_result(counts)
