"""The engine had been told to pause or to sleep. Silent for a pause that no request met."""

from collections.abc import Iterator

from laggard.diagnosis.cause import Breakdown, Cause, Claim, Finder, Found
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import HOST, Look
from laggard.records.rows import PAUSED


def _holds(timeline: Timeline) -> Iterator[Claim]:
    for curve in timeline.evidence.pauses(PAUSED).values():
        yield Claim(timeline.within(curve), {"replica": timeline.evidence.replica}, exact=True)


def _finds(traffic: Traffic) -> Finder | None:
    """For a request that ended before the next step, or that the front end held back, as SGLang's does."""
    evidence = traffic.evidence
    curves = evidence.pauses(PAUSED).values()

    def find(breakdown: Breakdown) -> Iterator[Found]:
        request, end = breakdown.request, breakdown.end
        if request.outcome == "completed" and request.last_token_ns:
            end = min(end, request.last_token_ns - evidence.origin_ns)
        came = breakdown.waited[0] if request.arrival_ns is None else request.arrival_ns - evidence.origin_ns
        ns = max(float(curve.between(max(breakdown.start, came), end)) for curve in curves)
        yield Found(ns - breakdown.parts.get(CAUSE.name, 0), {"replica": evidence.replica}, "measured")

    return find if curves else None


CAUSE: Cause = Cause(
    name="engine_paused",
    look=Look(HOST, 5),
    title="a paused engine",
    story="It waited {time} while the engine was paused or asleep",
    advice="Take a replica out of service before it is paused.",
    holds=_holds,
    # A pause that lets the running requests finish admits nobody meanwhile.
    waits=lambda limits: [Claim(limits.time * limits.paused)],
    finds=_finds,
)
