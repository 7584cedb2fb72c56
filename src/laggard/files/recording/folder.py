"""One recording folder: checks its `meta.json`, and parses its files a line at a time."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from laggard.errors import LaggardError
from laggard.files.recording import layout
from laggard.files.recording.lines import json_lines, json_object
from laggard.records.batches import Batch
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, Process, Request, Step, Trace
from laggard.runtime.codec import BadRow, checked

Parsed = TypeVar("Parsed")
Progress = Callable[[str], None]


class Folder:
    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._progress = path, progress
        if not path.exists():
            raise LaggardError(f"{path}: no such file or folder; check the path")
        if not path.is_dir():
            raise LaggardError(f"{path}: not a recording folder; give the folder that holds meta.json")
        if not (path / "meta.json").exists():
            raise LaggardError(
                f"{path}: no meta.json, so not a recording folder; name its files, as in {path / '*.json'}"
            )
        self._meta = json_object(path / "meta.json")
        _check_format(self._meta.get("format"), path / "meta.json")  # First, since a newer one may have other files.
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
        facts: dict[str, Any] = {key: self._text(key) for key in ("engine", "version", "model", "device")}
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

    def _rows(self, table: str, parse: Callable[[layout.Line], Parsed]) -> Iterator[tuple[Parsed, bool]]:
        if path := self._file(table):
            for number, line in json_lines(path):
                if number % 1000 == 0:
                    self._progress(f"reading {path}: {number:,} lines")
                try:
                    yield parse(line), line.get(layout.CONTEXT) is True
                except BadRow as error:
                    raise LaggardError(f"{path}, line {number}: {error}; mend or remove that line") from None

    def _text(self, key: str) -> str:
        value = self._meta.get(key)
        return value[:MAX_LABEL_CHARS] if isinstance(value, str) else ""


def _check_format(given: Any, path: Path) -> None:
    if given is None:
        return
    if not (whole := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(given))):
        raise LaggardError(
            f"{path}: its `format` is {str(given)[:20]!r}, which is no version; write 1, or leave it out"
        )
    if int(whole[1]) > layout.FORMAT:
        raise LaggardError(
            f"{path}: it has format {whole[1]}, newer than this Laggard's {layout.FORMAT}; upgrade Laggard"
        )


def _settings(flags: Any) -> dict[str, str]:
    """A command line by flag. Only switches and numbers are kept, since any other value could be a key."""
    words = [part for word in flags for part in str(word).split("=", 1)] if isinstance(flags, list) else []
    settings = {}
    for flag, after in zip(words, [*words[1:], "--"], strict=False):
        secret = "key" in flag or flag.endswith("token")
        if flag.startswith("--") and not secret and (after.startswith("--") or after.replace(".", "", 1).isdigit()):
            settings[flag] = "true" if after.startswith("--") else after
    return settings
