"""Gives each newly stored request its verdict, on a thread of its own."""

import logging
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice

from laggard.codec import Batch
from laggard.diagnosis import Experience, diagnose
from laggard.diagnosis.causes import replica_imbalance
from laggard.records.groups import grouped
from laggard.records.rows import Records, Request, Verdict
from laggard.records.summary import TimeRange
from laggard.store import hosts, verdicts
from laggard.store.database import Database, StoreError
from laggard.store.write import write_batch

EVERY_S = 3.0  # Each pass reads its context again, so fewer passes cost less.
CATCH_UP_S = 3 * 86_400  # As long as steps are kept.
OVERLAP_S = 10  # A row is stamped a moment before it can be read.
MAX_TRIES = 5
MAX_REQUESTS = 10_000
MAX_SPAN_NS = 120 * 10**9  # Of the ends judged together.
MAX_WINDOWS = 10  # Of those, for one replica in one pass.
MAX_LOOK_BACK_NS = 900 * 10**9  # The earlier part of a longer request is unexplained.
CONTEXT_NS = 10 * 10**9  # A backlog or a lagging rank may have begun before the request did.

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, database: Database) -> None:
        self._database, self._experience = database, Experience()
        self._stored_from_s: int | None = None
        self._failures = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="evaluator")

    def __enter__(self) -> "Evaluator":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        pause_s, complained = 0.0, False
        while True:
            last = self._stop.wait(pause_s)
            try:
                caught_up, complained = self.evaluate(), False
            except Exception as error:
                caught_up = True
                if not complained:
                    log.warning("verdicts must wait: %s", error)
                complained = True
            if last:
                return
            pause_s = EVERY_S if caught_up else 0

    def evaluate(self) -> bool:
        """One pass. Whether it left none waiting."""
        now_s = verdicts.now_s(self._database)
        if self._stored_from_s is None:
            self._stored_from_s = now_s - CATCH_UP_S
        waiting, judged = verdicts.awaiting(self._database, self._stored_from_s, MAX_REQUESTS), 0
        ready = hosts.heard_in_full(self._database, waiting, now_s)
        for replica, requests in grouped(ready, lambda request: request.replica).items():
            windows = list(islice(_windows(requests), MAX_WINDOWS))
            rows = Records(verdicts=[verdict for due in windows for verdict in self._judge(replica, due)])
            write_batch(self._database, Batch(f"evaluator-{os.urandom(8).hex()}", 0, rows))
            judged += sum(map(len, windows))
        if caught_up := judged == len(ready) and (len(waiting) < MAX_REQUESTS or not ready):
            held_s = hosts.PATIENCE_S * (len(ready) < len(waiting))
            self._stored_from_s, self._failures = now_s - OVERLAP_S - held_s, 0
        return caught_up

    def _judge(self, replica: str, requests: list[Request]) -> list[Verdict]:
        start_ns = max(min(request.start_ns for request in requests), requests[0].end_ns - MAX_LOOK_BACK_NS)
        span = TimeRange(max(0, start_ns - CONTEXT_NS), requests[-1].end_ns + CONTEXT_NS)
        try:
            evidence = verdicts.evidence(self._database, replica, span)
            # Other replicas matter only to one that keeps requests waiting, and reading them costs their square.
            if any(map(_waited_long, requests)):
                evidence.requests += verdicts.others(self._database, replica, span)
            return list(diagnose(evidence, requests, self._experience))
        except Exception as error:
            # The store may be back in a moment, and a verdict is stored only once.
            self._failures += 1
            if isinstance(error, StoreError) and self._failures < MAX_TRIES:
                raise
            self._failures = 0
            # Evidence that trips the diagnosis must not keep every later request from its verdict.
            log.exception(
                "could not diagnose %d requests of %s, so they are stored as unexplained", len(requests), replica
            )
            return [verdict for request in requests for verdict in diagnose(Records(), [_bare(request)])]


def _windows(requests: list[Request]) -> Iterator[list[Request]]:
    while requests:
        cut = bisect_right(requests, requests[0].end_ns + MAX_SPAN_NS, key=lambda request: request.end_ns)
        yield requests[:cut]
        requests = requests[cut:]


def _bare(request: Request) -> Request:
    """Nothing is left on it to trip over."""
    kept = ("id", "start_ns", "end_ns", "outcome", "replica", "model", "route", "tenant")
    return Request(**{name: getattr(request, name) for name in kept})


def _waited_long(request: Request) -> bool:
    served_ns = request.first_scheduled_ns or request.first_chunk_ns or request.end_ns
    return served_ns - request.start_ns >= replica_imbalance.MIN_SHARE * (request.end_ns - request.start_ns)
