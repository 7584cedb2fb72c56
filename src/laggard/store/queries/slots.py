"""Finds the slots whose verdicts are missing, or may be changed by the rows that have come."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from laggard.records.evidence import (
    AFTER_NS,
    CONTEXT_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    LATER_NS,
    MAX_LOOK_BACK_NS,
    SLOT_NS,
    UNLISTED_NS,
    WAITED_SHARE,
    slot_of,
)
from laggard.records.groups import grouped
from laggard.records.hosts import MAX_SKEW_NS
from laggard.records.rows import OF_PROCESSES, Verdict
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.store import read
from laggard.store.conditions import ended_between
from laggard.store.database import Database
from laggard.store.notes import Change, stored_in
from laggard.store.queries import hosts
from laggard.store.read import Rows
from laggard.store.schema.tables import SCHEMA

EVIDENCE = ("requests", "legs", "leg_verdicts", "running", "steps", *OF_PROCESSES, "gauges", "gpus", "processes")
_SHARED = ("requests", "legs", "gauges")
_SLOT = f"end_ns - end_ns % {SLOT_NS}"
_REACH_NS = MAX_LOOK_BACK_NS + CONTEXT_NS + SLOT_NS


class Changed(NamedTuple):
    """Rows that came for one replica, within one hour of its time."""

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
    waited_share: float  # The most of its time that one of the requests waited to be served.
    unjudged: int
    prefill_legs: int = 0  # Those of `requests` that are one, and then those that have one.
    with_legs: int = 0


class Known(NamedTuple):
    """A stored verdict."""

    end_ns: int
    id: str
    latency_ms: float
    from_steps: bool
    is_revisable: bool  # One that was imported, or made by an earlier release, stands as it is.


def changed(database: Database, changes: Sequence[Change]) -> list[Changed]:
    if not changes:
        return []
    first_s, last_s, queries = changes[0].stored_s, changes[-1].stored_s, []
    for table in EVIDENCE:
        if not (condition := stored_in(changes, table)):
            continue
        time = first = SCHEMA[table].time
        source, replica = f"{SCHEMA[table].storage} WHERE {condition}", "replica"
        if table in ("requests", "legs"):
            # It was in the engine with those that ended earlier. If no heartbeat listed it, they have not seen it yet.
            listed = f"SELECT id FROM running_rows WHERE stored BETWEEN {first_s - 10:d} AND {last_s:d}"
            unseen_ns = f"least(greatest(end_ns - start_ns - {UNLISTED_NS}, 0), {LATER_NS})"
            first = f"if(id IN ({listed}), end_ns, end_ns - {unseen_ns})"
        elif table == "leg_verdicts":  # It is a part of its call's verdict, which is another replica's.
            calls = f"end_ns >= (SELECT minOrNull(end_ns) FROM {source}) - {MAX_SKEW_NS}"
            calls += f" AND prefill_row_ns IN (SELECT end_ns FROM {source})"
            source = f"(SELECT replica, end_ns, toDateTime({first_s:d}) AS stored FROM requests_rows WHERE {calls})"
        elif table == "gpus":
            replicas = f"SELECT DISTINCT host, replica FROM processes_rows WHERE stored > {first_s - 3600:d}"
            source = f"(SELECT t_ns, stored, host FROM {source}) AS gpus LEFT JOIN ({replicas}) AS hosts USING host"
            replica = "if(hosts.replica = '', host, hosts.replica)"
        queries.append(
            f"SELECT toString({replica}) AS name, intDiv({time}, {HOUR}) AS hour, min({first}) AS first, "
            f"max({time}) AS last, min(stored) AS since, {table in _SHARED} AS shared "
            f"FROM {source} GROUP BY name, hour"
        )
    sql = (
        "SELECT name, min(first), max(last), toInt64(min(since)), max(shared) "
        f"FROM ({' UNION ALL '.join(queries)}) GROUP BY name, hour"
    )
    rows = database.rows(sql) if queries else []
    spread = hosts.spread_since(database, first_s - 60) if rows else []
    found = []
    for replica, first_ns, last_ns, *rest in rows:
        # A rank on another host, whose clock is ahead, tells of earlier slots than its times say.
        around = TimeRange(first_ns, last_ns).widened(MAX_SKEW_NS, MAX_SKEW_NS)
        skews = hosts.skews(database, [replica], around) if replica in spread else []
        ahead_ns = max([0, *(each.most_ns for each in skews)])
        found.append(Changed(replica, TimeRange(slot_of(max(0, first_ns - ahead_ns - AFTER_NS)), last_ns), *rest))
    return found


def affected(database: Database, changes: Sequence[Changed], now_ns: int) -> Iterator[tuple[Slot, Changed]]:
    """The slots whose evidence may hold those rows, each with a change that touches it.

    That is every later slot of the replica for a while, and the slots in which another replica kept requests waiting.
    """
    for own in grouped(changes, lambda change: change.time.start_ns // HOUR).values():
        reaches = {change: _last_affected_ns(database, change, now_ns) for change in own}
        first_ns = min(change.time.start_ns for change in own)
        by_replica = grouped(own, lambda change: change.replica)
        shared = [change for change in own if change.is_shared]
        for slot in _listed(database, TimeRange(first_ns, max(reaches.values()))):
            touching = (
                change
                for change in by_replica.get(slot.replica, ())
                if change.time.start_ns <= slot.start_ns <= reaches[change]
            )
            beside = (
                change
                for change in (shared if slot.waited_share >= WAITED_SHARE else ())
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
    rows = Rows("verdicts", ended_between(time)).of_replica(replica)
    return [Known(*row) for row in rows.query(database, "end_ns, id, latency_ms, from_steps, revision > 0")]


def on_legs(database: Database, replica: str, time: TimeRange) -> list[Verdict]:
    return Rows("leg_verdicts", ended_between(time)).of_replica(replica).records(database)


def _last_affected_ns(database: Database, change: Changed, now_ns: int) -> int:
    """A row is history for the next requests and slots, and evidence for those that were under way by then."""
    last = change.time._replace(start_ns=change.time.end_ns).widened(0, HISTORY_NS)
    if change.time.end_ns > now_ns - _REACH_NS:
        return last.end_ns
    later = read.chosen("requests", last).in_table("requests_rows").of_replica(change.replica)
    found = later.column(database, f"DISTINCT {_SLOT}", f"ORDER BY end_ns LIMIT 1 OFFSET {HISTORY_REQUESTS}")
    return TimeRange(0, found[0]).widened(0, _REACH_NS).end_ns if found else last.end_ns


def _listed(database: Database, time: TimeRange) -> Iterator[Slot]:
    """Those that have a request without a verdict, or a verdict that can be revised."""
    within = ended_between(time._replace(end_ns=slot_of(time.end_ns)).widened(0, SLOT_NS - 1))
    came = "ifNull(decode_start_ns, start_ns)"
    waited = f"(coalesce(first_scheduled_ns, first_chunk_ns, end_ns) - {came}) / greatest(end_ns - {came}, 1)"

    def of_both(tables: tuple[str, str], columns: str, condition: str = "1") -> str:
        own = f"SELECT replica, {_SLOT} AS slot, nth, {columns} FROM {{}} WHERE {within} AND {condition}"
        return f"({' UNION ALL '.join(map(own.format, tables))}) GROUP BY replica, slot"

    facts = f"start_ns, e2e_ms, {waited} AS waited, leg, prefill_row_ns"
    requests = database.rows(
        "SELECT replica, slot, countIf(nth = 0), min(start_ns), max(e2e_ms), max(waited), countIf(leg = 'prefill'), "
        f"count(prefill_row_ns) FROM {of_both(('requests', 'legs'), facts, 'e2e_ms IS NOT NULL')}"
    )
    judged_rows = of_both(("verdicts", "leg_verdicts"), "revision")
    sql = f"SELECT replica, slot, countIf(nth = 0), max(revision) > 0 FROM {judged_rows}"
    verdicts = {(replica, start_ns): rest for replica, start_ns, *rest in database.rows(sql)}
    for replica, start_ns, count, first_start_ns, slowest_ms, waited_share, *legs in requests:
        judged, is_revisable = verdicts.pop((replica, start_ns), (0, False))
        if is_revisable or judged < count:
            unjudged = max(0, count - judged)
            yield Slot(replica, start_ns, count, first_start_ns, slowest_ms, waited_share, unjudged, *legs)
    # The requests of these have been withdrawn.
    yield from (Slot(*key, 0, key[1], 0, 0, 0) for key, (_, is_revisable) in verdicts.items() if is_revisable)
