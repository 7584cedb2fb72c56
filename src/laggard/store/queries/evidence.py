"""Loads what a replica's slots are judged by. Rows stay JSON lines, so that only their judge pays for objects."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from laggard.records.batches import FULL_EVERY_NS
from laggard.records.rows import OF_PROCESSES, TABLES, Process, Request
from laggard.records.slots import (
    AFTER_NS,
    GPU_HISTORY_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    HISTORY_SLOTS,
    LATER_NS,
    SLOT_NS,
)
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR, MINUTE
from laggard.runtime.codec import from_lines, to_lines
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.hosts import on_every_clock

MAX_OTHERS = 20_000

_OWN = "replica = {replica:String}"
_BEGUN = "start_ns < {until:Int64}"
# Nearly half of a request's bytes. The diagnosis reads no labels, and the GPUs only of those that it judges.
_UNREAD = {"labels": "map()", "gpus": "if(end_ns >= {first_slot:Int64} AND outcome != 'running', gpus, [])"}
# The last row of a running request that each slot can see.
_LAST_SEEN = "ORDER BY end_ns DESC LIMIT 1 BY id, start_ns, replica, "
_LAST_SEEN += f"intDiv(greatest(end_ns - {AFTER_NS}, {{first_slot:Int64}}), {SLOT_NS})"

Lines = dict[str, bytes]  # By table.


class Learned(NamedTuple):
    slot_ns: int
    has_steps: bool
    payload: str


def evidence(database: Database, replica: str, time: TimeRange, first_slot_ns: int) -> tuple[Lines, TimeRange]:
    """All that the slots from `first_slot_ns` on may need, and `time` as the clocks of all its hosts cover it."""
    values = {"replica": replica, "until": time.end_ns, "first_slot": first_slot_ns}

    def rows(table: str, span: TimeRange, more: str = "") -> bytes:
        return _lines(database, table, span, f"AND {_OWN} {more}", **values)

    from_a_full_step = time.widened(FULL_EVERY_NS, 0)
    earlier = TimeRange(max(0, time.start_ns - HISTORY_NS), time.start_ns)
    clauses = f"WHERE {read.within('processes')} AND {_OWN}"
    processes = read.select(database, "processes", clauses, replica=replica, **read.padded(time)._asdict())
    seen = on_every_clock(database, processes, from_a_full_step)  # Ranks may be on other hosts.
    lines = {
        # First, since a request that ends between the two would otherwise be in neither.
        "running": rows("running", time, f"AND {_unfinished(_OWN)} {_LAST_SEEN}"),
        "requests": rows("requests", earlier, f"AND end_ns >= {_history_from_ns(database, replica, earlier)}")
        + rows("requests", _later(time), f"AND {_BEGUN}"),
        "processes": to_lines(processes),
        "steps": rows("steps", from_a_full_step),
        **{table: rows(table, seen) for table in OF_PROCESSES},
        "gauges": _lines(database, "gauges", time, ""),
    }
    lines["gpus"] = _ranks_gpus(database, replica, seen) + _hosts_gpus(database, lines, processes, time)
    return lines, seen


def others(database: Database, replica: str, time: TimeRange, first_slot_ns: int) -> Lines:
    """The other replicas' requests of that time, finished or still running, unless they are too many."""
    values, chosen = {"replica": replica, "until": time.end_ns, "first_slot": first_slot_ns}, f"NOT {_OWN}"
    some = f"SELECT 1 FROM requests WHERE {read.within('requests')} AND {chosen} AND {_BEGUN} LIMIT {MAX_OTHERS}"
    if database.rows(f"SELECT count() FROM ({some})", **values, **_later(time)._asdict())[0][0] >= MAX_OTHERS:
        return {}  # A part of a peer's load would make it look idle.
    return {
        "running": _lines(database, "running", time, f"AND {chosen} AND {_unfinished(chosen)} {_LAST_SEEN}", **values),
        "requests": _lines(database, "requests", _later(time), f"AND {chosen} AND {_BEGUN}", **values),
    }


def learned(database: Database, replica: str, version: int, first_slot_ns: int, last_slot_ns: int) -> list[Learned]:
    """What the slots before these left for them, and what these left when they were last judged. Oldest first."""
    own = f"{_OWN} AND version = {version:d}"
    before = f"{own} AND slot_ns < {first_slot_ns:d} AND slot_ns >= {first_slot_ns - HISTORY_NS:d}"
    slots = (
        f"(SELECT slot_ns FROM learned WHERE {before} AND has_steps ORDER BY slot_ns DESC LIMIT {HISTORY_SLOTS}) "
        f"UNION ALL (SELECT max(slot_ns) FROM learned WHERE {before} AND slot_ns >= {first_slot_ns - HOUR:d})"
    )
    chosen = f"(slot_ns IN ({slots}) OR slot_ns BETWEEN {first_slot_ns:d} AND {last_slot_ns:d})"
    sql = f"SELECT slot_ns, has_steps, payload FROM learned WHERE {own} AND {chosen} ORDER BY slot_ns"
    return [Learned(*row) for row in database.rows(sql, replica=replica)]


def keep_learned(database: Database, replica: str, version: int, rows: Sequence[Learned]) -> None:
    """One with an empty payload is withdrawn."""
    if rows:
        same = {"replica": replica, "version": version, "revision": database.next_revision()}
        table = pa.Table.from_pylist([{**row._asdict(), **same, "deleted": not row.payload} for row in rows])
        database.insert("learned", table)


def _history_from_ns(database: Database, replica: str, earlier: TimeRange) -> int:
    """The last minute is tried first, since a busy replica's whole day takes long to read."""
    sql = f"SELECT end_ns FROM requests WHERE {read.within('requests')} AND {_OWN} ORDER BY end_ns DESC"
    for reach_ns in (MINUTE, HOUR, HISTORY_NS):
        span = earlier._replace(start_ns=max(earlier.start_ns, earlier.end_ns - reach_ns))
        if found := database.rows(f"{sql} LIMIT 1 OFFSET {HISTORY_REQUESTS}", replica=replica, **span._asdict()):
            return int(found[0][0])
    return 0


def _unfinished(chosen: str) -> str:
    """For a running request: it had not ended when the evidence of the first slot ends."""
    ended = f"end_ns >= {{start_ns:Int64}} AND end_ns - {SLOT_NS + AFTER_NS} < {{first_slot:Int64}}"
    return f"(id, start_ns) NOT IN (SELECT id, ifNull(arrival_ns, start_ns) FROM requests WHERE {ended} AND {chosen})"


def _ranks_gpus(database: Database, replica: str, seen: TimeRange) -> bytes:
    sql = f"SELECT DISTINCT gpu FROM ranks_rows WHERE {read.within('ranks')} AND {_OWN} AND gpu != ''"
    uuids = [uuid for (uuid,) in database.rows(sql, replica=replica, **seen._asdict())]
    return _lines(database, "gpus", seen, "AND uuid IN {uuids:Array(String)}", uuids=uuids) if uuids else b""


def _hosts_gpus(database: Database, lines: Lines, processes: list[Process], time: TimeRange) -> bytes:
    """With no steps, a reading a second of those on its host."""
    if lines["steps"] or not lines["requests"]:
        return b""
    [first] = from_lines(Request, lines["requests"].partition(b"\n")[0])
    hosts = sorted({first.replica, *(process.host for process in processes)})
    whole_seconds = time.widened(GPU_HISTORY_NS + time.start_ns % 10**9, 0)
    clauses = "AND host IN {hosts:Array(String)} ORDER BY t_ns LIMIT 1 BY uuid, intDiv(t_ns, 1000000000)"
    return _lines(database, "gpus", whole_seconds, clauses, hosts=hosts)


def _lines(database: Database, table: str, span: TimeRange, clauses: str, **values: object) -> bytes:
    columns = read.columns(table, _UNREAD if TABLES[table].row is Request else {})
    sql = f"SELECT {columns} FROM {table} WHERE {read.within(table)} {clauses}"
    return database.json_lines(sql, **values, **span._asdict())


def _later(time: TimeRange) -> TimeRange:
    return time.widened(0, LATER_NS)
