"""Compares what was sent and acknowledged with what the store holds.

It counts views: a call that both its engine and the proxy saw is two of them, and must be one request.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from laggard.records.rows import TABLES
from laggard.records.summary import TimeRange
from laggard.runtime import codec
from laggard.store import rolling
from laggard.store.database import Database

_ROLLUPS = {"rollup_minute": "toStartOfMinute", "rollup_hour": "toStartOfHour"}


@dataclass
class Audit:
    sent: int
    acknowledged: int
    stored: int
    missing: int  # Acknowledged, and not stored.
    doubled: dict[str, int]  # By table.
    dropped: dict[str, int]  # Requests, by stage.
    rollups_off: dict[str, list[tuple[int, ...]]]  # Period, requests and gaps that only one side has.
    detail_dropped: int
    unjudged: int
    largest_batch: int
    joined: int  # Requests with both views.
    mistimed: dict[str, int]  # By table: rows whose time lies outside the run.
    unlike_in_order: list[str] = field(default_factory=list)

    def failures(self, batches_in_doubt: int) -> list[str]:
        """An agent killed with a full disk cannot note that its batch in flight arrived, so it counts that too."""
        uncounted = self.sent - self.stored - sum(self.dropped.values())
        found = {
            f"{self.missing:,} acknowledged requests are not stored": self.missing,
            f"rows are stored twice: {self.doubled}": any(self.doubled.values()),
            f"rollups differ from the rows: {self.rollups_off}": any(self.rollups_off.values()),
            f"{uncounted:,} requests are neither stored nor counted": uncounted > 0,
            f"{-uncounted:,} stored requests count as dropped": -uncounted > batches_in_doubt * self.largest_batch,
            f"rows carry a wrong clock's time: {self.mistimed}": any(self.mistimed.values()),
            f"{self.unjudged:,} requests have no verdict": self.unjudged,
            f"the same rows in order give other answers: {self.unlike_in_order[:20]}": self.unlike_in_order,
            "no view of the proxy's was joined, so this run shows little": not self.joined,
            "under half of the requests were stored, so this run shows little": self.stored < self.sent / 2,
        }
        return [sentence for sentence, failed in found.items() if failed]


def audit(database: Database, sent: int, batches: Iterable[bytes], run: TimeRange) -> Audit:
    def one(sql: str) -> int:
        return int(database.rows(sql)[0][0])

    by_batch = [[(row.id, *row.sources) for row in codec.unpack(batch).records.requests] for batch in batches]
    acknowledged = {view for views in by_batch for view in views}
    stored = set(database.rows("SELECT id, arrayJoin(sources) FROM requests"))
    outside = f"NOT BETWEEN {run.start_ns} AND {run.end_ns}"
    keys = {"requests": "id", "verdicts": "id", "steps": "replica, step", "ranks": "replica, step"}
    return Audit(
        sent=sent,
        acknowledged=len(acknowledged),
        stored=len(stored),
        missing=len(acknowledged - stored),
        doubled={table: one(f"SELECT count() - uniqExact({key}) FROM {table}") for table, key in keys.items()},
        dropped=dict(database.rows("SELECT stage, sum(requests) AS n FROM drops GROUP BY stage HAVING n > 0")),
        rollups_off={table: _periods_off(database, table) for table in _ROLLUPS},
        detail_dropped=one("SELECT sum(`count` - ifNull(requests, 0)) FROM drops WHERE stage = 'spool'"),
        unjudged=one("SELECT uniqExact(id) FROM requests") - one("SELECT uniqExact(id) FROM verdicts"),
        largest_batch=max(map(len, by_batch), default=0),
        joined=one("SELECT countIf(length(sources) = 2) FROM requests"),
        mistimed={
            name: count
            for name, table in TABLES.items()
            if (count := one(f"SELECT count() FROM {name} WHERE {table.time} {outside}"))
        },
    )


def _periods_off(database: Database, table: str) -> list[tuple[int, ...]]:
    period = f"{_ROLLUPS[table]}(toDateTime(intDiv(end_ns, 1000000000), 'UTC'))"
    raw = f"SELECT toInt64({period}) AS t, count(), sum(arraySum(gap_counts)) FROM requests GROUP BY t"
    sums = "sumIf(arraySum(bins.2), metric = 'e2e'), sumIf(samples, metric = 'itl')"
    as_read = rolling.unrolled(database, TimeRange()).current(table)
    rolled = f"SELECT toInt64(period) AS t, {sums} FROM {as_read} GROUP BY t"
    return sorted(set(database.rows(raw)) ^ set(database.rows(rolled)))
