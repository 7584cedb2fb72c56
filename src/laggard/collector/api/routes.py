"""The read routes under /api/v1. Each checks its parameters and asks one report, a few at a time."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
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
from laggard.records.answers.report import Overview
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

MAX_VERDICTS = 10_000
MAX_LIST = 1000
MAX_OBJECTIVES = 50
READERS = 4
MAX_QUESTIONS = 32  # Being answered, or waiting to be.


@dataclass(frozen=True)
class Call:
    """One call's parameters, with what the collector has to answer it."""

    database: Database
    query: Mapping[str, str]
    alerts: Callable[[], AlertLists] = lambda: {"objectives": [], "firing": [], "recent": []}
    advisor: Advisor | None = None  # Without one, each replay is run at once and not kept.

    def text(self, name: str) -> str:
        return self.query.get(name, "")

    def lines(self, name: str) -> list[str]:
        return self.query[name].split("\n") if self.query.get(name) else []

    def number(self, name: str, most: int = 2**63 - 1) -> int | None:
        text = self.query.get(name)
        if text is not None and not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
            raise LaggardError(f"{name} is not a whole number from 0 to {most}; give one")
        return None if text is None else int(text)

    def choice(self, name: str, choices: Collection[str], default: str = "") -> str:
        if (text := self.query.get(name, default)) not in choices:
            raise LaggardError(f"{name} is {text[:40]!r}; give one of {', '.join(choices)}")
        return text

    @property
    def time(self) -> TimeRange:
        start_ns, end_ns = self.number("start_ns"), self.number("end_ns")
        if start_ns is None and end_ns is None:
            return units.since(self.query.get("since", units.DEFAULT_SINCE))
        return TimeRange(start_ns or 0, TimeRange().end_ns if end_ns is None else end_ns)

    @property
    def selection(self) -> Selection:
        return Selection.from_pairs(self.query)

    @property
    def scope(self) -> tuple[Database, TimeRange, Selection]:
        """What most reports take first."""
        return self.database, self.time, self.selection


def _request(call: Call) -> TracedRequest:
    found = stored.one_request(call.database, call.text("id"), call.number("end_ns"))
    if found is None:
        raise web.HTTPNotFound(text=f"{NOT_FOUND}; it may have expired, or not have arrived yet")
    return found


def _metrics(call: Call) -> tuple[str, ...]:
    return (call.choice("metric", METRICS),) if "metric" in call.query else METRICS


def _records(call: Call) -> dict[str, object]:
    rows, next_ns = read.page(call.database, call.choice("table", TABLES), call.time, call.selection)
    return {"rows": rows, "next_ns": next_ns}


def _slow(call: Call) -> SlowList:
    cause = call.choice("cause", (*BY_NAME, UNEXPLAINED)) if call.text("cause") else ""
    # Some causes add nothing end to end.
    usual = BY_NAME[cause].shows_in if cause in BY_NAME else "e2e"
    culprit, offset = call.text("culprit"), call.number("offset", 10**9) or 0
    metric = call.choice("metric", DIVIDED if cause or culprit else PER_REQUEST, usual)
    outcome, limit = call.choice("outcome", OUTCOMES, "completed"), call.number("limit", MAX_LIST) or 50
    return slow_list(*call.scope, slow.Listing(outcome, metric, cause, culprit, limit, offset))


def _batch(call: Call) -> FoundRequest:
    request = stored.best_match(call.database, call.text("id"), call.number("end_ns"), call.time)
    return {"request": in_context(call.database, request) if request else None}


def _objective(call: Call) -> Objective:
    return parse_objective(call.text("slo"), "slo")


def _watched(call: Call) -> stored.Watched:
    """The query's objectives, or else the collector's."""
    if len(given := call.lines("slo")) > MAX_OBJECTIVES:
        raise LaggardError(f"slo has over {MAX_OBJECTIVES} objectives; give fewer")
    alerts = call.alerts()
    objectives = dict.fromkeys(parse_objective(text, "slo") for text in given or alerts["objectives"])
    watched = stored.Watched(list(objectives), alerts["firing"] + alerts["recent"])
    return watched._replace(advise=call.advisor.fix) if call.advisor else watched


def _overview(call: Call) -> Overview:
    watched = _watched(call)
    # Only a page on the present is drawn again, and can get its number later.
    if call.advisor and call.time.end_ns > time.time_ns():
        watched = watched._replace(advise=call.advisor.fix_soon)
    return stored.overview(*call.scope, watched)


def _trades(call: Call) -> TradesOrWhyNot:
    ask = call.advisor.trades if call.advisor else stored_trades
    return ask(*call.scope, _watched(call).objectives)


def _timings(call: Call, limits: Limits = PORTABLE) -> Timings:
    return stored_timings(*call.scope, limits)


def _compare(call: Call) -> Comparison:
    """A parameter holds for both sides, unless one has its own after `before.` or `after.`."""
    own = call.query.items()
    sides = [
        {**call.query, **{name.removeprefix(prefix): value for name, value in own if name.startswith(prefix)}}
        for prefix in ("before.", "after.")
    ]
    return compare(*(_timings(replace(call, query=side), QUICK) for side in sides))


def _whatif(call: Call) -> WhatIf:
    asked = parse_asked(*(call.lines(name) for name in ("fan_out", "hedge", "without")))
    verdicts = weighted_sample(*call.scope) if needs_verdicts(asked) else []
    return what_if(_timings(call), verdicts, asked)


QUESTIONS: dict[str, Callable[[Call], Any]] = {
    # A range as a whole.
    "report": lambda call: stored.report(*call.scope, _watched(call)),
    "overview": _overview,
    "trades": _trades,
    "timeline": lambda call: stored.timeline(
        call.database, call.time, call.choice("of", stored.TIMELINES), call.selection
    ),
    "request": _request,
    "verdicts": lambda call: stored.verdicts(
        call.database, call.time, call.number("slowest", MAX_VERDICTS), call.selection
    ),
    "context": lambda call: stored.context(call.database, call.time),
    "completeness": lambda call: completeness(*call.scope, time.time_ns()),
    "health": lambda call: health.health(call.database, call.time, time.time_ns()),
    "visibility": lambda call: health.visibility(call.database, call.time),
    "load": lambda call: stored.load(*call.scope, call.number("bucket_s", 10**8)),
    "changes": lambda call: {"changes": stored.changes(*call.scope)},
    "last_change": lambda call: stored.last_change(*call.scope),
    "latency": lambda call: stored.latency(*call.scope, _metrics(call)),
    "previous": lambda call: stored.previous(*call.scope, _metrics(call), time.time_ns()),
    "tail_timeline": lambda call: timeline.tail_timeline(*call.scope, call.choice("metric", DIVIDED, "e2e")),
    "flows": lambda call: stored.flows(call.database, call.time, call.selection.route),
    "records": _records,
    # Ranks, GPUs and single requests.
    "slow": _slow,
    "batch": _batch,
    "find": lambda call: stored.matches(call.database, call.text("id"), call.time),
    "fleet": lambda call: describe_fleet(*call.scope, call.text("lines").split("\n")),
    # Each takes an objective as `slo`, whether or not the collector was started with it.
    "objective": lambda call: {"groups": objective_status(call.database, [_objective(call)], time.time_ns())},
    "objective_trend": lambda call: trend(call.database, _objective(call), call.time, call.text("group")),
    "check": lambda call: {"groups": check(call.database, _objective(call), call.time)},
    "suggest": lambda call: suggest(*baseline(call.database, call.time)),
    # Comparisons and what-ifs.
    "timings": lambda call: pack(_timings(call)),
    "compare": _compare,
    "whatif": _whatif,
    "replay_sample": lambda call: packing.pack(stored_sample(*call.scope)),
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
        call = Call(self._database, request.query, self._alerts, self._advisor)
        return await self._answer_in_turn(request, lambda: QUESTIONS[request.match_info["question"]](call))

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
