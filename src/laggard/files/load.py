"""Reads all the sources into records: in one block if they are small, otherwise in several.

The rows of one call are brought together, wherever they lie in their files.
"""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter

from laggard.diagnosis.blocks import ColumnRecords, RecordBlock
from laggard.diagnosis.columns import Columns
from laggard.errors import LaggardError
from laggard.files.file import File, Progress, Row
from laggard.files.gpus.lining_up import RequestRange, lined_up
from laggard.files.inputs import GPU_READERS, Inputs
from laggard.files.recording.index import Index
from laggard.files.recording.read import open_recordings
from laggard.files.recording.windows import RecordingWindows
from laggard.files.runs import MAX_RUNS, find_run, unknown_run
from laggard.records.answers.files import FilesRead
from laggard.records.legs import leg_name, prefill_leg_name
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, GpuSample, Records, Request, Trace, Wait
from laggard.runtime.temporary import temporary_database
from laggard.sources.join.records import join_records
from laggard.sources.spans import Span
from laggard.sources.traces import read_trace

CHUNKS_PER_ROW = 25  # About as much memory as one row.
_TABLES = """
CREATE TABLE requests (end_ns, name, file, PRIMARY KEY (end_ns, name)) WITHOUT ROWID;
CREATE TABLE spans (trace, start_ns, file, span);
"""
_BY_TRACE = "SELECT file, span FROM spans ORDER BY min(start_ns) OVER (PARTITION BY trace), trace, rowid"
BLOCK_ROWS = 50_000
MAX_JOINED_ROWS = 500_000  # Sources of different kinds are joined in memory.
OPEN_CALLS = 5000  # When a block of spans is full, this many of its newest calls may have a view still to come.
_OF_REQUESTS = ("requests", "verdicts", "running", "traces", "flows")
_OF_THE_ENGINE = tuple(name for name in TABLES if name not in (*_OF_REQUESTS, "processes"))


class Block:
    def __init__(self, records: Records, must_join: bool) -> None:
        self.records, self.size = records, 0
        self._must_join, self._columns = must_join, list[Columns[Request]]()
        self._traces: dict[str, tuple[File, dict[str, Span]]] = {}  # Each one's first file, and its spans by id.

    def add(self, row: Row, file: File) -> None:
        if isinstance(row, Columns):
            self._columns.append(row)
            return
        self.size += len(row.chunk_ns) // CHUNKS_PER_ROW if isinstance(row, Trace) else 1
        if isinstance(row, Request):
            (self.records.running if row.outcome == "running" else self.records.requests).append(row)
        elif isinstance(row, Trace):
            self.records.traces.append(row)
        elif isinstance(row, Wait):
            self.records.waits.append(row)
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
            join_records(self.records)
        if self._traces and spare:
            self._hand_on(min(spare, len(self.records.requests) // 2), following)
        self._traces.clear()
        return following

    def full_blocks(self) -> Iterator[ColumnRecords]:
        """Takes as many full blocks as it can out of the requests that came in columns."""
        *earlier, last = self._columns
        first = 0
        for stop in range(BLOCK_ROWS - sum(map(len, earlier)), len(last), BLOCK_ROWS):
            yield ColumnRecords(Columns.joined(*earlier, last[first:stop]), Records())
            earlier, first = [], stop
        self._columns = [*earlier, last[first:]]

    def rows(self) -> ColumnRecords:
        own = ColumnRecords.of(self.in_order())
        return ColumnRecords(Columns.joined(own.requests, *self._columns), own.others)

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
        held = set(map(prefill_leg_name, ahead.requests))
        ahead.legs = [leg for leg in own.legs if leg_name(leg) in held]
        following.size += count


def gathered(rows: Iterable[tuple[File, Row]], files: Sequence[File]) -> Iterator[tuple[File, Row]]:
    """Drops the requests that an earlier file had. Spans come last, a trace at a time and the oldest trace first."""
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


def blocks(inputs: Inputs, progress: Progress, to_store: bool = False) -> Iterator[RecordBlock]:
    """`to_store` adds the readings and steps that lie outside the requests' time."""
    read = _of_recordings(inputs, progress, to_store) if inputs.folders else _of_logs(inputs, to_store)
    for block in read:
        inputs.runs.pool_if_too_many(block.rows.requests)
        yield block


def _of_recordings(inputs: Inputs, progress: Progress, to_store: bool) -> Iterator[RecordBlock]:
    """Requests come last, so that a collector has their evidence when they appear."""
    with open_recordings(inputs.folders, progress) as index:
        for records in index.blocks(["requests"]):
            for request in records.requests:
                inputs.runs.meet(request)
        if inputs.request_files:
            _join_logs(index, inputs)
        stretch = RequestRange()
        for records in index.blocks(["requests"]):
            stretch.widen(Columns.of(records.requests))
            inputs.runs.place(records)
        index.add("gpus", ((row, False) for row in _gpu_samples(inputs, RequestRange() if to_store else stretch)))
        if inputs.runs.names:
            for records in index.blocks(["gpus"]):
                inputs.runs.place(records)
        windows = RecordingWindows(index, progress)
        described = index.blocks(["processes"], context=True)  # A short export may fall between two of these rows.
        for records in chain(described, index.blocks(_OF_THE_ENGINE, context=to_store), index.blocks(_OF_REQUESTS)):
            yield RecordBlock(ColumnRecords.of(records), windows.diagnose)


def _join_logs(index: Index, inputs: Inputs) -> None:
    """Rows of one call may lie anywhere in their files, so the recording's requests are joined in memory."""
    recorded = Records(requests=index.take("requests"), traces=index.take("traces"))
    unjoined = {(request.end_ns, request.id): request for request in recorded.requests}
    block = Block(recorded, must_join=True)
    for file, row in _request_rows(inputs):
        if block.size >= MAX_JOINED_ROWS:
            raise _too_many_to_join(file)
        block.add(row, file)
    block.settle()
    # A stored verdict is of the request as it was, without the other file's view.
    unchanged = {key for each in block.records.requests if unjoined.get(key := (each.end_ns, each.id)) == each}
    block.records.verdicts = [each for each in index.take("verdicts") if (each.end_ns, each.id) in unchanged]
    for name, rows in block.records.tables():
        index.add(name, ((row, False) for row in rows))


def _of_logs(inputs: Inputs, whole_gpu_logs: bool) -> Iterator[RecordBlock]:
    """GPU logs come last, once the time of the requests is known."""
    logs = inputs.request_files
    mixed = len({reader for _, reader in logs}) > 1
    block = Block(Records(), must_join=len(logs) > 1)
    stretch = RequestRange()
    for file, row in _request_rows(inputs):
        if block.size >= (MAX_JOINED_ROWS if mixed else BLOCK_ROWS) and not isinstance(row, Trace | Wait):
            if mixed:
                raise _too_many_to_join(file)
            following = block.settle(OPEN_CALLS)
            stretch.widen((full := block.rows()).requests)
            yield RecordBlock.alone(full)
            block = following
        block.add(row, file)
        for full in block.full_blocks() if isinstance(row, Columns) else ():
            stretch.widen(full.requests)
            yield RecordBlock.alone(full)
    block.settle()
    stretch.widen(block.rows().requests)
    for sample in _gpu_samples(inputs, RequestRange() if whole_gpu_logs else stretch):
        if len(block.records.gpus) >= BLOCK_ROWS:
            yield RecordBlock.alone(block.rows())
            block = Block(Records(), must_join=False)
        block.records.gpus.append(sample)
    yield RecordBlock.alone(block.rows())


def _too_many_to_join(file: File) -> LaggardError:
    return file.refusal(f"files of different kinds are joined up to {MAX_JOINED_ROWS:,} rows; give one kind at a time")


def _request_rows(inputs: Inputs) -> Iterator[tuple[File, Row]]:
    return gathered(_as_written(inputs), [file for file, _ in inputs.request_files])


def _as_written(inputs: Inputs) -> Iterator[tuple[File, Row]]:
    summaries: dict[File, OnlySummary] = {}
    for file, reader in inputs.request_files:
        number = inputs.files.index((file, reader)) + 1
        try:
            for row in reader.sound_rows(file):
                if isinstance(row, Request):
                    inputs.runs.meet(row, number)
                if isinstance(row, Columns) and (inputs.folders or len(inputs.request_files) > 1):
                    yield from ((file, request) for request in row)  # Single requests are joined.
                else:
                    yield file, row
        except OnlySummary as error:
            summaries[file] = error
            file.notes.append("It holds only a summary, so it adds nothing.")
    if summaries and not inputs.folders and not any(file.rows for file, _ in inputs.request_files):
        raise _as_one(summaries, inputs)


def _as_one(summaries: dict[File, OnlySummary], inputs: Inputs) -> LaggardError:
    """The runs of all the files, or the one that was chosen."""
    (first, whole), *_ = summaries.items()
    if without := [each for each in summaries.values() if not each.runs]:
        return without[0]
    runs = [(file, run) for file, each in summaries.items() for run in each.runs]
    for position, (file, run) in enumerate(runs if len(summaries) > 1 else ()):
        run.name = f"{position} {file.name} {run.name.partition(' ')[2]}".strip()
    whole.runs, whole.notes = [run for _, run in runs], [note for each in summaries.values() for note in each.notes]
    whole.notes += [
        f"{file.name} is left out; report on it alone." for file, _ in inputs.files if file not in summaries
    ]
    if (choice := first.options.run) is not None:
        names = [run.name for run in whole.runs if run.name]
        if not (name := find_run(names, choice)):
            return unknown_run(names, choice)
        whole.runs = [whole.runs[names.index(name)]]
    return whole


def _gpu_samples(inputs: Inputs, requests: RequestRange) -> Iterator[GpuSample]:
    """Every host has a GPU 0, so two logs share a GPU only by its UUID."""
    owners: dict[str, File] = {}
    for file, reader in inputs.files:
        if reader in GPU_READERS:
            for sample in lined_up(file, reader, requests):
                if not sample.uuid.startswith("GPU-") and owners.setdefault(sample.uuid, file) is not file:
                    sample.uuid = f"{sample.uuid} of {file.name}"[:MAX_LABEL_CHARS]
                yield sample


def describe_files(inputs: Inputs) -> FilesRead:
    """The report's `files`, `skipped` and `notes`, once the blocks have been read."""
    return {
        "files": [
            {
                "name": file.name,
                "kind": file.tool or reader.name,
                "rows": file.rows,
                "skipped": {
                    "count": file.skipped.total(),
                    "reasons": [
                        {"reason": why, "count": count, "first": file.first_skipped[why]}
                        for why, count in file.skipped.most_common()
                    ],
                },
                "notes": list(dict.fromkeys(file.notes)),
            }
            for file, reader in inputs.files
        ],
        "skipped": sum(file.skipped.total() for file, _ in inputs.files),
        "notes": [f"There are over {MAX_RUNS} runs, so they are not kept apart."] if inputs.runs.too_many else [],
    }
