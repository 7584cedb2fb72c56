"""Objectives as people write them, and their figures as the gate and the dashboard show them. Standard library only."""

import difflib
import re
from collections.abc import Sequence
from decimal import Decimal

from laggard.errors import LaggardError
from laggard.records.latency import METRICS
from laggard.records.objectives import DEFAULT_FOR_NS, FLOW, Objective
from laggard.records.selection import KEYS, LABEL_PREFIX, Selection
from laggard.records.times import UNITS_NS
from laggard.runtime.config.flow_rules import REPORTED_PHASES, respelled
from laggard.runtime.units import duration, number, parse_duration_ns

MAX_CHARS = 1000
EXAMPLE = "ttft p99 < 500ms"

_SPELLED = {
    **dict.fromkeys(("µs", "μs", "usec", "microsecond"), "us"),
    **dict.fromkeys(("msec", "millisecond"), "ms"),
    **dict.fromkeys(("sec", "second"), "s"),
    **dict.fromkeys(("min", "minute"), "m"),
    **dict.fromkeys(("hr", "hour"), "h"),
    "day": "d",
}
_WEEK = ("w", "week")
_WINDOWS = {"for": ("1s", "1d", "for 5m"), "over": ("1m", "400d", "over 30d")}  # The least, the most, an example.
_METRICS = (*METRICS, FLOW, *(f"{FLOW}.{phase}" for phase in REPORTED_PHASES))
_SYNONYMS = {
    **dict.fromkeys(("gap", "gaps", "tbt", "inter_token_latency"), "itl"),
    **dict.fromkeys(("latency", "end_to_end", "e2el", "total"), "e2e"),
    **dict.fromkeys(("first_token", "time_to_first_token"), "ttft"),
    "longest_gap": "max_gap",
    "time_per_output_token": "tpot",
    "flow.total": FLOW,
}

_NUMBER = r"(?:[0-9]{1,9}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})"
_LEVEL = re.compile(r"(?<![a-z0-9])(?:p ?([0-9]{1,6}(?:\.[0-9]{1,4})?)|median)(?![a-z0-9.])")
_AMOUNT = rf"({_NUMBER})\s*((?!(?:for|over|where|by)\b)[^\W\d_]+|×)?(?:[\s,]+|$)"
_WORD = r"""(?:"(?:[^"]|"")*"|'[^']*'|[^\s,="']+)"""
_VALUE = r"""(?:"(?:[^"]|"")*"|'[^']*'|[^\s,"']+)"""
_PAIR = re.compile(rf"(?:and\s+)?({_WORD})\s*==?\s*({_VALUE})(?:[\s,]+|$)", re.IGNORECASE)
_CLAUSE = re.compile(r"(for|over|where|by)\b\s*", re.IGNORECASE)
_LENGTHS_S = (("days", 86400), ("hours", 3600), ("minutes", 60))


class _Wrong(Exception):
    """Its cause, and an example that is right."""


def parse_objective(text: str, where: str = "--slo") -> Objective:
    try:
        if len(text) > MAX_CHARS:
            raise _Wrong(f"it is over {MAX_CHARS:,} characters", EXAMPLE)
        return _parse(text.strip())
    except _Wrong as wrong:
        cause, example = wrong.args
        raise LaggardError(f"{where}: in the objective {text[:80]!r}, {cause}; write it like '{example}'") from None


def _parse(text: str) -> Objective:
    sides = re.fullmatch(r"([^<≤>]*)(<=|≤|<)\s*(.*)", text, re.DOTALL)
    if not sides:
        raise _Wrong("there is no < before a limit", EXAMPLE)
    metric, percent, is_ratio = _subject(sides[1].lower())
    limit, rest = _limit(sides[3], is_ratio)
    windows, pairs, by = _clauses(rest)
    if metric.startswith(FLOW) and {*pairs, by} - {"route", ""}:
        raise _Wrong("a flow can be chosen only by its route", "flow p99 < 2s where route=/ask")
    try:
        selection = Selection.from_pairs(pairs)
    except LaggardError as error:
        raise _Wrong(str(error).partition(";")[0], f"{EXAMPLE} where shape=512x128") from None
    or_equal = sides[2] != "<"
    words = [metric, f"p{digits_of(percent)}{'/p50' if is_ratio else ''}", "<=" if or_equal else "<"]
    words.append(digits_of(limit) if is_ratio else limit_text(float(limit)))
    words += [f"{word} {window_text(ns)}" for word, ns in windows.items()]
    if pairs:
        words += ["where", *(f"{quoted(key)}={quoted(value)}" for key, value in selection.pairs().items())]
    if by:
        words.append(f"by {quoted(by)}")
    if len(name := " ".join(words)) > MAX_CHARS:
        raise _Wrong(f"it is over {MAX_CHARS:,} characters", EXAMPLE)
    for_ns = None if "over" in windows else windows.get("for", DEFAULT_FOR_NS)
    level = float(percent / 100)
    return Objective(name, metric, level, float(limit), is_ratio, selection, by, for_ns, windows.get("over"), or_equal)


def _subject(text: str) -> tuple[str, Decimal, bool]:
    """The metric, the percentile, and whether it is divided by the median."""
    percents = [_percent(digits or "50") for digits in _LEVEL.findall(text)]
    name = respelled(re.sub(r"[\s_-]+", "_", _LEVEL.sub(" ", text)).strip("_/.:()")).replace("flow_", "flow.")
    if not percents:
        raise _Wrong("there is no percentile", EXAMPLE)
    if not name:
        raise _Wrong("there is no metric", EXAMPLE)
    metric = _one_of(_SYNONYMS.get(name, name), _METRICS, "metric", EXAMPLE)
    is_ratio = len(percents) > 1 or "/" in text
    if is_ratio and not (percents[1:] == [50] and percents[0] > 50 and "/" in text):
        raise _Wrong("a ratio is one higher percentile over p50", "e2e p99/p50 < 5")
    return metric, percents[0], is_ratio


def _percent(digits: str) -> Decimal:
    percent = Decimal(f"99.{digits[2:]}" if re.fullmatch("99[59]+", digits) else digits)
    if not 0 < percent < 100:
        raise _Wrong(f"p{digits} is not between p0 and p100", "ttft p99.9 < 500ms")
    return percent


def _limit(text: str, is_ratio: bool) -> tuple[Decimal, str]:
    """With what follows it."""
    found = re.match(_AMOUNT, text, re.IGNORECASE)
    if is_ratio:
        if not found or (found[2] or "x").lower() not in ("x", "×") or Decimal(found[1]) <= 1:
            raise _Wrong("the limit of a ratio is a plain number above 1", "e2e p99/p50 < 5")
        return Decimal(f"{Decimal(found[1]):.12g}"), text[found.end() :]
    if not found or not 0 < (ns := _nanoseconds(found, EXAMPLE)) <= UNITS_NS["d"]:
        raise _Wrong("the limit is not a length of time above 0 and up to a day", EXAMPLE)
    return Decimal(ns) / 10**6, text[found.end() :]


def _nanoseconds(found: re.Match[str], example: str) -> int:
    unit = (found[2] or "").lower()
    unit = unit[:-1] if len(unit) > 2 and unit.endswith("s") else unit
    size = 7 * UNITS_NS["d"] if unit in _WEEK else UNITS_NS.get(_SPELLED.get(unit, unit))
    if size is None:
        raise _Wrong(f"{found[1]} needs one of the units {', '.join(reversed(UNITS_NS))}", example)
    return round(Decimal(found[1]) * size)


def _clauses(text: str) -> tuple[dict[str, int], dict[str, str], str]:
    """`for` or `over`, the pairs of `where`, and `by`."""
    windows: dict[str, int] = {}
    pairs: dict[str, str] = {}
    by = ""
    while text:
        if not (clause := _CLAUSE.match(text)):
            raise _Wrong(f"{text[:30]!r} is not for, over, where or by", f"{EXAMPLE} for 5m where model=chat by route")
        word, text = clause[1].lower(), text[clause.end() :]
        if word == "where":
            text = _read_pairs(text, pairs)
        elif word == "by":
            if by or not (key := re.match(rf"({_WORD})\s*", text)) or text[key.end() :].startswith(("=", ",")):
                raise _Wrong("by takes one key", f"{EXAMPLE} by model")
            by, text = _key(key[1]), text[key.end() :]
        elif windows:
            raise _Wrong("there is more than one for or over, which takes two objectives", f"{EXAMPLE} over 30d")
        else:
            windows[word], text = _window(word, text)
    return windows, pairs, by


def _window(word: str, text: str) -> tuple[int, str]:
    *bounds, example = _WINDOWS[word]
    least_ns, most_ns = map(parse_duration_ns, bounds)
    found, example = re.match(_AMOUNT, text, re.IGNORECASE), f"{EXAMPLE} {example}"
    if not found or not least_ns <= (ns := _nanoseconds(found, example)) <= most_ns or ns % UNITS_NS["s"]:
        raise _Wrong(f"{word} takes whole seconds, from {' to '.join(bounds)}", example)
    return ns, text[found.end() :]


def _read_pairs(text: str, pairs: dict[str, str]) -> str:
    """Adds to `pairs`, and returns what follows them."""
    example = f'{EXAMPLE} where model=chat tenant="big co"'
    if not _PAIR.match(text):
        raise _Wrong("where takes KEY=VALUE", example)
    while pair := _PAIR.match(text):
        key, value = _key(pair[1]), _unquoted(pair[2])
        if key in pairs or not value or not value.isprintable():
            raise _Wrong(f"{key[:40]} needs one value, of printable text", example)
        pairs[key], text = value.lower() if key == "shape" else value, text[pair.end() :]
    return text


def _key(word: str) -> str:
    key = _unquoted(word)
    label = key[len(LABEL_PREFIX) :]
    if key.lower().startswith(LABEL_PREFIX) and label and label.isprintable():
        return LABEL_PREFIX + label
    return _one_of(key.lower(), KEYS, "key", f"{EXAMPLE} where model=chat by route")


def _unquoted(word: str) -> str:
    return word[1:-1].replace('""', '"') if word[0] == '"' else word.strip("'")


def _one_of(name: str, known: Sequence[str], what: str, example: str) -> str:
    if name in known:
        return name
    close = difflib.get_close_matches(name[:40], known, n=1)
    listed = ", ".join(each for each in known if not each.startswith(f"{FLOW}."))
    raise _Wrong(f"{name[:40]!r} is not a {what} ({f'did you mean {close[0]}?' if close else listed})", example)


def limit_text(ms: float) -> str:
    exact = Decimal(repr(ms))
    return f"{digits_of(exact / 1000)}s" if ms >= 1000 else f"{digits_of(exact)}ms"


def window_text(ns: int) -> str:
    unit = next(unit for unit, size in UNITS_NS.items() if ns % size == 0)
    return f"{ns // UNITS_NS[unit]}{unit}"


def quoted(word: str) -> str:
    return word if re.fullmatch(r"[\w./:@+-]+", word) else '"{}"'.format(word.replace('"', '""'))


def digits_of(exact: Decimal) -> str:
    return f"{exact.normalize():f}"


def amount(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{number(value)}×" if unit == "ratio" else duration(value)


def share(part: float) -> str:
    """Small ones keep two figures, since a P99.9 turns on them."""
    return f"{part:.0%}" if part >= 0.1 else f"{float(f'{part * 100:.2g}'):g}%"


def budget(left: float | None) -> str:
    return "" if left is None else share(left) if left >= 0 else f"none: {number(1 - left)}× spent"


def length(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _LENGTHS_S if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {unit}"
