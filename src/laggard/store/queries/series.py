"""Figures over time, in buckets: percentiles, sketches, and what the slowest requests' time went to."""

from typing import Any, NamedTuple

from laggard.records.rows import TABLES
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.queries import rollups
from laggard.store.queries.fragments import bucket_of
from laggard.store.read import Rows


class Series(NamedTuple):
    """The rows of one table by time bucket and `keys`."""

    keys: tuple[str, ...]
    percentiles: dict[str, str]  # Each becomes <name>_p50_ms and <name>_p99_ms.
    figures: dict[str, str]
    condition: str = "1"


SERIES = {
    "requests": Series((), {"ttft": "ttft_ms", "e2e": "e2e_ms"}, {"requests": "count()"}, "outcome = 'completed'"),
    "gpus": Series(
        ("uuid",),
        {},
        {
            "sm_clock_mhz": "min(sm_clock_mhz)",
            "temperature_c": "max(temperature_c)",
            "power_w": "max(power_w)",
            "utilization_percent": "avg(utilization_percent)",
            "memory_used_bytes": "max(memory_used_bytes)",
            "throttle_mask": "groupBitOr(throttle_mask)",
        },
    ),
}


def series(
    database: Database, table: str, time: TimeRange, selection: Selection, bucket_ns: int
) -> list[dict[str, Any]]:
    keys, percentiles, figures, condition = SERIES[table]
    size, rows = read.size(database, table, time), read.chosen(table, time, selection).only(condition)
    columns = {"t_ns": bucket_of(TABLES[table].time, bucket_ns)} | {key: key for key in keys}
    grouped = ", ".join(columns.values())
    for name, value in percentiles.items():
        both = estimators.several((0.5, 0.99), value, size)
        for position, level in enumerate(("p50", "p99"), start=1):
            columns[f"{name}_{level}_ms"] = f"if(count({value}) > 0, {both}[{position}], NULL)"
    columns |= figures
    found = rows.query(database, ", ".join(columns.values()), f"GROUP BY {grouped} ORDER BY {grouped}")
    return [dict(zip(columns, row, strict=True)) for row in found]


COMPLETED = "outcome = 'completed'"


class Bucket(NamedTuple):
    t_ns: int
    bins: dict[int, int]  # As in `records.sketch`.
    max_ms: float


class Slowest(NamedTuple):
    """The sums of a bucket's judged requests at or above its P99."""

    requests: int
    total_ms: float
    cause_ms: dict[str, float]


def completed(time: TimeRange, selection: Selection) -> Rows:
    return read.chosen("requests", time, selection).completed()


def sketches(database: Database, rows: Rows, column: str, bucket_s: int) -> list[Bucket]:
    ms = f"assumeNotNull({column})"
    keys = f"{bucket_of('end_ns', bucket_s * 10**9)} AS t_ns, toInt16({estimators.sketch_bin(ms)}) AS bin"
    binned = rows.only(f"{column} IS NOT NULL").sql(f"{keys}, count() AS held, max({ms}) AS most", "GROUP BY t_ns, bin")
    sql = f"SELECT t_ns, (groupArray(bin), groupArray(held)), max(most) FROM ({binned}) GROUP BY ALL ORDER BY t_ns"
    return _buckets(database.rows(sql, **rows.parameters))


def rolled_up_sketches(database: Database, rollup: rollups.Rollup, metric: str, bucket_s: int) -> list[Bucket]:
    rows = rollup.rows.completed().only("metric = {metric:String}", metric=metric)
    columns = f"{bucket_of(rollups.PERIOD_NS, bucket_s * 10**9)}, sumMap(bins), max(max_ms)"
    return _buckets(rows.query(database, columns, "GROUP BY 1 ORDER BY 1"))


def _buckets(rows: list[Any]) -> list[Bucket]:
    return [Bucket(t_ns, dict(zip(*bins, strict=True)), max_ms) for t_ns, bins, max_ms in rows]


def judged(database: Database, rows: Rows, metric: str, bucket_s: int) -> dict[int, int]:
    """By the start of each bucket, how many verdicts have the metric."""
    return dict(_by_bucket(database, rows, metric, bucket_s, "count()"))


def p99s(database: Database, rows: Rows, metric: str, bucket_s: int) -> dict[int, float]:
    return dict(_by_bucket(database, rows, metric, bucket_s, estimators.exact(0.99, DIVIDED[metric][0])))


def slowest_by_cause(
    database: Database, rows: Rows, metric: str, bucket_s: int, from_ms: dict[int, float]
) -> dict[int, Slowest]:
    """`from_ms` has, by the start of each wanted bucket, where its tail begins."""
    if not from_ms:
        return {}
    total, parts = DIVIDED[metric]
    during = f"end_ns >= {min(from_ms):d} AND end_ns < {max(from_ms) + bucket_s * 10**9:d}"
    in_tail = f"{total} >= transform(t_ns, {list(from_ms)}, {list(from_ms.values())}, inf) - 1e-9"
    sums = f"count(), sum({total}), sumMap(CAST(causes AS Array(String)), {parts})"
    found = _by_bucket(database, rows.only(f"{during} AND {in_tail}"), metric, bucket_s, sums)
    return {t_ns: Slowest(count, ms, dict(zip(*by_cause, strict=True))) for t_ns, count, ms, by_cause in found}


def _by_bucket(database: Database, rows: Rows, metric: str, bucket_s: int, figures: str) -> list[Any]:
    measured = rows.only(f"{DIVIDED[metric][0]} IS NOT NULL")
    return measured.query(database, f"{bucket_of('end_ns', bucket_s * 10**9)} AS t_ns, {figures}", "GROUP BY t_ns")
