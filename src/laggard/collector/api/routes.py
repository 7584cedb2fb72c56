"""The read routes under /api/v1. Each checks its parameters and asks one report, a few at a time."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from laggard.alerts.alerter import Snapshot
from laggard.collector.otlp import BUSY
from laggard.diagnosis.causes import BY_NAME
from laggard.errors import LaggardError
from laggard.records.alerts import AlertLists
from laggard.records.answers.changes import Comparison, WhatIf
from laggard.records.answers.replays import TradesOrWhyNot
from laggard.records.answers.report import BaseReport, Overview
from laggard.records.answers.request import FoundRequest, SlowList, TracedRequest
from laggard.records.ids import NOT_FOUND
from laggard.records.latency import METRICS, PER_REQUEST
from laggard.records.objectives import Objective
from laggard.records.rows import OUTCOMES, TABLES
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED, UNEXPLAINED
from laggard.reports import health, stored
from laggard.reports.comparing.verdict import compare
from laggard.reports.fleet.stragglers import describe_fleet
from laggard.reports.health import completeness
from laggard.reports.objectives.stored import check, objective_status, trend
from laggard.reports.objectives.suggest import suggest
from laggard.reports.replay import packing
from laggard.reports.replay.advisor import Advisor, stored_trades
from laggard.reports.replay.stored import stored_sample
from laggard.reports.slow import in_context, slow_list
from laggard.reports.tail import timeline
from laggard.reports.timings.stored import stored_timings
from laggard.reports.timings.table import PORTABLE, QUICK, Limits, Timings, pack
from laggard.reports.whatif import needs_verdicts, parse_asked, what_if
from laggard.runtime import units
from laggard.runtime.config.objectives import parse_objective
from laggard.runtime.config.settings import Settings
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries import slow
from laggard.store.queries.objectives import baseline
from laggard.store.queries.verdicts import weighted_sample

Query = Mapping[str, str]
MAX_VERDICTS = 10_000
MAX_LIST = 1000
MAX_OBJECTIVES = 50
READERS = 4
MAX_QUESTIONS = 32  # Being answered, or waiting to be.


def _number(query: Query, name: str, most: int = 2**63 - 1) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise LaggardError(f"{name} is not a whole number from 0 to {most}; give one")
    return None if text is None else int(text)


def _choice(query: Query, name: str, choices: Collection[str], default: str = "") -> str:
    if (text := query.get(name, default)) not in choices:
        raise LaggardError(f"{name} is {text[:40]!r}; give one of {', '.join(choices)}")
    return text


def _time_range(query: Query) -> TimeRange:
    start_ns, end_ns = _number(query, "start_ns"), _number(query, "end_ns")
    if start_ns is None and end_ns is None:
        return units.since(query.get("since", units.DEFAULT_SINCE))
    return TimeRange(start_ns or 0, TimeRange().end_ns if end_ns is None else end_ns)


def _scope(query: Query) -> tuple[TimeRange, Selection]:
    return _time_range(query), Selection.from_pairs(query)


def _request(database: Database, query: Query) -> TracedRequest:
    found = stored.one_request(database, query.get("id", ""), _number(query, "end_ns"))
    if found is None:
        raise web.HTTPNotFound(text=f"{NOT_FOUND}; it may have expired, or not have arrived yet")
    return found


def _metrics(query: Query) -> tuple[str, ...]:
    return (_choice(query, "metric", METRICS),) if "metric" in query else METRICS


def _records(database: Database, query: Query) -> dict[str, object]:
    rows, next_ns = read.page(database, _choice(query, "table", TABLES), *_scope(query))
    return {"rows": rows, "next_ns": next_ns}


def _slow(database: Database, query: Query) -> SlowList:
    cause = _choice(query, "cause", (*BY_NAME, UNEXPLAINED)) if query.get("cause") else ""
    # Some causes add nothing end to end.
    usual = BY_NAME[cause].shows_in if cause in BY_NAME else "e2e"
    culprit, offset = query.get("culprit", ""), _number(query, "offset", 10**9) or 0
    metric = _choice(query, "metric", DIVIDED if cause or culprit else PER_REQUEST, usual)
    outcome, limit = _choice(query, "outcome", OUTCOMES, "completed"), _number(query, "limit", MAX_LIST) or 50
    return slow_list(database, *_scope(query), slow.Listing(outcome, metric, cause, culprit, limit, offset))


def _batch(database: Database, query: Query) -> FoundRequest:
    request = stored.best_match(database, query.get("id", ""), _number(query, "end_ns"), _time_range(query))
    return {"request": in_context(database, request) if request else None}


def _objective(query: Query) -> Objective:
    return parse_objective(query.get("slo", ""), "slo")


def _watched(query: Query, alerts: AlertLists | None) -> stored.Watched:
    """The query's objectives, or else the collector's."""
    alerts = alerts or {"objectives": [], "firing": [], "recent": []}
    if len(asked := _lines(query, "slo")) > MAX_OBJECTIVES:
        raise LaggardError(f"slo has over {MAX_OBJECTIVES} objectives; give fewer")
    objectives = dict.fromkeys(parse_objective(text, "slo") for text in asked or alerts["objectives"])
    return stored.Watched(list(objectives), alerts["firing"] + alerts["recent"])


def _report(
    database: Database, query: Query, alerts: AlertLists | None = None, advisor: Advisor | None = None
) -> BaseReport:
    watched = _watched(query, alerts)
    return stored.report(database, *_scope(query), watched._replace(advise=advisor.fix) if advisor else watched)


def _overview(
    database: Database, query: Query, alerts: AlertLists | None = None, advisor: Advisor | None = None
) -> Overview:
    (span, selection), watched = _scope(query), _watched(query, alerts)
    if advisor:  # Only a page on the present is drawn again, and can get its number later.
        watched = watched._replace(advise=advisor.fix_soon if span.end_ns > time.time_ns() else advisor.fix)
    return stored.overview(database, span, selection, watched)


def _trades(
    database: Database, query: Query, alerts: AlertLists | None = None, advisor: Advisor | None = None
) -> TradesOrWhyNot:
    ask = advisor.trades if advisor else stored_trades
    return ask(database, *_scope(query), _watched(query, alerts).objectives)


def _timings(database: Database, query: Query, limits: Limits = PORTABLE) -> Timings:
    return stored_timings(database, *_scope(query), limits)


def _compare(database: Database, query: Query) -> Comparison:
    """A parameter holds for both sides, unless one has its own after `before.` or `after.`."""
    sides = [
        {**query, **{name.removeprefix(prefix): value for name, value in query.items() if name.startswith(prefix)}}
        for prefix in ("before.", "after.")
    ]
    return compare(*(_timings(database, side, QUICK) for side in sides))


def _whatif(database: Database, query: Query) -> WhatIf:
    asked = parse_asked(*(_lines(query, name) for name in ("fan_out", "hedge", "without")))
    verdicts = weighted_sample(database, *_scope(query)) if needs_verdicts(asked) else []
    return what_if(_timings(database, query), verdicts, asked)


def _lines(query: Query, name: str) -> list[str]:
    return query[name].split("\n") if query.get(name) else []


_WITH_ALERTS = {"report": _report, "overview": _overview, "trades": _trades}
QUESTIONS: dict[str, Callable[[Database, Query], Any]] = {
    # A range as a whole.
    **_WITH_ALERTS,
    "timeline": lambda database, query: stored.timeline(
        database, _time_range(query), _choice(query, "of", stored.TIMELINES), Selection.from_pairs(query)
    ),
    "request": _request,
    "verdicts": lambda database, query: stored.verdicts(
        database, _time_range(query), _number(query, "slowest", MAX_VERDICTS), Selection.from_pairs(query)
    ),
    "context": lambda database, query: stored.context(database, _time_range(query)),
    "completeness": lambda database, query: completeness(database, *_scope(query), time.time_ns()),
    "health": lambda database, query: health.health(database, _time_range(query), time.time_ns()),
    "visibility": lambda database, query: health.visibility(database, _time_range(query)),
    "load": lambda database, query: stored.load(database, *_scope(query), _number(query, "bucket_s", 10**8)),
    "changes": lambda database, query: {"changes": stored.changes(database, *_scope(query))},
    "last_change": lambda database, query: stored.last_change(database, *_scope(query)),
    "latency": lambda database, query: stored.latency(database, *_scope(query), _metrics(query)),
    "previous": lambda database, query: stored.previous(database, *_scope(query), _metrics(query), time.time_ns()),
    "tail_timeline": lambda database, query: timeline.tail_timeline(
        database, *_scope(query), _choice(query, "metric", DIVIDED, "e2e")
    ),
    "flows": lambda database, query: stored.flows(database, _time_range(query), Selection.from_pairs(query).route),
    "records": _records,
    # Ranks, GPUs and single requests.
    "slow": _slow,
    "batch": _batch,
    "find": lambda database, query: stored.matches(database, query.get("id", ""), _time_range(query)),
    "fleet": lambda database, query: describe_fleet(database, *_scope(query), query.get("lines", "").split("\n")),
    # Each takes an objective as `slo`, whether or not the collector was started with it.
    "objective": lambda database, query: {"groups": objective_status(database, [_objective(query)], time.time_ns())},
    "objective_trend": lambda database, query: trend(
        database, _objective(query), _time_range(query), query.get("group", "")
    ),
    "check": lambda database, query: {"groups": check(database, _objective(query), _time_range(query))},
    "suggest": lambda database, query: suggest(*baseline(database, _time_range(query))),
    # Comparisons and what-ifs.
    "timings": lambda database, query: pack(_timings(database, query)),
    "compare": _compare,
    "whatif": _whatif,
    "replay_sample": lambda database, query: packing.pack(stored_sample(database, *_scope(query))),
}


class Questions:
    def __init__(self, settings: Settings, database: Database, alerts: Snapshot) -> None:
        self._settings, self._database, self._alerts = settings, database, alerts
        self._readers = ThreadPoolExecutor(READERS, "reader")
        self._questions, self._advisor = 0, Advisor()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/alerts", self._answer_alerts),
            web.get(f"/api/v1/{{question:{'|'.join(QUESTIONS)}}}", self._answer),
        ]

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._advisor.close()

    async def _answer_alerts(self, request: web.Request) -> web.Response:
        if not self._settings.evaluates:  # Then they are read from the store.
            return await self._answer_in_turn(request, self._alerts)
        return web.Response(body=msgspec.json.encode(self._alerts()), content_type="application/json")

    async def _answer(self, request: web.Request) -> web.Response:
        name, database, query = request.match_info["question"], self._database, request.query
        if name in _WITH_ALERTS:
            return await self._answer_in_turn(
                request, lambda: _WITH_ALERTS[name](database, query, self._alerts(), self._advisor)
            )
        return await self._answer_in_turn(request, partial(QUESTIONS[name], database, query))

    async def _answer_in_turn(self, request: web.Request, ask: Callable[[], object]) -> web.Response:
        def answer() -> bytes:
            gone = request.transport is None  # It gave up while it waited.
            return b"" if gone else msgspec.json.encode(ask())

        if self._questions >= MAX_QUESTIONS:
            raise web.HTTPServiceUnavailable(text=BUSY, headers={"Retry-After": "1"})
        self._questions += 1
        try:
            body = await asyncio.wrap_future(self._readers.submit(answer))
        finally:
            self._questions -= 1
        return web.Response(body=body, content_type="application/json")
