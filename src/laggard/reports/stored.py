"""The questions that only a store can answer."""

from collections.abc import Callable, Sequence
from time import time_ns
from typing import Any, NamedTuple, cast

from laggard.diagnosis import story
from laggard.records.alerts import Alert
from laggard.records.answers.engines import Change, LastChange, LoadPoint
from laggard.records.answers.health import Behind, Context
from laggard.records.answers.replays import Fix
from laggard.records.answers.report import BaseReport, Flows, LatencyByShape, Overview, TailAnalysis
from laggard.records.answers.request import Explanation, Explanations, Matches, TracedRequest
from laggard.records.answers.timelines import Timeline
from laggard.records.ids import MAX_MATCHES, Sought, check_unambiguous
from laggard.records.latency import measure
from laggard.records.objectives import Objective
from laggard.records.rows import Request
from laggard.records.selection import Selection
from laggard.records.shapes import shape_bounds, shape_name
from laggard.records.summary import Summary, TimeRange
from laggard.records.times import DAY, MINUTE, SECOND
from laggard.reports.buckets import bucket_size_s
from laggard.reports.changes import around_last, changes_in
from laggard.reports.figures import enough_for, figures
from laggard.reports.flows import describe_flows
from laggard.reports.health import stored_behind
from laggard.reports.load import load_points
from laggard.reports.objectives.reported import alerts_in, incident_of, reported_results
from laggard.reports.replay.advising import Complaint
from laggard.reports.replay.advisor import Asked, stored_fix
from laggard.reports.report import build_report
from laggard.reports.requests import describe_request, describe_trace
from laggard.reports.tail.causes import describe_tail
from laggard.reports.wording import attributed_tail
from laggard.runtime.units import duration
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries import engines
from laggard.store.queries.finding import matching
from laggard.store.queries.flows import route_names, route_summaries
from laggard.store.queries.seen import filter_values, recordings
from laggard.store.queries.series import gpu_points, request_points
from laggard.store.queries.slow import find
from laggard.store.queries.summary import add_load, add_percentiles, summarize, summarize_tail
from laggard.store.queries.verdicts import count_unjudged, slowest_requests, without_newest

MAX_BUCKETS = 150
TIMELINES = ("requests", "gpus")


class Watched(NamedTuple):
    objectives: Sequence[Objective] = ()
    alerts: Sequence[Alert] = ()  # Open or not.
    advise: Callable[[Database, Asked], Fix | None] = stored_fix


NOTHING = Watched()


def report(
    database: Database, time: TimeRange, selection: Selection = read.EVERYTHING, watched: Watched = NOTHING
) -> BaseReport:
    behind = stored_behind(database, time, selection, time_ns())  # Asked first, so that it never flatters the report.
    return _report(database, time, selection, summarize(database, time, selection), watched, behind, exact=True)


def _report(
    database: Database,
    time: TimeRange,
    selection: Selection,
    summary: Summary,
    watched: Watched,
    behind: Sequence[Behind],
    exact: bool,
) -> BaseReport:
    alerts, summary.changes = alerts_in(watched.alerts, time, selection), changes(database, time, selection)
    results = reported_results(database, watched.objectives, alerts, time, selection, exact)
    changed_ns = max((change["until_ns"] for change in summary.changes), default=0)

    def find_fix(complaint: Complaint) -> Fix | None:
        return watched.advise(database, Asked(time, selection, complaint, summary.outcomes.total(), changed_ns))

    tail = judged_tail(database, time, selection, summary)
    return build_report(summary, behind, results, list(map(incident_of, alerts)), watched.objectives, find_fix, tail)


def judged_tail(
    database: Database, time: TimeRange, selection: Selection, summary: Summary, phase: str = ""
) -> TailAnalysis:
    """While a queue grows, the slowest requests are always the newest. Waiting for their verdicts would be for ever."""
    found = describe_tail(summary, phase)
    if attributed_tail(found) or not (judged := without_newest(database, time, selection, time_ns())):
        return found
    earlier = describe_tail(summarize_tail(database, judged, selection), phase)
    if not (tail := attributed_tail(earlier)):
        return found
    return {**earlier, "tail": {**tail, "until_ns": judged.end_ns}}


def changes(database: Database, time: TimeRange, selection: Selection = read.EVERYTHING) -> list[Change]:
    """An engine may have been down for hours before it came back, but that is read only if one began in the range."""
    lives = engines.lives(database, time.widened(MINUTE, 0))
    if time.start_ns and any(time.holds(life.process.t_ns) for life in lives):
        lives = engines.lives(database, time.widened(DAY, 0))
    return changes_in(lives, time, selection)


def last_change(database: Database, time: TimeRange, selection: Selection) -> LastChange:
    return around_last(changes(database, time, selection), selection)


def load(database: Database, time: TimeRange, selection: Selection, bucket_s: int | None) -> Timeline[LoadPoint]:
    _, first_ns, last_ns = read.extent(database, "requests", time, selection)
    least_s = bucket_size_s(first_ns, last_ns, 2 * MAX_BUCKETS)
    bucket_s = max(bucket_s, least_s) if bucket_s else bucket_size_s(first_ns, last_ns, MAX_BUCKETS)
    bucket_ns = bucket_s * SECOND
    if not (served := engines.served(database, time, selection, bucket_ns)):
        return {"bucket_s": bucket_s, "points": []}
    busy = TimeRange(max(time.start_ns, min(served)), min(time.end_ns, max(served) + bucket_ns))
    work, processes = engines.work(database, busy, selection, bucket_ns), engines.described(database, time, selection)
    return {"bucket_s": bucket_s, "points": load_points(served, work, processes, bucket_ns)}


def timeline(database: Database, time: TimeRange, table: str, selection: Selection = read.EVERYTHING) -> Timeline[Any]:
    """Buckets are sized to the stretch that has rows, so a short run in a long range is still drawn in detail."""
    _, first_ns, last_ns = read.extent(database, table, time, selection)
    bucket_s = bucket_size_s(first_ns, last_ns, MAX_BUCKETS)
    points = (
        gpu_points(database, time, bucket_s) if table == "gpus" else request_points(database, time, selection, bucket_s)
    )
    return {"bucket_s": bucket_s, "enough_for_p99": enough_for(0.99), "points": points}


def matches(database: Database, text: str, likely: TimeRange) -> Matches:
    found = matching(database, sought := Sought.of(text), likely)
    verdicts = read.attached(database, "verdicts", found)
    return {
        "by": sought.match(found[0]) if found else None,
        "requests": [describe_request(each, verdicts.get((each.end_ns, each.id))) for each in found[:MAX_MATCHES]],
        "more": len(found) > MAX_MATCHES,
    }


def best_match(database: Database, text: str, end_ns: int | None, likely: TimeRange) -> Request | None:
    """Of several with one id, the latest. Of a trace's calls, the slowest."""
    if end_ns is not None:
        return find(database, text, end_ns)
    if not (found := matching(database, sought := Sought.of(text), likely)):
        return None
    check_unambiguous(text, by := sought.match(found[0]), (each.id for each in found))
    return max(found, key=lambda request: request.end_ns - request.start_ns) if by == "trace" else found[0]


def one_request(database: Database, text: str, end_ns: int | None) -> TracedRequest | None:
    request = best_match(database, text, end_ns, TimeRange())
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
        "replica": request.replica or None,
        "ttft_ms": measure(request)["ttft"],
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


def overview(database: Database, time: TimeRange, selection: Selection, watched: Watched = NOTHING) -> Overview:
    """For someone who waits: a large range is answered from sketches and samples, and says so."""
    summary = summarize_tail(database, time, selection)
    add_load(database, time, selection, summary)
    whole = _report(database, time, selection, summary, watched, (), exact=False)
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
