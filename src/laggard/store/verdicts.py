"""Reads verdicts back."""

from laggard.records.rows import Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database


def now_s(database: Database) -> int:
    """By the store's clock, which stamps `stored`."""
    return int(database.rows("SELECT toInt64(now())")[0][0])


def slowest_verdicts(
    database: Database, time: TimeRange, limit: int, selection: Selection = read.EVERYTHING, condition: str = "1"
) -> list[Verdict]:
    where, parameters = read.chosen("verdicts", time, selection)
    chosen = f"{where} AND {condition} ORDER BY latency_ms DESC, id LIMIT {{limit:UInt32}}"
    clauses = f"WHERE end_ns IN (SELECT end_ns FROM verdicts WHERE {chosen}) AND {chosen}"
    return read.select(database, "verdicts", clauses, limit=limit, **parameters)
