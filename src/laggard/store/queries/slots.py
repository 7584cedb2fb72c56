"""Finds the slots whose verdicts are missing, or may be changed by the rows that have come."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from laggard.records.evidence import (
    CONTEXT_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    MAX_LOOK_BACK_NS,
    MAX_OTHERS,
    SLOT_NS,
    WAITED_SHARE,
    evidence_range,
    slot_of,
)
from laggard.records.groups import grouped
from laggard.records.rows import Verdict
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.arrivals import Arrivals, Changed
from laggard.store.read import current

_SLOT = f"end_ns - end_ns % {SLOT_NS}"
# A verdict on the tail alone has the time in seconds as its revision, so it never replaces one on its whole slot.
PROVISIONAL_BELOW = 10**12
_REACH_NS = MAX_LOOK_BACK_NS + CONTEXT_NS + SLOT_NS


class Slot(NamedTuple):
    replica: str
    start_ns: int
    requests: int
    first_start_ns: int
    slowest_ms: float
    unjudged: int
    has_verdicts: bool
    previous_ns: int  # No slot of its replica between that one and this has requests.
    waited: bool = False  # One of its requests waited long to be served, so other replicas matter to it.
    others: int = 0  # The requests of other replicas that ended in it.
    prefill_legs: int = 0  # Those of `requests` that are one, and then those that have one.
    with_legs: int = 0

    @property
    def ends(self) -> TimeRange:
        return TimeRange(self.start_ns, self.start_ns).widened(0, SLOT_NS)

    @property
    def evidence(self) -> TimeRange:
        return evidence_range(self.ends, self.first_start_ns)

    def may_read_others(self, without: int = 0) -> bool:
        """Not in a fleet whose rate would put too many in its evidence, even `without` so many of them."""
        start_ns, end_ns = self.evidence
        return self.waited and (self.others - without) * max(end_ns - start_ns, 2 * CONTEXT_NS) <= MAX_OTHERS * SLOT_NS


class Known(NamedTuple):
    """A stored verdict."""

    end_ns: int
    id: str
    latency_ms: float
    from_steps: bool
    is_revisable: bool  # One that was imported, or made by an earlier release, stands as it is.
    is_provisional: bool


def affected(
    database: Database, changes: Sequence[Changed], arrivals: Arrivals, now_ns: int
) -> Iterator[tuple[Slot, Changed]]:
    """The slots whose evidence may hold those rows, each with a change that touches it.

    That is every later slot of the replica for a while, and the slots in which another replica kept requests waiting.
    """
    for own in grouped(changes, lambda change: change.time.start_ns // HOUR).values():
        reaches = {change: _last_affected_ns(database, change, now_ns) for change in own}
        first_ns = min(change.time.start_ns for change in own)
        by_replica = grouped(own, lambda change: change.replica)
        shared = [change for change in own if change.shared_rows]
        new_rows = sum(change.shared_rows for change in shared)  # Before them, a slot may have read the others.
        for slot in _listed(database, TimeRange(first_ns, max(reaches.values())), arrivals):
            touching = (
                change
                for change in by_replica.get(slot.replica, ())
                if change.time.start_ns <= slot.start_ns <= reaches[change]
            )
            beside = (
                change
                for change in (shared if slot.may_read_others(without=new_rows) else ())
                if change.time.start_ns <= slot.start_ns and slot.first_start_ns - CONTEXT_NS <= change.time.end_ns
            )
            if change := next(touching, None) or next(beside, None):
                yield slot, change


def with_failed_causes(database: Database, stored_from_s: int) -> list[Changed]:
    """Their verdicts lack a cause whose code raised, which an upgrade may have mended."""
    sql = (
        f"SELECT replica, min({_SLOT}), max(end_ns), toInt64(min(stored)) FROM verdicts_rows "
        f"WHERE stored >= {stored_from_s:d} AND notEmpty(failed_causes) GROUP BY replica, intDiv(end_ns, {HOUR})"
    )
    return [Changed(name, TimeRange(first, last), since) for name, first, last, since in database.rows(sql)]


def known(database: Database, replica: str, time: TimeRange) -> list[Known]:
    rows = current("verdicts", time).of_replica(replica)
    return [
        Known(*row)
        for row in rows.query(
            database, f"end_ns, id, latency_ms, from_steps, revision > 0, revision < {PROVISIONAL_BELOW}"
        )
    ]


def on_legs(database: Database, replica: str, time: TimeRange) -> list[Verdict]:
    return current("leg_verdicts", time).in_table("leg_verdicts").of_replica(replica).records(database)


def _last_affected_ns(database: Database, change: Changed, now_ns: int) -> int:
    """A row is history for the next requests and slots, and evidence for those that were under way by then."""
    last = change.time._replace(start_ns=change.time.end_ns).widened(0, HISTORY_NS)
    if change.time.end_ns > now_ns - _REACH_NS:
        return last.end_ns
    later = read.with_copies("requests", last).of_replica(change.replica)
    found = later.column(database, f"DISTINCT {_SLOT}", f"ORDER BY end_ns LIMIT 1 OFFSET {HISTORY_REQUESTS}")
    return TimeRange(0, found[0]).widened(0, _REACH_NS).end_ns if found else last.end_ns


def _listed(database: Database, time: TimeRange, arrivals: Arrivals) -> Iterator[Slot]:
    """Those that have a request without a verdict, or a verdict that can be revised."""
    time = time._replace(end_ns=slot_of(time.end_ns)).widened(0, SLOT_NS)
    has_legs = arrivals.has_rows("legs", time.start_ns)
    if not has_legs and not arrivals.has_rows("requests", time.start_ns):
        return
    came = "ifNull(decode_start_ns, start_ns)"
    waited = f"(coalesce(first_scheduled_ns, first_chunk_ns, end_ns) - {came}) / greatest(end_ns - {came}, 1)"

    def of_both(tables: tuple[str, str], columns: str, condition: str = "1") -> str:
        own = (current(table, time).only(condition) for table in (tables if has_legs else tables[:1]))
        selected = (rows.sql(f"replica, {_SLOT} AS slot, nth, {columns}") for rows in own)
        return f"({' UNION ALL '.join(selected)}) GROUP BY replica, slot"

    facts = f"start_ns, e2e_ms, {waited} AS waited, leg, prefill_row_ns"
    requests = database.rows(
        "SELECT replica, slot, countIf(nth = 0), min(start_ns), max(e2e_ms), max(waited), countIf(leg = 'prefill'), "
        f"count(prefill_row_ns) FROM {of_both(('requests', 'legs'), facts, 'e2e_ms IS NOT NULL')}"
    )
    judged_rows = of_both(("verdicts", "leg_verdicts"), "revision")
    sql = f"SELECT replica, slot, countIf(nth = 0), max(revision) > 0 FROM {judged_rows}"
    verdicts = {(replica, start_ns): rest for replica, start_ns, *rest in database.rows(sql)}
    in_all = Counter[int]()
    for _, start_ns, count, *_ in requests:
        in_all[start_ns] += count
    previous_ns: dict[str, int] = {}
    for replica, start_ns, count, first_start_ns, slowest_ms, waited_share, *legs in sorted(requests):
        judged, is_revisable = verdicts.pop((replica, start_ns), (0, False))
        if is_revisable or judged < count:
            own = count, first_start_ns, slowest_ms, max(0, count - judged), judged > 0
            around = (
                previous_ns.get(replica, time.start_ns - SLOT_NS),
                waited_share >= WAITED_SHARE,
                in_all[start_ns] - count,
            )
            yield Slot(replica, start_ns, *own, *around, *legs)
        previous_ns[replica] = start_ns
    for (replica, start_ns), (_, is_revisable) in verdicts.items():
        if is_revisable:  # Its requests have been withdrawn.
            yield Slot(replica, start_ns, 0, start_ns, 0, 0, True, start_ns - SLOT_NS)
