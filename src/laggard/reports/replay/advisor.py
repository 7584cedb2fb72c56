"""The replays that a collector runs itself, for advice and for the page to tune on, at a cost that it can bear."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache

from laggard.errors import LaggardError
from laggard.records.answers.replays import Fix, TradesOrWhyNot
from laggard.records.objectives import Objective, narrowed
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.replay.advising import SAMPLE_LIMITS, Complaint, engines_of, find_fix
from laggard.reports.replay.stored import stored_sample
from laggard.reports.replay.trades import trades
from laggard.runtime.units import capital
from laggard.store.database import Database, StoreError

FRESH_S, KEPT_S = 60, 180
SAME_WITHIN = 0.1  # Of the number of requests, and of the figure that is complained of.
REST = 5  # After a replay, `fix_soon` starts no other for this many times as long as it took.
PATIENCE_S = 3

log = logging.getLogger(__name__)


class Asked(NamedTuple):
    time: TimeRange
    selection: Selection
    complaint: Complaint
    requests: int = 0  # In the range.
    changed_ns: int = 0  # When an engine last changed.


def stored_fix(database: Database, asked: Asked) -> Fix | None:
    engines = engines_of((narrowed(asked.complaint.target, asked.selection) or asked).selection)
    read = partial(stored_sample, database, asked.time, engines, *SAMPLE_LIMITS)
    return find_fix(read, asked.selection, asked.complaint)


def stored_trades(
    database: Database, time: TimeRange, selection: Selection, objectives: Sequence[Objective]
) -> TradesOrWhyNot:
    try:
        found = trades(stored_sample(database, time, selection, *SAMPLE_LIMITS), objectives)
    except StoreError:
        raise
    except LaggardError as error:
        return {"trades": None, "why_not": f"{capital(str(error))}."}
    return {"trades": found, "why_not": None}


@dataclass
class _Kept:
    asked: Asked
    fix: Future[Fix | None]
    earlier: Fix | None  # It stands in until `fix` is there.
    asked_at: float = field(default_factory=time.monotonic)

    def answers(self, asked: Asked) -> bool:
        pairs = (self.asked.requests, asked.requests), (self.asked.complaint.target.limit, asked.complaint.target.limit)
        is_fresh = not self.fix.done() or time.monotonic() - self.asked_at < FRESH_S
        return is_fresh and all(math.isclose(*pair, rel_tol=SAME_WITHIN) for pair in pairs)


class Advisor:
    """A replay shares the interpreter with ingest. So one runs at a time, and its result is kept."""

    def __init__(self) -> None:
        self._worker, self._lock = ThreadPoolExecutor(1, "advisor"), threading.Lock()
        self._kept = TTLCache[str, _Kept](64, KEPT_S)
        self._trades = TTLCache[str, Future[TradesOrWhyNot]](16, FRESH_S)
        self._rests_until = 0.0

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def fix(self, database: Database, asked: Asked) -> Fix | None:
        """Waits for the replay, however long it takes."""
        with self._lock:
            kept = self._kept.get(key := _key(asked))
            if not kept or not kept.answers(asked):
                kept = self._start(database, key, asked, None)
        return kept.fix.result()

    def fix_soon(self, database: Database, asked: Asked) -> Fix | None:
        """For a page that refreshes, and for an alert: an earlier result, or else one that takes little time."""
        with self._lock:
            kept, is_new = self._kept.get(key := _key(asked)), False
            if not (kept and kept.answers(asked)) and time.monotonic() >= self._rests_until:
                kept, is_new = self._start(database, key, asked, _latest(kept)), not kept
        if kept and is_new:
            wait([kept.fix], PATIENCE_S)
        return _latest(kept)

    def trades(
        self, database: Database, span: TimeRange, selection: Selection, objectives: Sequence[Objective]
    ) -> TradesOrWhyNot:
        """Only what was found is kept, since the traffic or the store may be there a moment later."""
        with self._lock:
            kept = self._trades.get(key := repr((_range_key(span), selection, objectives)))
            if not kept or (kept.done() and (kept.exception() or not kept.result()["trades"])):
                kept = self._trades[key] = self._worker.submit(stored_trades, database, span, selection, objectives)
        return kept.result()

    def _start(self, database: Database, key: str, asked: Asked, earlier: Fix | None) -> _Kept:
        self._rests_until = math.inf
        kept = self._kept[key] = _Kept(asked, self._worker.submit(self._find, database, asked), earlier)
        return kept

    def _find(self, database: Database, asked: Asked) -> Fix | None:
        began = time.monotonic()
        try:
            return stored_fix(database, asked)
        except Exception:
            log.exception("advice goes without a number")
            return None
        finally:
            self._rests_until = began + (1 + REST) * (time.monotonic() - began)


def _latest(kept: _Kept | None) -> Fix | None:
    if not kept:
        return None
    return kept.fix.result() if kept.fix.done() else kept.earlier


def _key(asked: Asked) -> str:
    complaint = asked.complaint
    if not complaint.is_objective:
        complaint = complaint._replace(target=replace(complaint.target, limit=0))
    return repr((_range_key(asked.time), asked.selection, complaint, asked.changed_ns))


def _range_key(span: TimeRange) -> TimeRange | int:
    """A range that reaches up to now stays the same as it slides: it is its length, in half doublings."""
    now_ns = time.time_ns()
    return round(2 * math.log2(max(now_ns - span.start_ns, 1))) if span.end_ns > now_ns else span
