"""Reads lengths of time: plain numbers in the column's unit, or values like `350 ms`, `1m2.5s` and `0:01:02.5`."""

import re
from collections.abc import Sequence

from laggard.files.tables.moments import ToNs, readable
from laggard.files.tables.names import NS_IN, stem, unit_of
from laggard.files.tables.numbers import ToFloat
from laggard.files.tables.table import FileColumn, FileTable

MAX_DURATION_NS = 24 * NS_IN["h"]

_PART = re.compile(r"([\d.,][\d.,\s]*?(?:e[-+]?\d+)?)\s*([a-zµμ]+)\s*")
_CLOCK = re.compile(r"(?:0 days )?(?:(\d\d?):)?(\d\d?):(\d\d(?:[.,]\d+)?)")
# Names whose unit a tool fixes, and the names that give that tool away.
_TOOLS = {
    "nginx": (
        {"requesttime": "s", "upstreamresponsetime": "s"},
        "timelocal timeiso8601 msec remoteaddr bodybytessent requesturi requestlength upstreamaddr upstreamstatus "
        "upstreamresponsetime upstreamheadertime upstreamconnecttime httpuseragent",
    ),
    "Envoy": ({"duration": "ms"}, "responseflags upstreamhost upstreamcluster upstreamservicetime"),
    "Ollama": (dict.fromkeys(("totalduration", "promptevalduration", "evalduration"), "ns"), "evalcount loadduration"),
}


def tool_unit(table: FileTable, column: FileColumn) -> tuple[str, str]:
    """The unit and the tool, or two empty strings."""
    names = {stem(name.rpartition(".")[2]) for name in table.all_names()}
    for tool, (units, telltales) in _TOOLS.items():
        if (unit := units.get(stem(column.name.rpartition(".")[2]))) and names.intersection(telltales.split()):
            return unit, tool
    return "", ""


def duration_reader(to_float: ToFloat, unit: str) -> ToNs:
    """With no unit, each value must bring its own."""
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
