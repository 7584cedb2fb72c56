"""Compares what was sent and acknowledged with what the store holds."""

from dataclasses import dataclass

from laggard import codec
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

    def failures(self, batches_in_doubt: int) -> list[str]:
        """An agent killed with a full disk cannot note that its batch in flight arrived, so it counts that too."""
        uncounted = self.sent - self.stored - sum(self.dropped.values())
        found = {
            f"{self.missing:,} acknowledged requests are not stored": self.missing,
            f"rows are stored twice: {self.doubled}": any(self.doubled.values()),
            f"rollups differ from the rows: {self.rollups_off}": any(self.rollups_off.values()),
            f"{uncounted:,} requests are neither stored nor counted": uncounted > 0,
            f"{-uncounted:,} stored requests count as dropped": -uncounted > batches_in_doubt * self.largest_batch,
            "under half of the requests were stored, so this run shows little": self.stored < self.sent / 2,
        }
        return [sentence for sentence, failed in found.items() if failed]


def audit(database: Database, sent: int, batches: list[bytes]) -> Audit:
    def one(sql: str) -> int:
        return int(database.rows(sql)[0][0])

    by_batch = [[request.id for request in codec.unpack(batch).records.requests] for batch in set(batches)]
    acknowledged = {name for names in by_batch for name in names}
    stored = {name for (name,) in database.rows("SELECT id FROM requests")}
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
        unjudged=len(stored) - one("SELECT uniqExact(id) FROM verdicts"),
        largest_batch=max(map(len, by_batch), default=0),
    )


def _periods_off(database: Database, table: str) -> list[tuple[int, ...]]:
    period = f"{_ROLLUPS[table]}(toDateTime(intDiv(end_ns, 1000000000), 'UTC'))"
    raw = f"SELECT toInt64({period}) AS t, count(), sum(arraySum(gap_counts)) FROM requests GROUP BY t"
    sums = "sumIf(arraySum(bins.2), metric = 'e2e'), sumIf(samples, metric = 'itl')"
    rolled = f"SELECT toInt64(period) AS t, {sums} FROM {table} GROUP BY t"
    return sorted(set(database.rows(raw)) ^ set(database.rows(rolled)))
