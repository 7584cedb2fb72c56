"""Which rows of the rollups answer for a range."""

from typing import Any, NamedTuple

from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import digests, read
from laggard.store.database import Database
from laggard.store.digests import DAY_S, HOUR_S, between
from laggard.store.selection import condition

SETTLED_S = 60  # A batch reaches the raw table and its rollups at different moments; newer rows are not compared.
MINUTE_S = 60
_KEPT = "outcome, observer, prompt_bucket, output_bucket, metric, samples, max_ms"


class Rollup(NamedTuple):
    sql: str  # For FROM. Its rows have `period_s`, their length.
    parameters: dict[str, Any]
    inner_s: tuple[int, int]  # The hours between its first and its last.


def covering(database: Database, time: TimeRange, selection: Selection, by_minute: bool = False) -> Rollup:
    """The whole minutes that cover the range, from the hours where those do. Whole hours once the minutes expired."""
    selected, parameters = condition(selection)
    hours = f"FROM rollup_hour WHERE {_periods(time, HOUR_S)}"
    [(first, last)] = database.rows(f"SELECT toInt64(min(period)), toInt64(max(period)) {hours}")
    inner = "0" if by_minute else between(first + HOUR_S, last)
    oldest = f"metric = 'e2e' AND {between(first, first + HOUR_S)}"
    [(has_minutes,)] = database.rows(
        f"SELECT (SELECT sum(samples) FROM rollup_minute WHERE {oldest}) >= sum(samples) {hours} AND {oldest}"
    )
    by_hour = f"SELECT *, {HOUR_S} AS period_s {hours} AND {selected}"
    if not has_minutes:
        return Rollup(f"({by_hour})", parameters, (first + HOUR_S, last))
    minutes = f"FROM rollup_minute WHERE {_periods(time, MINUTE_S)} AND NOT ({inner}) AND {selected}"
    sql = f"({by_hour} AND {inner} UNION ALL SELECT *, {MINUTE_S} AS period_s {minutes})"
    return Rollup(sql, parameters, (first + HOUR_S, last))


def sketches(database: Database, rollup: Rollup, selection: Selection) -> str:
    """For FROM: the same sketches in fewer rows, in the form of a digest, without their model, replica and route."""
    plain = f"SELECT {_KEPT}, {digests.SKETCH} FROM {rollup.sql}"
    if selection.replica or selection.route or rollup.inner_s[0] >= rollup.inner_s[1]:
        return f"({plain})"
    whole = [period for period, (_, is_whole) in digests.survey(database, *rollup.inner_s).items() if is_whole]
    days = {start_s for length_s, start_s in whole if length_s == DAY_S}
    hours = {start_s for length_s, start_s in whole if length_s == HOUR_S and start_s - start_s % DAY_S not in days}
    in_days, in_hours = digests.among(days, DAY_S), digests.among(hours, HOUR_S)
    return (
        f"({plain} WHERE NOT {in_days} AND NOT {in_hours} UNION ALL "
        f"SELECT {_KEPT}, keys, counts, first_s, below_s FROM digests FINAL WHERE {condition(selection)[0]} "
        f"AND (period_s = {DAY_S} AND {in_days} OR period_s = {HOUR_S} AND {in_hours}))"
    )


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
    return between(first * unit_s, below * unit_s)
