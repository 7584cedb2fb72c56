"""Durations, times, counts and text, as people write and read them."""

import re
import time
from datetime import UTC, datetime, timedelta, tzinfo
from datetime import time as time_type

from laggard.errors import LaggardError
from laggard.records.summary import TimeRange
from laggard.records.times import UNITS_NS

DEFAULT_SINCE = "24h"


def parse_duration_ns(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(ms|[smhd])", text.strip().lower())
    if not match or not float(match[1]):
        raise LaggardError(f"{text[:40]!r} is not a length of time; write it like 90s, 15m, 1h or 30d")
    return round(float(match[1]) * UNITS_NS[match[2]])


def since(text: str, now_ns: int | None = None) -> TimeRange:
    """Open at the end, since another host's clock may be ahead."""
    return TimeRange(max(0, (now_ns or time.time_ns()) - parse_duration_ns(text)))


def typed_time(text: str, now_ns: int, zone: tzinfo | None = None) -> datetime:
    """A time without a zone is in `zone`, or else this machine's. One without a date is the latest up to now."""
    text = re.sub(r" ?(utc|z)$", "Z", text.strip(), flags=re.IGNORECASE)
    try:
        if is_time_of_day(text):
            clock = time_type.fromisoformat(text.zfill(len(text) + (text[1] == ":")))
            today = utc(now_ns).astimezone(clock.tzinfo or zone).date()
            days = (_in_zone(datetime.combine(today - timedelta(back), clock), zone) for back in (0, 1))
            return next(each for each in days if each <= utc(now_ns))
        if 1970 <= (found := datetime.fromisoformat(text)).year <= 2200:
            return _in_zone(found, zone)
    except (ValueError, StopIteration):
        pass
    raise LaggardError(f"{text[:40]!r} is not a time; write it like 03:57, 03:57Z or 2026-03-01T03:57:00+01:00")


def is_time_of_day(text: str) -> bool:
    return bool(re.match(r"[0-9]{1,2}:", text.strip()))


def _in_zone(found: datetime, zone: tzinfo | None) -> datetime:
    return found if found.tzinfo else found.replace(tzinfo=zone) if zone else found.astimezone()


def epoch_ns(found: datetime) -> int:
    return max(0, round(found.timestamp() * 1e6) * 1000)


def duration(ms: float) -> str:
    return f"{ms / 1000:,.2f} s" if ms >= 1000 else f"{number(ms)} ms"


def round_duration(ms: float) -> str:
    """For a round number, such as a tick of an axis."""
    return f"{ms / 1000:g} s" if ms >= 1000 else f"{ms:g} ms"


def lasting(length_ns: float) -> str:
    seconds = length_ns / 1e9
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size or seconds == size), ("s", 1))
    return f"{seconds / size:.0f} {unit}"


def number(value: float) -> str:
    """About three figures."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def utc(t_ns: int) -> datetime:
    return datetime.fromtimestamp(t_ns / 1e9, UTC)


def time_of_day(t_ns: int) -> str:
    return f"{utc(t_ns):%H:%M:%S %Z}"


def moment(t_ns: int) -> str:
    return f"{utc(t_ns):%Y-%m-%d %H:%M:%S %Z}"


def time_span(first_ns: int, last_ns: int, zone: tzinfo = UTC) -> str:
    first, last = utc(first_ns).astimezone(zone), utc(last_ns).astimezone(zone)
    return f"{first:%Y-%m-%d %H:%M:%S} to {last:{'' if first.date() == last.date() else '%Y-%m-%d '}%H:%M:%S %Z}"


def several(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]
