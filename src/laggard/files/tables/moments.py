"""Reads a column's times: as dates, since the epoch, in spreadsheet days or on a clock of its own."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache, partial
from itertools import chain
from statistics import median_low
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from dateutil.parser import parse

from laggard.diagnosis.arrays import Array
from laggard.files.file import File
from laggard.files.tables.batches import UNREAD, BulkReader
from laggard.files.tables.columns import DATE_ORDERS, flag_for
from laggard.files.tables.fields import NS_IN
from laggard.files.tables.numbers import Numbers, ToFloat, ToNs, bulk_reader, readable
from laggard.files.tables.table import FileColumn, FileTable
from laggard.records.times import DAY

if TYPE_CHECKING:
    from laggard.files.tables.arrow import ArrowCells

EPOCH_NS = range(10**18, 4_100_000_000 * 10**9)  # From 2001 to 2099.
_SERIAL_DAYS = (40_000, 55_000)  # From 2009 to 2050.
_SERIAL_DAY_0 = datetime(1899, 12, 30)  # noqa: DTZ001
_MAX_SERIAL_SPREAD_DAYS = 400
_SEVERAL_NUMBERS = re.compile(r"[;|]|\.\d+[, ]+\d|, \d|^\d+( \d+){2,}$")
_MONTH = "JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC"
_SECONDS = re.compile(r"(?<![\d+-])(\d\d?:\d\d):([0-5]\d|60)(?:[.,:](\d{1,9})\d*)?(?!\d)")
_YEAR_LAST = re.compile(r"(?!\W*\d{4}).*?(?<!\d)(\d\d?)([/.-])\s?(\d\d?)\2\s?(?:\d\d|\d{4})(?!\d)")
# Without a year or a month that is plain to see, dateutil would make a date of a list of numbers, or guess its order.
_PLAIN_DATE = re.compile(r"^\d{4}\W+\d\d?\W+\d|" + _MONTH)
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(?![.\d])")
# Separators that dateutil refuses, and a zone's name beside its offset: it would read GMT+2 as two hours behind.
_IGNORED = re.compile(
    r"[_@年月日]|(?<=\d{4}):|\. |\[.*|\(.*\)"
    r"|(UTC|GMT|(?<=:\d\d )[A-Z]{3,5})(?= ?[+-])|((?<=[+-]\d{4})|(?<=[+-]\d\d:\d\d)) [A-Z]{3,5}$"
)
# dateutil takes what a text lacks from a default, so reading it with two defaults shows what it lacks.
_DEFAULTS = datetime(1970, 1, 2), datetime(1972, 3, 4)  # noqa: DTZ001
# Such as 20260304_101500.
_COMPACT = re.compile(r"^(20\d\d)-?([01]\d)-?([0-3]\d)[_T -]([0-2]\d)[:-]?([0-5]\d)[:-]?([0-5]\d)(?!\d)")
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:?\d\d)?$")
_POWERSHELL = re.compile(r"/Date\((\d{1,15})\)/")  # Epoch milliseconds, from ConvertTo-Json.
_OUT_OF_ORDER_NS = 20 * 60 * 10**9  # How far a log's times may run back without the clocks having been put back.


class Minute(NamedTuple):
    earlier_ns: int
    later_ns: int  # Another only in the hour that comes twice when summer time ends.
    has_zone: bool
    has_date: bool


class Dates:
    """Reads one log's times, in their order. `order` is "dmy" or "mdy"."""

    def __init__(self, zone: tzinfo | None, order: str = "dmy") -> None:
        self._zone, self._order, self._previous_ns = zone or UTC, order, 0

    def __call__(self, cell: str) -> int:
        """Epoch nanoseconds. Raises ValueError."""
        minute, within_ns = self.split(cell)
        t_ns = minute.earlier_ns + within_ns
        if t_ns < self._previous_ns - _OUT_OF_ORDER_NS:
            t_ns = minute.later_ns + within_ns
        self._previous_ns = t_ns
        return t_ns

    def in_bulk(self, cells: "ArrowCells", have_zone: bool) -> Array:
        """ISO times. Around a change of the clocks their order matters, so those days are left to single reads."""
        times = cells.iso_times_ns(have_zone)
        days = np.where((times >= EPOCH_NS.start) & (times < EPOCH_NS.stop), times // DAY, 0)
        distinct, places = np.unique(days, return_inverse=True)
        offsets = np.array([0 if have_zone else self._offset_ns(day) for day in distinct.tolist()], int)[places]
        return np.where((days == 0) | (offsets == UNREAD), UNREAD, times - offsets)

    def _offset_ns(self, day: int) -> int:
        before, after = (datetime.fromtimestamp(each * 86_400, self._zone).utcoffset() for each in (day - 1, day + 2))
        return round(before.total_seconds()) * 10**9 if before == after and before is not None else UNREAD

    def rewind(self) -> None:
        self._previous_ns = 0

    def split(self, cell: str) -> tuple[Minute, int]:
        """The minute, and the nanoseconds within it. dateutil is slow and drops nanoseconds, so it gets no seconds."""
        if len(cell) > 100:
            raise ValueError("too long for a time")
        if cell[10:14:3] not in ("T:", " :"):
            cell = _COMPACT.sub(r"\1-\2-\3 \4:\5:\6", cell)
        if not (match := _SECONDS.search(cell)):
            if epoch := _POWERSHELL.fullmatch(cell):
                return Minute(0, 0, has_zone=True, has_date=True), int(epoch[1]) * 10**6
            return _minute(cell, self._zone, self._order), 0
        minute = _minute(cell[: match.end(1)] + cell[match.end() :], self._zone, self._order)
        return minute, int(match[2] + (match[3] or "").ljust(9, "0"))


def is_date(cell: str) -> bool:
    return any(readable(Dates(UTC, order), [cell]) for order in DATE_ORDERS)


def has_two_readings(cell: str) -> bool:
    """Whether day and month could be swapped, as in 03/04/2026. Nobody writes the month first with dots."""
    match = _YEAR_LAST.match(cell)
    return bool(match and match[2] != "." and int(match[1]) != int(match[3]))


def shown_order(cells: Iterable[str]) -> str | None:
    for cell in cells:
        if (match := _YEAR_LAST.match(cell)) and (int(match[1]) > 12) != (int(match[3]) > 12):
            return "dmy" if int(match[1]) > 12 else "mdy"
    return None


@lru_cache(maxsize=4096)
def _minute(text: str, zone: tzinfo, order: str) -> Minute:
    year_last = _YEAR_LAST.match(text)
    text = text.strip(" '[]").upper().replace(".M.", "M ")  # As in "1:00 P.M. EST".
    text = " ".join(_IGNORED.sub(" ", text).split())
    has_date = bool(year_last or _PLAIN_DATE.search(text))
    if not (has_date or _TIME_OF_DAY.match(text)):
        raise ValueError("not a time")
    if ":" not in text and len(re.findall(rf"\d+|{_MONTH}", text)) > 3:
        raise ValueError("a time of day without a colon")  # dateutil reads 10-05 as ten o'clock in the zone -05.
    day_first = bool(year_last) and order == "dmy"
    try:
        moment, other = (_parse(text, default, day_first) for default in _DEFAULTS)
    except ArithmeticError:
        raise ValueError("out of range") from None
    if other - moment != (timedelta() if has_date else _DEFAULTS[1] - _DEFAULTS[0]):
        raise ValueError("only part of a date")
    # dateutil swaps day and month where the order that it was given does not fit.
    if year_last and moment.day != int(year_last[1 if day_first else 3]):
        raise ValueError("day and month are in the other order")
    return Minute(*_both_ns(moment.replace(tzinfo=moment.tzinfo or zone)), bool(moment.tzinfo), has_date)


def _parse(text: str, default: datetime, day_first: bool) -> datetime:
    try:
        return datetime.fromisoformat(text)  # Most logs write this form, and dateutil is far slower.
    except ValueError:
        return parse(text, default=default, dayfirst=day_first, tzinfos=_zone_of)


def _zone_of(_name: str | None, offset_s: int | None) -> tzinfo | None:
    """Only an offset counts, since names such as CST have several meanings."""
    return None if offset_s is None else timezone(timedelta(seconds=offset_s))


def _both_ns(moment: datetime) -> tuple[int, int]:
    first, second = (round(moment.replace(fold=fold).timestamp()) * 10**9 for fold in (0, 1))
    return first, max(first, second)


class TimeReader(NamedTuple):
    read: ToNs
    told: str  # How, for the note on what was chosen.
    kind: Literal["epoch", "relative", "length"]
    in_bulk: BulkReader | None = None


class TimeColumns:
    """The time columns of one table, which share an order of day and month, and a zone."""

    def __init__(self, table: FileTable, columns: dict[str, FileColumn], numbers: Numbers) -> None:
        self._table, self._columns, self._numbers = table, columns, numbers
        self._order = self._date_order()
        self._local, self._utc = Dates(table.file.options.zone, self._order), Dates(None, self._order)

    def moments(self, field: str, unit: str = "") -> TimeReader | None:
        """None for plain numbers of no known unit. `unit` stands in where the column names none."""
        column = self._columns[field]
        dates = self._utc if column.unit == "utc" else self._local
        cells = first_items(self._table, column)
        if dated := [cell for cell in cells[:50] if is_date(cell)]:
            return self._dated(column, dates, dated[0])
        to_float = self._numbers.reader(column)
        if not (numbers := [number for number in readable(to_float, cells) if abs(number) < 1e20]):
            raise self._table.refusal(
                f"{cells[0][:40]!r} in {column} is not a time, or has lost its date and hour; save times like "
                f"2026-03-01T03:00:00.250Z, or leave the column out with --column {field}=none",
                self._table.values(column)[0][0],
            )
        if epoch := epoch_unit(median_low(numbers), column.unit):
            return _counting(to_float, epoch, f"epoch {epoch}", "epoch")
        if unit := column.unit if column.unit in NS_IN else unit:
            return _counting(to_float, unit, f"{unit}, own clock", "relative")
        if _are_serial_days(numbers):
            if column.unit != "utc":
                note_zone(self._table.file)
            return TimeReader(lambda cell: dates(_from_serial(to_float(cell))), "spreadsheet days", "epoch")
        return None

    def rewind(self) -> None:
        self._local.rewind()
        self._utc.rewind()

    def _dated(self, column: FileColumn, dates: Dates, first: str) -> TimeReader:
        in_bulk = None
        with suppress(ValueError):
            minute, _ = dates.split(first)
            if not minute.has_date:
                return TimeReader(dates, "time of day", "relative")
            if not minute.has_zone and column.unit != "utc":
                note_zone(self._table.file)
            in_bulk = partial(dates.in_bulk, have_zone=minute.has_zone) if _ISO.match(first) else None
        order = {"dmy": ", day first", "mdy": ", month first"}[self._order] if has_two_readings(first) else ""
        return TimeReader(dates, f"dates{order}", "epoch", in_bulk)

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
    if file.options.zone is None:
        file.note_once("Its times name no zone and were taken as UTC; --time-zone changes that.")


def is_dated(table: FileTable, column: FileColumn) -> bool:
    """Whether it holds dates or epoch times, and so no lengths of time."""
    cells = first_items(table, column)[:50]
    numbers = readable(lambda cell: float(cell.replace(",", ".")), cells)
    epochs = [number for number in numbers if epoch_unit(number, column.unit)]
    return 2 * (sum(map(is_date, cells)) + len(epochs)) > len(cells)


def first_items(table: FileTable, column: FileColumn) -> list[str]:
    """The sample's values, with a list's first item in place of the list."""
    cells = (cell for _, cell in table.values(column))
    return [(items(cell) or [""])[0] if is_list(cell) and not is_date(cell) else cell for cell in cells]


def is_list(cell: str) -> bool:
    return cell.startswith("[") or bool(_SEVERAL_NUMBERS.search(cell))


def epoch_unit(number: float, named: str) -> str:
    """The unit in which a number is a date of this century, if any."""
    units = [named] if named in NS_IN else ["s", "ms", "us", "ns"]
    return next((unit for unit in units if EPOCH_NS.start <= number * NS_IN[unit] < EPOCH_NS.stop), "")


def items(cell: str) -> list[str]:
    """Splits a cell that holds a list."""
    inner = cell.strip("[]() \t")
    separator = next((mark for mark in ";|," if mark in inner), None)
    return [item.strip("\"' ") for item in inner.split(separator) if item.strip()]


def _are_serial_days(numbers: list[float]) -> bool:
    inside = [number for number in numbers if _SERIAL_DAYS[0] < number < _SERIAL_DAYS[1]]
    return len(inside) > 0.9 * len(numbers) and max(inside) - min(inside) < _MAX_SERIAL_SPREAD_DAYS


def _from_serial(days: float) -> str:
    """A spreadsheet keeps times to the millisecond."""
    return (_SERIAL_DAY_0 + timedelta(milliseconds=round(days * 86_400_000))).isoformat()


def _counting(to_float: ToFloat, unit: str, told: str, kind: Literal["epoch", "relative"]) -> TimeReader:
    scale = NS_IN[unit]
    plain_ns = bulk_reader(to_float, scale, EPOCH_NS.stop)

    def read(cell: str) -> int:
        if cell.isdigit() and len(cell) < 20:
            return int(cell) * scale
        if not abs(ns := to_float(cell) * scale) < 1e20:
            raise ValueError("out of range")
        # A double holds today's time to a quarter of a microsecond; the rest is noise.
        return round(ns / 1000) * 1000 if ns > 1e17 else round(ns)

    def in_bulk(cells: "ArrowCells") -> Array:
        ns, whole = plain_ns(cells), cells.integers()
        rounded = np.where(ns > 1e17, np.rint(ns / 1000).astype(int) * 1000, ns)
        return np.where((whole == UNREAD) | (ns == UNREAD), rounded, whole * scale)

    return TimeReader(read, told, kind, in_bulk)
