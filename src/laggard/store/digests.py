"""Keeps digests: the hourly rollups summed over replicas and routes, by hour and by day, for reading long ranges.

A digest is used only while it has the same fingerprint as its hours, and those are up to date.
So one that is missing, torn or overtaken by late rows costs time, and never changes an answer.
"""

import time
from collections.abc import Collection
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.runtime.background import Repeating
from laggard.store.conditions import stretches, within_any
from laggard.store.database import Database
from laggard.store.rolling import roll_up

HOUR_S, DAY_S = 3600, 86_400
SETTLED_S = 120  # After a period's end, most of its rows have come.
EVERY_S = 30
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


def survey(database: Database, first_s: int, below_s: int) -> dict[Period, tuple[Fingerprint, bool]]:
    """The fingerprint of each hour and day in this range that has requests, and whether its digest has the same."""
    within = f"{between(first_s, below_s)} AND metric IN ('e2e', 'ttft')"  # Each request has one of them.
    fingerprint = "toInt64(period), sum(samples), toInt64(max(stored))"
    fingerprints: dict[Period, Fingerprint] = {}
    for hour_s, count, stored_s in database.rows(
        f"SELECT {fingerprint} FROM rollup_hour WHERE {within} GROUP BY period"
    ):
        for period in (Period(HOUR_S, hour_s), Period(DAY_S, hour_s - hour_s % DAY_S)):
            before, latest_s = fingerprints.get(period, (0, 0))
            fingerprints[period] = before + count, max(latest_s, stored_s)
    sql = f"SELECT period_s, {fingerprint} FROM digests FINAL WHERE {within} GROUP BY period_s, period"
    held = {Period(length_s, start_s): (count, stored_s) for length_s, start_s, count, stored_s in database.rows(sql)}
    return {
        period: (each, held.get(period) == each)
        for period, each in fingerprints.items()
        if first_s <= period.start_s <= below_s - period.length_s
    }


def stale(database: Database, now_s: int) -> list[dict[Period, Fingerprint]]:
    """What to digest, a day at a time and the latest first."""
    below_s = (now_s - SETTLED_S) // HOUR_S * HOUR_S
    due = [
        (period, fingerprint)
        for period, (fingerprint, is_whole) in survey(database, 0, below_s).items()
        if not is_whole
    ]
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
        return EVERY_S
