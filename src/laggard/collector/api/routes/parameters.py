"""Reads a route's parameters."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from laggard.errors import LaggardError
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.runtime import units
from laggard.store.database import Database

Query = Mapping[str, str]
Question = Callable[[Database, Query], Any]


def number(query: Query, name: str, most: int = 2**63 - 1) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise LaggardError(f"{name} is not a whole number from 0 to {most}; give one")
    return None if text is None else int(text)


def choice(query: Query, name: str, choices: Collection[str], default: str = "") -> str:
    if (text := query.get(name, default)) not in choices:
        raise LaggardError(f"{name} is {text[:40]!r}; give one of {', '.join(choices)}")
    return text


def time_range(query: Query) -> TimeRange:
    start_ns, end_ns = number(query, "start_ns"), number(query, "end_ns")
    if start_ns is None and end_ns is None:
        return units.since(query.get("since", units.DEFAULT_SINCE))
    return TimeRange(start_ns or 0, TimeRange().end_ns if end_ns is None else end_ns)


def scope(query: Query) -> tuple[TimeRange, Selection]:
    return time_range(query), Selection.from_pairs(query)
