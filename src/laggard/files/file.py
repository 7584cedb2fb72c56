"""What a reader is given, and what it gives back. A file's text is streamed, within limits on its size."""

import gzip
import hashlib
import io
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import chardet
import numpy as np

from laggard.diagnosis.columns import Columns
from laggard.errors import LaggardError
from laggard.records.rows import GpuSample, Request, Trace, Wait
from laggard.records.times import DAY
from laggard.runtime.codec import BadRow, bounded
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.spans import Span

HEAD_CHARS = 1 << 18
MAX_LINE_CHARS = 16 << 20
MAX_SWELLING = 200  # The compression ratio. Logs pack about 10 to 1, and gzip cannot pass 1,032 to 1.
MAX_REASONS = 20
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_HARMLESS_BYTES = 16 << 20
PIECE_CHARS = 2 << 20
_FIRST_PIECE_CHARS = 1 << 19
_DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile)
_BINARY_KINDS = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook or a zip archive; save the sheet as CSV, or unpack it",
    rb"PAR1\x15": "Parquet; save it as CSV or JSON Lines",
    rb".{0,16}\x06Result.{0,16}\x06Attack": "vegeta's binary results; give the output of `vegeta encode`",
}

# A request's trace and waits come straight after it.
Row = Request | Columns[Request] | Trace | Wait | GpuSample | Span
Progress = Callable[[str], None]


@dataclass(frozen=True)
class Options:
    columns: Mapping[str, str] = field(default_factory=dict)  # This file's `--column` flags: field to column.
    zone: tzinfo | None = None  # Of times that name none.
    flow: FlowRules = field(default_factory=FlowRules)
    run: str | None = None  # It also chooses among lists of different kinds.


class Piece(NamedTuple):
    """Whole lines of a file. Each ends in a line feed, but perhaps the file's last."""

    utf8: bytes
    numbers: range

    def lines(self) -> Iterator[tuple[int, str]]:
        # Files joined with cat keep each part's BOM.
        return enumerate((line.decode().strip("\ufeff\x1a") for line in io.BytesIO(self.utf8)), self.numbers.start)


class File:
    """It can be read any number of times, also when it came from standard input."""

    def __init__(self, path: Path, name: str, options: Options, progress: Progress) -> None:
        self.path, self.name, self.options, self._progress = path, name, options, progress
        self.rows = 0  # Read and kept.
        self.tool = ""  # That wrote it, where its reader serves several.
        self.notes: list[str] = []  # Sentences on what was chosen, assumed or left out.
        self.skipped: Counter[str] = Counter()  # Rows, by why.
        self.first_skipped: dict[str, str] = {}  # Where, by why.

    def anew(self) -> "File":
        """A copy for reading the file again, which leaves this one's counts and notes alone."""
        file = File(self.path, self.name, self.options, self._progress)
        file.saved_ns, file.encoding = self.saved_ns, self.encoding
        return file

    @cached_property
    def encoding(self) -> str:
        with self._unpacked() as stream:
            # Plain ASCII lines say nothing of the encoding, and a long log may hold its first accent near its end.
            # UTF-16 without a BOM passes for ASCII, but for its zeros.
            pieces = iter(lambda: stream.read(HEAD_CHARS) + stream.readline(HEAD_CHARS), b"")
            telling = io.BytesIO(next((each for each in pieces if _tells_encoding(each)), b"") + stream.read(16))
        lines = iter(partial(telling.readline, HEAD_CHARS), b"")
        sample = next((line for line in lines if not line.isascii() or 0 in line[:2]), b"") + telling.read(16)
        found = chardet.detect(
            sample, max_bytes=2 * HEAD_CHARS, include_encodings=ENCODINGS, no_match_encoding=None, compat_names=False
        )
        if found["encoding"] == "cp1252":
            self.notes.append("It is not Unicode and was read as Windows-1252; if names look wrong, save it as UTF-8.")
        return found["encoding"] or "utf-8"

    @cached_property
    def head(self) -> str:
        """For telling the file's kind, even if it is no text. Values are never taken from it."""
        with self.opened(errors="replace") as text:
            return text.read(HEAD_CHARS)

    @cached_property
    def content_hash(self) -> str:
        """For the ids of requests that have none: the same for the same content."""
        return hashlib.sha256(self.head.encode(errors="replace")).hexdigest()[:8]

    @cached_property
    def saved_ns(self) -> int:
        """Where requests are put whose clock is not the epoch's. Some archives date every file at 0."""
        return max(self.path.stat().st_mtime_ns, 30 * DAY)

    def check_swelling(self, check_unpacked: Callable[[int], None] = lambda _bytes: None) -> None:
        """Unpacking alone is quick, so a small file that swells is refused before any line of it is parsed."""
        with suppress(OSError, *_DAMAGED), self.path.open("rb") as packed, gzip.GzipFile(fileobj=packed) as stream:
            while stream.read(1 << 20):
                check_unpacked(stream.tell())
                if stream.tell() > max(_HARMLESS_BYTES, MAX_SWELLING * packed.tell()):
                    raise self.refusal(
                        f"unpacks to over {MAX_SWELLING} times its size, as a decompression bomb does; "
                        "if it is sound, unpack it first"
                    )

    @contextmanager
    def opened(self, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
        encoding = self.encoding  # First, since on macOS all who open /dev/fd/N share one position.
        with self._unpacked() as stream:
            for start, said in _BINARY_KINDS.items():
                if re.match(start, stream.peek(64), re.DOTALL):
                    raise self.refusal(said)
            try:
                yield io.TextIOWrapper(stream, encoding, errors)
            except UnicodeError:
                raise self.refusal(f"not {encoding} text throughout; save it as UTF-8") from None

    @contextmanager
    def _unpacked(self) -> Iterator[io.BufferedReader | gzip.GzipFile]:
        """Tells gzip by its content, since browsers unpack a download and keep its name."""
        try:
            with self.path.open("rb") as stream:
                stream.seek(0)  # On macOS, /dev/fd/N is where its last reader left it.
                yield gzip.GzipFile(fileobj=stream) if stream.peek(2).startswith(b"\x1f\x8b") else stream
        except _DAMAGED as error:
            raise self.refusal(f"cut off or damaged ({error}); copy it again") from None
        except OSError as error:
            raise self.refusal(f"cannot be read ({error.strerror}); check the path and its permissions") from None

    def pieces(self, most_chars: int = MAX_LINE_CHARS) -> Iterator[Piece]:
        count, size = 0, min(_FIRST_PIECE_CHARS, PIECE_CHARS)
        with self.opened() as text:
            try:
                while start := text.read(min(size, most_chars)):
                    rest = "" if start.endswith("\n") else text.readline(most_chars)
                    utf8, first, size = (start + rest).encode(), count + 1, PIECE_CHARS
                    count += int(np.count_nonzero(np.frombuffer(utf8, np.uint8) == ord("\n"))) + (utf8[-1:] != b"\n")
                    if len(start) - start.rfind("\n") - 1 + len(rest) > most_chars:
                        raise self.refusal(f"over {most_chars >> 20} MiB; put one record a line", count)
                    del start, rest  # One line may be a whole document.
                    self._progress(f"reading {self.name}: {count:,} lines")
                    yield Piece(utf8, range(first, count + 1))
            except _DAMAGED as error:
                raise self.refusal(f"cut off or damaged after line {count} ({error}); copy it again") from None

    def lines(self, most_chars: int = MAX_LINE_CHARS) -> Iterator[tuple[int, str]]:
        return (line for piece in self.pieces(most_chars) for line in piece.lines())

    def note_once(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def skip(self, where: str, why: str) -> None:
        """`where` is like "line 7" or "request 12". `why` quotes no value, so that like rows count together."""
        why = why if why in self.skipped or len(self.skipped) < MAX_REASONS else "other faults"
        self.skipped[why] += 1
        self.first_skipped.setdefault(why, where)

    @contextmanager
    def skipping(self, where: str) -> Iterator[None]:
        try:
            yield
        except BadRow as error:
            self.skip(where, str(error))

    def is_sound(self, row: object, where: str) -> bool:
        """Whether the row is within the store's limits. One that is not counts as skipped."""
        try:
            bounded(row)
        except BadRow as error:
            named = re.search(r"at `\$\.(\w+)", str(error))
            self.skip(where, f"its {named[1]} is negative, too large or too long" if named else str(error))
            return False
        return True

    def refusal(self, cause_and_fix: str, line: int | None = None) -> LaggardError:
        return LaggardError(f"{self.name}{'' if line is None else f', line {line}'}: {cause_and_fix}")


def _tells_encoding(lines: bytes) -> bool:
    return not lines.isascii() or (0 in lines and bool(re.search(rb"^.?\0", lines, re.MULTILINE)))


class Reader(NamedTuple):
    name: str  # Such as "vllm bench serve".
    recognises: Callable[[File], bool]  # By content.
    read: Callable[[File], Iterator[Row]]

    def sound_rows(self, file: File) -> Iterator[Row]:
        """Counts them in `file.rows`. A request that is skipped takes its trace with it."""
        number, keep_trace = 0, False
        for row in self.read(file):
            if isinstance(row, Trace | Wait):
                if keep_trace and file.is_sound(row, f"the chunk times of row {number}"):
                    yield row
                continue
            if isinstance(row, Columns):  # Their reader has checked them.
                file.rows += len(row)
                yield from [row] if row else []
                continue
            number += 1
            sound = isinstance(row, Span) or file.is_sound(row, f"row {number}")
            keep_trace = sound and isinstance(row, Request)
            if sound:
                file.rows += 1
                yield row
        if file.skipped and not file.rows:
            why, _ = file.skipped.most_common(1)[0]
            raise file.refusal(
                f"every row was skipped ({file.skipped.total():,}), as at {file.first_skipped[why]}: {why}; "
                "if a column was misread, leave it out with --column FIELD=none"
            )
        if not file.rows:
            raise file.refusal(f"{self.name} without a single row; check that the tool which wrote it has finished")
