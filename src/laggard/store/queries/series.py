"""Figures over time, in buckets: percentiles, sketches, and what the slowest requests' time went to."""

from typing import Any, NamedTuple

from laggard.records import Json
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.throttle import throttle_reasons
from laggard.records.verdicts import DIVIDED
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.queries import rollups
from laggard.store.queries.fragments import bucket_of
from laggard.store.read import Rows


class Bucket(NamedTuple):
    t_ns: int
    bins: dict[int, int]  # As in `records.sketch`.
    max_ms: float


class Slowest(NamedTuple):
    """The sums of a bucket's judged requests at or above its P99."""

    requests: int
    total_ms: float
    cause_ms: dict[str, float]


def request_points(database: Database, time: TimeRange, selection: Selection, bucket_s: int) -> list[Json]:
    size, columns = read.size(database, "requests", time), {"t_ns": bucket_of("end_ns", bucket_s * 10**9)}
    for metric in ("ttft", "e2e"):
        both = estimators.several((0.5, 0.99), f"{metric}_ms", size)
        for position, level in enumerate(("p50", "p99"), start=1):
            columns[f"{metric}_{level}_ms"] = f"if(count({metric}_ms) > 0, {both}[{position}], NULL)"
    completed = read.chosen("requests", time, selection).completed()
    return completed.named(database, columns | {"requests": "count()"}, "GROUP BY 1 ORDER BY 1")


def gpu_points(database: Database, time: TimeRange, bucket_s: int) -> list[Json]:
    columns = {
        "t_ns": bucket_of("t_ns", bucket_s * 10**9),
        "uuid": "uuid",
        "sm_clock_mhz": "min(sm_clock_mhz)",
        "temperature_c": "max(temperature_c)",
        "power_w": "max(power_w)",
        "utilization_percent": "avg(utilization_percent)",
        "memory_used_bytes": "max(memory_used_bytes)",
        "throttle_reasons": "groupBitOr(throttle_mask)",
    }
    points = read.chosen("gpus", time).named(database, columns, "GROUP BY 1, 2 ORDER BY 1, 2")
    return [point | {"throttle_reasons": throttle_reasons(point["throttle_reasons"])} for point in points]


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
