"""Reads dates and times of day as programs and spreadsheets spell them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple

from dateutil.parser import parse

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
        return self._place(*self.split(cell))

    def from_wall_ms(self, wall_ms: int) -> int:
        """From what the wall clock showed, counted as if it were UTC."""
        minutes, within_ms = divmod(wall_ms, 60_000)
        moment = datetime(1970, 1, 1, tzinfo=self._zone) + timedelta(minutes=minutes)
        return self._place(Minute(*_both_ns(moment), has_zone=False, has_date=True), within_ms * 10**6)

    def rewind(self) -> None:
        self._previous_ns = 0

    def _place(self, minute: Minute, within_ns: int) -> int:
        t_ns = minute.earlier_ns + within_ns
        if t_ns < self._previous_ns - _OUT_OF_ORDER_NS:
            t_ns = minute.later_ns + within_ns
        self._previous_ns = t_ns
        return t_ns

    def split(self, cell: str) -> tuple[Minute, int]:
        """The minute, and the nanoseconds within it. dateutil is slow and drops nanoseconds, so it gets no seconds."""
        if len(cell) > 100:
            raise ValueError("too long for a time")
        if not (match := _SECONDS.search(cell)):
            if epoch := _POWERSHELL.fullmatch(cell):
                return Minute(0, 0, has_zone=True, has_date=True), int(epoch[1]) * 10**6
            return _minute(cell, self._zone, self._order), 0
        minute = _minute(cell[: match.end(1)] + cell[match.end() :], self._zone, self._order)
        return minute, int(match[2] + (match[3] or "").ljust(9, "0"))


def is_date(cell: str) -> bool:
    for order in ("dmy", "mdy"):
        try:
            Dates(UTC, order)(cell)
        except ValueError:
            continue
        return True
    return False


def has_two_readings(cell: str) -> bool:
    """As 03/04/2026 has. Nobody writes the month first with dots."""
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
    text = " ".join(_IGNORED.sub(" ", text.strip(" '[]").upper()).split())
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
