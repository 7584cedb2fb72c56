"""Keeps what waits to be joined, and finds the stored requests that it may belong to."""

import hashlib
from collections.abc import Iterator

import pyarrow as pa

from laggard.records.rows import Request
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database

PAGE_ROWS = 20
MAX_RELATED = 50_000


def keep(database: Database, received_ns: int, settled_ns: int, payload: bytes) -> None:
    """All that was received before `settled_ns` is in its own table by now."""
    table = pa.table({"received_ns": [received_ns], "settled_ns": [settled_ns], "payload": [payload.decode()]})
    database.insert("inbox", table, hashlib.sha256(b"%d%b" % (received_ns, payload)).hexdigest())


def unsettled(database: Database) -> Iterator[tuple[int, bytes]]:
    """Oldest first. Some of it may have been stored since."""
    [(from_ns,)] = database.rows("SELECT argMax(settled_ns, received_ns) FROM inbox")
    sql = "SELECT received_ns, payload FROM inbox WHERE received_ns >= {t:Int64} ORDER BY received_ns"
    while rows := database.rows(f"{sql} LIMIT {PAGE_ROWS}", t=from_ns):
        yield from ((received_ns, payload.encode()) for received_ns, payload in rows)
        from_ns = rows[-1][0] + 1


def related(database: Database, rows: list[Request], skew_ns: int) -> list[Request]:
    """Those that share an id or a trace with one of `rows`, or a size at the same time."""
    first_ns, last_ns = min(row.start_ns for row in rows), max(row.end_ns for row in rows)
    time = TimeRange(max(0, first_ns - skew_ns), last_ns + skew_ns)
    shared = (
        "id IN {ids:Array(String)} OR trace_id IN {traces:Array(String)} "
        "OR (request_bytes IN {sizes:Array(Int64)} AND end_ns >= {first:Int64} AND start_ns <= {last:Int64})"
    )
    return read.select(
        database,
        "requests",
        f"WHERE {read.within('requests')} AND ({shared}) ORDER BY end_ns DESC LIMIT {MAX_RELATED}",
        ids=sorted({row.id for row in rows}),
        traces=sorted({row.trace_id for row in rows} - {""}),
        sizes=sorted({row.request_bytes for row in rows if row.request_bytes}),
        first=first_ns,
        last=last_ns,
        **time._asdict(),
    )
