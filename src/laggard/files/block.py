"""Brings together the rows of one call, wherever they lie in their files, and hands them on in blocks."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from laggard.files.file import File, Row
from laggard.records.rows import TABLES, Records, Request, Trace
from laggard.runtime.temporary import temporary_database
from laggard.sources.join.match import join
from laggard.sources.join.merge import Seen
from laggard.sources.spans import Span
from laggard.sources.traces import read_trace

CHUNKS_PER_ROW = 25  # About as much memory as one row.


class Block:
    def __init__(self, records: Records, must_join: bool) -> None:
        self.records, self.size = records, 0
        self._must_join = must_join
        self._traces: dict[str, tuple[File, dict[str, Span]]] = {}  # Each one's first file, and its spans by id.

    def add(self, row: Row, file: File) -> None:
        self.size += len(row.chunk_ns) // CHUNKS_PER_ROW if isinstance(row, Trace) else 1
        if isinstance(row, Request):
            (self.records.running if row.outcome == "running" else self.records.requests).append(row)
        elif isinstance(row, Trace):
            self.records.traces.append(row)
        elif isinstance(row, Span):
            _, spans = self._traces.setdefault(row.trace_id, (file, {}))
            spans[row.span_id] = row

    def settle(self, spare: int = 0) -> "Block":
        """Makes requests of the spans, and joins.

        With `spare`, more is to come. The last trace may go on, and that many of the newest requests from spans may
        have their other side in a later trace, so these start the next block.
        """
        following = Block(Records(), self._must_join)
        if spare and len(self._traces) > 1:
            _, (file, spans) = self._traces.popitem()
            for span in spans.values():
                following.add(span, file)
        for trace_id, (file, spans) in self._traces.items():
            for name, rows in read_trace(list(spans.values()), file.options.flow).tables():
                getattr(self.records, name).extend(row for row in rows if file.is_sound(row, f"trace {trace_id[:32]}"))
        if self._traces or self._must_join:
            self._join()
        if self._traces and spare:
            self._hand_on(min(spare, len(self.records.requests) // 2), following)
        self._traces.clear()
        return following

    def in_order(self) -> Records:
        for name, rows in self.records.tables():
            # The same order, several times as fast, for the one table that is long.
            rows.sort(key=attrgetter("end_ns", "id") if name == "requests" else TABLES[name].identity)
        return self.records

    def _hand_on(self, count: int, following: "Block") -> None:
        own, ahead = self.in_order(), following.records
        staying = len(own.requests) - count
        own.requests, ahead.requests = own.requests[:staying], own.requests[staying:]
        moved = {(request.end_ns, request.id) for request in ahead.requests}
        ahead.traces = [trace for trace in own.traces if (trace.end_ns, trace.id) in moved]
        own.traces = [trace for trace in own.traces if (trace.end_ns, trace.id) not in moved]
        following.size += count

    def _join(self) -> None:
        traces = {(trace.end_ns, trace.id): trace for trace in self.records.traces}
        joined = join(Seen(request, traces.get((request.end_ns, request.id))) for request in self.records.requests)
        self.records.requests = [seen.request for seen in joined]
        self.records.traces = [seen.trace for seen in joined if seen.trace]


_TABLES = """
CREATE TABLE requests (end_ns, name, file, PRIMARY KEY (end_ns, name)) WITHOUT ROWID;
CREATE TABLE spans (trace, start_ns, file, span);
"""
_BY_TRACE = "SELECT file, span FROM spans ORDER BY min(start_ns) OVER (PARTITION BY trace), trace, rowid"


def gathered(rows: Iterable[tuple[File, Row]], files: Sequence[File]) -> Iterator[tuple[File, Row]]:
    """Without the requests that an earlier file had. Spans come last, a trace at a time and the oldest trace first."""
    numbers = {file: number for number, file in enumerate(files)}
    with temporary_database() as database:
        database.executescript(_TABLES)
        for file, row in rows:
            if isinstance(row, Span):
                # An unsigned time may be too large for SQLite's integers.
                values = row.trace_id, float(row.start_ns), numbers[file], pickle.dumps(row)
                database.execute("INSERT INTO spans VALUES (?, ?, ?, ?)", values)
            elif isinstance(row, Request) and len(files) > 1 and _is_repeat(database, row, numbers[file]):
                file.skip(f"request {row.id[:60]}", "another file has the same request")
            else:
                yield file, row
        for number, span in database.execute(_BY_TRACE):
            yield files[number], pickle.loads(span)


def _is_repeat(database: sqlite3.Connection, row: Request, file: int) -> bool:
    """Two exports of one log may overlap."""
    key = row.end_ns, ascii((row.id, row.start_ns, row.sources))
    if database.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?)", (*key, file)).rowcount:
        return False
    [(first,)] = database.execute("SELECT file FROM requests WHERE end_ns = ? AND name = ?", key)
    return bool(first != file)
