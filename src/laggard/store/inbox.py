"""Keeps what waits to be joined, and finds the stored requests that it may belong to."""

import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from laggard.records.rows import PROXY, Flow, Request, Source
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database

PAGE_ROWS = 20
MIN_RELATED = 2000
_KEY = "cityHash64(batch, received_ns)"


class Listed(NamedTuple):
    key: int
    stored_s: int
    received_ns: int


def keep(database: Database, batch: str, sources: Sequence[str], payload: bytes) -> None:
    """The same `batch` again adds nothing."""
    columns = {"received_ns": [time.time_ns()], "payload": [payload.decode()], "batch": [batch]}
    database.insert("inbox", pa.table(columns | {"sources": pa.array([sources], pa.list_(pa.string()))}), batch)


def has(database: Database, batch: str) -> bool:
    return bool(database.rows("SELECT 1 FROM inbox WHERE batch = {batch:String} LIMIT 1", batch=batch))


def heard(database: Database, within_ns: Mapping[Source, int]) -> list[tuple[Source, int]]:
    """How many seconds ago each source last told of itself or of a request."""
    sql = (
        "SELECT source, toInt64(greatest(0, now() - max(stored))) FROM ("
        "SELECT toString(arrayJoin(sources)) AS source, stored FROM inbox WHERE stored > now() - {spans_s:UInt32} "
        "UNION ALL SELECT if(process = {proxy:String}, 'proxy', 'recorder'), stored FROM processes "
        "WHERE stored > now() - {own_s:UInt32}) WHERE source IN ('spans', 'proxy', 'recorder') GROUP BY source"
    )
    return database.rows(sql, spans_s=within_ns["spans"] // 10**9, own_s=within_ns["proxy"] // 10**9, proxy=PROXY)


def old_entries_from_ns(database: Database) -> int:
    """Before schema 5 entries had no name, and each said how far the earlier ones were joined."""
    return int(database.rows("SELECT argMax(settled_ns, received_ns) FROM inbox WHERE batch = ''")[0][0])


def listed(database: Database, stored_from_s: int, old_from_ns: int, limit: int) -> list[Listed]:
    sql = (
        f"SELECT {_KEY}, toInt64(stored), received_ns FROM inbox WHERE stored >= toDateTime({{from_s:Int64}}) "
        f"AND (batch != '' OR received_ns >= {{old_ns:Int64}}) ORDER BY stored, received_ns LIMIT {limit}"
    )
    return [Listed(*row) for row in database.rows(sql, from_s=stored_from_s, old_ns=old_from_ns)]


def payloads(database: Database, entries: list[Listed]) -> Iterator[tuple[Listed, bytes]]:
    sql = f"SELECT {_KEY}, payload FROM inbox WHERE received_ns IN {{times:Array(Int64)}}"
    for first in range(0, len(entries), PAGE_ROWS):
        page = entries[first : first + PAGE_ROWS]
        found = dict(database.rows(sql, times=[each.received_ns for each in page]))
        yield from ((each, found[each.key].encode()) for each in page if each.key in found)


def related(database: Database, rows: list[Request], skew_ns: int) -> list[Request]:
    """Those that share an id or a trace with one of `rows`, or a size at the same time, and a few more by chance.

    Where all calls have one id or one trace, it gives the nearest in time.
    """
    first_ns, last_ns = min(row.start_ns for row in rows), max(row.end_ns for row in rows)
    time = TimeRange(first_ns, last_ns).widened(skew_ns, skew_ns)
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
