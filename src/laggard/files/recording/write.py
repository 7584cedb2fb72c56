"""Writes a time range as a recording folder."""

import gzip
import json
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from laggard import __version__
from laggard.errors import LaggardError
from laggard.files.recording import layout
from laggard.files.recording.steps import Ids
from laggard.records.batches import FULL_EVERY_NS, expand
from laggard.records.engines import EngineSettings
from laggard.records.evidence import CONTEXT_NS
from laggard.records.hosts import MAX_SKEW_NS, spread_replicas
from laggard.records.rows import OF_PROCESSES, TABLES, Process, Request, Trace
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE, PROCESS_SILENT
from laggard.runtime.temporary import temporary_database

HISTORY_REQUESTS, HISTORY_NS = 300, 2 * MINUTE
LATER_NS = 2 * MINUTE  # A request that lasted longer past the range is known from its last heartbeat in the range.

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
            with temporary_database() as database:
                requests = _Export(draft, rows, time, Ids(database)).write()
            # A reader looks for meta.json first, so it comes last.
            for file in sorted(draft.iterdir(), key=lambda file: file.name == "meta.json"):
                file.rename(folder / file.name)
            return requests
        finally:
            shutil.rmtree(draft)
    except OSError as error:
        raise LaggardError(f"cannot write to {folder} ({error.strerror}); give another folder") from None


class _Export:
    def __init__(self, folder: Path, rows: RowSource, time: TimeRange, ids: Ids) -> None:
        self._folder, self._rows, self._time, self._ids = folder, rows, time, ids
        self._finished = 0
        self._span: list[int] = []  # The first start and the last end of the requests.

    def write(self) -> int:
        self._file("requests", self._requests(), always=True)
        evidence = self._evidence_range()
        described = evidence.widened(PROCESS_SILENT, PROCESS_SILENT)
        processes = {(each.replica, each.process, each.host): each for each in self._rows("processes", described)}
        skew_ns = MAX_SKEW_NS if spread_replicas(processes.values()) else 0
        # The other tables are no evidence for a verdict, so they hold just the range.
        ranges = dict.fromkeys((*OF_PROCESSES, "gpus"), evidence.widened(skew_ns, skew_ns))
        ranges |= {"legs": evidence.widened(CONTEXT_NS, CONTEXT_NS), "gauges": evidence, "processes": described}
        self._file(layout.CONTEXT_REQUESTS, self._context_requests(evidence))
        self._file("steps", self._steps(evidence))
        for table in layout.PLAIN_TABLES:
            rows = self._rows(table, ranges.get(table, self._time))
            if table == "waits":
                rows = (layout.renamed_wait(wait, self._ids.api_id) for wait in rows)
            lines = (self._marked(layout.to_line(row), getattr(row, TABLES[table].time)) for row in rows)
            # Without a file of processes, a reader makes one up from meta.json.
            self._file(table, lines, always=table == "processes")
        (self._folder / "meta.json").write_text(json.dumps(self._meta(processes.values()), indent=1) + "\n")
        return self._finished

    def _evidence_range(self) -> TimeRange:
        """A request may have started before the range, and what it met may have begun before that."""
        if not self._span:
            return self._time
        around = TimeRange(*self._span).widened(CONTEXT_NS, CONTEXT_NS)
        return TimeRange(min(around.start_ns, self._time.start_ns), max(around.end_ns, self._time.end_ns))

    def _marked(self, line: layout.Line, t_ns: int) -> layout.Line:
        return line if self._time.holds(t_ns) else line | {layout.CONTEXT: True}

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
        agents = {TABLES["agents"].identity(status)[1:]: status for status in self._rows("agents", self._time)}
        for t_ns in sorted({status.t_ns for status in agents.values() if status.running}):
            yield from (self._line(request, None) for request in self._rows("running", TimeRange(t_ns, t_ns + 1)))

    def _line(self, request: Request, trace: Trace | None) -> layout.Line:
        self._ids.add(request)
        self._span = [min([request.start_ns, *self._span]), max([request.end_ns, *self._span])]
        return layout.request_to_line(request, trace)

    def _context_requests(self, evidence: TimeRange) -> Iterator[layout.Line]:
        """Those that shared the engine with the range's requests, and some earlier ones that show what is usual."""
        if not self._span:
            return
        earlier = TimeRange(max(0, evidence.start_ns - HISTORY_NS), evidence.start_ns)
        later = TimeRange(self._time.end_ns, evidence.end_ns).widened(0, LATER_NS)
        for request in chain(
            deque(self._rows("requests", earlier), maxlen=HISTORY_REQUESTS),
            self._rows("requests", TimeRange(evidence.start_ns, self._time.start_ns)),
            (each for each in self._rows("requests", later) if each.start_ns < evidence.end_ns),
        ):
            yield layout.request_to_line(request, None)

    def _steps(self, time: TimeRange) -> Iterator[layout.Line]:
        for step, batch in expand(self._rows("steps", time.widened(FULL_EVERY_NS, 0))):
            if step.end_ns >= time.start_ns:
                yield self._marked(layout.step_to_line(step, batch, self._ids.api_id), step.start_ns)

    def _meta(self, processes: Collection[Process]) -> dict[str, Any]:
        meta: dict[str, Any] = {"format": layout.FORMAT, "recorded_by": f"{layout.RECORDED_BY} {__version__}"}
        for key in layout.ENGINE_FACTS:
            meta[key] = ", ".join(sorted({getattr(process, key) for process in processes} - {""})) or None
        settings = EngineSettings.of(list(processes))
        meta["flags"] = [
            word
            for flag, value in settings.by_flag.items()
            for word in {"true": [flag], "false": []}.get(value, [flag, value])
        ]
        meta["ranks"] = len({process.rank for process in processes} - {None}) or None
        meta["async_scheduling"] = {"true": True, "false": False}.get(settings.value("async_scheduling") or "")
        meta["start"], meta["end"] = self._span or (None, None)
        return meta
