"""Brings together the rows of one call, wherever they lie in their files, and hands them on in blocks."""

import pickle
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from laggard.files.bounds import is_sound
from laggard.files.file import File, Row
from laggard.records.rows import TABLES, GpuSample, Records, Request, Trace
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
        self._spans: defaultdict[str, dict[str, Span]] = defaultdict(dict)  # By trace, then by id.
        self._span_files: dict[str, File] = {}  # By trace.

    def add(self, row: Row, file: File) -> None:
        self.size += len(row.chunk_ns) // CHUNKS_PER_ROW if isinstance(row, Trace) else 1
        if isinstance(row, Request):
            (self.records.running if row.outcome == "running" else self.records.requests).append(row)
        elif isinstance(row, Trace):
            self.records.traces.append(row)
        elif isinstance(row, GpuSample):
            self.records.gpus.append(row)
        else:
            self._spans[row.trace_id][row.span_id] = row
            self._span_files.setdefault(row.trace_id, file)

    def settle(self, spare: int = 0) -> "Block":
        """Makes requests of the spans, and joins.

        With `spare`, more is to come. The last trace may go on, and that many of the newest requests from spans may
        have their other side in a later trace, so these start the next block.
        """
        following = Block(Records(), self._must_join)
        traces = list(self._spans.items())
        ready = len(traces) - (spare > 0 and len(traces) > 1)
        for trace_id, spans in traces[:ready]:
            self._read(trace_id, list(spans.values()))
        for trace_id, spans in traces[ready:]:
            for span in spans.values():
                following.add(span, self._span_files[trace_id])
        if traces or self._must_join:
            self._join()
        if traces and spare:
            self._hand_on(min(spare, len(self.records.requests) // 2), following)
        self._spans.clear()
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

    def _read(self, trace_id: str, spans: list[Span]) -> None:
        file = self._span_files[trace_id]
        for name, rows in read_trace(spans, file.options.flow).tables():
            getattr(self.records, name).extend(row for row in rows if is_sound(row, file, f"trace {trace_id[:32]}"))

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
