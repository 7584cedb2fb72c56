"""Which rows of the rollups answer for a range."""

from typing import Any, NamedTuple

from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database
from laggard.store.selection import condition

SETTLED_S = 60  # A batch reaches the raw table and its rollups at different moments; newer rows are not compared.
MINUTE_S, HOUR_S = 60, 3600


class Rollup(NamedTuple):
    sql: str  # For FROM. Its rows have `period_s`, their length.
    parameters: dict[str, Any]


def covering(database: Database, time: TimeRange, selection: Selection, by_minute: bool = False) -> Rollup:
    """The whole minutes that cover the range, from the hours where those do. Whole hours once the minutes expired."""
    selected, parameters = condition(selection)
    hours = f"FROM rollup_hour WHERE {_periods(time, HOUR_S)}"
    [(first, last)] = database.rows(f"SELECT toInt64(min(period)), toInt64(max(period)) {hours}")
    inner = "0" if by_minute else f"toInt64(period) >= {first + HOUR_S} AND toInt64(period) < {last}"
    oldest = f"metric = 'e2e' AND toInt64(period) >= {first} AND toInt64(period) < {first + HOUR_S}"
    [(has_minutes,)] = database.rows(
        f"SELECT (SELECT sum(samples) FROM rollup_minute WHERE {oldest}) >= sum(samples) {hours} AND {oldest}"
    )
    by_hour = f"SELECT *, {HOUR_S} AS period_s {hours} AND {selected}"
    if not has_minutes:
        return Rollup(f"({by_hour})", parameters)
    minutes = f"FROM rollup_minute WHERE {_periods(time, MINUTE_S)} AND NOT ({inner}) AND {selected}"
    return Rollup(f"({by_hour} AND {inner} UNION ALL SELECT *, {MINUTE_S} AS period_s {minutes})", parameters)


def extent(database: Database, rollup: Rollup) -> tuple[int, int, int]:
    """The first and last time, and the length of the longest period in seconds."""
    sql = f"SELECT toInt64(min(period)), toInt64(max(period)), max(period_s) FROM {rollup.sql}"
    [(first_s, last_s, period_s)] = database.rows(sql, **rollup.parameters)
    return first_s * 10**9, last_s * 10**9, period_s


def raw_rows_expired(database: Database, time: TimeRange) -> bool:
    """Whole hours are compared, and then the minutes of the range's first and last hour."""
    hour_ns, (start_ns, end_ns) = HOUR_S * 10**9, time
    ends = {TimeRange(start_ns, min(end_ns, start_ns + hour_ns)), TimeRange(max(start_ns, end_ns - hour_ns), end_ns)}
    for table, unit_s, span in (("rollup_hour", HOUR_S, time), *(("rollup_minute", MINUTE_S, end) for end in ends)):
        settled = f"metric = 'e2e' AND stored < now() - {SETTLED_S} AND {_periods(span, unit_s, outward=False)}"
        [(rolled_up, first, last)] = database.rows(
            f"SELECT sum(samples), toInt64(min(period)), toInt64(max(period)) FROM {table} WHERE {settled}"
        )
        if (
            rolled_up
            and read.count(database, "requests", TimeRange(first * 10**9, (last + unit_s) * 10**9)) < rolled_up
        ):
            return True
    return False


def _periods(time: TimeRange, unit_s: int, outward: bool = True) -> str:
    """The whole periods that cover the range, or that lie inside it."""
    unit_ns = unit_s * 10**9
    first = time.start_ns // unit_ns if outward else -(-time.start_ns // unit_ns)
    below = -(-time.end_ns // unit_ns) if outward else time.end_ns // unit_ns
    return f"toInt64(period) >= {first * unit_s:d} AND toInt64(period) < {below * unit_s:d}"
