"""Keeps the rollups and their digests up to date.

The rollups are worked out again for each minute in which a request was added, revised or withdrawn. Until that is
done a reader counts those minutes from the requests, so an answer never waits for it.

Once some requests of an hour may have expired, its rollups can no longer be worked out again. They stay as they are,
and requests that are stored later get rows of their own, with a later `since`.

Digests are the hourly rollups summed over replicas and routes, by hour and by day, for reading long ranges. One is
used only while it has the same fingerprint as its hours, and those are up to date. So one that is missing, torn or
overtaken by late rows costs time, and never changes an answer.
"""

import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.records.latency import PER_REQUEST
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE
from laggard.runtime.background import Repeating
from laggard.store import estimators, notes
from laggard.store.conditions import stretches, within, within_any
from laggard.store.database import Database
from laggard.store.read import Rows
from laggard.store.schema.expiry import DAY_S, expired_until_s
from laggard.store.schema.tables import ROLLUP_KEY

MINUTE_S, HOUR_S = 60, 3600
AT_ONCE_ROWS, AT_ONCE_MINUTES = 1_000_000, 1440
_LAST_NS = (2**32 - HOUR_S) * 10**9  # A period is a 32-bit time.
_FIGURES = ("bins", "samples", "max_ms", "first_stored", "stored")
COLUMNS = ", ".join((*ROLLUP_KEY, *_FIGURES))
_PERIOD_S = "toInt64(period)"

_rolling = threading.Lock()


class Unrolled(NamedTuple):
    """The periods whose stored rollups are out of date, as stretches of seconds. Its methods give SQL."""

    minutes: list[tuple[int, int]]
    since_s: dict[int, int]  # By hour, where its earlier requests may have expired.

    @property
    def hours(self) -> list[tuple[int, int]]:
        return [(first // HOUR_S * HOUR_S, -(-below // HOUR_S) * HOUR_S) for first, below in self.minutes]

    def is_stale(self, table: str) -> str:
        """A condition on a row of that rollup."""
        return self._is_open_in(self.minutes if table == "rollup_minute" else self.hours)

    def holds_request(self, table: str = "rollup_minute") -> str:
        """A condition on a request: it belongs to a stale row of that rollup."""
        periods = within_any("end_ns", self.minutes if table == "rollup_minute" else self.hours, 10**9)
        return f"({periods} AND moved_from = '' AND toInt64(stored) >= {self._since('intDiv(end_ns, 1000000000)')})"

    def current(self, table: str) -> str:
        """For FROM: that rollup as it will be. A key may have several rows."""
        if not self.minutes:
            return table
        fresh = self.of_requests() if table == "rollup_minute" else self.of_minutes(self.current("rollup_minute"))
        return f"(SELECT {COLUMNS} FROM {table} WHERE NOT {self.is_stale(table)} UNION ALL {fresh})"

    def of_requests(self, stored_until_s: int = 2**32) -> str:
        """What replaces the stale minutes."""
        keys = {name: f"if(has(unlisted, '{name}'), '(others)', {name})" for name in ("model", "replica", "route")}
        keys["period"] = "toStartOfMinute(toDateTime(intDiv(end_ns, 1000000000), 'UTC'))"
        keys["since"] = f"toDateTime({self._since('intDiv(end_ns, 1000000000)')})"
        sketches = {"itl": "(sumMap(gap_bins, gap_counts), maxIf(max_gap_ms, notEmpty(gap_bins)))"}
        for name, ms in ((name, f"{name}_ms") for name in PER_REQUEST):
            own_bin = f"toInt64({estimators.sketch_bin(f'assumeNotNull({ms})')})"
            sketches[name] = f"(sumMapIf([{own_bin}], [toInt64(1)], {ms} IS NOT NULL), max({ms}))"
        # Each request is put in its group once, and only the groups are copied for each of the metrics.
        of_groups = Rows("requests", f"{self.holds_request()} AND toInt64(stored) < {stored_until_s:d}").sql(
            f"{', '.join(f'{keys.get(name, name)} AS key_{name}' for name in ROLLUP_KEY if name != 'metric')}, "
            f"[{', '.join(sketches.values())}] AS sketches, min(stored) AS first, max(stored) AS last",
            "GROUP BY ALL",
        )
        return f"""
            SELECT {", ".join(f"key_{name}" for name in ROLLUP_KEY)},
                sketch.1, arraySum(sketch.1.2), assumeNotNull(sketch.2), first, last
            FROM ({of_groups}) ARRAY JOIN {list(sketches)} AS key_metric, sketches AS sketch
            WHERE sketch.2 IS NOT NULL"""

    def of_minutes(self, minutes: str) -> str:
        """What replaces the stale hours."""
        return (
            f"SELECT toStartOfHour(period) AS hour, {', '.join(ROLLUP_KEY[1:])}, "
            "sumMap(bins), sum(samples), max(max_ms), min(first_stored), max(stored) "
            f"FROM {minutes} WHERE {self._is_open_in(self.hours)} GROUP BY ALL"
        )

    def _is_open_in(self, periods: list[tuple[int, int]]) -> str:
        return f"({within_any(_PERIOD_S, periods)} AND moved_from = '' AND toInt64(since) = {self._since(_PERIOD_S)})"

    def _since(self, time_s: str) -> str:
        if not self.since_s:
            return "0"
        hours, since = list(self.since_s), list(self.since_s.values())
        return f"transform(intDiv({time_s}, {HOUR_S}) * {HOUR_S}, {hours}, {since}, 0)"


def unrolled(database: Database, time: TimeRange) -> Unrolled:
    """In the hours that the range touches."""
    hours = time.widened(HOUR, HOUR)
    return _with_expiry(database, changed_minutes(database, notes.second(database, notes.ROLLED_UP), hours))


def changed_minutes(database: Database, stored_from_s: int, time: TimeRange) -> dict[int, int]:
    """With the number of rows that were written for each."""
    rows = Rows("requests_rows", f"stored >= {stored_from_s:d} AND {within('requests', time)} AND end_ns < {_LAST_NS}")
    return dict(rows.query(database, f"intDiv(end_ns, {MINUTE}) * {MINUTE_S}, count()", "GROUP BY 1"))


def roll_up(database: Database) -> int:
    """Returns the second before which all requests were stored that the rollups now count."""
    with _rolling:
        until_s, noted_s = database.settled_s(), notes.second(database, notes.ROLLED_UP)
        minutes = changed_minutes(database, min(noted_s, until_s), TimeRange())
        if minutes or until_s < noted_s:  # The store's clock may have been set back.
            rewrite(database, minutes, until_s)
            notes.put(database, notes.ROLLED_UP, until_s)
        return until_s


def rewrite(database: Database, minutes: dict[int, int], stored_until_s: int) -> None:
    columns = [*ROLLUP_KEY, *_FIGURES, "revision", "deleted"]
    for some in _in_turns(minutes):
        stale = _with_expiry(database, some)
        fresh = {"rollup_minute": stale.of_requests(stored_until_s), "rollup_hour": stale.of_minutes("rollup_minute")}
        for table, rows in fresh.items():
            # Every old row is withdrawn, and those that still count come back with the higher revision.
            old = f"SELECT {COLUMNS}, {database.next_revision()}, true FROM {table} WHERE {stale.is_stale(table)}"
            new = f"SELECT *, {database.next_revision()}, false FROM ({rows})"
            database.insert_query(table, columns, f"{old} UNION ALL {new}")


def _in_turns(minutes: dict[int, int]) -> Iterator[list[int]]:
    turn: list[int] = []
    rows = 0
    for _, of_hour in sorted(grouped(minutes, lambda minute: minute // HOUR_S).items()):
        turn, rows = turn + of_hour, rows + sum(minutes[minute] for minute in of_hour)
        if rows >= AT_ONCE_ROWS or len(turn) >= AT_ONCE_MINUTES:
            yield turn
            turn, rows = [], 0
    if turn:
        yield turn


def _with_expiry(database: Database, minutes: Iterable[int]) -> Unrolled:
    stale = Unrolled(stretches(minutes, MINUTE_S), {})
    if not stale.minutes:
        return stale
    sql = (
        f"SELECT {_PERIOD_S} AS hour, toInt64(max(stored)) + 1 AS next FROM rollup_hour "
        f"WHERE {within_any(_PERIOD_S, stale.hours)} AND moved_from = '' GROUP BY hour, since "
        f"HAVING toInt64(min(first_stored)) < {expired_until_s(database):d} ORDER BY next"
    )
    return stale._replace(since_s=dict(database.rows(sql)))


SETTLED_S = 120  # After a period's end, most of its rows have come.
EVERY_S = 60
LATE_S = 10  # So long after a minute's end, nearly all of its requests are stored.
MAX_SHARE = 0.005  # Of the time, spent on looking for what to digest.
# What a digest has in place of a rollup's `bins` and `period`.
SKETCH = (
    "CAST(bins.1 AS Array(Int16)) AS keys, bins.2 AS counts, toInt64(period) AS first_s, first_s + period_s AS below_s"
)
_KEY = "model, outcome, observer, prompt_bucket, output_bucket, metric"
_SUMS = {
    "keys": "sumMap(keys, counts).1",
    "counts": "sumMap(keys, counts).2",
    "samples": "sum(samples)",
    "max_ms": "max(max_ms)",
    "first_s": "min(first_s)",
    "below_s": "max(below_s)",
    "stored": "max(stored)",
}


class Period(NamedTuple):
    length_s: int
    start_s: int

    def overlaps(self, first_s: int, below_s: int) -> bool:
        return first_s < self.start_s + self.length_s and self.start_s < below_s


Fingerprint = tuple[int, int]  # How many samples a period holds, and when the last was stored.


_FINGERPRINT = "toInt64(period), sum(samples), toInt64(max(stored))"
_OF_EVERY_REQUEST = "metric IN ('e2e', 'ttft')"  # Each has one of them.


def rolled_up_hours(database: Database, within: str) -> dict[int, Fingerprint]:
    """By their starts. Most have one revision of each row, and need not be read through the slower view.

    Rows that an interrupted copy wrote twice count twice until they are merged, which only keeps a digest out of use.
    """
    rows = Rows("rollup_hour_rows", f"{within} AND {_OF_EVERY_REQUEST}")
    is_settled = "min(revision) = max(revision) AND NOT max(deleted) AS settled"
    written_together = "GROUP BY period, moved_from, since"
    groups = rows.sql(f"period, sum(samples) AS n, max(stored) AS last, {is_settled}", written_together)
    listed = database.rows(f"SELECT {_PERIOD_S}, sum(n), toInt64(max(last)), min(settled) FROM ({groups}) GROUP BY 1")
    found = [row for *row, settled in listed if settled]
    if others := [hour_s for hour_s, *_, settled in listed if not settled]:
        unsettled = rows.in_table("rollup_hour").only(f"{_PERIOD_S} IN {others}")
        found += unsettled.query(database, _FINGERPRINT, "GROUP BY period")
    return {hour_s: (count, stored_s) for hour_s, count, stored_s in found}


def survey(
    database: Database, hours: Mapping[int, Fingerprint], first_s: int, below_s: int
) -> dict[Period, tuple[Fingerprint, bool]]:
    """The fingerprint of each hour and day in this range that has requests, and whether its digest has the same."""
    fingerprints: dict[Period, Fingerprint] = {}
    for hour_s, (count, stored_s) in hours.items():
        for period in (Period(HOUR_S, hour_s), Period(DAY_S, hour_s - hour_s % DAY_S)):
            before, latest_s = fingerprints.get(period, (0, 0))
            fingerprints[period] = before + count, max(latest_s, stored_s)
    within = f"{between(first_s, below_s)} AND {_OF_EVERY_REQUEST}"
    sql = f"SELECT period_s, {_FINGERPRINT} FROM digests FINAL WHERE {within} GROUP BY period_s, period"
    held = {Period(length_s, start_s): (count, stored_s) for length_s, start_s, count, stored_s in database.rows(sql)}
    return {
        period: (each, held.get(period) == each)
        for period, each in fingerprints.items()
        if first_s <= period.start_s <= below_s - period.length_s
    }


def stale(database: Database, now_s: int) -> list[dict[Period, Fingerprint]]:
    """What to digest, a day at a time and the latest first."""
    below_s = (now_s - SETTLED_S) // HOUR_S * HOUR_S
    surveyed = survey(database, rolled_up_hours(database, between(0, below_s)), 0, below_s)
    due = [(period, fingerprint) for period, (fingerprint, is_whole) in surveyed.items() if not is_whole]
    days = grouped(due, lambda pair: pair[0].start_s // DAY_S)
    return [dict(days[day]) for day in sorted(days, reverse=True)]


def digest(database: Database, periods: Collection[Period]) -> None:
    """Hours come first, since a day is made from their digests."""
    of_hours = f"(SELECT *, {SKETCH} FROM (SELECT *, {HOUR_S} AS period_s FROM rollup_hour))"
    for length_s, source in ((HOUR_S, of_hours), (DAY_S, "digests FINAL")):
        if not (starts_s := {period.start_s for period in periods if period.length_s == length_s}):
            continue
        chosen, sums = among(starts_s, length_s), ", ".join(_SUMS)
        # A key whose requests were all revised away is written again with nothing in it.
        emptied = f"SELECT period, {_KEY}, [], [], 0, 0, first_s, below_s, stored FROM digests FINAL"
        rows = (
            f"SELECT period, {_KEY}, {sums} FROM {source} WHERE period_s = {HOUR_S} AND {chosen} "
            f"UNION ALL {emptied} WHERE period_s = {length_s} AND {chosen}"
        )
        database.insert_query(
            "digests",
            ["period", "period_s", *_KEY.split(", "), *_SUMS],
            f"SELECT intDiv(toInt64(period), {length_s}) * {length_s} AS start_s, {length_s}, {_KEY}, "
            f"{', '.join(_SUMS.values())} FROM ({rows}) GROUP BY start_s, {_KEY}",
        )


def among(starts_s: set[int], length_s: int) -> str:
    """A condition for these periods, as stretches that the primary key can find."""
    return within_any("toInt64(period)", stretches(starts_s, length_s, most=len(starts_s) + 1))


def between(first_s: int, below_s: int) -> str:
    return f"toInt64(period) >= {first_s:d} AND toInt64(period) < {below_s:d}"


class RollupUpdater(Repeating):
    """Keeps the rollups and the digests up to date."""

    def __init__(self, database: Database) -> None:
        super().__init__("summing", "long ranges are read slowly, since their rollups must wait")
        self._database, self._next_survey = database, time.monotonic() + EVERY_S
        # A digest that outlived part of its hours never matches them again, and the disk cap may want one gone.
        self._tried: dict[Period, Fingerprint] = {}

    def catch_up(self, days: list[dict[Period, Fingerprint]]) -> None:
        for fingerprints in days:
            if not (self._stop.is_set() or fingerprints.items() <= self._tried.items()):
                digest(self._database, fingerprints)
                self._tried |= fingerprints

    def _work(self, last: bool) -> float:
        roll_up(self._database)
        if not last and (began := time.monotonic()) >= self._next_survey:
            days = stale(self._database, int(time.time()))
            self._next_survey = began + (time.monotonic() - began) / MAX_SHARE
            self.catch_up(days)
        # A pass reads the whole of each minute that changed, so one pass just after its end reads it only once.
        return EVERY_S - (time.time() - LATE_S) % EVERY_S
