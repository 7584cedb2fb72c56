"""Reads recording folders. Their lines may be in any order, so they are sorted on disk first."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from laggard.errors import LaggardError
from laggard.files.file import MAX_LINE_CHARS, File, Options, Progress
from laggard.files.recording import layout
from laggard.files.recording.index import Index
from laggard.files.recording.legs import join_legs
from laggard.files.recording.steps import Ids, StepSorter, add_totals, lacks_totals
from laggard.records.batches import Batch
from laggard.records.hosts import spread_replicas
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, Process, Records, Request, Step, Trace
from laggard.records.summary import TimeRange
from laggard.runtime.codec import BadRow, checked
from laggard.runtime.temporary import temporary_database

REQUESTS_AT_ONCE = 200
Parsed = TypeVar("Parsed")


class _JsonFile(File):
    @cached_property
    def encoding(self) -> str:
        """JSON is Unicode, so its first bytes tell, and a long file need not be searched."""
        with self._unpacked() as stream:
            return json.detect_encoding(stream.peek(4))


class Folder:
    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._progress = path, progress
        self.has_legs_apart = False  # Known once its requests are added.
        if not (path / "meta.json").exists():
            raise LaggardError(
                f"{path}: no meta.json, so not a recording folder; name its files, as in {path / '*.json'}"
            )
        self._meta = _read_meta(self._open(path / "meta.json"))  # First, since a newer format may have other files.
        if not self._file("requests"):
            raise LaggardError(f"{path}: no requests.jsonl or requests.jsonl.gz; copy the whole recording folder")
        # An export's rows are the collector's own, so nothing is filled in or worked out again.
        self.is_export = self._text("recorded_by").startswith(layout.RECORDED_BY)
        # Keeps two recordings' steps apart, whatever their folders are called.
        hashed = hashlib.sha256(json.dumps(self._meta, sort_keys=True).encode()).hexdigest()
        self._replica = self._text("replica") or ("" if self.is_export else f"recording-{hashed[:8]}")

    def requests(self) -> Iterator[tuple[tuple[Request, Trace | None], bool]]:
        """Like the other tables' rows, each comes with whether it is context."""
        model = "" if self.is_export else self._text("model")
        parse = partial(layout.request_from_line, model=model, replica=self._replica, is_export=self.is_export)
        yield from self._rows("requests", parse)
        yield from ((seen, True) for seen, _ in self._rows(layout.CONTEXT_REQUESTS, parse))

    def steps(self, engine_id: Callable[[str], str]) -> Iterator[tuple[tuple[Step, Batch | None], bool]]:
        return self._rows("steps", partial(layout.step_from_line, replica=self._replica, rename=engine_id))

    def rows(self, table: str) -> Iterator[tuple[Any, bool]]:
        return self._rows(table, partial(layout.from_line, TABLES[table].row, replica=self._replica))

    def described_engine(self, t_ns: int) -> Process | None:
        """What `meta.json` says of the engine, for a recording without a file of processes."""
        if self._file("processes"):
            return None
        facts: dict[str, Any] = {key: self._text(key) for key in layout.ENGINE_FACTS}
        facts |= {"t_ns": t_ns, "process": "engine", "replica": self._replica}
        facts["settings"] = _settings(self._meta.get("flags"))
        with suppress(TypeError, ValueError):  # JavaScript and jq write so large a number as text, or with a point.
            facts["started_ns"] = int(self._meta.get("engine_ready", ""))
        try:
            return checked(Process, facts)
        except BadRow as error:
            raise LaggardError(f"{self._path / 'meta.json'}: {error}; check its `flags` and `engine_ready`") from None

    def _file(self, table: str) -> Path | None:
        paths = (self._path / f"{table}.jsonl", self._path / f"{table}.jsonl.gz")
        return next((path for path in paths if path.exists()), None)

    def _open(self, path: Path) -> File:
        file = _JsonFile(path, str(path), Options(), self._progress)
        file.check_swelling()
        return file

    def _rows(self, table: str, parse: Callable[[layout.Line], Parsed]) -> Iterator[tuple[Parsed, bool]]:
        if path := self._file(table):
            file = self._open(path)
            for number, text in file.lines(MAX_LINE_CHARS):
                if text := text.strip("\x1a \t\r\n"):
                    try:
                        line = _json_object(text)
                        yield parse(line), line.get(layout.CONTEXT) is True
                    except BadRow as error:
                        raise file.refusal(f"{error}; mend or remove that line", number) from None

    def _text(self, key: str) -> str:
        value = self._meta.get(key)
        return value[:MAX_LABEL_CHARS] if isinstance(value, str) else ""


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise BadRow(f"torn or not JSON ({error})") from None
    except RecursionError:
        raise BadRow("nested too deeply") from None
    if not isinstance(value, dict):
        raise BadRow("not a JSON object")
    return value


def _read_meta(file: File) -> dict[str, Any]:
    with file.opened() as text:
        content = text.read(MAX_LINE_CHARS + 1)
    if len(content) > MAX_LINE_CHARS:
        raise file.refusal(f"over {MAX_LINE_CHARS >> 20} MiB; it should hold one small JSON object")
    try:
        meta = _json_object(content.rstrip("\x1a"))
    except BadRow as error:
        raise file.refusal(f"{error}; mend it or copy it again") from None
    if (given := meta.get("format")) is not None:
        if not (whole := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(given))):
            raise file.refusal(f"its `format` is {str(given)[:20]!r}, which is no version; write 1, or leave it out")
        if int(whole[1]) > layout.FORMAT:
            raise file.refusal(f"it has format {whole[1]}, newer than this Laggard's {layout.FORMAT}; upgrade Laggard")
    return meta


def _settings(flags: Any) -> dict[str, str]:
    """A command line by flag. Only switches and numbers are kept, since any other value could be a key."""
    words = [part for word in flags for part in str(word).split("=", 1)] if isinstance(flags, list) else []
    settings = {}
    for flag, after in zip(words, [*words[1:], "--"], strict=False):
        secret = "key" in flag or flag.endswith("token")
        if flag.startswith("--") and not secret and (after.startswith("--") or after.replace(".", "", 1).isdigit()):
            settings[flag] = "true" if after.startswith("--") else after
    return settings


@contextmanager
def open_recordings(paths: Sequence[Path], progress: Progress) -> Iterator[Index]:
    """Every line is checked before any row is given. Several folders describe one run: a row in two counts once."""
    with temporary_database() as database:
        index = Index(database)
        with temporary_database() as scratch:
            steps = StepSorter(scratch)
            folders = [Folder(path, progress) for path in paths]
            lacking = [_add_folder(folder, index, steps) for folder in folders]
            progress("putting the steps in order")
            index.add("steps", steps.in_order())
            if any(lacking):
                progress("adding up the steps of each request")
                add_totals(index, scratch, on_several_hosts=bool(spread_replicas(index.latest_processes())))
        if any(folder.has_legs_apart for folder in folders):
            join_legs(index)
        yield index


def read_recordings(paths: Sequence[Path]) -> Records:
    """Reads short recordings whole. Rows of context are included in every table but those of requests."""
    with open_recordings(paths, lambda _: None) as index:
        return Records(
            **{name: index.rows(name, TimeRange(), context=name not in ("requests", "running")) for name in TABLES}
        )


def _add_folder(folder: Folder, index: Index, steps: StepSorter) -> bool:
    """Returns whether some of its requests lack what steps add up to."""
    with temporary_database() as database:
        ids = Ids(database)
        served, lacking = _add_requests(folder, index, ids)
        steps.add(folder.steps(ids.engine_id))
        for name in layout.PLAIN_TABLES:
            rows = folder.rows(name)
            if name == "waits":
                rows = ((layout.renamed_wait(wait, ids.engine_id), is_context) for wait, is_context in rows)
            index.add(name, rows)
    # It was there from the first to the last, so a change between two recordings lies at the start of the second.
    index.add("processes", [(engine, False) for t_ns in served if (engine := folder.described_engine(t_ns))])
    return lacking and not folder.is_export


def _add_requests(folder: Folder, index: Index, ids: Ids) -> tuple[list[int], bool]:
    """Returns when the first one began and the last one ended, if there are any, and whether any lacks its totals."""
    lines, first_ns, last_ns, lacking = folder.requests(), TimeRange().end_ns, 0, False
    while some := list(islice(lines, REQUESTS_AT_ONCE)):
        rows = [(request, is_context) for (request, _), is_context in some]
        index.add("running", (row for row in rows if row[0].outcome == "running"))
        index.add("requests", (row for row in rows if row[0].outcome != "running"))
        index.add("traces", ((trace, is_context) for (_, trace), is_context in some if trace))
        for request in (request for request, is_context in rows if not is_context):
            ids.add(request)
            folder.has_legs_apart |= bool(request.leg)
            if request.outcome != "running":
                first_ns, last_ns = min(first_ns, request.start_ns), max(last_ns, request.end_ns)
                lacking = lacking or lacks_totals(request)
    return sorted({first_ns, last_ns}) if last_ns else [], lacking
