"""A side of `laggard compare`, as people write it."""

import os
import re
from dataclasses import dataclass, field

from laggard.cli.baselines import is_baseline
from laggard.cli.sources import is_url, typed_ns
from laggard.errors import LaggardError
from laggard.records.selection import KEYS, Selection, is_selector
from laggard.records.summary import TimeRange
from laggard.runtime import units

_AGO = r"[0-9][0-9.]*(?:ms|[smhd])"
_MOMENT = rf"{_AGO}|(?:[0-9]{{4}}-|[0-9]{{1,2}}:)[0-9][-+:.0-9TZ ]*?|now|"
_RANGE = re.compile(rf"({_MOMENT})\.\.({_MOMENT})|({_AGO})", re.IGNORECASE)


@dataclass
class Side:
    sources: list[str] = field(default_factory=list)  # Files, one URL or one baseline. Empty for the local collector.
    time: TimeRange | None = None
    selection: Selection = field(default_factory=Selection)
    run: str | None = None

    @property
    def baseline(self) -> str | None:
        return next((each for each in self.sources if is_baseline(each)), None)

    @property
    def files(self) -> list[str]:
        return [each for each in self.sources if not is_url(each) and not is_baseline(each)]


def parse_side(text: str, now_ns: int, quiet: bool = False) -> Side:
    """What names a file is that file, whatever else it looks like."""
    side, pairs = Side(), dict[str, str]()
    for term in _terms(text):
        key, equals, value = term.partition("=")
        if not term:
            raise LaggardError("a side is empty, or has a comma too many; write it like run.json or replica=a,1h")
        if os.path.lexists(term) or is_url(term):
            side.sources.append(term)
        elif match := _RANGE.fullmatch(term):
            if side.time:
                raise LaggardError("a side has two time ranges; give one, like 2h..1h")
            side.time = _range(match[1] or match[3] or "", match[2] or "", now_ns, quiet)
        elif equals and "/" not in key:
            if not (key == "run" or is_selector(key)) or not value or key in pairs:
                keys = ", ".join((*KEYS, "run"))
                raise LaggardError(f"{term[:60]!r} is no file and no filter; give a value, once, to one of {keys}")
            pairs[key] = value
        else:
            side.sources.append(term)
    side.selection, side.run = Selection.from_pairs(pairs), pairs.get("run")
    if side.baseline and (len(side.sources) > 1 or pairs or side.time):
        raise LaggardError("a baseline cannot be narrowed or joined; give it alone, or pin another")
    return side


def _terms(text: str) -> list[str]:
    """The first file's name may hold commas."""
    parts = text.split(",")
    count = next((n for n in range(len(parts), 0, -1) if os.path.lexists(",".join(parts[:n]))), 1)
    return [",".join(parts[:count]), *parts[count:]]


def _range(start: str, end: str, now_ns: int, quiet: bool) -> TimeRange:
    def moment_ns(text: str) -> int:
        if re.fullmatch(_AGO, text, re.IGNORECASE):
            return max(0, now_ns - units.parse_duration_ns(text))
        if text.lower() == "now":
            return now_ns
        return units.epoch_ns(units.typed_time(text, now_ns)) if quiet else typed_ns(text, now_ns)

    span = TimeRange(moment_ns(start) if start else 0, moment_ns(end) if end else TimeRange().end_ns)
    if span.end_ns <= span.start_ns:
        raise LaggardError(f"{start}..{end} ends before it starts; put the earlier time first, like 2h..1h")
    return span
