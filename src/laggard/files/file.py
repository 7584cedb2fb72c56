"""What a reader is given, and what it gives back."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import chardet

from laggard.errors import LaggardError
from laggard.files.text import MAX_LINE_CHARS, line_batches, opened, unpacked
from laggard.records.rows import GpuSample, Request, Trace
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.spans import Span

HEAD_CHARS = 1 << 18
MAX_REASONS = 20
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")

# A request's trace, if it has one, comes straight after it.
Row = Request | Trace | GpuSample | Span


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] = field(default_factory=dict)  # This file's `--column` flags: field to column.
    zone: tzinfo | None = None  # Of times that name none.
    flow: FlowRules = field(default_factory=FlowRules)


class File:
    """It can be read any number of times, also when it came from standard input."""

    def __init__(self, path: Path, name: str, options: Options, progress: Callable[[str], None]) -> None:
        self.path, self.name, self.options, self._progress = path, name, options, progress
        self.rows = 0  # Read and kept.
        self.notes: list[str] = []  # Sentences on what was chosen, assumed or left out.
        self.skipped: Counter[str] = Counter()  # Rows, by why.
        self.first_skipped: dict[str, str] = {}  # Where, by why.

    def anew(self) -> "File":
        """For another reading, which leaves this one's counts and notes alone."""
        file = File(self.path, self.name, self.options, self._progress)
        file.saved_ns, file.encoding = self.saved_ns, self.encoding
        return file

    @cached_property
    def encoding(self) -> str | None:
        with unpacked(self.path, self.name) as stream:
            # Plain ASCII lines say nothing of the encoding, and a long log may hold its first accent near its end.
            # UTF-16 without a BOM passes for ASCII, but for its zeros.
            lines = iter(partial(stream.readline, HEAD_CHARS), b"")
            sample = next((line for line in lines if not line.isascii() or 0 in line[:2]), b"") + stream.read(16)
        found = chardet.detect(
            sample, max_bytes=2 * HEAD_CHARS, include_encodings=ENCODINGS, no_match_encoding=None, compat_names=False
        )
        if found["encoding"] == "cp1252":
            self.notes.append("It is not Unicode and was read as Windows-1252; if names look wrong, save it as UTF-8.")
        return found["encoding"]

    @cached_property
    def head(self) -> str:
        """For telling the file's kind, even if it is no text. Values are never taken from it."""
        with opened(self.path, self.name, self.encoding) as text:
            text.reconfigure(errors="replace")
            return text.read(HEAD_CHARS)

    @cached_property
    def content_hash(self) -> str:
        """For the ids of requests that have none: the same for the same content."""
        return hashlib.sha256(self.head.encode(errors="replace")).hexdigest()[:8]

    @cached_property
    def saved_ns(self) -> int:
        """Where requests are put whose clock is not the epoch's."""
        return self.path.stat().st_mtime_ns

    def batches(self, most_chars: int = MAX_LINE_CHARS) -> Iterator[list[str]]:
        count = 0
        for lines in line_batches(self.path, self.name, most_chars, self.encoding):
            count += len(lines)
            self._progress(f"reading {self.name}: {count:,} lines")
            yield lines

    def lines(self, most_chars: int = MAX_LINE_CHARS) -> Iterator[tuple[int, str]]:
        return enumerate(chain.from_iterable(self.batches(most_chars)), 1)

    def skip(self, where: str, why: str) -> None:
        """`where` is like "line 7" or "request 12". `why` quotes no value, so that like rows count together."""
        why = why if why in self.skipped or len(self.skipped) < MAX_REASONS else "other faults"
        self.skipped[why] += 1
        self.first_skipped.setdefault(why, where)

    def refusal(self, cause_and_fix: str, line: int | None = None) -> LaggardError:
        return LaggardError(f"{self.name}{'' if line is None else f', line {line}'}: {cause_and_fix}")


class Reader(NamedTuple):
    name: str  # Such as "vllm bench serve".
    recognises: Callable[[File], bool]  # By content.
    read: Callable[[File], Iterator[Row]]
