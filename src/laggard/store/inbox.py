"""Keeps what waits to be joined, and finds the stored requests that it may belong to."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator

import pyarrow as pa

from laggard.records.rows import Flow, Request
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database

PAGE_ROWS = 20
MIN_RELATED = 2000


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
    """Those that share an id or a trace with one of `rows`, or a size at the same time, and a few more by chance.

    Where all calls have one id or one trace, it gives the nearest in time.
    """
    first_ns, last_ns = min(row.start_ns for row in rows), max(row.end_ns for row in rows)
    time = TimeRange(max(0, first_ns - skew_ns), last_ns + skew_ns)
    shared = (
        "CRC32(id) IN {ids:Array(UInt32)} OR CRC32(trace_id) IN {traces:Array(UInt32)} "
        "OR (request_bytes IN {sizes:Array(Int64)} AND end_ns >= {first:Int64} AND start_ns <= {last:Int64})"
    )
    nearest = "intDiv(end_ns, 1000000) NOT IN {ends_ms:Array(Int64)}, "
    nearest += "greatest({first:Int64} - end_ns, start_ns - {last:Int64})"
    return read.select(
        database,
        "requests",
        f"WHERE {read.within('requests')} AND ({shared}) ORDER BY {nearest} LIMIT {MIN_RELATED + 10 * len(rows)}",
        ids=_checksums(row.id for row in rows),
        traces=_checksums(row.trace_id for row in rows),
        sizes=sorted({row.request_bytes for row in rows if row.request_bytes}),
        ends_ms=sorted({row.end_ns // 10**6 for row in rows}),
        first=first_ns,
        last=last_ns,
        **time._asdict(),
    )


def related_flows(database: Database, flows: list[Flow]) -> list[Flow]:
    """Those of the same traces, at the same time."""
    clauses = "WHERE end_ns >= {first:Int64} AND start_ns <= {last:Int64} AND CRC32(id) IN {ids:Array(UInt32)}"
    first_ns, last_ns = min(flow.start_ns for flow in flows), max(flow.end_ns for flow in flows)
    return read.select(database, "flows", clauses, ids=_checksums(f.id for f in flows), first=first_ns, last=last_ns)


def _checksums(names: Iterable[str]) -> list[int]:
    """A server refuses a parameter of over 128 KiB, which a few hundred long ids would be."""
    return sorted({zlib.crc32(name.encode()) for name in names if name})
