"""Takes a column's name apart: `E2E Latency (ms)`, `e2eLatencyMs` and `e2e_latency_ms` are one name."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

NS_IN = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9, "h": 3600 * 10**9}
_SPELLINGS = {
    "ns": "nanos nano nanoseconds nsec",
    "us": "μs micros microseconds usec",
    "ms": "millis milliseconds millisecond msec msecs",
    "s": "sec secs second seconds",
    "min": "m mins minutes",
    "h": "hours",
    "utc": "gmt",
    "w": "watts",
    "mw": "",
    "mhz": "",
    "c": "celsius",
    "%": "percent pct",
    "bytes": "b",
    "kib": "kb",
    "mib": "mb",
    "gib": "gb",
}
UNITS = {spelling: unit for unit, others in _SPELLINGS.items() for spelling in (unit, *others.split())}
_NOT_IN_NAMES = ("min", "m", "b")  # `latency_min` is a minimum.
_GLUED = re.compile(r"(.+?)(ms|us|ns|secs?|seconds|millis|utc)")
_SPLIT_UNIT = re.compile(r"\b([kmg]i b|m w|m hz)\b")  # MiB looks like two words.
_FILLERS = ("in", "unix", "epoch")


class Match(NamedTuple):
    field: str
    unit: str
    rank: int  # Of several columns for one field, the lowest is taken.
    depth: int = 0  # Of its key in a JSON object.


class FieldNames:
    """The names by which each field goes, best first. A field's own name is one, with or without its unit."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self.fields = tuple(aliases)
        self._known: dict[str, Match] = {}
        for field, others in aliases.items():
            for rank, name in enumerate((field, *others.split())):
                self._known.setdefault("".join(words(name)), Match(field, "", rank))
        for field, others in aliases.items():
            self._known.setdefault(stem(field), Match(field, "", len(others.split()) + 1))

    def match(self, name: str) -> Match | None:
        whole, unit = "".join(words(name)), unit_in(name)
        for key in (whole, stem(name)):
            if key in self._known:
                return self._known[key]._replace(unit=unit)
        if (glued := _GLUED.fullmatch(whole)) and glued[1] in self._known:
            return self._known[glued[1]]._replace(unit=UNITS[glued[2]])
        return None


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name[:200])).lower()
    return tuple(re.findall(r"[^\W_]+|%", _SPLIT_UNIT.sub(lambda unit: unit[0].replace(" ", ""), apart)))


def unit_in(name: str) -> str:
    parts = words(name)
    return UNITS.get(parts[-1], "") if len(parts) > 1 and parts[-1] not in _NOT_IN_NAMES else ""


def stem(name: str) -> str:
    """The name without its unit, case and punctuation."""
    parts = list(words(name)[: -1 if unit_in(name) else None])
    while len(parts) > 1 and parts[-1] in _FILLERS and unit_in(name):
        parts.pop()
    return "".join(parts)


def unit_of(text: str) -> str:
    """Of a unit that stands alone, such as `[MiB]`."""
    spelling = "".join(words(text))
    return UNITS.get(spelling, spelling)
