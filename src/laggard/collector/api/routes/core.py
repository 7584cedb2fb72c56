"""Routes for a range as a whole."""

import time

from aiohttp import web

from laggard.collector.api.routes.parameters import Query, Question, choice, number, scope, time_range
from laggard.records.answers.request import TracedRequest
from laggard.records.latency import METRICS
from laggard.records.rows import TABLES
from laggard.records.selection import Selection
from laggard.records.verdicts import DIVIDED
from laggard.reports import health, overview, stored
from laggard.reports.completeness import completeness
from laggard.reports.tail import timeline
from laggard.store import read
from laggard.store.database import Database

MAX_VERDICTS = 10_000


def _request(database: Database, query: Query) -> TracedRequest:
    found = stored.one_request(database, query.get("id", ""), number(query, "end_ns"))
    if found is None:
        raise web.HTTPNotFound(text="no request has that id; it may have expired, or not have arrived yet")
    return found


def _metrics(query: Query) -> tuple[str, ...]:
    return (choice(query, "metric", METRICS),) if "metric" in query else METRICS


def _records(database: Database, query: Query) -> dict[str, object]:
    rows, next_ns = read.page(database, choice(query, "table", TABLES), *scope(query))
    return {"rows": rows, "next_ns": next_ns}


QUESTIONS: dict[str, Question] = {
    "report": lambda database, query: stored.report(database, *scope(query)),
    "timeline": lambda database, query: stored.timeline(
        database, time_range(query), choice(query, "of", stored.TIMELINES), Selection.from_pairs(query)
    ),
    "request": _request,
    "verdicts": lambda database, query: stored.verdicts(
        database, time_range(query), number(query, "slowest", MAX_VERDICTS), Selection.from_pairs(query)
    ),
    "context": lambda database, query: stored.context(database, time_range(query)),
    "completeness": lambda database, query: completeness(database, *scope(query), time.time_ns()),
    "health": lambda database, query: health.health(database, time_range(query), time.time_ns()),
    "visibility": lambda database, query: health.visibility(database, time_range(query)),
    "overview": lambda database, query: overview.overview(database, *scope(query)),
    "latency": lambda database, query: overview.latency(database, *scope(query), _metrics(query)),
    "previous": lambda database, query: overview.previous(database, *scope(query), _metrics(query), time.time_ns()),
    "tail_timeline": lambda database, query: timeline.tail_timeline(
        database, *scope(query), choice(query, "metric", DIVIDED, "e2e")
    ),
    "flows": lambda database, query: overview.flows(database, time_range(query)),
    "records": _records,
}
