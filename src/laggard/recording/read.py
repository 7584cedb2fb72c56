"""Reads recording folders into records."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from laggard.codec import BadRow, checked
from laggard.errors import LaggardError
from laggard.recording import layout
from laggard.recording.lines import json_lines, json_object
from laggard.records.batches import compress, expand, mean_collective_ns
from laggard.records.rows import MAX_LABEL_CHARS, TABLES, Process, RankStep, Records

Parsed = TypeVar("Parsed")
Progress = Callable[[str], None]


def read_recordings(folders: Sequence[Path], progress: Progress = lambda _: None) -> Records:
    """Several folders describe one run: a row that two of them hold counts once."""
    joined = Records()
    for folder in folders:
        for name, rows in _Folder(folder, progress).read().tables():
            known = set(map(TABLES[name].identity, getattr(joined, name)))
            for row in rows:
                if (identity := TABLES[name].identity(row)) not in known:
                    known.add(identity)
                    getattr(joined, name).append(row)
    for name, rows in joined.tables():
        rows.sort(key=TABLES[name].identity)
    _total_steps(joined)
    return joined


class _Folder:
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
        # Keeps two recordings' steps apart, whatever their folders are called.
        digest = hashlib.sha256(json.dumps(self._meta, sort_keys=True).encode()).hexdigest()
        self._replica = self._text("replica") or f"recording-{digest[:8]}"

    def read(self) -> Records:
        records, model, replica = Records(), self._text("model"), self._replica
        for request, trace in self._rows("requests", partial(layout.request_from_line, model=model, replica=replica)):
            (records.running if request.outcome == "running" else records.requests).append(request)
            records.traces += [trace] if trace else []
        ids = layout.api_ids([(request.id, request.engine_ids) for request in records.requests + records.running])
        names = {request_id: engine_id for engine_id, request_id in ids.items()}
        steps = self._rows("steps", partial(layout.step_from_line, replica=replica, names=names))
        records.steps = list(compress(sorted(steps, key=lambda pair: pair[0].start_ns)))
        for name in layout.PLAIN_TABLES:
            setattr(records, name, list(self._rows(name, partial(layout.from_line, TABLES[name].row, replica=replica))))
        if records.requests and not self._file("processes"):
            records.processes = [self._engine(max(request.end_ns for request in records.requests))]
        return records

    def _file(self, table: str) -> Path | None:
        paths = (self._path / f"{table}.jsonl", self._path / f"{table}.jsonl.gz")
        return next((path for path in paths if path.exists()), None)

    def _rows(self, table: str, parse: Callable[[layout.Line], Parsed]) -> Iterator[Parsed]:
        if path := self._file(table):
            for number, line in json_lines(path):
                if number % 1000 == 0:
                    self._progress(f"reading {path}: {number:,} lines")
                try:
                    yield parse(line)
                except BadRow as error:
                    raise LaggardError(f"{path}, line {number}: {error}; mend or remove that line") from None

    def _text(self, key: str) -> str:
        value = self._meta.get(key)
        return value[:MAX_LABEL_CHARS] if isinstance(value, str) else ""

    def _engine(self, t_ns: int) -> Process:
        """What `meta.json` says of the engine, for a recording without a file of processes."""
        facts: dict[str, Any] = {key: self._text(key) for key in ("engine", "version", "model", "device")}
        facts |= {"t_ns": t_ns, "process": "engine", "replica": self._replica}
        facts["settings"] = _settings(self._meta.get("flags"))
        with suppress(TypeError, ValueError):  # JavaScript and jq write so large a number as text, or with a point.
            facts["started_ns"] = int(self._meta.get("engine_ready", ""))
        try:
            return checked(Process, facts)
        except BadRow as error:
            raise LaggardError(f"{self._path / 'meta.json'}: {error}; check its `flags` and `engine_ready`") from None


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


def _total_steps(records: Records) -> None:
    """Gives requests what the agent adds up for live ones: time in collectives, and preemptions."""
    ranks: defaultdict[tuple[str, str, int], list[RankStep]] = defaultdict(list)
    group: Counter[tuple[str, str]] = Counter()
    for rank in records.ranks:
        peers = ranks[rank.replica, rank.scheduler, rank.step]
        peers.append(rank)
        group[rank.replica, rank.scheduler] = max(group[rank.replica, rank.scheduler], len(peers))
    collective: dict[tuple[str, str], int | None] = {}
    preemptions: Counter[tuple[str, str]] = Counter()
    for step, batch in expand(records.steps):
        ns = mean_collective_ns(ranks[step.replica, step.scheduler, step.step], group[step.replica, step.scheduler])
        preemptions.update((step.replica, member) for member in step.preempted)
        for member in batch or ():
            so_far = collective.get((step.replica, member), 0)
            collective[step.replica, member] = None if ns is None or so_far is None else so_far + ns
    # An export holds these totals already, and a null there means that steps were lost.
    for request in (request for request in records.requests if request.submitted_ns is None):
        keys = [(request.replica, sequence) for sequence in request.sequences]
        if request.preemptions is None and all(key in collective for key in keys):
            request.preemptions = sum(preemptions[key] for key in keys)
            times = [ns for key in keys if (ns := collective[key]) is not None]
            if request.collective_ns is None and len(times) == len(keys):
                request.collective_ns = max(times)
