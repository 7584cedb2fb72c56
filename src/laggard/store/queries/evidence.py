"""Reads what verdicts are made from, as Arrow tables, for many replicas in one query."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from laggard.records.evidence import (
    AFTER_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    HISTORY_SLOTS,
    LATER_NS,
    SLOT_NS,
    UNLISTED_NS,
)
from laggard.records.rows import TABLES, Verdict
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE, SECOND
from laggard.records.verdicts import DIVIDED
from laggard.store import read
from laggard.store.conditions import at_ends
from laggard.store.database import Database
from laggard.store.read import Rows, current
from laggard.store.schema.tables import SCHEMA

TAIL_LEVEL = 0.98  # With room around P99, since a report may be on another range or on some requests alone.
TAIL_AMONG_NS = MINUTE  # It is read for each job, just when the collector is short of time.


class Kind(NamedTuple):
    """A kind of evidence."""

    table: str
    owner: str  # The column that says whose each row is.
    thinned_by: str = ""  # Of the rows for which this is the same, only the last is read.


_ON_GRID = f"(toInt64({{}}) - {AFTER_NS})"  # A slot's evidence ends where this is a whole number of slots.
KINDS = {
    **{table: Kind(table, "replica") for table in ("requests", "legs", "steps", "ranks", "pauses", "waits", "host")},
    "running": Kind("running", "replica", f"replica, id, start_ns, intDiv({_ON_GRID.format('end_ns')}, {SLOT_NS})"),
    "gauges": Kind("gauges", "replica"),
    "processes": Kind("processes", "replica"),
    "gpus": Kind("gpus", "uuid"),
    "gpus of a host": Kind("gpus", "host", f"uuid, intDiv({_ON_GRID.format('t_ns')}, {SECOND})"),
}


class Learned(NamedTuple):
    replica: str
    slot_ns: int
    has_steps: bool
    payload: str


def rows(database: Database, kind: str, owners: Collection[str] | None, time: TimeRange) -> Any:
    """One owner's after another, or else everybody's, in one order however they were stored."""
    chosen = _of(current(KINDS[kind].table, time), kind, owners)
    if kind == "running":  # Most have ended by the time that a slot's evidence does, and are seen as they ended.
        slot = f"intDiv({_ON_GRID.format('end_ns')}, {SLOT_NS})"
        ended = _of(current("requests", time), kind, owners).sql(f"id, ifNull(arrival_ns, start_ns), {slot}")
        chosen = chosen.only(f"(id, start_ns, {slot}) NOT IN ({ended})")
    return _in_order(database, chosen, kind, by_owner=owners is not None)


def later_requests(database: Database, kind: str, owners: Collection[str] | None, from_ns: int) -> Any:
    """Those that ended after a slot's evidence does, and were under way long enough to have been listed by then."""
    later = current(kind, TimeRange(from_ns, from_ns).widened(0, LATER_NS))
    chosen = _of(later.only(f"start_ns < {from_ns - UNLISTED_NS:d}"), kind, owners)
    return _in_order(database, chosen, kind, by_owner=owners is not None)


def _of(chosen: Rows, kind: str, owners: Collection[str] | None) -> Rows:
    if owners is None:
        return chosen
    return chosen.only(f"{KINDS[kind].owner} IN {{owners:Array(String)}}", owners=sorted(owners))


def _in_order(database: Database, chosen: Rows, kind: str, by_owner: bool) -> Any:
    table, owner, thinned_by = KINDS[kind]
    time, fields = TABLES[table].time, [field.name for field in dataclasses.fields(TABLES[table].row)]
    columns = ", ".join(f"`{name}`" for name in fields if name != "labels")  # The diagnosis reads no labels.
    clauses = f"ORDER BY {time} DESC LIMIT 1 BY {thinned_by}" if thinned_by else ""
    found = database.arrow(chosen.sql(columns, clauses), **chosen.parameters)
    order = [owner] * by_owner + [time, *(name for name in SCHEMA[table].key if name in fields and name != time)]
    return found.sort_by([(name, "ascending") for name in dict.fromkeys(order)])


def requests_by_slot(database: Database, time: TimeRange) -> list[tuple[str, int, int]]:
    """For each replica and slot, how many ended. It lists a replica whose requests all still run, too."""
    ended = {"requests": "1", "legs": "1", "running": "0"}
    each = (
        current(table, time).sql(f"replica, end_ns - end_ns % {SLOT_NS} AS slot, {one} AS one")
        for table, one in ended.items()
    )
    return database.rows(f"SELECT replica, slot, sum(one) FROM ({' UNION ALL '.join(each)}) GROUP BY replica, slot")


def history_from_ns(database: Database, table: str, replica: str, below_ns: int) -> int:
    """The last minute is tried first, since a busy replica's whole day takes long to read."""
    for reach_ns in (MINUTE, HOUR, HISTORY_NS):
        earlier = read.chosen(table, TimeRange(max(0, below_ns - reach_ns), below_ns)).of_replica(replica)
        if found := earlier.column(database, "end_ns", f"ORDER BY end_ns DESC LIMIT 1 OFFSET {HISTORY_REQUESTS}"):
            return int(found[0])
    return max(0, below_ns - HISTORY_NS)


def tail_from_ms(database: Database, time: TimeRange) -> dict[str, float]:
    """By metric, where the fleet's tail begins: in that time, or with the minute before it if that is lower."""
    inside = f"end_ns >= {time.start_ns:d}"
    levels = (
        f"least(quantile({TAIL_LEVEL})({name}_ms), quantileIf({TAIL_LEVEL})({name}_ms, {inside}))" for name in DIVIDED
    )
    lately = read.with_copies("requests", time.widened(TAIL_AMONG_NS, 0))
    [found] = lately.query(database, ", ".join(levels))
    return {name: ms for name, ms in zip(DIVIDED, found, strict=True) if ms is not None}


def on_prefill_legs(database: Database, replica: str, time: TimeRange) -> list[Verdict]:
    """The verdicts on the prefill legs of the replica's calls that ended then."""
    calls = read.chosen("requests", time).of_replica(replica).only("prefill_row_ns IS NOT NULL")
    turns = at_ends(calls.column(database, "prefill_row_ns"))
    return [verdict for ends in turns for verdict in Rows("leg_verdicts", ends).records(database)]


def learned(database: Database, replica: str, version: int, first_slot_ns: int, last_slot_ns: int) -> list[Learned]:
    """What the slots before these left for them, and what these left when they were last judged. Oldest first."""
    own = Rows("learned", f"version = {version:d}").of_replica(replica)
    before = own.only(f"slot_ns < {first_slot_ns:d}")
    lately = before.only(f"has_steps AND slot_ns >= {first_slot_ns - HISTORY_NS:d}")
    with_steps = lately.sql("slot_ns", f"ORDER BY slot_ns DESC LIMIT {HISTORY_SLOTS}")
    last = before.sql("max(slot_ns)")  # However long ago, since it holds each scheduler's pace.
    chosen = f"slot_ns IN (({with_steps}) UNION ALL ({last})) OR slot_ns BETWEEN {first_slot_ns:d} AND {last_slot_ns:d}"
    return [Learned(*row) for row in own.only(chosen).query(database, ", ".join(Learned._fields), "ORDER BY slot_ns")]


def keep_learned(database: Database, version: int, lessons: Sequence[Learned], revision: int) -> None:
    """One with an empty payload is withdrawn."""
    if lessons:
        same = {"version": version, "revision": revision}
        table = pa.Table.from_pylist([{**row._asdict(), **same, "deleted": not row.payload} for row in lessons])
        database.insert("learned", table)
