"""Reads numbers with the decimal mark and the thousands separators that their table uses."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

from laggard.files.tables.table import FileColumn, FileTable

ToFloat = Callable[[str], float]  # Raises ValueError.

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
