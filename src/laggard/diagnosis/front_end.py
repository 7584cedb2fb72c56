"""The time outside the engine: on the way in, from a token to its chunk, and after the last token."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from laggard.diagnosis.arrays import Array, Curve, middle, spread
from laggard.diagnosis.cause import Cause, Delivery, Stop
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.failures import Failures
from laggard.records.engines import SCHEDULER
from laggard.records.latency import handed_over_ns, last_attempt_ns
from laggard.records.rows import Request

MIN_REQUESTS = 5  # Fewer do not show what is usual.
# Each way between a client and the server. More is no request's own work, even if a gateway holds them all so long.
MAX_NETWORK_NS = 100_000_000
HELD_SHARE = 0.9  # Of a late delivery. A stop that covers less of it only happened meanwhile.

Delay = tuple[Cause, Stop, float]


class FrontEnd:
    def __init__(self, evidence: Evidence, causes: Sequence[Cause]) -> None:
        self.evidence, self.causes = evidence, causes
        stops: list[tuple[Cause, Stop]] = []
        for cause in causes:
            with evidence.failures.isolating(cause.name):
                stops += [(cause, stop) for stop in cause.stops(evidence)] if cause.stops else []
        self.stops = [(cause, stop) for cause, stop in stops if stop.culprit.get("process") != SCHEDULER]
        self._scheduler_stops = [(cause, stop) for cause, stop in stops if stop.culprit.get("process") == SCHEDULER]
        requests = evidence.requests
        done = requests.equal("outcome", "completed")
        self.usual_in, _ = _usual(requests.floats(_way_in_ns)[done])
        self.usual_out, self._most_out = _usual(requests.floats(_way_out_ns)[done])
        self.ordinary_out = min(self._most_out, MAX_NETWORK_NS)  # So short a delivery never needs a reason.

    @cached_property
    def _signs_of_life(self) -> Array:
        """Moments at which the front end was seen to be alive."""
        marks = [self.evidence.times_of(self.evidence.requests, mark) for mark in ("arrival_ns", "frontend_done_ns")]
        times = np.concatenate(marks)
        return np.sort(times[~np.isnan(times)])

    def stopped(self, start: Array, end: Array, most_ns: Array | float) -> Iterator[tuple[Cause, Stop, Array]]:
        """What stopped the front end between each pair of times, up to `most_ns` in all."""
        for cause, stop in self.stops:
            ns = np.maximum(np.minimum(stop.curve.between(start, end), most_ns), 0)
            most_ns = most_ns - ns
            yield cause, stop, ns

    def undelivered(
        self, request: Request, start: float, end: float, left_ns: float, failures: Failures
    ) -> Iterator[Delay]:
        """Output was ready between these times, and `left_ns` of that has no reason yet."""
        # A wait that a proxy measured needs no other requests to show that it is unusual.
        most_ns = self.ordinary_out if request.client_wait_ns else self._most_out
        if left_ns <= most_ns:
            return
        # A thread of the scheduler sends a step's output, so a stop that begins right after the step holds it back.
        for cause, stop in self._scheduler_stops:
            during, after = (float(stop.curve.between(*span)) for span in ((start, end), (end, 2 * end - start)))
            if during > HELD_SHARE * (end - start) and after < during / 2:
                yield cause, stop, min(during, left_ns)
                return
        first, last = np.searchsorted(self._signs_of_life, (start + most_ns, end - most_ns))
        moments = np.concatenate([[start], self._signs_of_life[first:last], [end]])
        delivery = Delivery(request, left_ns, float(np.diff(moments).max()) / (end - start), self.evidence)
        for cause in self.causes:
            found = None
            with failures.isolating(cause.name):
                found = cause.delays(delivery) if cause.delays else None
            if found:
                yield cause, Stop(found[0], _NEVER, found[1]), left_ns
                return


_NEVER = Curve(np.empty(0), np.empty(0))


def _way_in_ns(request: Request) -> int | None:
    if not (handed_over := handed_over_ns(request)):
        return None
    start_ns = max(last_attempt_ns(request), request.decode_start_ns or 0)
    return handed_over - start_ns - max(0, (request.arrival_ns or start_ns) - start_ns - MAX_NETWORK_NS)


def _way_out_ns(request: Request) -> int | None:
    if not (last_token_ns := request.last_token_ns):
        return None
    end_ns = request.end_ns
    return end_ns - last_token_ns - max(0, end_ns - (request.frontend_done_ns or end_ns) - MAX_NETWORK_NS)


def _usual(durations_ns: Array) -> tuple[float, float]:
    """The median, and the most that is still ordinary."""
    values = np.sort(np.maximum(durations_ns[~np.isnan(durations_ns)], 0))
    if values.size < MIN_REQUESTS:
        return 0.0, float("inf")
    # Most of a short window's requests may have met the same fault.
    usual = float(min(middle(values), 3 * np.quantile(values, 0.1)))
    return usual, 10 * (usual + min(spread(values), usual))
