"""Finds the table in delimited text, as programs and spreadsheets save it."""

import csv
import re
from codecs import BOM_UTF8
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from laggard.files.file import MAX_LINE_CHARS, File, Piece
from laggard.files.json_values import holds_objects
from laggard.files.tables.batches import Batch, Line, batched
from laggard.files.tables.csv_records import InBulk, csv_records
from laggard.files.tables.fields import UNITS, unit_in, unit_of
from laggard.files.tables.statistics import STATISTIC
from laggard.files.tables.table import FileTable, Skip, is_missing
from laggard.files.tables.tools import HEADLESS

if TYPE_CHECKING:
    from laggard.files.tables.arrow import ArrowBatch

SEPARATORS = "\t;|,"  # The comma is last because it may be a decimal mark.
MAX_TITLE_ROWS = 50
MAX_COLUMNS = 2000
_SNIFFED_ROWS = 200
_VALUE = re.compile(r"\s*[-+]?\.?\d[\d\s.,:/+TZEe-]*([a-zA-Zµ%]{1,3}\s*)?")
_PERCENTILE = re.compile(r"\s*(50|66|75|80|9\d(\.9+)?|100)(%|th)\s*")
_TOTALS = {"total", "subtotal", "grand total", "sum", "average", "avg", "mean", "median", "minimum", "maximum"}
_NUMBERED = re.compile(r"(?!p\d).*\d[^%]*", re.IGNORECASE)  # An id or a time, unlike `P49` or `25%`.
_COMPARED_CELLS = 1000  # Above a last line that may be cut off.
_NOT_A_TABLE = re.compile(r'\s*+(<|\[\s*([\[\]{"]|$)|(.*+\n){0,3}\{)')  # XML or JSON, perhaps under a comment.
_LAST_DECIMALS = re.compile(r"[.,](\d*)\D*$")


class _Layout(NamedTuple):
    rank: tuple[int, bool, bool]  # Known names; rows of several cells agree in length; rows agree in length.
    separator: str
    header: Line | None
    body: list[Line]
    usual_width: int


class CsvTable(FileTable):
    def __init__(self, file: File, layout: _Layout) -> None:
        self._header_line, header = layout.header or (0, [])
        self._header = _trimmed(header)
        names = self._header or [str(number + 1) for number in range(layout.usual_width)]
        if not header:
            rows = [",".join(_trimmed(cells))[:100_000] for _, cells in layout.body[:5]]
            known = (each.split() for pattern, each in HEADLESS.items() if any(map(pattern.match, rows)))
            names = next((each for each in known if len(names) - len(each) in (0, 1)), names)
        super().__init__(file, names, bool(header) or names[:1] != ["1"], layout.separator)
        self._widths = {len(names), len(header), layout.usual_width}
        self._units_line, self._line_width = 0, max(len(names), layout.usual_width)
        self.first_rows = [row for row in layout.body if len(row[1]) >= len(names) and len(row[1]) in self._widths]
        if header and self.first_rows and _is_units(self.first_rows[0][1]):
            self._units_line, units = self.first_rows.pop(0)
            pairs = zip(names, map(str.strip, units), strict=False)
            self.names = [f"{name} ({unit})" if _is_unit(unit) and not unit_in(name) else name for name, unit in pairs]

    def rows(self, skip: Skip = lambda line, why: None) -> Iterator[Line]:
        return (row for row in self._read(skip, lambda piece: []) if isinstance(row, tuple))

    def batches(self, skip: Skip = lambda line, why: None) -> Iterator[Batch]:
        return batched(self._read(skip, self._if_ordinary))

    def _read(self, skip: Skip, in_bulk: InBulk) -> Iterator[Line | Batch]:
        width, header_line, units_line = len(self.names), self._header_line, self._units_line
        header, above, batches = set(self._header), deque[tuple[str, str]](maxlen=_COMPARED_CELLS), list[Batch]()
        for record in csv_records(self, skip, in_bulk):
            if isinstance(record, Batch):
                batches = [record]
                yield record
                continue
            if batches:
                last_rows = batches.pop().last_rows(_COMPARED_CELLS)
                above.extend((cells[0], cells[-1] if self._line_width == width else "") for _, cells in last_rows)
            line, cells, ended = record
            first = cells[0].strip() if cells else ""
            if (not first and not _trimmed(cells)) or line in (header_line, units_line):
                continue
            if line < header_line:
                if sum(map(bool, cells)) > max(2, width / 2) and any(map(_VALUE.fullmatch, cells)):
                    skip(line, "it stands above the header")
            elif first in header and self._repeats_header(line, cells):
                continue
            elif len(cells) != width and (len(cells) < width or len(cells) not in self._widths):
                skip(line, f"it has {'fewer' if len(cells) < width else 'more'} cells than the table's {width}")
            elif _is_total(first, above[-1][0] if above else ""):
                skip(line, "it is a row of totals")
            elif not ended and _looks_cut(cells[-1], [last for _, last in above]):
                skip(line, "the file ends within its last value")
            else:
                above.append((cells[0], cells[-1]))
                yield line, cells if len(cells) == width else cells[:width]

    def _if_ordinary(self, piece: Piece) -> Sequence[Batch]:
        """Its rows, split in bulk, if `_read` would take each line just as it is."""
        text = piece.utf8
        is_within = piece.numbers.start > max(1, self._header_line, self._units_line) and text.endswith(b"\n")
        if not is_within or self.separator not in SEPARATORS or b"\x1a" in text or _has_bom(text):
            return []
        from laggard.files.tables.arrow import split_lines

        batches = list(split_lines(text, piece.numbers, self.separator, self._line_width, len(self.names)))
        return [] if any(map(self._has_odd_rows, batches)) else batches

    def _has_odd_rows(self, batch: "ArrowBatch") -> bool:
        """Whether one may be empty, a header or a total. Nearly all first cells rule that out by a digit."""
        numbered = [re.sub("[^A-Za-z0-9]", ".", name[:40]) for name in self._header if re.search(r"\d", name)]
        places = np.flatnonzero(batch.cells(0).matching("|".join([r"(?i)^\D*$|^\s*p\d", *numbered])))
        firsts = batch.cells(0).take(places).coded().mapped(str.strip)
        if firsts.where(lambda first: _is_total(first, above="1")).any():
            return True
        suspects = batch.rows(places[firsts.where({"", *self._header}.__contains__)])
        return any(not _trimmed(cells) or self._is_like_header(cells) for _, cells in suspects)

    def _repeats_header(self, line: int, cells: list[str]) -> bool:
        if self._is_like_header(cells) and _trimmed(cells) != self._header:
            raise self.refusal("a header with other columns begins here; save each table as a file of its own", line)
        return _trimmed(cells) == self._header

    def _is_like_header(self, cells: list[str]) -> bool:
        names = _trimmed(cells)
        return names == self._header or 2 * len(set(names) & set(self._header) - {""}) > len(names)


def _has_bom(text: bytes) -> bool:
    """One byte is far quicker to look for than three."""
    return BOM_UTF8[0] in text and BOM_UTF8 in text


def _is_total(first: str, above: str) -> bool:
    """By the first cells of the row and of the one above. Max may be a user, and P50 a prompt."""
    if len(first) >= 16:
        return False
    name = first.lower().rstrip(":s")
    may_be = name in ("overall", "summary") or (name[:1].isalpha() and STATISTIC.fullmatch(name))
    return name in _TOTALS or bool(may_be and _NUMBERED.fullmatch(above.strip()[:40]))


def csv_table(file: File, is_known: Callable[[str], bool]) -> CsvTable | None:
    """Looks only at the file's head. The header is the row with most known names."""
    if _NOT_A_TABLE.match(file.head) or holds_objects(file):
        return None
    csv.field_size_limit(MAX_LINE_CHARS)
    lines = [f"{line}\n" for line in file.head.split("\n")]
    declared = re.fullmatch(r'"?sep=([^\w"])"?\W*', lines[0], re.IGNORECASE)
    if declared:
        lines[0] = "\n"
    separators = declared[1].replace("\n", ",") if declared else SEPARATORS
    best = max((_layout(lines, separator, is_known) for separator in separators), key=lambda layout: layout.rank)
    known, is_grid, is_even = best.rank
    is_list = is_even and any(_VALUE.fullmatch(cells[0]) for _, cells in best.body)
    if not (known or is_grid or is_list):
        return None
    if best.usual_width > MAX_COLUMNS:
        raise file.refusal(f"over {MAX_COLUMNS:,} columns; save only those with times, counts and labels")
    return CsvTable(file, best)


def _layout(lines: list[str], separator: str, is_known: Callable[[str], bool]) -> _Layout:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: list[Line] = []
    line = 1
    with suppress(csv.Error):
        for cells in islice(reader, _SNIFFED_ROWS):
            if _trimmed(cells):
                rows.append((line, cells))
            line = reader.line_num + 1
    # A row of words with no known name is a header only above all rows of values.
    best, header, past_values = (0, 0), None, False
    for row in rows[:MAX_TITLE_ROWS]:
        names = [name for name in row[1][:MAX_COLUMNS] if name.strip()]
        is_full = 2 * len(names) > len(rows[len(rows) // 2][1])
        values = [name for name in names if _VALUE.fullmatch(name)]
        if values and not (all(map(_PERCENTILE.fullmatch, values)) and any(map(is_known, names))):
            past_values |= is_full
        elif (rank := (sum(map(is_known, names)), len(names))) > best and (rank[0] or (is_full and not past_values)):
            best, header = rank, row
    body = [row for row in rows if not header or row[0] > header[0]]
    widths = Counter(len(cells) for _, cells in body)
    usual = max(widths, key=lambda width: (widths[width], width), default=0)
    if header and any(any(cells[len(header[1]) :]) for _, cells in body if len(cells) == usual):
        usual = len(header[1])  # Only empty cells may run past the header.
    is_even = 2 * widths[usual] > len(body) and (not header or usual >= len(_trimmed(header[1])))
    return _Layout((best[0], is_even and usual > 1, is_even), separator, header, body, usual)


def _trimmed(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _is_unit(cell: str) -> bool:
    return unit_of(cell) in UNITS.values()


def _is_units(cells: list[str]) -> bool:
    return any(map(_is_unit, cells)) and not any(map(_VALUE.fullmatch, cells))


def _looks_cut(cell: str, above: list[str]) -> bool:
    """A last line with no line end is whole unless its last number is shorter than all those above it."""
    numbers = [other for other in above if other[:1].isdigit()]
    if len(numbers) < 3 or (is_missing(cell) and len(numbers) < len(above)):
        return False
    lost_decimals = _decimals(cell) < min(map(_decimals, numbers)) == max(map(_decimals, numbers))
    if len(numbers) < 10:
        return lost_decimals and len(cell) < min(map(len, numbers)) - _decimals(numbers[0]) - 1
    return lost_decimals or len(cell) < min(map(len, numbers))


def _decimals(cell: str) -> int:
    return len(match[1]) if (match := _LAST_DECIMALS.search(cell[-40:])) else 0
