"""Finds the requests that await a verdict, loads their evidence, and reads verdicts back."""

from typing import Any

from laggard.records.batches import FULL_EVERY_NS
from laggard.records.rows import TABLES, GpuSample, Records, Request, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database
from laggard.store.hosts import on_every_clock

HISTORY_ROWS, HISTORY_NS = 300, 86_400 * 10**9  # Earlier requests, which show what is usual.
GPU_HISTORY_NS = 600 * 10**9
MAX_OTHERS = 20_000


def now_s(database: Database) -> int:
    """By the store's clock, which stamps `stored`."""
    return int(database.rows("SELECT toInt64(now())")[0][0])


def awaiting(database: Database, stored_from_s: int, limit: int) -> list[Request]:
    """The earliest first."""
    new = "stored >= toDateTime({stored:Int64}) AND e2e_ms IS NOT NULL"
    [(first_ns,)] = database.rows(f"SELECT minOrNull(end_ns) FROM requests WHERE {new}", stored=stored_from_s)
    if first_ns is None:
        return []
    judged = "SELECT end_ns, id FROM verdicts WHERE end_ns >= {first:Int64}"
    clauses = f"WHERE {new} AND (end_ns, id) NOT IN ({judged}) ORDER BY end_ns LIMIT 1 BY end_ns, id LIMIT {limit}"
    return read.select(database, "requests", clauses, stored=stored_from_s, first=first_ns)


def evidence(database: Database, replica: str, time: TimeRange) -> Records:
    def rows(table: str, span: TimeRange, more: str = "") -> list[Any]:
        order = TABLES[table].time
        clauses = f"WHERE {read.within(table)} AND replica = {{replica:String}} {more or f'ORDER BY {order}'}"
        return read.select(database, table, clauses, replica=replica, until=time.end_ns, **span._asdict())

    from_a_full_step = time._replace(start_ns=max(0, time.start_ns - FULL_EVERY_NS))
    # Who shared the engine may have ended later, or not yet.
    later = time._replace(end_ns=time.end_ns + 600 * 10**9)
    earlier = TimeRange(max(0, time.start_ns - HISTORY_NS), time.start_ns)
    overlapping = "AND start_ns < {until:Int64}"
    tables = {
        "requests": rows("requests", earlier, f"ORDER BY end_ns DESC LIMIT {HISTORY_ROWS}")[::-1]
        + rows("requests", later, f"{overlapping} ORDER BY end_ns"),
        "running": rows("running", later, f"{overlapping} ORDER BY end_ns DESC LIMIT 1 BY id, start_ns"),
        "processes": rows("processes", read.padded(time), "ORDER BY t_ns DESC LIMIT 1 BY process, pid")[::-1],
        "steps": rows("steps", from_a_full_step),
    }
    seen = on_every_clock(database, tables["processes"], from_a_full_step)  # Ranks may be on other hosts.
    records = Records(**tables, **{table: rows(table, seen) for table in ("ranks", "pauses", "host")})
    records.gpus = _gpus(database, records, time if seen == from_a_full_step else seen)
    records.gauges = read.select(database, "gauges", f"WHERE {read.within('gauges')} ORDER BY t_ns", **time._asdict())
    return records


def _gpus(database: Database, records: Records, time: TimeRange) -> list[GpuSample]:
    """Its ranks' GPUs. With no ranks, a reading a second of those on its host, back to the first of its requests."""
    clauses = f"WHERE {read.within('gpus')} AND "
    if uuids := sorted({rank.gpu for rank in records.ranks} - {""}):
        clauses += "uuid IN {uuids:Array(String)} ORDER BY t_ns"
        return read.select(database, "gpus", clauses, uuids=uuids, **time._asdict())
    if records.steps or not records.requests:
        return []
    hosts = sorted({records.requests[0].replica, *(process.host for process in records.processes)})
    time = time._replace(start_ns=max(time.start_ns - GPU_HISTORY_NS, min(time.start_ns, records.requests[0].start_ns)))
    clauses += "host IN {hosts:Array(String)} ORDER BY t_ns LIMIT 1 BY uuid, intDiv(t_ns, 1000000000)"
    return read.select(database, "gpus", clauses, hosts=hosts, **time._asdict())


def others(database: Database, replica: str, time: TimeRange) -> list[Request]:
    """The other replicas' requests of that time, finished or still running."""
    found: dict[tuple[str, str], Request] = {}
    later = time._replace(end_ns=time.end_ns + 600 * 10**9)
    for table in ("running", "requests"):
        chosen = f"{read.within(table)} AND replica != {{replica:String}} AND start_ns < {{until:Int64}}"
        clauses = f"WHERE {chosen} ORDER BY end_ns DESC LIMIT 1 BY id, start_ns LIMIT {MAX_OTHERS}"
        rows = read.select(database, table, clauses, replica=replica, until=time.end_ns, **later._asdict())
        found |= {(row.replica, row.id): row for row in rows}
    # A part of a peer's load would make it look idle.
    return list(found.values()) if len(found) < MAX_OTHERS else []


def slowest_verdicts(
    database: Database, time: TimeRange, limit: int, selection: Selection = read.EVERYTHING, condition: str = "1"
) -> list[Verdict]:
    where, parameters = read.chosen("verdicts", time, selection)
    chosen = f"{where} AND {condition} ORDER BY latency_ms DESC, id LIMIT {{limit:UInt32}}"
    clauses = f"WHERE end_ns IN (SELECT end_ns FROM verdicts WHERE {chosen}) AND {chosen}"
    return read.select(database, "verdicts", clauses, limit=limit, **parameters)
