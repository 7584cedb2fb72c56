"""Earlier attempts failed, and the caller backed off. Silent for a first attempt, and for calls side by side."""

from collections.abc import Iterator

from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.records.colours import OUTSIDE, Look
from laggard.records.latency import last_attempt_ns


def _finds(traffic: Traffic) -> Finder | None:
    def find(breakdown: Breakdown) -> Iterator[Found]:
        request = breakdown.request
        if (ns := min(last_attempt_ns(request) - traffic.evidence.origin_ns, breakdown.end) - breakdown.start) > 0:
            yield Found(ns, {"replica": request.failed_upstream} if request.failed_upstream else {}, "measured")

    return find if traffic.evidence.requests.ints("attempt_ns").max() > 0 else None


CAUSE = Cause(
    name="retry_fallback",
    look=Look(OUTSIDE, 2),
    acts_on="retry",
    title="failed attempts",
    story="It spent {time} on attempts that failed at {who}",
    advice="Mend or drop the upstream that fails. Retry in one layer only, with a short timeout and one deadline.",
    finds=_finds,
)
