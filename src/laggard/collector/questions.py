"""The read routes under /api/v1: each checks its parameters and asks one report."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from aiohttp import web

from laggard import units
from laggard.errors import LaggardError
from laggard.records.latency import PER_REQUEST
from laggard.records.rows import OUTCOMES, TABLES
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.store import read
from laggard.store.database import Database

Query = Mapping[str, str]
MAX_LIST = 1000
MAX_VERDICTS = 10_000


def _number(query: Query, name: str, most: int = 2**63 - 1) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise LaggardError(f"{name} is not a whole number from 0 to {most}; give one")
    return None if text is None else int(text)


def _choice(query: Query, name: str, choices: Collection[str], default: str = "") -> str:
    if (text := query.get(name, default)) not in choices:
        raise LaggardError(f"{name} is {text[:40]!r}; give one of {', '.join(choices)}")
    return text


def _time(query: Query) -> TimeRange:
    start_ns, end_ns = _number(query, "start_ns"), _number(query, "end_ns")
    if start_ns is None and end_ns is None:
        return units.since(query.get("since", units.DEFAULT_SINCE))
    return TimeRange(start_ns or 0, TimeRange().end_ns if end_ns is None else end_ns)


def _slow(database: Database, query: Query) -> Any:
    metric, outcome = _choice(query, "metric", PER_REQUEST, "e2e"), _choice(query, "outcome", OUTCOMES, "completed")
    return stored.slow_requests(database, _time(query), metric, outcome, _number(query, "limit", MAX_LIST) or 50)


def _request(database: Database, query: Query) -> Any:
    found = stored.one_request(database, query.get("id", ""), _number(query, "end_ns"))
    if found is None:
        raise web.HTTPNotFound(text="no request has that id; it may have expired, or not have arrived yet")
    return found


def _records(database: Database, query: Query) -> Any:
    rows, next_ns = read.page(database, _choice(query, "table", TABLES), _time(query))
    return {"rows": rows, "next_ns": next_ns}


QUESTIONS: dict[str, Callable[[Database, Query], Any]] = {
    "report": lambda database, query: stored.report(database, _time(query)),
    "timeline": lambda database, query: stored.timeline(database, _time(query), _choice(query, "of", stored.TIMELINES)),
    "slow": _slow,
    "request": _request,
    "verdicts": lambda database, query: stored.verdicts(
        database, _time(query), _number(query, "slowest", MAX_VERDICTS)
    ),
    "health": lambda database, query: stored.health(database, _time(query), time.time_ns()),
    "records": _records,
}
