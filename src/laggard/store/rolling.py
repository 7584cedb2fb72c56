"""Works out the rollups again from the requests, for each minute in which a request was added, revised or withdrawn.

Until that is done a reader counts those minutes from the requests, so an answer never waits for it.

Once some requests of an hour may have expired, its rollups can no longer be worked out again. They stay as they are,
and requests that are stored later get rows of their own, with a later `since`.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.records.latency import PER_REQUEST
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE
from laggard.store import estimators, notes
from laggard.store.conditions import stretches, within, within_any
from laggard.store.database import Database
from laggard.store.read import Rows
from laggard.store.schema.expiry import expired_until_s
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
        metrics = ["itl", *PER_REQUEST]
        values = ["if(empty(gap_bins), NULL, max_gap_ms)", *(f"{name}_ms" for name in PER_REQUEST)]
        own_bin = f"toInt64({estimators.sketch_bin('assumeNotNull(ms)')})"
        # The gaps are joined as a list, or they would be copied for each of the metrics.
        return f"""
            SELECT {", ".join(f"{keys.get(name, name)} AS key_{name}" for name in ROLLUP_KEY)},
                sumMap(if(metric = 'itl', itl_bins, [{own_bin}]), if(metric = 'itl', itl_counts, [toInt64(1)])),
                sum(if(metric = 'itl', arraySum(itl_counts), 1)), max(assumeNotNull(ms)), min(stored), max(stored)
            FROM (SELECT * FROM requests WHERE {self.holds_request()} AND toInt64(stored) < {stored_until_s:d})
            ARRAY JOIN {metrics} AS metric, [{", ".join(values)}] AS ms,
                arrayResize([gap_bins], {len(metrics)}) AS itl_bins,
                arrayResize([gap_counts], {len(metrics)}) AS itl_counts
            WHERE ms IS NOT NULL GROUP BY ALL"""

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
