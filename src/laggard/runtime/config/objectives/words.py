"""Writes the parts of an objective, and its figures as the gate and the dashboard both show them."""

import re
from decimal import Decimal

from laggard.records.times import UNITS_NS
from laggard.runtime.units import duration, number

_LENGTHS_S = (("days", 86400), ("hours", 3600), ("minutes", 60))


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
