"""Finds the slots whose verdicts are missing, or may be changed by the rows that have come."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from laggard.records.evidence import (
    AFTER_NS,
    CONTEXT_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    LATER_NS,
    MAX_LOOK_BACK_NS,
    MAX_OTHERS,
    SLOT_NS,
    UNLISTED_NS,
    WAITED_SHARE,
    evidence_range,
    slot_of,
)
from laggard.records.groups import grouped
from laggard.records.hosts import MAX_SKEW_NS
from laggard.records.rows import Verdict
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.store import read
from laggard.store.database import VISIBLE_WITHIN_S, Database
from laggard.store.notes import Change, stored_in
from laggard.store.queries import hosts
from laggard.store.queries.evidence import current
from laggard.store.schema.tables import SCHEMA

OF_REQUESTS = ("requests", "legs", "leg_verdicts", "running", "steps", "ranks", "pauses", "waits")
EVIDENCE = (*OF_REQUESTS, "host", "gauges", "gpus", "processes")  # The last four come from an idle engine too.
_SHARED = ("requests", "legs", "gauges")
_SLOT = f"end_ns - end_ns % {SLOT_NS}"
_REACH_NS = MAX_LOOK_BACK_NS + CONTEXT_NS + SLOT_NS


class Arrival(NamedTuple):
    """Rows of one table that came for one replica, within one hour of its time."""

    table: str
    replica: str
    first_ns: int
    last_ns: int
    seen_from_ns: int  # From when on they are evidence. A request is so before it ends.
    stored_s: int  # The earliest.
    version: int  # It changes when more of them come.


class Changed(NamedTuple):
    """All the rows that came for one replica, within one hour of its time."""

    replica: str
    time: TimeRange  # Of the slots that the rows lie in.
    stored_s: int  # The earliest.
    is_shared: bool  # Other replicas' verdicts may read these rows too.


class Slot(NamedTuple):
    replica: str
    start_ns: int
    requests: int
    first_start_ns: int
    slowest_ms: float
    unjudged: int
    has_verdicts: bool
    # How many requests of other replicas its evidence would hold. None unless one of its own waited long to be served.
    others: int | None = None
    prefill_legs: int = 0  # Those of `requests` that are one, and then those that have one.
    with_legs: int = 0

    @property
    def with_others(self) -> bool:
        return self.others is not None and self.others <= MAX_OTHERS


class Known(NamedTuple):
    """A stored verdict."""

    end_ns: int
    id: str
    latency_ms: float
    from_steps: bool
    is_revisable: bool  # One that was imported, or made by an earlier release, stands as it is.


class Arrivals:
    """Tells whose rows have come.

    A second in which rows are still being stored is listed again with all its rows. Those that were told before must
    not count again, or their slots would be judged twice.
    """

    def __init__(self, database: Database) -> None:
        self._database, self._handled, self._told = database, set[Arrival](), set[Arrival]()
        latest = (
            f"SELECT '{name}', max({SCHEMA[name].time}) FROM {SCHEMA[name].storage} HAVING count() > 0"
            for name in EVIDENCE
        )
        self._latest_ns: dict[str, int] = dict(database.rows(" UNION ALL ".join(latest)))

    def has_rows(self, table: str, from_ns: int = 0) -> bool:
        """As far as it has told. A query for none costs as much as one for thousands."""
        return self._latest_ns.get(table, -1) >= from_ns

    def new(self, changes: Sequence[Change]) -> list[Arrival]:
        if not changes:
            return []
        recent_s = self._database.now_s() - 2 * VISIBLE_WITHIN_S
        tables = [(table, condition) for table in EVIDENCE if (condition := stored_in(changes, table))]
        sql = " UNION ALL ".join(
            _arrivals(*each, changes[0].stored_s, changes[-1].stored_s, recent_s) for each in tables
        )
        self._handled = {each for each in self._handled if each.stored_s >= recent_s}
        self._told = set(map(Arrival._make, self._database.rows(sql)))
        for each in self._told:
            self._latest_ns[each.table] = max(each.last_ns, self._latest_ns.get(each.table, 0))
        return sorted(self._told - self._handled)

    def tell_again(self) -> None:
        self._handled = set()

    def handled(self) -> None:
        self._handled |= self._told
        self._told = set()


def _arrivals(table: str, condition: str, first_s: int, last_s: int, recent_s: int) -> str:
    """Recent ones are told by their second and their slot."""
    time = seen_from = SCHEMA[table].time
    source, replica, version = f"{SCHEMA[table].storage} WHERE {condition}", "replica", "count()"
    if table in ("requests", "legs"):
        # It was in the engine with those that ended earlier. If no heartbeat listed it, they have not seen it yet.
        listed = f"SELECT id FROM running_rows WHERE stored BETWEEN {first_s - 10:d} AND {last_s:d}"
        unseen_ns = f"least(greatest(end_ns - start_ns - {UNLISTED_NS}, 0), {LATER_NS})"
        seen_from = f"if(id IN ({listed}), end_ns, end_ns - {unseen_ns})"
    elif table == "leg_verdicts":  # It is a part of its call's verdict, which is another replica's.
        calls = f"end_ns >= (SELECT minOrNull(end_ns) FROM {source}) - {MAX_SKEW_NS}"
        calls += f" AND prefill_row_ns IN (SELECT end_ns FROM {source})"
        version = f"toUInt64(ifNull((SELECT max(revision) FROM {source}), 0))"
        source = f"(SELECT replica, end_ns, toDateTime({first_s:d}) AS stored FROM requests_rows WHERE {calls})"
    elif table == "gpus":
        replicas = f"SELECT DISTINCT host, replica FROM processes_rows WHERE stored > {first_s - 3600:d}"
        source = f"(SELECT t_ns, stored, host FROM {source}) AS gpus LEFT JOIN ({replicas}) AS hosts USING host"
        replica = "if(hosts.replica = '', host, hosts.replica)"
    part = f"if(stored >= {recent_s:d}, (toInt64(stored), intDiv({time} - {AFTER_NS}, {SLOT_NS})), (0, 0))"
    return (
        f"SELECT '{table}', toString({replica}) AS name, min({time}), max({time}), min({seen_from}), "
        f"toInt64(min(stored)), {version} FROM {source} GROUP BY name, intDiv({time}, {HOUR}), {part}"
    )


def changed(database: Database, arrivals: Sequence[Arrival]) -> list[Changed]:
    spread = hosts.spread_since(database, min(each.stored_s for each in arrivals) - 60) if arrivals else []
    found = []
    for (replica, _), own in grouped(arrivals, lambda each: (each.replica, each.first_ns // HOUR)).items():
        first_ns, last_ns = min(each.seen_from_ns for each in own), max(each.last_ns for each in own)
        # A rank on another host, whose clock is ahead, tells of earlier slots than its times say.
        around = TimeRange(first_ns, last_ns).widened(MAX_SKEW_NS, MAX_SKEW_NS)
        skews = hosts.skews(database, [replica], around) if replica in spread else []
        ahead_ns = max([0, *(each.most_ns for each in skews)])
        time = TimeRange(slot_of(max(0, first_ns - ahead_ns - AFTER_NS)), last_ns)
        found.append(Changed(replica, time, min(it.stored_s for it in own), any(it.table in _SHARED for it in own)))
    return found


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
        shared = [change for change in own if change.is_shared]
        for slot in _listed(database, TimeRange(first_ns, max(reaches.values())), arrivals):
            touching = (
                change
                for change in by_replica.get(slot.replica, ())
                if change.time.start_ns <= slot.start_ns <= reaches[change]
            )
            beside = (
                change
                for change in (shared if slot.others is not None and slot.others <= 2 * MAX_OTHERS else ())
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
    return [Changed(name, TimeRange(first, last), since, False) for name, first, last, since in database.rows(sql)]


def known(database: Database, replica: str, time: TimeRange) -> list[Known]:
    rows = current("verdicts", time).of_replica(replica)
    return [Known(*row) for row in rows.query(database, "end_ns, id, latency_ms, from_steps, revision > 0")]


def on_legs(database: Database, replica: str, time: TimeRange) -> list[Verdict]:
    return current("leg_verdicts", time).in_table("leg_verdicts").of_replica(replica).records(database)


def _last_affected_ns(database: Database, change: Changed, now_ns: int) -> int:
    """A row is history for the next requests and slots, and evidence for those that were under way by then."""
    last = change.time._replace(start_ns=change.time.end_ns).widened(0, HISTORY_NS)
    if change.time.end_ns > now_ns - _REACH_NS:
        return last.end_ns
    later = read.chosen("requests", last).in_table("requests_rows").of_replica(change.replica)
    found = later.column(database, f"DISTINCT {_SLOT}", f"ORDER BY end_ns LIMIT 1 OFFSET {HISTORY_REQUESTS}")
    return TimeRange(0, found[0]).widened(0, _REACH_NS).end_ns if found else last.end_ns


def _listed(database: Database, time: TimeRange, arrivals: Arrivals) -> Iterator[Slot]:
    """Those that have a request without a verdict, or a verdict that can be revised."""
    time, has_legs = (
        time._replace(end_ns=slot_of(time.end_ns)).widened(0, SLOT_NS),
        arrivals.has_rows("legs", time.start_ns),
    )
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
    for replica, start_ns, count, first_start_ns, slowest_ms, waited_share, *legs in requests:
        judged, is_revisable = verdicts.pop((replica, start_ns), (0, False))
        if is_revisable or judged < count:
            since_ns, until_ns = evidence_range(TimeRange(start_ns, start_ns).widened(0, SLOT_NS), first_start_ns)
            others = (
                (in_all[start_ns] - count) * max(until_ns - since_ns, 2 * CONTEXT_NS) // SLOT_NS if waited_share >= WAITED_SHARE else None
            )
            own = count, first_start_ns, slowest_ms, max(0, count - judged), judged > 0
            yield Slot(replica, start_ns, *own, others, *legs)
    # The requests of these have been withdrawn.
    yield from (Slot(*key, 0, key[1], 0, 0, True) for key, (_, is_revisable) in verdicts.items() if is_revisable)
