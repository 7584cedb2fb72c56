"""The questions that only a store can answer."""

from time import time_ns
from typing import Any

from laggard.diagnosis import story
from laggard.records.answers.health import Context
from laggard.records.answers.report import BaseReport
from laggard.records.answers.request import Explanation, Explanations, TracedRequest
from laggard.records.answers.timelines import Timeline
from laggard.records.rows import Request
from laggard.records.selection import Selection, stored_as
from laggard.records.summary import TimeRange
from laggard.records.throttle import throttle_reasons
from laggard.reports.buckets import bucket_size_s
from laggard.reports.completeness import stored_behind
from laggard.reports.figures import enough_for
from laggard.reports.report import build_report
from laggard.reports.requests import describe_trace
from laggard.runtime.units import duration
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.seen import filter_values, recordings
from laggard.store.queries.series import SERIES, series
from laggard.store.queries.slow import find
from laggard.store.queries.summary import summarize
from laggard.store.queries.verdicts import count_unjudged, slowest_requests, slowest_verdicts

MAX_BUCKETS = 150
TIMELINES = tuple(SERIES)


def report(database: Database, time: TimeRange, selection: Selection = read.EVERYTHING) -> BaseReport:
    behind = stored_behind(database, time, selection, time_ns())  # Asked first, so that it never flatters the report.
    return build_report(summarize(database, time, selection), behind)


def timeline(database: Database, time: TimeRange, table: str, selection: Selection = read.EVERYTHING) -> Timeline[Any]:
    """Buckets are sized to the stretch that has rows, so a short run in a long range is still drawn in detail."""
    _, first_ns, last_ns = read.extent(database, table, time, selection)
    bucket_s = bucket_size_s(first_ns, last_ns, MAX_BUCKETS)
    points = series(database, table, time, selection, bucket_s * 10**9)
    for point in points:
        if "throttle_mask" in point:
            point["throttle_reasons"] = throttle_reasons(point.pop("throttle_mask"))
    return {"bucket_s": bucket_s, "enough_for_p99": enough_for(0.99), "points": points}


def one_request(database: Database, request_id: str, end_ns: int | None) -> TracedRequest | None:
    found = (find(database, name, end_ns, TimeRange()) for name in stored_as("id", request_id))
    request = next(filter(None, found), None)
    if request is None:
        return None
    trace, verdict = (
        read.attached(database, table, [request]).get((request.end_ns, request.id)) for table in ("traces", "verdicts")
    )
    return describe_trace(request, trace, verdict)


def verdicts(
    database: Database, time: TimeRange, slowest: int | None, selection: Selection = read.EVERYTHING
) -> Explanations:
    """The slowest requests, judged or not, or else a page of all verdicts."""
    if not slowest:
        rows, next_ns = read.page(database, "verdicts", time, selection)
        return {"verdicts": list(map(story.explain, rows)), "next_ns": next_ns}
    requests = slowest_requests(database, time, slowest, selection)
    found = {(each.end_ns, each.id): each for each in slowest_verdicts(database, time, slowest, selection)}
    told = [
        story.explain(verdict) if (verdict := found.get((request.end_ns, request.id))) else _without_verdict(request)
        for request in requests
    ]
    unjudged, last_ns = count_unjudged(database, time, selection)
    return {"verdicts": told, "next_ns": None, "unjudged": unjudged, "last_ns": last_ns}


def _without_verdict(request: Request) -> Explanation:
    latency_ms = (request.end_ns - request.start_ns) / 1e6
    outcome = "" if request.outcome == "completed" else f" ({request.outcome})"
    return {
        "id": request.id,
        "latency_ms": latency_ms,
        "own_ms": None,
        "causes": [],
        "story": f"{duration(latency_ms)}{outcome}. It has no verdict yet.",
        "outcome": request.outcome,
        "tenant": request.tenant or None,
        "end_ns": request.end_ns,
        "version": None,
    }


def context(database: Database, time: TimeRange) -> Context:
    rows, first_ns, last_ns = read.extent(database, "requests", TimeRange())
    return {
        "recording": " ".join(recordings(database, time)) or None,
        "filters": filter_values(database, time),
        "stored": {"first_ns": first_ns, "last_ns": last_ns} if rows else None,
    }
