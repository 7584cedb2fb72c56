"""What `whatif` is asked, from flags or from a URL."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from laggard.diagnosis.causes import BY_NAME
from laggard.errors import LaggardError
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.runtime.units import parse_duration_ns

MAX_CALLS = 10_000
MAX_OF_A_KIND = 8
TENANT = "tenant="


class Delay(NamedTuple):
    """One of the two is known."""

    ms: float | None = None
    level: float | None = None


class Asked(NamedTuple):
    fan_outs: list[int]
    hedges: list[Delay]
    without: list[str]  # Causes, and tenants after TENANT.


def parse_asked(fan_outs: Sequence[str], hedges: Sequence[str], without: Sequence[str]) -> Asked:
    if max(map(len, (fan_outs, hedges, without))) > MAX_OF_A_KIND:
        raise LaggardError(f"there are over {MAX_OF_A_KIND} what-ifs of one kind; ask for fewer at once")
    return Asked(list(map(_calls, fan_outs)), list(map(_delay, hedges)), list(map(_removed, without)))


def _calls(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_CALLS:
        raise LaggardError(f"{text[:40]!r} is not a fan-out; give a number of calls from 1 to {MAX_CALLS:,}")
    return int(text)


def _delay(text: str) -> Delay:
    if match := re.fullmatch(r"[pP]([1-9][0-9]?(?:\.[0-9]{1,3})?)", text):
        return Delay(level=round(float(match[1]) / 100, 5))
    try:
        return Delay(ms=parse_duration_ns(text) / 1e6)
    except LaggardError:
        raise LaggardError(f"{text[:40]!r} is not a delay; write it like 200ms, 2s or p95") from None


def _removed(text: str) -> str:
    if text not in BY_NAME and not (text.startswith(TENANT) and 0 < len(text) - len(TENANT) <= MAX_LABEL_CHARS):
        raise LaggardError(f"{text[:40]!r} cannot be taken away; give {TENANT}NAME or one of {', '.join(BY_NAME)}")
    return text
