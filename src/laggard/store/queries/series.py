"""Figures over time, in buckets."""

from typing import Any, NamedTuple

from laggard.records.rows import TABLES
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.queries.fragments import bucket_of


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
