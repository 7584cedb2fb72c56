"""Reads all the sources into records: in one block if they are small, otherwise in several."""

from collections.abc import Iterator
from itertools import chain

from laggard.diagnosis.blocks import RecordBlock
from laggard.errors import LaggardError
from laggard.files.block import Block, gathered
from laggard.files.file import File, OnlySummary, Progress, Row
from laggard.files.gpus.lining_up import RequestRange, lined_up
from laggard.files.inputs import Inputs
from laggard.files.readers import GPU_READERS
from laggard.files.recording.index import Index
from laggard.files.recording.read import open_recordings
from laggard.files.recording.windows import RecordingWindows
from laggard.files.runs import MAX_RUNS
from laggard.records.answers.report import FilesRead
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, GpuSample, Records, Request, Trace

BLOCK_ROWS = 50_000
MAX_JOINED_ROWS = 500_000  # Sources of different kinds are joined in memory.
OPEN_CALLS = 5000  # When a block of spans is full, this many of its newest calls may have a view still to come.
_OF_REQUESTS = ("requests", "verdicts", "running", "traces", "flows")
_OF_THE_ENGINE = tuple(name for name in TABLES if name not in _OF_REQUESTS)


def blocks(inputs: Inputs, progress: Progress, to_store: bool = False) -> Iterator[RecordBlock]:
    """Each block is in time order. `to_store` adds the readings and steps that lie outside the requests' time."""
    read = _of_recordings(inputs, progress, to_store) if inputs.folders else _of_logs(inputs, to_store)
    for block in read:
        inputs.runs.pool_if_too_many(block.records.requests)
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
            stretch.widen(records.requests)
            inputs.runs.place(records)
        index.add("gpus", ((row, False) for row in _gpu_samples(inputs, RequestRange() if to_store else stretch)))
        if inputs.runs.names:
            for records in index.blocks(["gpus"]):
                inputs.runs.place(records)
        windows = RecordingWindows(index, progress)
        for records in chain(index.blocks(_OF_THE_ENGINE, context=to_store), index.blocks(_OF_REQUESTS)):
            yield RecordBlock(records, windows.diagnose)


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
        if block.size >= (MAX_JOINED_ROWS if mixed else BLOCK_ROWS) and not isinstance(row, Trace):
            if mixed:
                raise _too_many_to_join(file)
            following = block.settle(OPEN_CALLS)
            stretch.widen(block.records.requests)
            yield RecordBlock.alone(block.in_order())
            block = following
        block.add(row, file)
    block.settle()
    stretch.widen(block.records.requests)
    for sample in _gpu_samples(inputs, RequestRange() if whole_gpu_logs else stretch):
        if len(block.records.gpus) >= BLOCK_ROWS:
            yield RecordBlock.alone(block.in_order())
            block = Block(Records(), must_join=False)
        block.records.gpus.append(sample)
    yield RecordBlock.alone(block.in_order())


def _too_many_to_join(file: File) -> LaggardError:
    return file.refusal(f"files of different kinds are joined up to {MAX_JOINED_ROWS:,} rows; give one kind at a time")


def _request_rows(inputs: Inputs) -> Iterator[tuple[File, Row]]:
    return gathered(_as_written(inputs), [file for file, _ in inputs.request_files])


def _as_written(inputs: Inputs) -> Iterator[tuple[File, Row]]:
    summaries: list[OnlySummary] = []
    for file, reader in inputs.request_files:
        number = inputs.files.index((file, reader)) + 1
        try:
            for row in reader.sound_rows(file):
                if isinstance(row, Request):
                    inputs.runs.meet(row, number)
                yield file, row
        except OnlySummary as error:
            summaries.append(error)
            file.notes.append("It holds only a summary, so it adds nothing.")
    if summaries and not inputs.folders and not any(file.rows for file, _ in inputs.request_files):
        raise summaries[0]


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
                "kind": reader.name,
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
