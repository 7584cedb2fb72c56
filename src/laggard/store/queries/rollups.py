"""Whether raw rows or the rollups answer for a range, and which rows of the rollups."""

import time as clock
from typing import NamedTuple

from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.store import estimators, read, rolling
from laggard.store.conditions import condition, in_rollups
from laggard.store.database import Database
from laggard.store.queries.fragments import bucket_of
from laggard.store.read import Rows
from laggard.store.rolling import COLUMNS, HOUR_S, MINUTE_S, Unrolled, between, unrolled
from laggard.store.schema.expiry import DAY_S

QUICK_EXACT_BELOW_ROWS = 300_000  # For someone who waits for a page.
ALWAYS_RAW_NS = 24 * HOUR  # Rows expire a day's partition at a time, so the last day has all of its own.
PERIOD_NS = "toInt64(period) * 1000000000"
_KEPT = "outcome, observer, prompt_bucket, output_bucket, metric, samples, max_ms"


class Rollup(NamedTuple):
    rows: Rows  # They have `period_s`, their length.
    inner_s: tuple[int, int]  # The hours between its first and its last.
    stale: Unrolled
    hours: dict[int, rolling.Fingerprint]


def covering(database: Database, time: TimeRange, selection: Selection, by_minute: bool = False) -> Rollup:
    """The whole minutes that cover the range, from the hours where those do. Whole hours once the minutes expired."""
    selected, parameters = condition(selection)
    stale, of_hours = unrolled(database, time), _periods(time, HOUR_S)
    hours = rolling.rolled_up_hours(database, of_hours)
    stale_ends = (hour for first, below in stale.hours for hour in (first, below - HOUR_S))
    held = [*hours, *(hour for hour in stale_ends if time.start_ns - HOUR < hour * 10**9 < time.end_ns)]
    first, last = min(held, default=0), max(held, default=0)
    inner = "0" if by_minute else between(first + HOUR_S, last)
    oldest = f"metric = 'e2e' AND {between(first, first + HOUR_S)} AND NOT {stale.is_stale('rollup_hour')}"
    in_minutes = f"SELECT sum(samples) FROM rollup_minute WHERE {oldest}"
    [(has_minutes,)] = database.rows(f"SELECT ({in_minutes}) >= sum(samples) FROM rollup_hour WHERE {oldest}")

    def rows(table: str, period_s: int, chosen: str) -> str:
        return f"SELECT {COLUMNS}, {period_s} AS period_s FROM {stale.current(table)} WHERE {chosen} AND {selected}"

    if has_minutes:
        minutes = rows("rollup_minute", MINUTE_S, f"{_periods(time, MINUTE_S)} AND NOT ({inner})")
        sql = f"({rows('rollup_hour', HOUR_S, inner)} UNION ALL {minutes})"
    else:
        sql = f"({rows('rollup_hour', HOUR_S, of_hours)})"
    return Rollup(Rows(sql, parameters=parameters), (first + HOUR_S, last), stale, hours)


def sketches(database: Database, rollup: Rollup, selection: Selection) -> str:
    """For FROM: the same sketches in fewer rows, in the form of a digest, without their model, replica and route."""
    plain = f"SELECT {_KEPT}, {rolling.SKETCH} FROM {rollup.rows.table}"
    if selection.replica or selection.route or rollup.inner_s[0] >= rollup.inner_s[1]:
        return f"({plain})"
    whole = [
        period
        for period, (_, is_whole) in rolling.survey(database, rollup.hours, *rollup.inner_s).items()
        if is_whole and not any(period.overlaps(*hours) for hours in rollup.stale.hours)
    ]
    days = {start_s for length_s, start_s in whole if length_s == DAY_S}
    hours = {start_s for length_s, start_s in whole if length_s == HOUR_S and start_s - start_s % DAY_S not in days}
    in_days, in_hours = rolling.among(days, DAY_S), rolling.among(hours, HOUR_S)
    return (
        f"({plain} WHERE NOT {in_days} AND NOT {in_hours} UNION ALL "
        f"SELECT {_KEPT}, keys, counts, first_s, below_s FROM digests FINAL WHERE {condition(selection)[0]} "
        f"AND samples > 0 AND (period_s = {DAY_S} AND {in_days} OR period_s = {HOUR_S} AND {in_hours}))"
    )


class Periods(NamedTuple):
    first_ns: int
    last_ns: int
    longest_s: int


def periods_in(database: Database, rollup: Rollup) -> Periods:
    return Periods(*rollup.rows.query(database, f"min({PERIOD_NS}), max({PERIOD_NS}), max(period_s)")[0])


def too_many_raw_rows(quick: bool) -> int:
    return QUICK_EXACT_BELOW_ROWS if quick else estimators.EXACT_BELOW_ROWS


def must_answer(database: Database, time: TimeRange, selection: Selection, is_large: bool) -> bool:
    """The rollups answer for a range whose raw rows are too many or have expired, if they know the selection."""
    return in_rollups(selection) and (is_large or raw_rows_expired(database, time))


def raw_from_ns(database: Database, time: TimeRange, quick: bool) -> int:
    """For counts, which can add both kinds up: the whole hour from which raw rows are neither too many nor expired."""
    first_ns = time.start_ns // HOUR * HOUR
    if first_ns >= clock.time_ns() - ALWAYS_RAW_NS:
        return 0
    below_ns = min(-(-time.end_ns // HOUR), clock.time_ns() // HOUR) * HOUR
    sql = (
        f"SELECT {PERIOD_NS} AS t_ns, sum(samples) FROM rollup_hour WHERE metric = 'e2e' AND t_ns >= {first_ns:d} "
        f"AND t_ns < {below_ns:d} AND NOT {unrolled(database, time).is_stale('rollup_hour')} "
        "GROUP BY t_ns ORDER BY t_ns DESC"
    )
    hours, rows, from_ns = {}, 0, 0
    for t_ns, samples in database.rows(sql):
        if (rows := rows + samples) >= too_many_raw_rows(quick):
            from_ns = t_ns + HOUR
            break
        hours[t_ns] = samples
    if not hours:
        return from_ns
    requests = read.chosen("requests", TimeRange(min(hours), below_ns))
    raw = dict(requests.query(database, f"{bucket_of('end_ns', HOUR)}, count()", "GROUP BY 1"))
    return next((t_ns + HOUR for t_ns, samples in hours.items() if raw.get(t_ns, 0) < samples), from_ns)


def raw_rows_expired(database: Database, time: TimeRange) -> bool:
    """Whole hours are compared, and then the minutes of the range's first and last hour."""
    start_ns, end_ns = time
    ends = {TimeRange(start_ns, min(end_ns, start_ns + HOUR)), TimeRange(max(start_ns, end_ns - HOUR), end_ns)}
    stale = unrolled(database, time)
    for table, unit_s, span in (("rollup_hour", HOUR_S, time), *(("rollup_minute", MINUTE_S, end) for end in ends)):
        settled = f"metric = 'e2e' AND NOT {stale.is_stale(table)} AND {_periods(span, unit_s, outward=False)}"
        [(rolled_up, first, last)] = database.rows(
            f"SELECT sum(samples), toInt64(min(period)), toInt64(max(period)) FROM {table} WHERE {settled}"
        )
        raw = read.chosen("requests", TimeRange(first * 10**9, (last + unit_s) * 10**9))
        if rolled_up and raw.only(f"NOT {stale.holds_request(table)}").count(database) < rolled_up:
            return True
    return False


def _periods(time: TimeRange, unit_s: int, outward: bool = True) -> str:
    """The whole periods that cover the range, or that lie inside it."""
    unit_ns = unit_s * 10**9
    first = time.start_ns // unit_ns if outward else -(-time.start_ns // unit_ns)
    below = -(-time.end_ns // unit_ns) if outward else time.end_ns // unit_ns
    return between(first * unit_s, below * unit_s)
