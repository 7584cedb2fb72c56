"""Routes for a range as a whole."""

import time
from typing import Any

from aiohttp import web

from laggard.collector.routes.parameters import Query, Question, choice, number, time_range
from laggard.records.latency import PER_REQUEST
from laggard.records.rows import OUTCOMES, TABLES
from laggard.reports import stored
from laggard.store import read
from laggard.store.database import Database

MAX_LIST = 1000
MAX_VERDICTS = 10_000


def _slow(database: Database, query: Query) -> Any:
    metric, outcome = choice(query, "metric", PER_REQUEST, "e2e"), choice(query, "outcome", OUTCOMES, "completed")
    return stored.slow_requests(database, time_range(query), metric, outcome, number(query, "limit", MAX_LIST) or 50)


def _request(database: Database, query: Query) -> Any:
    found = stored.one_request(database, query.get("id", ""), number(query, "end_ns"))
    if found is None:
        raise web.HTTPNotFound(text="no request has that id; it may have expired, or not have arrived yet")
    return found


def _records(database: Database, query: Query) -> Any:
    rows, next_ns = read.page(database, choice(query, "table", TABLES), time_range(query))
    return {"rows": rows, "next_ns": next_ns}


QUESTIONS: dict[str, Question] = {
    "report": lambda database, query: stored.report(database, time_range(query)),
    "timeline": lambda database, query: stored.timeline(
        database, time_range(query), choice(query, "of", stored.TIMELINES)
    ),
    "slow": _slow,
    "request": _request,
    "verdicts": lambda database, query: stored.verdicts(
        database, time_range(query), number(query, "slowest", MAX_VERDICTS)
    ),
    "health": lambda database, query: stored.health(database, time_range(query), time.time_ns()),
    "records": _records,
}
