"""Keeps spans as they came, so that a trace can be read again when more of it comes."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from laggard.records.calls import checksum
from laggard.records.rows import Flow
from laggard.records.summary import TimeRange
from laggard.store import inbox, read
from laggard.store.database import Database

MAX_TRACE_SPANS = 10_000


class StoredSpan(NamedTuple):
    end_ns: int
    trace_id: str
    span_id: str
    payload: str
    stored_s: int = 0


def keep(database: Database, spans: Sequence[StoredSpan]) -> None:
    columns = {name: [getattr(span, name) for span in spans] for name in ("end_ns", "trace_id", "span_id", "payload")}
    database.insert("spans", pa.table(columns | {"trace_hash": [checksum(span.trace_id) for span in spans]}))


def traces_in(database: Database, condition: str) -> dict[str, TimeRange]:
    """With the first and the last end of their spans among these."""
    sql = f"SELECT trace_id, min(end_ns), max(end_ns) FROM spans_rows WHERE {condition} GROUP BY trace_id"
    return {trace_id: TimeRange(first_ns, last_ns) for trace_id, first_ns, last_ns in database.rows(sql)}


def of_traces(
    database: Database, trace_ids: Sequence[str], time: TimeRange
) -> tuple[list[StoredSpan], list[inbox.Kept], list[Flow]]:
    """Their spans, and the views and flows that were read from those. Of a huge trace, the spans nearest to `time`."""
    reach_ns = inbox.reach_ns(database, "spans_rows", time)
    near, hashes = time.widened(reach_ns, reach_ns)._asdict(), sorted(set(map(checksum, trace_ids)))
    within = "end_ns BETWEEN {start_ns:Int64} AND {end_ns:Int64}"
    chosen = f"{within} AND trace_hash IN {{hashes:Array(UInt32)}}"
    nearest = f"ORDER BY greatest({time.start_ns:d} - end_ns, end_ns - {time.end_ns:d}, 0), stored DESC"
    spans = database.rows(
        f"SELECT end_ns, trace_id, span_id, payload, toInt64(stored) FROM spans_rows WHERE {chosen} "
        f"{nearest} LIMIT {MAX_TRACE_SPANS} BY trace_hash",
        hashes=hashes,
        **near,
    )
    sql = f"SELECT end_ns FROM inbox_rows WHERE {chosen} {nearest} LIMIT {MAX_TRACE_SPANS} BY trace_hash"
    views = inbox.kept_at(database, (end_ns for (end_ns,) in database.rows(sql, hashes=hashes, **near)))
    ends = f"SELECT end_ns FROM flows_rows WHERE {within} AND id IN {{ids:Array(String)}}"
    clauses = f"WHERE end_ns IN ({ends}) AND id IN {{ids:Array(String)}}"
    flows = read.select(database, "flows", clauses, ids=list(trace_ids), **near)
    return [StoredSpan(*row) for row in spans], views, flows
