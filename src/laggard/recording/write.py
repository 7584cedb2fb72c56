"""Writes a time range as a recording folder."""

import gzip
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from laggard import __version__
from laggard.errors import LaggardError
from laggard.recording import layout
from laggard.records.batches import FULL_EVERY_NS, expand
from laggard.records.rows import AgentStatus, Process, Request, Trace
from laggard.records.summary import TimeRange

# A table's rows in a time range, in the order of their identity.
RowSource = Callable[[str, TimeRange], Iterable[Any]]


def write_recording(folder: Path, rows: RowSource, time: TimeRange) -> int:
    """Returns the number of finished requests. The folder is filled whole or not at all."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise LaggardError(f"{folder} is not empty; give a new folder, so that nothing is overwritten")
        folder.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".export-", dir=folder))
        try:
            requests = _Export(draft, rows, time).write()
            # A reader looks for meta.json first, so it comes last.
            for file in sorted(draft.iterdir(), key=lambda file: file.name == "meta.json"):
                file.rename(folder / file.name)
            return requests
        finally:
            shutil.rmtree(draft)
    except OSError as error:
        raise LaggardError(f"cannot write to {folder} ({error.strerror}); give another folder") from None


class _Export:
    def __init__(self, folder: Path, rows: RowSource, time: TimeRange) -> None:
        self._folder, self._rows, self._time = folder, rows, time
        self._sequences: list[tuple[str, list[str]]] = []
        self._finished = 0
        self._span: list[int] = []

    def write(self) -> int:
        self._file("requests", self._requests(), always=True)
        # The evidence for a request starts when it did, which may be before the range.
        evidence = self._time._replace(start_ns=min([self._time.start_ns, *self._span]))
        self._file("steps", self._steps(evidence))
        for table in layout.PLAIN_TABLES:
            self._file(table, map(layout.to_line, self._rows(table, evidence)))
        (self._folder / "meta.json").write_text(json.dumps(self._meta(evidence), indent=1) + "\n")
        return self._finished

    def _file(self, table: str, lines: Iterable[layout.Line], always: bool = False) -> None:
        path, written = self._folder / f"{table}.jsonl.gz", 0
        with gzip.GzipFile(path, "wb", compresslevel=6, mtime=0) as file:
            for line in lines:
                written += file.write(msgspec.json.encode(line) + b"\n")
        if not written and not always:
            path.unlink()

    def _requests(self) -> Iterator[layout.Line]:
        traces: Iterator[Trace] = iter(self._rows("traces", self._time))
        trace = next(traces, None)
        for request in self._rows("requests", self._time):
            key = request.end_ns, request.id
            while trace and (trace.end_ns, trace.id) < key:
                trace = next(traces, None)
            self._finished += 1
            yield self._line(request, trace if trace and (trace.end_ns, trace.id) == key else None)
        agents: dict[str, AgentStatus] = {status.agent: status for status in self._rows("agents", self._time)}
        for t_ns in sorted({status.t_ns for status in agents.values() if status.running}):
            yield from (self._line(request, None) for request in self._rows("running", TimeRange(t_ns, t_ns + 1)))

    def _line(self, request: Request, trace: Trace | None) -> layout.Line:
        self._sequences.append((request.id, request.engine_ids))
        self._span = [min([request.start_ns, *self._span]), max([request.end_ns, *self._span])]
        return layout.request_to_line(request, trace)

    def _steps(self, time: TimeRange) -> Iterator[layout.Line]:
        names = layout.api_ids(self._sequences)
        from_a_full_step = time._replace(start_ns=max(0, time.start_ns - FULL_EVERY_NS))
        for step, batch in expand(self._rows("steps", from_a_full_step)):
            if step.end_ns >= time.start_ns:
                yield layout.step_to_line(step, batch, names)

    def _meta(self, time: TimeRange) -> dict[str, Any]:
        processes: dict[tuple[str, str], Process] = {(p.replica, p.process): p for p in self._rows("processes", time)}
        meta: dict[str, Any] = {"format": layout.FORMAT, "recorded_by": f"laggard {__version__}"}
        for key in ("engine", "version", "model", "device"):
            meta[key] = ", ".join(sorted({getattr(process, key) for process in processes.values()} - {""})) or None
        settings = {flag: value for process in processes.values() for flag, value in process.settings.items()}
        meta["flags"] = [
            word for flag, value in settings.items() for word in {"true": [flag], "false": []}.get(value, [flag, value])
        ]
        meta["ranks"] = len({process.rank for process in processes.values()} - {None}) or None
        meta["async_scheduling"] = {"true": True, "false": False}.get(settings.get("--async-scheduling", ""))
        meta["start"], meta["end"] = self._span or (None, None)
        return meta
