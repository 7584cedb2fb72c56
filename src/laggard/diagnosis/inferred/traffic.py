"""One replica's requests side by side, for the causes that are inferred from them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, Concurrency, floats
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence, Samples
from laggard.diagnosis.inferred.caching import CacheHits, Name
from laggard.diagnosis.inferred.own_work import OwnWorkEstimate, Segment, Segments, cut
from laggard.diagnosis.model.history import EngineHistory
from laggard.diagnosis.model.shares import MAX_CULPRITS, request_culprit
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit

MIN_SHARE_TO_NAME = 0.01
SERVED = "first_scheduled_ns", "first_token_ns", "first_chunk_ns"  # It began to be served at the first that it has.


class Stays(NamedTuple):
    """When requests came, began to be served and left, in the order in which they began to be served."""

    requests: Columns[Request]
    came: Array
    served: Array
    left: Array


class Traffic:
    def __init__(
        self, evidence: Evidence, timelines: Sequence[Timeline], others: Columns[Request], history: EngineHistory
    ) -> None:
        """`others` are the requests of all replicas."""
        self.evidence, self.timelines, self.others = evidence, timelines, others
        self.requests = evidence.requests.take(~evidence.requests.equal("clock", "none"))
        self._usual: dict[str, OwnWorkEstimate] = {}
        self._history = history
        self._cache_misses: dict[Name, dict[int, float]] | None = None

    @property
    def cache_misses(self) -> dict[Name, dict[int, float]]:
        """By a request's name and start: the share of its prefill that the usual hit would have spared."""
        if self._cache_misses is None:
            self._cache_misses = {}  # A search that raises is not repeated for each request.
            self._cache_misses = CacheHits(self.evidence, self.gauges, self._history).misses()
        return self._cache_misses

    def usual(self, model: str) -> OwnWorkEstimate:
        if model not in self._usual:
            self._usual[model] = OwnWorkEstimate(self._by_model[model], self.evidence)
        return self._usual[model]

    def segments(self, request: Request) -> list[Segment]:
        """The request must be one of `evidence.judged`."""
        segments, places = self._of_the_judged
        return segments.of(places[id(request)])

    def segments_of(self, requests: Columns[Request]) -> Segments:
        segments = cut(requests, self.evidence)
        for model, places in requests.places_by("model").items():
            own, of_model = requests.take(places), Segments(*(each[places] for each in segments))
            segments.own_ns[places], segments.spare_ns[places] = self.usual(model).divide(own, of_model)
        return segments

    @cached_property
    def _of_the_judged(self) -> tuple[Segments, dict[int, int]]:
        judged = self.evidence.judged
        return self.segments_of(judged), {id(request): place for place, request in enumerate(judged)}

    @cached_property
    def _by_model(self) -> dict[str, Columns[Request]]:
        return self.evidence.requests.grouped("model")

    @cached_property
    def stays(self) -> Stays:
        return stays_of(self.requests, self.evidence)

    @cached_property
    def serving(self) -> Concurrency:
        return Concurrency(self.stays.served, self.stays.left)

    @cached_property
    def gauges(self) -> Samples | None:
        rows = self.evidence.records.gauges
        return Samples(rows, self.evidence.origin_ns) if len(rows) > 1 else None

    def gauged(self, name: str, start: float, end: float) -> Array:
        """Evenly spread readings of a scraped metric, NaN where there are none."""
        times = np.linspace(start, end, 9)
        return np.full(times.size, np.nan) if self.gauges is None else self.gauges.at([name], times)[0]

    @cached_property
    def _left_by(self) -> Array:
        return np.maximum.accumulate(self.stays.left)

    def served_between(self, start: float, end: float) -> slice:
        """Holds every stay that began before `end` and lasted past `start`, and few others."""
        return slice(int(np.searchsorted(self._left_by, start)), int(np.searchsorted(self.stays.served, end)))

    def timeline_of(self, request: Request) -> Timeline | None:
        return next((each for each in self.timelines if each.knows(request)), None)

    def holders(
        self, spared: Request, start: float, end: float, ns: float, among: Callable[[Request], bool] | None = None
    ) -> Iterator[tuple[Culprit, float]]:
        """Shares `ns` among those being served between two times. The last share is for all that go unnamed."""
        stays, near = self.stays, self.served_between(start, end)
        held = np.maximum(np.minimum(stays.left[near], end) - np.maximum(stays.served[near], start), 0)
        if among:
            held *= [among(request) for request in stays.requests.objects(None)[near]]
        shares, rest_ns = held * (ns / max(held.sum(), 1)), ns
        for index in np.argsort(-shares, kind="stable")[:MAX_CULPRITS].tolist():
            holder, share_ns = stays.requests[near.start + index], float(shares[index])
            if holder is not spared and share_ns >= MIN_SHARE_TO_NAME * ns:
                rest_ns -= share_ns
                yield request_culprit(holder, share_ns), share_ns
        yield {}, rest_ns


def stays_of(requests: Columns[Request], evidence: Evidence) -> Stays:
    order = np.argsort(times := evidence.times_of(requests, *SERVED), kind="stable")[: np.sum(~np.isnan(times))]
    ordered, served = requests.take(order), times[order]
    left = evidence.times_of(ordered, "last_token_ns", "end_ns")
    return Stays(ordered, evidence.last_attempts(ordered), served, np.maximum(left, served))


def median(values: Sequence[float]) -> float:
    return float(np.median(floats(values))) if values else 0.0
