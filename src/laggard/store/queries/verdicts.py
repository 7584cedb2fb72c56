"""Reads verdicts back, and finds the requests that have none."""

from laggard.records.rows import Request, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database


def slowest_verdicts(
    database: Database, time: TimeRange, limit: int, selection: Selection = read.EVERYTHING, condition: str = "1"
) -> list[Verdict]:
    where, parameters = read.chosen("verdicts", time, selection)
    chosen = f"{where} AND {condition} ORDER BY latency_ms DESC, id LIMIT {{limit:UInt32}}"
    clauses = f"WHERE end_ns IN (SELECT end_ns FROM verdicts WHERE {chosen}) AND {chosen}"
    return read.select(database, "verdicts", clauses, limit=limit, **parameters)


def slowest_requests(database: Database, time: TimeRange, limit: int, selection: Selection) -> list[Request]:
    """Of every outcome, judged or not, in the order of `slowest_verdicts`."""
    where, parameters = read.chosen("requests", time, selection)
    chosen = f"{where} AND e2e_ms IS NOT NULL ORDER BY e2e_ms DESC, id LIMIT {{limit:UInt32}}"
    clauses = f"WHERE end_ns IN (SELECT end_ns FROM requests WHERE {chosen}) AND {chosen}"
    return read.select(database, "requests", clauses, limit=limit, **parameters)


def count_unjudged(database: Database, time: TimeRange, selection: Selection) -> tuple[int, int | None]:
    """How many requests have no verdict, and when the last request ended."""
    where, parameters = read.chosen("requests", time, selection)
    sql = f"SELECT count(), maxOrNull(end_ns) FROM requests WHERE {where} AND e2e_ms IS NOT NULL"
    [(requests, last_ns)] = database.rows(sql, **parameters)
    return max(0, requests - read.count(database, "verdicts", time, selection)), last_ns


def count_slow(database: Database, selection: Selection, time: TimeRange, metric: str, from_ms: float) -> int:
    """The completed requests whose `metric`, one of PER_REQUEST, is at least that."""
    where, parameters = read.chosen("requests", time, selection)
    sql = f"SELECT count() FROM requests WHERE {where} AND outcome = 'completed' AND {metric}_ms >= {from_ms!r}"
    return int(database.rows(sql, **parameters)[0][0])
