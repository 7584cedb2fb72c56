"""Routes for ranks, GPUs and single requests."""

from laggard.collector.api.routes.parameters import Query, Question, choice, number, scope, time_range
from laggard.diagnosis.causes import BY_NAME
from laggard.records.answers.fleet import Fleet, NoFleet
from laggard.records.answers.request import FoundRequest, SlowList
from laggard.records.latency import PER_REQUEST
from laggard.records.rows import OUTCOMES
from laggard.records.verdicts import DIVIDED, UNEXPLAINED
from laggard.reports.fleet.stragglers import describe_fleet
from laggard.reports.slow import in_context, slow_list
from laggard.store.database import Database
from laggard.store.queries import slow

MAX_LIST = 1000


def _slow(database: Database, query: Query) -> SlowList:
    cause = choice(query, "cause", (*BY_NAME, UNEXPLAINED)) if query.get("cause") else ""
    # Such a cause adds nothing end to end.
    usual = "ttft" if cause in BY_NAME and BY_NAME[cause].delays_only_first_token else "e2e"
    metric = choice(query, "metric", DIVIDED if cause else PER_REQUEST, usual)
    outcome, limit = choice(query, "outcome", OUTCOMES, "completed"), number(query, "limit", MAX_LIST) or 50
    return slow_list(database, *scope(query), outcome, metric, cause, limit)


def _batch(database: Database, query: Query) -> FoundRequest:
    request = slow.find(database, query.get("id", ""), number(query, "end_ns"), time_range(query))
    return {"request": in_context(database, request) if request else None}


def _fleet(database: Database, query: Query) -> Fleet | NoFleet:
    return describe_fleet(database, *scope(query), query.get("lines", "").split("\n"))


QUESTIONS: dict[str, Question] = {"slow": _slow, "batch": _batch, "fleet": _fleet}
