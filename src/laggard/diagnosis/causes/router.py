"""It was on its way from its prefill engine to its decode engine. Silent for the time that a front end stood still."""

from collections.abc import Iterator

from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.records.colours import OUTSIDE, Look


def _finds(traffic: Traffic) -> Finder | None:
    evidence = traffic.evidence

    def find(breakdown: Breakdown) -> Iterator[Found]:
        if (arrived_ns := breakdown.request.decode_start_ns) is None:
            return
        stopped_ns = sum(breakdown.parts.get(cause.name, 0) for cause in breakdown.causes if cause.stops)
        between_ns = min(arrived_ns - evidence.origin_ns, breakdown.end) - breakdown.start
        yield Found(between_ns - stopped_ns, {}, "measured")

    return find if evidence.requests.ints("decode_start_ns").max() > 0 else None


CAUSE = Cause(
    name="router",
    look=Look(OUTSIDE, 5),
    acts_on="routing",
    title="the router between the pools",
    story="It spent {time} in the router or on the network, where neither engine had it",
    advice="Check the CPU, the queue and the retries of the router, and its link to both pools.",
    finds=_finds,
)
