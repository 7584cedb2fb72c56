"""Loads what a replica's requests are judged by. Rows stay JSON lines, so that only their judge pays for objects."""

from laggard.codec import from_lines, to_lines
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.rows import TABLES, Process, Request
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database
from laggard.store.hosts import on_every_clock

HISTORY_ROWS, HISTORY_NS = 300, 86_400 * 10**9  # Earlier requests, which show what is usual.
GPU_HISTORY_NS = 600 * 10**9
MAX_OTHERS = 20_000
_OWN = "replica = {replica:String}"
_BEGUN = "start_ns < {until:Int64}"
_UNFINISHED = f"(id, start_ns) NOT IN (SELECT id, start_ns FROM requests WHERE {read.within('requests')} AND {_OWN})"
_LAST_SEEN = "ORDER BY end_ns DESC LIMIT 1 BY id, start_ns"
# Nearly half of a request's bytes. The diagnosis reads no labels, and the GPUs only of those that it judges.
_UNREAD = {"labels": "map()", "gpus": "if(end_ns >= {judged_ns:Int64} AND outcome != 'running', gpus, [])"}

Lines = dict[str, bytes]  # By table.


def evidence(database: Database, replica: str, time: TimeRange, judged_ns: int) -> Lines:
    """For the requests that ended from `judged_ns` on."""

    def rows(table: str, span: TimeRange, more: str = "") -> bytes:
        clauses = f"AND {_OWN} {more or f'ORDER BY {TABLES[table].time}'}"
        return _lines(database, table, span, clauses, replica=replica, until=time.end_ns, judged_ns=judged_ns)

    from_a_full_step = time._replace(start_ns=max(0, time.start_ns - FULL_EVERY_NS))
    earlier = TimeRange(max(0, time.start_ns - HISTORY_NS), time.start_ns)
    described = "ORDER BY t_ns DESC LIMIT 1 BY process, pid"
    clauses = f"WHERE {read.within('processes')} AND {_OWN} {described}"
    processes = read.select(database, "processes", clauses, replica=replica, **read.padded(time)._asdict())[::-1]
    seen = on_every_clock(database, processes, from_a_full_step)  # Ranks may be on other hosts.
    lines = {
        # First, since a request that ends between the two would otherwise be in neither.
        "running": rows("running", _later(time), f"AND {_BEGUN} AND {_UNFINISHED} {_LAST_SEEN}"),
        "requests": _reversed(rows("requests", earlier, f"ORDER BY end_ns DESC LIMIT {HISTORY_ROWS}"))
        + rows("requests", _later(time), f"AND {_BEGUN} ORDER BY end_ns"),
        "processes": to_lines(processes),
        "steps": rows("steps", from_a_full_step),
        **{table: rows(table, seen) for table in ("ranks", "pauses", "host")},
        "gauges": _lines(database, "gauges", time, "ORDER BY t_ns"),
    }
    time = time if seen == from_a_full_step else seen
    return lines | {"gpus": _ranks_gpus(database, replica, seen, time) or _hosts_gpus(database, lines, processes, time)}


def others(database: Database, replica: str, time: TimeRange) -> Lines:
    """The other replicas' requests of that time, finished or still running, unless they are too many."""
    chosen, values = (
        f"AND NOT {_OWN} AND {_BEGUN}",
        {"replica": replica, "until": time.end_ns, "judged_ns": TimeRange().end_ns},
    )
    some = f"SELECT DISTINCT replica, id FROM requests WHERE {read.within('requests')} {chosen} LIMIT {MAX_OTHERS}"
    if database.rows(f"SELECT count() FROM ({some})", **values, **_later(time)._asdict())[0][0] >= MAX_OTHERS:
        return {}
    clauses = f"{chosen} {_LAST_SEEN} LIMIT {MAX_OTHERS}"
    return {table: _lines(database, table, _later(time), clauses, **values) for table in ("running", "requests")}


def _ranks_gpus(database: Database, replica: str, seen: TimeRange, time: TimeRange) -> bytes:
    sql = f"SELECT DISTINCT gpu FROM ranks WHERE {read.within('ranks')} AND {_OWN} AND gpu != ''"
    uuids = [uuid for (uuid,) in database.rows(sql, replica=replica, **seen._asdict())]
    clauses = "AND uuid IN {uuids:Array(String)} ORDER BY t_ns"
    return _lines(database, "gpus", time, clauses, uuids=uuids) if uuids else b""


def _hosts_gpus(database: Database, lines: Lines, processes: list[Process], time: TimeRange) -> bytes:
    """With no steps, a reading a second of those on its host, back to the first of its requests."""
    if lines["steps"] or not lines["requests"]:
        return b""
    [first] = from_lines(Request, lines["requests"].partition(b"\n")[0])
    hosts = sorted({first.replica, *(process.host for process in processes)})
    time = time._replace(start_ns=max(time.start_ns - GPU_HISTORY_NS, min(time.start_ns, first.start_ns)))
    clauses = "AND host IN {hosts:Array(String)} ORDER BY t_ns LIMIT 1 BY uuid, intDiv(t_ns, 1000000000)"
    return _lines(database, "gpus", time, clauses, hosts=hosts)


def _lines(database: Database, table: str, span: TimeRange, clauses: str, **values: object) -> bytes:
    columns = read.columns(table, _UNREAD if TABLES[table].row is Request else {})
    sql = f"SELECT {columns} FROM {table} WHERE {read.within(table)} {clauses}"
    return database.json_lines(sql, **values, **span._asdict())


def _later(time: TimeRange) -> TimeRange:
    return time.widened(0, read.LATER_NS)


def _reversed(lines: bytes) -> bytes:
    return b"".join(lines.splitlines(keepends=True)[::-1])
