"""The questions that only a store can answer."""

from collections.abc import Sequence
from time import time_ns
from typing import Any, cast

from laggard.diagnosis import story
from laggard.records.answers.health import Context
from laggard.records.answers.report import BaseReport, Flows, LatencyByShape, Overview
from laggard.records.answers.request import Explanation, Explanations, TracedRequest
from laggard.records.answers.timelines import Timeline
from laggard.records.rows import Request
from laggard.records.selection import Selection
from laggard.records.shapes import shape_bounds, shape_name
from laggard.records.summary import Summary, TimeRange
from laggard.reports.buckets import bucket_size_s
from laggard.reports.figures import enough_for, figures
from laggard.reports.flows import describe_flows
from laggard.reports.health import stored_behind
from laggard.reports.report import build_report
from laggard.reports.requests import describe_trace
from laggard.runtime.units import duration
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries.flows import route_names, route_summaries
from laggard.store.queries.seen import filter_values, recordings
from laggard.store.queries.series import gpu_points, request_points
from laggard.store.queries.slow import find
from laggard.store.queries.summary import add_percentiles, summarize, summarize_tail
from laggard.store.queries.verdicts import count_unjudged, slowest_requests

MAX_BUCKETS = 150
TIMELINES = ("requests", "gpus")


def report(database: Database, time: TimeRange, selection: Selection = read.EVERYTHING) -> BaseReport:
    behind = stored_behind(database, time, selection, time_ns())  # Asked first, so that it never flatters the report.
    return build_report(summarize(database, time, selection), behind)


def timeline(database: Database, time: TimeRange, table: str, selection: Selection = read.EVERYTHING) -> Timeline[Any]:
    """Buckets are sized to the stretch that has rows, so a short run in a long range is still drawn in detail."""
    _, first_ns, last_ns = read.extent(database, table, time, selection)
    bucket_s = bucket_size_s(first_ns, last_ns, MAX_BUCKETS)
    points = (
        gpu_points(database, time, bucket_s) if table == "gpus" else request_points(database, time, selection, bucket_s)
    )
    return {"bucket_s": bucket_s, "enough_for_p99": enough_for(0.99), "points": points}


def one_request(database: Database, request_id: str, end_ns: int | None) -> TracedRequest | None:
    request = find(database, request_id, end_ns, TimeRange())
    return describe_trace(request, *read.trace_and_verdict(database, request)) if request else None


def verdicts(
    database: Database, time: TimeRange, slowest: int | None, selection: Selection = read.EVERYTHING
) -> Explanations:
    """The slowest requests, judged or not, or else a page of all verdicts."""
    if not slowest:
        rows, next_ns = read.page(database, "verdicts", time, selection)
        return {"verdicts": list(map(story.explain, rows)), "next_ns": next_ns}
    requests = slowest_requests(database, time, slowest, selection)
    found = read.attached(database, "verdicts", requests)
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


def overview(database: Database, time: TimeRange, selection: Selection) -> Overview:
    """For someone who waits: a large range is answered from sketches and samples, and says so."""
    whole = build_report(summarize_tail(database, time, selection))
    return cast(Overview, {key: value for key, value in whole.items() if key in Overview.__required_keys__})


def latency(
    database: Database, time: TimeRange, selection: Selection, metrics: Sequence[str], by_shape: bool = True
) -> LatencyByShape:
    summary = Summary()
    add_percentiles(database, time, selection, summary, metrics, quick=True, by_shape=by_shape)
    return {
        "requests": summary.outcomes["completed"],
        "percentiles": "sketch" if summary.from_rollups else "exact",
        "latency_ms": {metric: figures(summary.latency[metric]) for metric in metrics if metric in summary.latency},
        "mean_ms": summary.mean_ms,
        "tail_mean_ms": summary.tail_ms,
        "shapes": [
            {"shape": shape_name(shape), **shape_bounds(shape), "latency_ms": {m: figures(found[m]) for m in found}}
            for shape, found in sorted(summary.shapes.items())
        ],
    }


def previous(
    database: Database, time: TimeRange, selection: Selection, metrics: Sequence[str], now_ns: int
) -> LatencyByShape:
    """`latency` for the stretch of the same length just before."""
    length_ns = max(0, min(time.end_ns, now_ns) - time.start_ns)
    return latency(
        database, TimeRange(max(0, time.start_ns - length_ns), time.start_ns), selection, metrics, by_shape=False
    )


def flows(database: Database, time: TimeRange, route: str = "") -> Flows:
    return {"flows": describe_flows(route_summaries(database, time, route)), "routes": route_names(database, time)}
