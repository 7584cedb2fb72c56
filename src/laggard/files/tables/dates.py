"""Reads dates and times of day as programs and spreadsheets spell them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_SECONDS = re.compile(r"(?<![\d+-])(\d\d?:\d\d):([0-5]\d|60)(?:[.,:](\d{1,9})\d*)?(?!\d)")
_MINUTE = re.compile(
    r"(?P<date>.*?)(?<!\d)(?P<hour>\d\d?):(?P<minute>\d\d)\s*(?P<half>[ap]\.?m\.?)?\s*(?P<utc>z|utc|gmt)?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?\s*(?:[a-z]{3,5}|\[.*\]|\(.*\))?\s*(?P<year>\d{4})?"
)
_YEAR_LAST = re.compile(r"\s*(\d\d?)([/.-])\s?(\d\d?)\2\s?(?:\d\d|\d{4})(?!\d)")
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
    text = " ".join(text.split()).strip(" '[]").lower()
    match = _MINUTE.fullmatch(text if ":" in text else f"{text} 0:00")
    if not match or not text:
        raise ValueError("not a time")
    hour, date = int(match["hour"]), f"{match['date']} {match['year'] or ''}".strip()
    if match["half"]:
        hour = hour % 12 + (12 if match["half"][0] == "p" else 0)
    if has_zone := bool(match["utc"] or match["sign"]):
        offset = timedelta(hours=int(match["hours"] or 0), minutes=int(match["minutes"] or 0))
        zone = timezone(-offset if match["sign"] == "-" else offset)
    year, month, day = _date(date, order) if date else (1970, 1, 2)
    moment = datetime(year, month, day, hour, int(match["minute"]), tzinfo=zone)
    return Minute(*_both_ns(moment), has_zone, bool(date))


def _both_ns(moment: datetime) -> tuple[int, int]:
    first, second = (round(moment.replace(fold=fold).timestamp()) * 10**9 for fold in (0, 1))
    return first, max(first, second)


def _date(text: str, order: str) -> tuple[int, int, int]:
    numbers = re.findall(r"\d+", text)
    months = [_MONTHS.index(word[:3]) + 1 for word in re.findall("[a-z]{3,}", text) if word[:3] in _MONTHS]
    if len(numbers) + len(months) != 3 or len(months) > 1 or max(map(len, numbers)) > 4:
        raise ValueError("not a date")
    if months:
        year, day = map(int, numbers if len(numbers[0]) == 4 else reversed(numbers))
        month = months[0]
    elif len(numbers[0]) == 4:
        year, month, day = map(int, numbers)
    elif _YEAR_LAST.search(text):
        day, month, year = map(int, numbers)
        day, month = (month, day) if order == "mdy" else (day, month)
    else:
        raise ValueError("not a date")
    return year + 2000 if year < 100 else year, month, day
