"""Keeps spans as they came, so that a trace can be read again when more of it comes."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from laggard.records.calls import checksum
from laggard.records.rows import Flow
from laggard.records.summary import TimeRange
from laggard.store import inbox
from laggard.store.database import Database
from laggard.store.read import Rows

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
    near, hashes = inbox.reach(database, "spans_rows", time), sorted(set(map(checksum, trace_ids)))
    traced = Rows("spans_rows", near).only("trace_hash IN {hashes:Array(UInt32)}", hashes=hashes)
    distance = f"greatest({time.start_ns:d} - end_ns, end_ns - {time.end_ns:d}, 0)"
    nearest = f"ORDER BY {distance}, stored DESC LIMIT {MAX_TRACE_SPANS} BY trace_hash"
    spans = traced.query(database, "end_ns, trace_id, span_id, payload, toInt64(stored)", nearest)
    views = inbox.kept_at(database, traced.in_table("inbox_rows").column(database, "end_ns", nearest))
    named = Rows("flows").only("id IN {ids:Array(String)}", ids=list(trace_ids))
    flows = named.only(f"end_ns IN ({named.in_table('flows_rows').only(near).sql('end_ns')})").records(database)
    return [StoredSpan(*row) for row in spans], views, flows
