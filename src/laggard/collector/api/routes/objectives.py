"""Routes for objectives. Each takes one as `slo`, whether or not the collector was started with it."""

import time

from laggard.collector.api.routes.parameters import Query, Question, time_range
from laggard.records.answers.objectives import Status, Trend
from laggard.records.objectives import Objective
from laggard.reports.objectives import stored as objectives
from laggard.reports.objectives.suggest import suggest
from laggard.runtime.config.objectives import parse_objective
from laggard.store.database import Database
from laggard.store.queries.objectives.counting import baseline


def _objective(query: Query) -> Objective:
    return parse_objective(query.get("slo", ""), "slo")


def _status(database: Database, query: Query) -> dict[str, list[Status]]:
    return {"groups": objectives.objective_status(database, [_objective(query)], time.time_ns())}


def _trend(database: Database, query: Query) -> Trend:
    return objectives.trend(database, _objective(query), time_range(query), query.get("group", ""))


QUESTIONS: dict[str, Question] = {
    "objective": _status,
    "objective_trend": _trend,
    "check": lambda database, query: {"groups": objectives.check(database, _objective(query), time_range(query))},
    "suggest": lambda database, query: suggest(*baseline(database, time_range(query))),
}
