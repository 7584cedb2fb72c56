"""Reads verdicts back, and finds the requests that have none."""

from laggard.records.rows import Request, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.fragments import is_over
from laggard.store.read import Rows


def slowest_verdicts(database: Database, time: TimeRange, limit: int, selection: Selection) -> list[Verdict]:
    return read.chosen("verdicts", time, selection).first(database, "latency_ms DESC, id", limit)


def slowest_requests(database: Database, time: TimeRange, limit: int, selection: Selection) -> list[Request]:
    """Of every outcome, judged or not, in the order of `slowest_verdicts`."""
    return read.chosen("requests", time, selection).only("e2e_ms IS NOT NULL").first(database, "e2e_ms DESC, id", limit)


def count_unjudged(database: Database, time: TimeRange, selection: Selection) -> tuple[int, int | None]:
    """How many requests have no verdict, and when the last request ended."""
    due = read.chosen("requests", time, selection).only("e2e_ms IS NOT NULL")
    [(requests, last_ns)] = due.query(database, "count(), maxOrNull(end_ns)")
    return max(0, requests - read.chosen("verdicts", time, selection).count(database)), last_ns


def slow_requests(selection: Selection, time: TimeRange, metric: str, from_ms: float) -> Rows:
    """The completed ones whose `metric`, one of PER_REQUEST, is at least that."""
    return read.chosen("requests", time, selection).completed().only(is_over(f"{metric}_ms", repr(from_ms)))


def count_slow(database: Database, selection: Selection, time: TimeRange, metric: str, from_ms: float) -> int:
    return slow_requests(selection, time, metric, from_ms).count(database)
