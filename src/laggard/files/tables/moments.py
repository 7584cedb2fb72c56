"""Settles how a column tells the time: as dates, since the epoch, in spreadsheet days or on a clock of its own."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from statistics import median_low
from typing import NamedTuple

from laggard.files.file import File
from laggard.files.tables.columns import DATE_ORDERS, flag_for
from laggard.files.tables.dates import Dates, has_two_readings, is_date, shown_order
from laggard.files.tables.names import NS_IN
from laggard.files.tables.numbers import Numbers, ToFloat
from laggard.files.tables.table import FileColumn, FileTable

ToNs = Callable[[str], int]  # Raises ValueError.

EPOCH_NS = range(10**18, 4_100_000_000 * 10**9)  # From 2001 to 2099.
_SERIAL_DAYS = (40_000, 55_000)  # From 2009 to 2050.
_SERIAL_OF_1970 = 25_569
_MAX_SERIAL_SPREAD_DAYS = 400
_SEVERAL_NUMBERS = re.compile(r"[;|]|\.\d+[, ]+\d|, \d|^\d+( \d+){2,}$")


class Moments(NamedTuple):
    read: ToNs
    told: str  # How, for the note on what was chosen.
    is_epoch: bool


class TimeColumns:
    """The time columns of one table, which share an order of day and month, and a zone."""

    def __init__(self, table: FileTable, columns: dict[str, FileColumn], numbers: Numbers) -> None:
        self._table, self._columns, self._numbers = table, columns, numbers
        self._order = self._date_order()
        self._local, self._utc = Dates(table.file.options.zone, self._order), Dates(None, self._order)

    def moments(self, field: str, unit: str = "") -> Moments | None:
        """None for plain numbers of no known unit. `unit` stands in where the column names none."""
        column = self._columns[field]
        cells = first_items(self._table, column)
        if dated := [cell for cell in cells[:50] if is_date(cell)]:
            return self._dated(column, dated[0])
        to_float = self._numbers.reader(column)
        if not (numbers := [number for number in readable(to_float, cells) if abs(number) < 1e20]):
            raise self._table.refusal(
                f"{cells[0][:40]!r} in {column} is not a time, or has lost its date and hour; save times like "
                f"2026-03-01T03:00:00.250Z, or leave the column out with --column {field}=none",
                self._table.values(column)[0][0],
            )
        named = column.unit if column.unit in NS_IN else ""
        if epoch := epoch_unit(median_low(numbers), named):
            return Moments(_counting(to_float, epoch), f"epoch {epoch}", True)
        if unit := named or unit:
            return Moments(_counting(to_float, unit), f"{unit}, own clock", False)
        if _are_serial_days(numbers):
            return Moments(self._serial(column, to_float), "spreadsheet days", True)
        return None

    def rewind(self) -> None:
        self._local.rewind()
        self._utc.rewind()

    def _dated(self, column: FileColumn, first: str) -> Moments:
        dates = self._utc if column.unit == "utc" else self._local
        with suppress(ValueError):
            minute, _ = dates.split(first)
            if not minute.has_date:
                return Moments(dates, "time of day", False)
            if not minute.has_zone and column.unit != "utc":
                note_zone(self._table.file)
        order = {"dmy": ", day first", "mdy": ", month first"}[self._order] if has_two_readings(first) else ""
        return Moments(dates, f"dates{order}", True)

    def _serial(self, column: FileColumn, to_float: ToFloat) -> ToNs:
        dates = self._utc if column.unit == "utc" else self._local
        if column.unit != "utc":
            note_zone(self._table.file)
        # A spreadsheet keeps times to the millisecond.
        return lambda cell: dates.from_wall_ms(round((to_float(cell) - _SERIAL_OF_1970) * 86_400_000))

    def _date_order(self) -> str:
        table, columns = self._table, self._columns
        if given := [column.unit for column in columns.values() if column.unit in DATE_ORDERS]:
            return given[0]
        values = [(field, line, cell) for field, column in columns.items() for line, cell in table.values(column)]
        if not (unclear := [value for value in values if has_two_readings(value[2])]):
            return "dmy"
        whole = (cells[column.position] for _, cells in table.rows() for column in columns.values())
        if order := shown_order(chain((cell for _, _, cell in values), whole)):
            return order
        field, line, cell = unclear[0]
        raise table.refusal(
            f"the date {cell[:40]!r} is ambiguous, and no row shows whether the day or the month comes first; "
            f"say which with {flag_for(field, columns[field], 'dmy')} or :mdy",
            line,
        )


def note_zone(file: File) -> None:
    note = "Its times name no zone and were taken as UTC; --time-zone changes that."
    if file.options.zone is None and note not in file.notes:
        file.notes.append(note)


def is_dated(table: FileTable, column: FileColumn) -> bool:
    """Whether it holds dates or epoch times, and so no lengths of time."""
    cells = first_items(table, column)[:50]
    named = column.unit if column.unit in NS_IN else ""
    numbers = readable(lambda cell: float(cell.replace(",", ".")), cells)
    return 2 * (sum(map(is_date, cells)) + sum(bool(epoch_unit(number, named)) for number in numbers)) > len(cells)


def first_items(table: FileTable, column: FileColumn) -> list[str]:
    """The sample's values, with a list's first item in place of the list."""
    cells = (cell for _, cell in table.values(column))
    return [(items(cell) or [""])[0] if is_list(cell) and not is_date(cell) else cell for cell in cells]


def is_list(cell: str) -> bool:
    return cell.startswith("[") or bool(_SEVERAL_NUMBERS.search(cell))


def epoch_unit(number: float, named: str = "") -> str:
    """The unit in which a number is a date of this century, if any."""
    units = [named] if named else ["s", "ms", "us", "ns"]
    return next((unit for unit in units if EPOCH_NS.start <= number * NS_IN[unit] < EPOCH_NS.stop), "")


def items(cell: str) -> list[str]:
    """Of a cell that holds a list."""
    inner = cell.strip("[]() \t")
    separator = next((mark for mark in ";|," if mark in inner), None)
    return [item.strip("\"' ") for item in inner.split(separator) if item.strip()]


def readable(read: Callable[[str], float], cells: Sequence[str]) -> list[float]:
    numbers = []
    for cell in cells:
        with suppress(ValueError, OverflowError):
            numbers.append(read(cell))
    return numbers


def _are_serial_days(numbers: list[float]) -> bool:
    inside = [number for number in numbers if _SERIAL_DAYS[0] < number < _SERIAL_DAYS[1]]
    return len(inside) > 0.9 * len(numbers) and max(inside) - min(inside) < _MAX_SERIAL_SPREAD_DAYS


def _counting(to_float: ToFloat, unit: str) -> ToNs:
    scale = NS_IN[unit]

    def read(cell: str) -> int:
        if cell.isdigit() and len(cell) < 20:
            return int(cell) * scale
        if not abs(ns := to_float(cell) * scale) < 1e20:
            raise ValueError("out of range")
        # A double holds today's time to a quarter of a microsecond; the rest is noise.
        return round(ns / 1000) * 1000 if ns > 1e17 else round(ns)

    return read
