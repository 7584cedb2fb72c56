"""Loads what a replica's slots are judged by. Rows stay JSON lines, so that only their judge pays for objects."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from laggard.records.batches import FULL_EVERY_NS
from laggard.records.evidence import (
    AFTER_NS,
    GPU_HISTORY_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    HISTORY_SLOTS,
    LATER_NS,
    SLOT_NS,
)
from laggard.records.rows import OF_PROCESSES, Process, Request
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE
from laggard.runtime.codec import from_lines, to_lines
from laggard.store import read
from laggard.store.conditions import at_ends, within
from laggard.store.database import Database
from laggard.store.queries.hosts import on_every_clock
from laggard.store.read import Rows

MAX_OTHERS = 20_000

Lines = dict[str, bytes]  # By table.


class Learned(NamedTuple):
    slot_ns: int
    has_steps: bool
    payload: str


def evidence(database: Database, replica: str, time: TimeRange, first_slot_ns: int) -> tuple[Lines, TimeRange]:
    """All that the slots from `first_slot_ns` on may need, and `time` as the clocks of all its hosts cover it.

    Its prefill legs are among its requests.
    """

    def own(table: str, span: TimeRange) -> Rows:
        return read.chosen(table, span).of_replica(replica)

    from_a_full_step, unread = time.widened(FULL_EVERY_NS, 0), _unread(first_slot_ns)
    processes = own("processes", read.padded(time)).records(database)
    seen = on_every_clock(database, processes, from_a_full_step)  # Ranks may be on other hosts.

    def ended(table: str) -> bytes:
        history = own(table, TimeRange(_history_from_ns(database, table, replica, time.start_ns), time.start_ns))
        return _lines(database, history, unread) + _lines(database, _finished(table, time).of_replica(replica), unread)

    lines = {
        # First, since a request that ends between the two would otherwise be in neither.
        "running": _running(database, Rows("running").of_replica(replica), time, first_slot_ns),
        "requests": b"".join(map(ended, _tables(database, Rows("legs").of_replica(replica), time))),
        "processes": to_lines(processes),
        "steps": _lines(database, own("steps", from_a_full_step)),
        **{table: _lines(database, own(table, seen)) for table in OF_PROCESSES},
        "gauges": _lines(database, read.chosen("gauges", time)),
    }
    lines["gpus"] = _ranks_gpus(database, own("ranks", seen), seen) + _hosts_gpus(database, lines, processes, time)
    return lines, seen


def others(database: Database, replica: str, time: TimeRange, first_slot_ns: int) -> Lines:
    """The other replicas' requests of that time, finished or still running, unless they are too many."""
    theirs = "replica != {replica:String}"
    tables = _tables(database, Rows("legs").only(theirs, replica=replica), time)
    finished = [_finished(table, time).only(theirs, replica=replica) for table in tables]
    if any(rows.query(database, "1", f"LIMIT 1 OFFSET {MAX_OTHERS - 1}") for rows in finished):
        return {}  # A part of a peer's load would make it look idle.
    running = _running(database, Rows("running").only(theirs, replica=replica), time, first_slot_ns)
    return {
        "running": running,
        "requests": b"".join(_lines(database, each, _unread(first_slot_ns)) for each in finished),
    }


def on_prefill_legs(database: Database, replica: str, time: TimeRange) -> bytes:
    """The verdicts on the prefill legs of the replica's calls that ended then."""
    calls = read.chosen("requests", time).of_replica(replica).only("prefill_row_ns IS NOT NULL")
    turns = at_ends(calls.column(database, "prefill_row_ns"))
    return b"".join(_lines(database, Rows("leg_verdicts", ends)) for ends in turns)


def learned(database: Database, replica: str, version: int, first_slot_ns: int, last_slot_ns: int) -> list[Learned]:
    """What the slots before these left for them, and what these left when they were last judged. Oldest first."""
    own = Rows("learned", f"version = {version:d}").of_replica(replica)
    before = own.only(f"slot_ns < {first_slot_ns:d}")
    lately = before.only(f"has_steps AND slot_ns >= {first_slot_ns - HISTORY_NS:d}")
    with_steps = lately.sql("slot_ns", f"ORDER BY slot_ns DESC LIMIT {HISTORY_SLOTS}")
    last = before.sql("max(slot_ns)")  # However long ago, since it holds each scheduler's pace.
    chosen = f"slot_ns IN (({with_steps}) UNION ALL ({last})) OR slot_ns BETWEEN {first_slot_ns:d} AND {last_slot_ns:d}"
    return [Learned(*row) for row in own.only(chosen).query(database, ", ".join(Learned._fields), "ORDER BY slot_ns")]


def keep_learned(database: Database, replica: str, version: int, rows: Sequence[Learned]) -> None:
    """One with an empty payload is withdrawn."""
    if rows:
        same = {"replica": replica, "version": version, "revision": database.next_revision()}
        table = pa.Table.from_pylist([{**row._asdict(), **same, "deleted": not row.payload} for row in rows])
        database.insert("learned", table)


def _tables(database: Database, legs: Rows, time: TimeRange) -> list[str]:
    """Those with finished requests. A look for legs costs far less than a query for their rows."""
    near = legs.in_table("legs_rows").only(within("legs", time.widened(0, LATER_NS)))
    return ["requests", *["legs"] * len(near.query(database, "1", "LIMIT 1"))]


def _history_from_ns(database: Database, table: str, replica: str, below_ns: int) -> int:
    """The last minute is tried first, since a busy replica's whole day takes long to read."""
    for reach_ns in (MINUTE, HOUR, HISTORY_NS):
        earlier = read.chosen(table, TimeRange(max(0, below_ns - reach_ns), below_ns)).of_replica(replica)
        if found := earlier.column(database, "end_ns", f"ORDER BY end_ns DESC LIMIT 1 OFFSET {HISTORY_REQUESTS}"):
            return int(found[0])
    return max(0, below_ns - HISTORY_NS)


def _finished(table: str, time: TimeRange) -> Rows:
    return read.chosen(table, time.widened(0, LATER_NS)).only(f"start_ns < {time.end_ns:d}")


def _running(database: Database, replicas: Rows, time: TimeRange, first_slot_ns: int) -> bytes:
    """Of each request that had not ended when the first slot's evidence ends, the last row that each slot can see."""
    early = TimeRange(time.start_ns, first_slot_ns + SLOT_NS + AFTER_NS)
    ended = replicas.in_table("requests").only(within("requests", early)).sql("id, ifNull(arrival_ns, start_ns)")
    rows = replicas.only(f"{within('running', time)} AND (id, start_ns) NOT IN ({ended})")
    slot = f"intDiv(greatest(end_ns - {AFTER_NS}, {first_slot_ns:d}), {SLOT_NS})"
    last_seen = f"ORDER BY end_ns DESC LIMIT 1 BY id, start_ns, replica, {slot}"
    return _lines(database, rows, _unread(first_slot_ns), last_seen)


def _unread(first_slot_ns: int) -> dict[str, str]:
    """Nearly half of a request's bytes. The diagnosis reads no labels, and the GPUs only of those that it judges."""
    return {"labels": "map()", "gpus": f"if(end_ns >= {first_slot_ns:d} AND outcome != 'running', gpus, [])"}


def _ranks_gpus(database: Database, ranks: Rows, seen: TimeRange) -> bytes:
    uuids = ranks.in_table("ranks_rows").only("gpu != ''").column(database, "DISTINCT gpu")
    readings = read.chosen("gpus", seen).only("uuid IN {uuids:Array(String)}", uuids=uuids)
    return _lines(database, readings) if uuids else b""


def _hosts_gpus(database: Database, lines: Lines, processes: list[Process], time: TimeRange) -> bytes:
    """With no steps, a reading a second of those on its host."""
    if lines["steps"] or not lines["requests"]:
        return b""
    [first] = from_lines(Request, lines["requests"].partition(b"\n")[0])
    hosts = sorted({first.replica, *(process.host for process in processes)})
    whole_seconds = time.widened(GPU_HISTORY_NS + time.start_ns % 10**9, 0)
    readings = read.chosen("gpus", whole_seconds).only("host IN {hosts:Array(String)}", hosts=hosts)
    return _lines(database, readings, clauses="ORDER BY t_ns LIMIT 1 BY uuid, intDiv(t_ns, 1000000000)")


def _lines(database: Database, rows: Rows, instead: Mapping[str, str] = {}, clauses: str = "") -> bytes:
    return database.json_lines(rows.sql(read.columns(rows.table, instead), clauses), **rows.parameters)
