"""The questions that only a store can answer."""

from dataclasses import asdict
from typing import Any

from laggard.diagnosis import story
from laggard.records.rows import TABLES, Request
from laggard.records.summary import TimeRange
from laggard.records.throttle import throttle_reasons
from laggard.reports.figures import enough_for
from laggard.reports.report import build_report
from laggard.reports.requests import describe_request, describe_trace
from laggard.reports.visibility import dropped_sentence
from laggard.store import read
from laggard.store.database import Database
from laggard.store.series import SERIES, series
from laggard.store.summary import drops, summarize
from laggard.store.verdicts import slowest_verdicts

Json = dict[str, Any]

MAX_BUCKETS = 150
_BUCKETS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600, 6 * 3600, 86400, 7 * 86400, 365 * 86400)


def report(database: Database, time: TimeRange) -> Json:
    return build_report(summarize(database, time))


def timeline(database: Database, time: TimeRange, table: str) -> Json:
    """Buckets are sized to the stretch that has rows, so a short run in a long range is still drawn in detail."""
    _, first_ns, last_ns = read.extent(database, table, time)
    span_s = ((last_ns or 0) - (first_ns or 0)) / 1e9
    bucket_s = next((size for size in _BUCKETS_S if span_s <= size * MAX_BUCKETS), _BUCKETS_S[-1])
    points = series(database, table, time, bucket_s * 10**9)
    for point in points:
        if "throttle_mask" in point:
            point["throttle_reasons"] = throttle_reasons(point.pop("throttle_mask"))
    return {"bucket_s": bucket_s, "enough_for_p99": enough_for(0.99), "points": points}


TIMELINES = tuple(SERIES)


def slow_requests(database: Database, time: TimeRange, metric: str, outcome: str, limit: int) -> Json:
    if outcome == "running":
        requests = read.running(database, time, limit)
    else:
        requests = read.slowest(database, time, metric, limit, outcome)
    traces, verdicts = (read.attached(database, table, requests) for table in ("traces", "verdicts"))

    def listed(request: Request) -> Json:
        trace, verdict = traces.get((request.end_ns, request.id)), verdicts.get((request.end_ns, request.id))
        return describe_request(request, verdict) | {"kept": trace and trace.reason}

    return {"requests": list(map(listed, requests))}


def one_request(database: Database, request_id: str, end_ns: int | None) -> Json | None:
    request = read.find_request(database, request_id, end_ns)
    if request is None:
        return None
    trace, verdict = (
        read.attached(database, table, [request]).get((request.end_ns, request.id)) for table in ("traces", "verdicts")
    )
    return describe_trace(request, trace, verdict)


def verdicts(database: Database, time: TimeRange, slowest: int | None) -> Json:
    """The slowest, or else a page of all."""
    rows, next_ns = (
        (slowest_verdicts(database, time, slowest), None) if slowest else read.page(database, "verdicts", time)
    )
    return {"verdicts": list(map(story.explain, rows)), "next_ns": next_ns}


def health(database: Database, time: TimeRange, now_ns: int) -> Json:
    """Who reports, how lately, what the store holds and what was dropped."""

    def aged(table: str) -> list[Json]:
        return [asdict(row) | {"age_s": (now_ns - row.t_ns) / 1e9} for row in read.latest(database, table, time)]

    extents = {table: read.extent(database, table, TimeRange()) for table in TABLES}
    return {
        "store": database.place,
        "tables": {table: dict(zip(("rows", "first_ns", "last_ns"), e, strict=True)) for table, e in extents.items()},
        "agents": aged("agents"),
        "processes": aged("processes"),
        "dropped": [
            {"stage": stage, "count": count, "sentence": dropped_sentence(stage, count)}
            for stage, count in sorted(drops(database, time).items())
        ],
    }
