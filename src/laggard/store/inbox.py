"""Keeps each source's own view of a call, and finds the views and requests that may be of the same call.

Spans are kept as they came, so that a trace can be read again when more of it comes.
"""

import hashlib
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import msgspec
import pyarrow as pa

from laggard.records.ids import MADE_UP_ID, checksum, has_real_id, shared_id
from laggard.records.rows import PROXY, Flow, Request, Trace
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, HOUR, MINUTE, PROCESS_SILENT, SECOND
from laggard.store import read
from laggard.store.conditions import at_ends, ended_between
from laggard.store.database import Database
from laggard.store.read import Rows

# How far from a row its id and its trace are looked for: the widest of these that holds few enough rows.
REACHES_NS = (2 * DAY, 2 * HOUR, 10 * MINUTE)
MAX_SCANNED = 1_000_000
MIN_RELATED = 500  # Where all calls have one id or one trace, only the nearest in time are read.
_LOOKED_UP_BY = "id, start_ns, end_ns, sources, clock, trace_id, span_ids, request_bytes, output_tokens, leg_key"


class View(NamedTuple):
    request: Request
    trace: Trace | None = None
    imported: bool = False

    @property
    def key(self) -> tuple[int, int]:
        row = self.request
        named = repr((row.sources, row.replica, row.id, row.start_ns, row.trace_id, row.span_ids))
        return row.end_ns, int.from_bytes(hashlib.blake2b(named.encode(), digest_size=8).digest())


class Kept(NamedTuple):
    view: View
    stored_s: int
    is_withdrawn: bool


class Stored(NamedTuple):
    """A row of `requests`. Unless it is `joined`, it is its sender's own view."""

    request: Request
    joined: bool
    parts: list[int]
    imported: bool

    @property
    def key(self) -> tuple[int, str, str, bool]:
        return self.request.end_ns, self.request.id, self.request.replica, self.joined


_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(View).decode


def keep(database: Database, views: Sequence[View], revision: int = 0, withdrawn: Sequence[View] = ()) -> None:
    if not (everything := [*views, *withdrawn]):
        return
    rows = [view.request for view in everything]
    columns = {
        "end_ns": [row.end_ns for row in rows],
        "start_ns": [row.start_ns for row in rows],
        "identity": pa.array([view.key[1] for view in everything], pa.uint64()),
        "id_hash": [checksum(shared_id(row)) for row in rows],
        "trace_hash": [checksum(row.trace_id) for row in rows],
        "leg_hash": [checksum(row.leg_key) for row in rows],
        "request_bytes": pa.array([row.request_bytes for row in rows], pa.int64()),
        "has_real_id": list(map(has_real_id, rows)),
        "payload": [_encode(view).decode() for view in everything],
        "revision": [revision] * len(rows),
        "deleted": [False] * len(views) + [True] * len(withdrawn),
    }
    database.insert("inbox", pa.table(columns))


def _stored_at(database: Database, ends_ns: Iterable[int]) -> list[Stored]:
    sql = f"SELECT {read.columns('requests')}, joined, parts, imported FROM requests WHERE nth = 0"
    lines = (line for ends in at_ends(ends_ns) for line in database.json_lines(f"{sql} AND {ends}").splitlines())
    return [Stored(Request(*row[:-3]), *row[-3:]) for row in map(msgspec.json.decode, lines)]


def sent_views(database: Database, condition: str) -> list[Request]:
    sql = f"SELECT payload FROM inbox_rows WHERE revision = 0 AND {condition}"
    return [_decode(payload).request for (payload,) in database.rows(sql)]


def sent_requests(database: Database, condition: str) -> list[Request]:
    """With only the fields that they are looked up by."""
    return Rows("requests_rows", f"revision = 0 AND {condition}").partial_requests(database, _LOOKED_UP_BY)


def related(database: Database, rows: Sequence[Request], known: Container[object]) -> tuple[list[Kept], list[Stored]]:
    """Those that share an id, a trace or a leg's key with one of `rows`, or a size at the same time, and a few more.

    It includes the requests that these rows are parts of. Ids and traces that are `known` are not looked for again.
    """
    time = TimeRange(min(row.start_ns for row in rows), max(row.end_ns for row in rows))
    sized = [row for row in rows if row.request_bytes]
    from_tools = [row for row in rows if row.sources == ["client"] and row.clock == "epoch"]
    parameters = {
        "ids": sorted({checksum(name) for name in map(shared_id, rows) if name not in known}),
        "traces": sorted({checksum(row.trace_id) for row in rows if row.trace_id and row.trace_id not in known}),
        "legs": sorted({checksum(row.leg_key) for row in rows if row.leg_key and ("leg", row.leg_key) not in known}),
        "sizes": sorted({row.request_bytes or 0 for row in sized}),
        "unnamed_sizes": sorted({row.request_bytes or 0 for row in sized if not has_real_id(row)}),
        "outputs": sorted({row.output_tokens or 0 for row in from_tools}),
        "ends": sorted({row.end_ns for row in rows}),
        "made_up": f"^(?:{MADE_UP_ID.pattern})$",
    }
    during = f"end_ns BETWEEN {time.start_ns:d} AND {time.end_ns + HOUR:d} AND start_ns <= {time.end_ns:d}"
    distance = f"greatest({time.start_ns:d} - end_ns, start_ns - {time.end_ns:d}, 0)"
    own = "end_ns IN {ends:Array(Int64)}"

    def ends_in(table: str, trace_hash: str, is_unnamed: str, *more: str) -> list[int]:
        """The narrow columns are read first, and the rows only where those match."""
        named = "id_hash IN {ids:Array(UInt32)}"
        named += f" OR {trace_hash} IN {{traces:Array(UInt32)}}" if parameters["traces"] else ""
        named += " OR leg_hash IN {legs:Array(UInt32)}" if parameters["legs"] and table == "inbox_rows" else ""
        alike = [
            "request_bytes IN {unnamed_sizes:Array(Int64)}",
            f"request_bytes IN {{sizes:Array(Int64)}} AND {is_unnamed}",
            *more,
        ]
        chosen = [f"{during} AND ({' OR '.join(alike)})"]
        if parameters["ids"] or parameters["traces"] or parameters["legs"]:
            chosen.append(f"{reach(database, table, time)} AND ({named})")
        nearest = f"ORDER BY NOT {own}, {distance}, end_ns DESC LIMIT {MIN_RELATED + 10 * len(rows)}"
        sql = " UNION ALL ".join(f"(SELECT end_ns FROM {table} WHERE {each} {nearest})" for each in chosen)
        return [end_ns for (end_ns,) in database.rows(sql, **parameters)]

    views = ends_in("inbox_rows", "trace_hash", "NOT has_real_id")
    requests = ends_in(
        "requests_rows",
        "CRC32(trace_id)",
        "(match(id, {made_up:String}) OR has(span_ids, id))",
        "arrayExists(part -> part IN {ends:Array(Int64)}, parts)",
        "output_tokens IN {outputs:Array(Int64)}",
        "sources = ['client'] AND clock = 'epoch'" if not from_tools else "0",
    )
    return kept_at(database, views), _stored_at(database, requests)


def kept_at(database: Database, ends_ns: Iterable[int]) -> list[Kept]:
    """With those that were withdrawn."""
    sql = "SELECT payload, toInt64(stored), deleted FROM inbox_rows FINAL"
    rows = (row for ends in at_ends(ends_ns) for row in database.rows(f"{sql} WHERE {ends}"))
    return [Kept(_decode(payload), *rest) for payload, *rest in rows]


def legs_at(database: Database, ends_ns: Iterable[int]) -> list[Request]:
    return [leg for ends in at_ends(ends_ns) for leg in Rows("legs", ends).records(database)]


def running_legs(database: Database) -> set[str]:
    """The keys of the decode legs that agents have listed lately."""
    lately = f"stored > now() - {PROCESS_SILENT // SECOND} AND leg = 'decode' AND leg_key != '' AND NOT imported"
    return set(Rows("running_rows", lately).column(database, "DISTINCT leg_key"))


def traces_of(database: Database, requests: Sequence[Stored]) -> dict[tuple[int, str, str, bool], Trace]:
    sql, turns = f"SELECT joined, {read.columns('traces')} FROM traces", at_ends(each.key[0] for each in requests)
    found = ((joined, Trace(*row)) for ends in turns for joined, *row in database.rows(f"{sql} WHERE {ends}"))
    return {(trace.end_ns, trace.id, trace.replica, joined): trace for joined, trace in found}


def reach(database: Database, table: str, time: TimeRange) -> str:
    """A condition for the rows around that time among which an id or a trace is looked for."""
    *wider, narrowest = (ended_between(time.widened(ns, ns)) for ns in REACHES_NS)
    return next((near for near in wider if Rows(table, near).count(database) <= MAX_SCANNED), narrowest)


def worth_joining(database: Database) -> str | None:
    """A condition for the senders' own requests that another source may have seen too."""
    others = "SELECT 1 FROM seen WHERE key = 'source' AND value != 'recorder' AND stored > now() - 3600"
    kinds = "SELECT uniqExact(value) > 1 FROM seen WHERE key = 'source'"
    [(has_views, has_others, has_kinds)] = database.rows(
        f"SELECT (SELECT count() FROM inbox_rows) > 0, (SELECT count() FROM ({others})) > 0, ({kinds})"
    )
    return "1" if has_views or (has_others and has_kinds) else "imported" if has_kinds else None


def is_recorder_heard(database: Database) -> bool:
    lately = f"stored > now() - {PROCESS_SILENT // SECOND} AND process != '{PROXY}' AND NOT imported"
    return bool(database.rows(f"SELECT 1 FROM processes_rows WHERE {lately} LIMIT 1"))


MAX_TRACE_SPANS = 10_000


class StoredSpan(NamedTuple):
    end_ns: int
    trace_id: str
    span_id: str
    payload: str
    stored_s: int = 0


def keep_spans(database: Database, spans: Sequence[StoredSpan]) -> None:
    columns = {name: [getattr(span, name) for span in spans] for name in ("end_ns", "trace_id", "span_id", "payload")}
    database.insert("spans", pa.table(columns | {"trace_hash": [checksum(span.trace_id) for span in spans]}))


def traces_in(database: Database, condition: str) -> dict[str, TimeRange]:
    """With the first and the last end of their spans among these."""
    sql = f"SELECT trace_id, min(end_ns), max(end_ns) FROM spans_rows WHERE {condition} GROUP BY trace_id"
    return {trace_id: TimeRange(first_ns, last_ns) for trace_id, first_ns, last_ns in database.rows(sql)}


def of_traces(
    database: Database, trace_ids: Sequence[str], time: TimeRange
) -> tuple[list[StoredSpan], list[Kept], list[Flow]]:
    """Their spans, and the views and flows that were read from those. Of a huge trace, the spans nearest to `time`."""
    near, hashes = reach(database, "spans_rows", time), sorted(set(map(checksum, trace_ids)))
    traced = Rows("spans_rows", near).only("trace_hash IN {hashes:Array(UInt32)}", hashes=hashes)
    distance = f"greatest({time.start_ns:d} - end_ns, end_ns - {time.end_ns:d}, 0)"
    nearest = f"ORDER BY {distance}, stored DESC LIMIT {MAX_TRACE_SPANS} BY trace_hash"
    spans = traced.query(database, "end_ns, trace_id, span_id, payload, toInt64(stored)", nearest)
    views = kept_at(database, traced.in_table("inbox_rows").column(database, "end_ns", nearest))
    named = Rows("flows").only("id IN {ids:Array(String)}", ids=list(trace_ids))
    flows = named.only(f"end_ns IN ({named.in_table('flows_rows').only(near).sql('end_ns')})").records(database)
    return [StoredSpan(*row) for row in spans], views, flows
