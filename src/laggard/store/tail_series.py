"""Latency over time as sketches, and what the slowest requests' time went to."""

from typing import Any, NamedTuple

from laggard.records.selection import Selection
from laggard.records.sketch import GAMMA
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED
from laggard.store import read, rollups
from laggard.store.database import Database
from laggard.store.verdict_samples import Rows


class Bucket(NamedTuple):
    t_ns: int
    bins: dict[int, int]  # As in `records.sketch`.
    max_ms: float


class Slowest(NamedTuple):
    """The means of a bucket's requests at or above its P99."""

    t_ns: int
    total_ms: float
    cause_ms: dict[str, float]


def requests_or_sample(time: TimeRange, selection: Selection, metric: str, verdicts: Rows) -> tuple[Rows, str]:
    """The rows to count, and the metric's column in them."""
    if verdicts.weight > 1:
        return verdicts, DIVIDED[metric][0]
    where, parameters = read.chosen("requests", time, selection)
    return Rows("requests", f"{where} AND outcome = 'completed'", parameters), f"{metric}_ms"


def extent(database: Database, rows: Rows) -> tuple[int, int, int]:
    """How many rows, the first time and the last."""
    sql = f"SELECT count(), min(end_ns), max(end_ns) FROM {rows.table} WHERE {rows.where}"
    [(count, first_ns, last_ns)] = database.rows(sql, **rows.parameters)
    return count, first_ns, last_ns


def sketches(database: Database, rows: Rows, column: str, bucket_s: int) -> list[Bucket]:
    ms = f"assumeNotNull({column})"
    binned = (
        f"SELECT intDiv(end_ns, {bucket_s * 10**9:d}) AS bucket, count() * {rows.weight} AS held, max({ms}) AS most, "
        f"toInt16(ceil(log(greatest({ms} * 1e6, 1)) / log({GAMMA}))) AS bin FROM {rows.table} "
        f"WHERE {rows.where} AND {column} IS NOT NULL GROUP BY bucket, bin"
    )
    sql = f"SELECT bucket, (groupArray(bin), groupArray(held)), max(most) FROM ({binned}) GROUP BY ALL ORDER BY bucket"
    return _buckets(database.rows(sql, **rows.parameters), bucket_s)


def rolled_up_sketches(database: Database, rollup: rollups.Rollup, metric: str, bucket_s: int) -> list[Bucket]:
    sql = (
        f"SELECT intDiv(toInt64(period), {bucket_s:d}) AS bucket, sumMap(bins), max(max_ms) FROM {rollup.sql} "
        "WHERE outcome = 'completed' AND metric = {metric:String} GROUP BY bucket ORDER BY bucket"
    )
    return _buckets(database.rows(sql, metric=metric, **rollup.parameters), bucket_s)


def _buckets(rows: list[Any], bucket_s: int) -> list[Bucket]:
    return [Bucket(n * bucket_s * 10**9, dict(zip(*bins, strict=True)), max_ms) for n, bins, max_ms in rows]


def slowest_by_cause(database: Database, rows: Rows, metric: str, bucket_s: int) -> list[Slowest]:
    total, parts = DIVIDED[metric]
    source = f"FROM {rows.table} WHERE {rows.where} AND {total} IS NOT NULL"
    bucket = f"intDiv(end_ns, {bucket_s * 10**9:d})"
    p99s = f"SELECT {bucket} AS n, quantileExact(0.99)({total}) {source} GROUP BY n"
    if not (edges_ms := dict(database.rows(p99s, **rows.parameters))):
        return []
    sql = (
        f"SELECT {bucket} AS n, count(), avg({total}), sumMap(CAST(causes AS Array(String)), {parts}) {source} "
        f"AND {total} >= transform(n, {list(edges_ms)}, {list(edges_ms.values())}, inf) - 1e-9 GROUP BY n ORDER BY n"
    )
    return [
        Slowest(n * bucket_s * 10**9, mean_ms, {cause: ms / count for cause, ms in zip(*sums, strict=True)})
        for n, count, mean_ms, sums in database.rows(sql, **rows.parameters)
    ]
