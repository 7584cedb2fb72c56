"""Without steps: when the engine was reading one request's prompt, and nobody else got far."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import floats
from laggard.diagnosis.crowd import MAX_CULPRITS, request_culprit
from laggard.diagnosis.scene import Scene, median
from laggard.diagnosis.usual import STALL_TOKENS, Segment
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit

LONG = 4  # Times the median prefill.
SLACK = 1.5  # The estimate is of the quickest, and a prefill that shares its steps takes longer.
HIT_SHARE = 0.5  # Of the overlap, that the median bystander must have lost.


class Prefill(NamedTuple):
    start: float
    end: float
    request: Request


class Prefills:
    """They take turns, so each begins no sooner than the one before it ended."""

    def __init__(self, prefills: list[Prefill]) -> None:
        prefills = sorted(prefills, key=lambda each: each.end)
        self._ends = [each.end for each in prefills]
        self._starts = [max(each.start, before) for each, before in zip(prefills, [-np.inf, *self._ends], strict=False)]
        self._requests = [each.request for each in prefills]

    def during(self, segment: Segment, spared: Request) -> Iterator[tuple[Culprit, float]]:
        """Up to the segment's spare time. The last share is for all that go unnamed."""
        near = range(bisect_right(self._ends, segment.start), bisect_left(self._starts, segment.end))
        overlaps = [
            (min(self._ends[n], segment.end) - max(self._starts[n], segment.start), n)
            for n in near
            if self._requests[n] is not spared
        ]
        if (total_ns := sum(ns for ns, _ in overlaps)) <= 0:
            return
        scale = min(1.0, segment.spare_ns / total_ns)
        overlaps.sort(reverse=True)
        for ns, n in overlaps[:MAX_CULPRITS]:
            yield request_culprit(self._requests[n], ns * scale), ns * scale
        yield {}, sum(ns for ns, _ in overlaps[MAX_CULPRITS:]) * scale


class Stalls:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        cut = [(request, segment) for request in scene.requests for segment in scene.segments(request)]
        cut.sort(key=lambda pair: pair[1].start)
        self._starts, self._ends, self._spare = (
            floats(getattr(segment, name) for _, segment in cut) for name in ("start", "end", "spare_ns")
        )
        self._ended_by = np.maximum.accumulate(self._ends)
        heads = [(n, *pair) for n, pair in enumerate(cut) if pair[1].kind in ("prefill", "head") and pair[1].own_ns]
        usual_ns = median([segment.own_ns for _, _, segment in heads])
        long, timed = [], []
        for n, request, segment in heads:
            usual = scene.usual(request)
            least_ns = max(LONG * usual_ns, STALL_TOKENS * usual.token_ns)
            start = max(segment.start, segment.end - SLACK * segment.own_ns) if usual.knows_sizes else segment.start
            prefill = Prefill(start, segment.end, request)
            if usual.knows_sizes and segment.own_ns >= least_ns:
                long += [prefill] * self._others_were_hit(prefill, n)
            elif not usual.knows_sizes and segment.end - start >= least_ns:
                long += [prefill] * (self._others_were_hit(prefill, n) and self._stopped_for(prefill, usual.token_ns))
            if segment.kind == "prefill":
                timed.append(prefill._replace(start=segment.end - segment.own_ns))
        self.long = Prefills(long)
        self.all = Prefills(list({id(each.request): each for each in timed + long}.values()))

    def _others_were_hit(self, prefill: Prefill, own: int) -> bool:
        """Calls to a hosted API may overlap and share no engine."""
        near = np.arange(np.searchsorted(self._ended_by, prefill.start), np.searchsorted(self._starts, prefill.end))
        near = near[near != own]
        overlaps = np.minimum(self._ends[near], prefill.end) - np.maximum(self._starts[near], prefill.start)
        met = overlaps >= (prefill.end - prefill.start) / 4
        return bool(met.any() and np.median(self._spare[near][met] / overlaps[met]) >= HIT_SHARE)

    def _stopped_for(self, prefill: Prefill, token_ns: float) -> bool:
        """With no sizes to go by: most streams had their longest gap after it came, and as its first token neared."""
        stays, origin_ns = self._scene.stays, self._scene.evidence.origin_ns
        near = self._scene.served_between(prefill.end - token_ns, prefill.start)
        flowing = near.start + np.flatnonzero(stays.left[near] > prefill.end - token_ns)
        stopped = 0
        for request in (stays.requests[n] for n in flowing):
            gap_ns, end = request.max_gap_ns or 0, (request.max_gap_end_ns or 0) - origin_ns
            in_time = prefill.start - token_ns <= end - gap_ns and end <= prefill.end + token_ns <= end + 2 * gap_ns
            stopped += in_time and gap_ns >= STALL_TOKENS * token_ns
        return stopped > max(1, flowing.size / 2)
