"""The engine worked on for a caller that had gone, and so kept others waiting. Silent when a cancel took effect."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.cause import NO_TOKENS, Breakdown, Cause, Finder, Found
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.shares import BlameBy, request_culprit
from laggard.records.colours import OTHER_REQUESTS, Look
from laggard.records.rows import Request

GRACE_TOKENS = 10  # A cancel takes a few steps to reach the scheduler.


def _zombies(traffic: Traffic) -> Iterator[tuple[Request, float, float]]:
    """Each with when its caller left and when the engine was last seen at work on it."""
    origin_ns = traffic.evidence.origin_ns
    cancelled, listed = (
        traffic.requests.take(traffic.requests.equal("outcome", "cancelled")),
        traffic.evidence.records.running,
    )
    running = listed.take(np.isin(listed.keys("id"), cancelled.keys("id"))).grouped("id")
    for request in cancelled:
        views = [request, *(each for each in running.get(request.id, ()) if each.start_ns < request.end_ns)]
        gone = request.end_ns - origin_ns
        until = float(max(each.last_token_ns or each.end_ns for each in views) - origin_ns)
        for timeline in traffic.timelines:
            runs, left_at = timeline.runs, float(timeline.position(gone))
            for run in (run for each in views for name in each.sequences for run in runs.of(name)):
                if run.stop - left_at > GRACE_TOKENS and any(
                    runs.owners[runs.owner[run.place]] is each for each in views
                ):
                    until = max(until, timeline.end[run.stop - 1])
        if until > gone and until - gone > GRACE_TOKENS * traffic.usual(request.model).token_ns > 0:
            yield request, gone, until


def _finds(traffic: Traffic) -> Finder | None:
    zombies = list(_zombies(traffic))

    def find(breakdown: Breakdown) -> Iterator[Found]:
        for cause in breakdown.causes:
            # A zombie has done its prefill. It shares the blame for what others hold or decode.
            if cause.blames in (None, BlameBy.PREFILL) or not (part_ns := breakdown.parts.get(cause.name)):
                continue
            start, end = breakdown.waited if cause.acts_on == "admission" else (breakdown.start, breakdown.end)
            overlapping = [(each, min(until, end) - max(gone, start)) for each, gone, until in zombies]
            overlapping = [(each, ns) for each, ns in overlapping if ns > 0 and each is not breakdown.request]
            if overlapping:
                held_ns = max(float(traffic.serving.area.between(start, end)), sum(ns for _, ns in overlapping))
                for zombie, ns in overlapping:
                    share_ns = part_ns * ns / held_ns
                    yield Found(share_ns, request_culprit(zombie, share_ns), taken_from=cause.name)

    return find if zombies else None


CAUSE = Cause(
    name="zombie_request",
    look=Look(OTHER_REQUESTS, 2),
    title="work that went on after a cancel",
    story="It lost {time} to {who}, which the engine worked on after its caller had gone",
    advice="Make every hop close its upstream connection when the client hangs up, and cap max_tokens.",
    advice_on={NO_TOKENS: "Make every hop close its upstream connection when the client hangs up."},
    finds=_finds,
)
