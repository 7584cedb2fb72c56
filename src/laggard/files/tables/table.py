"""Rows of text cells under column names, whatever format they came in."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laggard.errors import LaggardError
from laggard.files.file import File
from laggard.files.tables.batches import Batch, Line, batched
from laggard.files.tables.tools import UNKNOWN
from laggard.records.rows import MAX_LABEL_CHARS

MAX_SAMPLE_ROWS = 1000
MAX_SAMPLE_CHARS = 16 << 20
# As spreadsheets, databases, web servers and nvidia-smi write "no value".
MISSING = frozenset(
    {"", "-", "--", "–", "n/a", "na", "#n/a", "[n/a]", "<na>", "nan", "nat", "null", "(null)", "\\n", "none", "nil"}
)
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m")

Skip = Callable[[int, str], None]  # Takes a line's number, and why it is left out.


class FileColumn(NamedTuple):
    position: int
    name: str
    unit: str = ""  # From its name or its flag.
    flagged: bool = False

    def __str__(self) -> str:
        return f"column {self.name}" if self.name.isdigit() else f"`{self.name[:60]}`"


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def are_labels(cells: list[str]) -> bool:
    """A quick test of many. If it holds, `label` changes none of them."""
    text, sizes = "".join(cells), set(map(len, cells))
    is_plain = text.isascii() and text.isprintable() and " " not in text and max(sizes, default=0) <= MAX_LABEL_CHARS
    may_be_missing = min(sizes, default=0) <= max(map(len, MISSING))
    return is_plain and (not may_be_missing or MISSING.isdisjoint(map(str.lower, cells)))


def label(value: object) -> str:
    text = value[: 2 * MAX_LABEL_CHARS].strip() if isinstance(value, str) else ""
    if not (text.isascii() and text.isprintable()):
        letters = unicodedata.normalize("NFC", _TERMINAL_CODES.sub("", text))
        text = "".join(" " if unicodedata.category(letter) in ("Cc", "Cs") else letter for letter in letters).strip()
    return "" if is_missing(text) else text[:MAX_LABEL_CHARS]


class FileTable(ABC):
    def __init__(self, file: File, names: list[str], headed: bool, separator: str) -> None:
        self.file, self.names, self.headed, self.separator = file, names, headed, separator
        self.tool, self.unit = UNKNOWN, ""  # The unit is of all its times, if the file states one.

    @abstractmethod
    def rows(self, skip: Skip = lambda line, why: None) -> Iterator[Line]:
        """Each call reads the file from its start."""

    def batches(self, skip: Skip = lambda line, why: None) -> Iterator[Batch]:
        """The same rows, many at a time."""
        return batched(self.rows(skip))

    @cached_property
    def sample(self) -> list[Line]:
        """Rows spread over the whole file, with its last one and the first that fills each column."""
        spread: list[Line] = []
        firsts: dict[int, Line] = {}  # By column.
        stride, seen, chars, batch = 1, 0, 0, None
        for batch in self.batches():
            for at in set(range(batch.width)) - firsts.keys():
                if (filled := np.flatnonzero(~batch.cells(at).coded().where(is_missing))).size:
                    [firsts[at]] = batch.rows(filled[:1])
            spread += (new := batch.rows(np.arange(-seen % stride, batch.lines.size, stride)))
            seen, chars = seen + batch.lines.size, chars + sum(len("".join(cells)) for _, cells in new)
            while len(spread) > MAX_SAMPLE_ROWS or (chars > MAX_SAMPLE_CHARS and len(spread) > 2):
                spread, stride, chars = spread[::2], stride * 2, chars // 2
        if batch is None:
            return []
        kept = dict([*firsts.values(), *spread, *batch.last_rows(1)])
        return [(line, kept[line] + [""] * (batch.width - len(kept[line]))) for line in sorted(kept)]

    @property
    def first_line(self) -> int:
        number, _cells = self.sample[0]
        return number

    def values(self, column: FileColumn) -> list[tuple[int, str]]:
        """The sample's filled cells, each with its line."""
        cells = ((line, cells[column.position]) for line, cells in self.sample)
        return [(line, cell.strip()) for line, cell in cells if not is_missing(cell)]

    def all_names(self) -> list[str]:
        return self.names

    def place(self, line: int) -> str:
        return f"line {line}"

    def skip(self, line: int, why: str) -> None:
        self.file.skip(self.place(line), why)

    def refusal(self, cause_and_fix: str, line: int | None = None) -> LaggardError:
        return LaggardError(f"{self.file.name}{'' if line is None else f', {self.place(line)}'}: {cause_and_fix}")

    def require_rows(self) -> None:
        if not self.sample:
            next(self.rows(self.skip), None)
            skipped = "".join(f" ({where}: {why})" for why, where in list(self.file.first_skipped.items())[:1])
            raise self.refusal(
                f"it has no whole row of values{skipped}; mend it, or wait until its writer has finished"
            )
