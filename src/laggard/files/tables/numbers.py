"""Reads numbers and lengths of time, with the decimal mark and the thousands separators that their table uses."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.files.tables.batches import UNREAD, BulkReader
from laggard.files.tables.fields import NS_IN, unit_of
from laggard.files.tables.table import FileColumn, FileTable

if TYPE_CHECKING:
    from laggard.files.tables.arrow import ArrowCells

Cell = TypeVar("Cell")
Value = TypeVar("Value")
# Both raise ValueError.
ToFloat = Callable[[str], float]
ToNs = Callable[[str], int]

MAX_DURATION_NS = 24 * NS_IN["h"]
_PART = re.compile(r"([\d.,][\d.,\s]*?(?:e[-+]?\d+)?)\s*([a-zµμ]+)\s*")
_CLOCK = re.compile(r"(?:0 days )?(?:(\d\d?):)?(\d\d?):(\d\d(?:[.,]\d+)?)")
_NUMBER = re.compile(r"[-+]?([\d.,]+)(?:[eE][-+]?\d+)?\s*[^\d\s.,]{0,12}")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


class Numbers:
    """A column's own values settle its decimal mark; failing that, the table's other numbers do."""

    def __init__(self, table: FileTable, columns: Iterable[FileColumn]) -> None:
        self._table = table
        self._marks = {column.position: _mark(cell for _, cell in table.values(column)) for column in columns}

    def reader(self, column: FileColumn, whole: bool = False) -> ToFloat:
        """`whole` is for counts, in which 1,234 is plain."""
        shown = set(self._marks.values()) - {""}
        mark = self._marks.get(column.position) or self._mark_in_whole_column(column)
        if not mark and len(shown) == 1 and self._table.separator:
            mark = shown.pop()
        return _with_comma if (mark or self._unshown_mark(column, whole)) == "," else with_point

    def _mark_in_whole_column(self, column: FileColumn) -> str:
        if not any(_EITHER.fullmatch(_digits(cell)) and "," in cell for _, cell in self._table.values(column)):
            return ""
        return next(filter(None, (_mark([cells[column.position]]) for _, cells in self._table.rows())), "")

    def _unshown_mark(self, column: FileColumn, whole: bool) -> str:
        values = [(line, _digits(cell)) for line, cell in self._table.values(column)]
        line, value = next(((line, cell) for line, cell in values if _EITHER.fullmatch(cell)), (0, ""))
        may_be_continental = self._table.separator in (";", "\t")
        if whole or not value:
            return "," if "." in value and may_be_continental and not value.endswith("000") else "."
        # With thousands separators, values under 1,000 have no mark at all.
        has_bare = any(cell.isdigit() and int(cell[:9]) > 9 for _, cell in values)
        if "." in value and not (may_be_continental and has_bare):
            return "."
        if "," in value and self._table.separator == ";" and not has_bare:
            return ","
        raise self._table.refusal(
            f"{value} in {column} is ambiguous: it may be {re.sub('[.,]', '', value)} or {value.replace(',', '.')} "
            "with decimals; save the column without thousands separators and with decimal points",
            line,
        )


def number_reader(cells: Iterable[str]) -> ToFloat:
    return _with_comma if _mark(cells) == "," else with_point


def readable(read: Callable[[Cell], Value], cells: Iterable[Cell]) -> list[Value]:
    values = []
    for cell in cells:
        with suppress(ValueError, OverflowError):
            values.append(read(cell))
    return values


def with_point(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        text = _plain(cell)
        return float(text.replace(",", "") if _GROUPED["."].fullmatch(text) else text)


def _with_comma(cell: str) -> float:
    text = _plain(cell)
    if "." in text and not _GROUPED[","].fullmatch(text):
        raise ValueError("a decimal point among decimal commas")
    return float(text.replace(".", "").replace(",", "."))


def _plain(cell: str) -> str:
    text = cell.strip() if cell.isascii() else unicodedata.normalize("NFKC", cell[:100]).strip().replace("−", "-")
    return _SPACED_THOUSANDS.sub("", text)


def _digits(cell: str) -> str:
    """A number's digits and marks, without its sign and unit."""
    match = _NUMBER.fullmatch(_plain(cell[:100]))
    return match[1] if match else ""


def _mark(cells: Iterable[str]) -> str:
    """The decimal mark that most cells show, or "" if none does."""
    votes = Counter[str]()
    for digits in map(_digits, cells):
        marks = re.findall("[.,]", digits)
        if marks and not _EITHER.fullmatch(digits):
            only_groups = len(marks) > 1 and len(set(marks)) == 1
            votes[".,".replace(marks[0], "") if only_groups else marks[-1]] += 1
    return max(votes, key=votes.__getitem__, default="")


def duration_reader(to_float: ToFloat, unit: str) -> ToNs:
    """Reads plain numbers in `unit`, and values like `350 ms`, `1m2.5s` and `0:01:02.5`, which need none."""
    scale = NS_IN.get(unit)

    def read(cell: str) -> int:
        try:
            number = to_float(cell)
        except ValueError:
            ns = _spelled_ns(cell.strip().lower(), to_float)
        else:
            if scale is None and number:
                raise ValueError("no unit")
            ns = number * (scale or 0)
        if not 0 <= ns <= MAX_DURATION_NS:
            raise ValueError("out of range")
        return round(ns)

    return read


def bulk_reader(to_float: ToFloat, scale: int, most: float, whole: bool = False) -> BulkReader:
    """For the plain numbers that, times `scale`, lie from 0 to `most`. It rounds them, unless they must be `whole`."""

    def read(cells: "ArrowCells") -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            numbers = cells.floats(decimal_comma=to_float is _with_comma) * scale
            rounded = np.rint(numbers)
            fits = (numbers >= 0) & (numbers <= most) & (rounded == numbers if whole else True)
            return np.where(fits, rounded.astype(int), UNREAD)

    return read


def needs_unit(cells: Sequence[str], to_float: ToFloat) -> bool:
    """A few bare numbers among values with units are faulty rows, not a faulty column."""
    bare = [number for number in readable(to_float, cells) if 0 < number < float("inf")]
    return len(bare) > len(cells) / 100 and len(bare) > len(readable(duration_reader(to_float, ""), cells)) / 10


def agreeing_unit(numbers_and_ns: Sequence[tuple[float, float]]) -> str:
    """The unit in which the numbers add up to about the nanoseconds beside them, if any."""
    pairs = sorted((pair for pair in numbers_and_ns if 0 < pair[0] < 1e18 and pair[1] >= 0), key=max)
    usual = pairs[: len(pairs) - len(pairs) // 10]
    total, total_ns = sum(number for number, _ in usual), sum(ns for _, ns in usual)
    return next((unit for unit in ("s", "ms", "us", "ns") if total_ns / 2 < total * NS_IN[unit] < total_ns * 2), "")


def _spelled_ns(text: str, to_float: ToFloat) -> float:
    if len(text) > 40:
        raise ValueError("too long for a duration")
    if clock := _CLOCK.fullmatch(text):
        if not clock[1] and clock[3].isdigit():
            raise ValueError("1:30 may be hours or minutes")
        return (int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))) * 1e9
    text = text.removeprefix("pt")
    parts = [(number, NS_IN.get(unit_of(unit))) for number, unit in _PART.findall(text)]
    if not parts or _PART.sub("", text) or not all(scale for _, scale in parts):
        raise ValueError("not a duration")
    return sum(to_float(number) * (scale or 0) for number, scale in parts)
