"""Without steps: when the engine was reading one request's prompt, and nobody else got far."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Curve, floats, spread
from laggard.diagnosis.inferred.own_work import MIN_REQUESTS, STALL_TOKENS, Segment
from laggard.diagnosis.inferred.traffic import Traffic, median
from laggard.diagnosis.model.shares import MAX_CULPRITS, request_culprit
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit

LONG = 4  # Times the median prefill.
SLACK = 1.5  # The estimate is of the quickest, and a prefill that shares its steps takes longer.
HIT_SHARE = 0.5  # Of the overlap, that the median bystander must have lost.
MIN_CALM = 0.25  # Where fewer segments meet no long prefill, those are only the shortest and the luckiest.
BEYOND_CHANCE = 4  # Times the usual spread of such segments, over the root of the number of bystanders.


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
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        cut = [(request, segment) for request in traffic.requests for segment in traffic.segments(request)]
        cut.sort(key=lambda pair: pair[1].start)
        heads = [
            (n, request, it) for n, (request, it) in enumerate(cut) if it.kind in ("prefill", "head") and it.own_ns
        ]
        usual_ns = median([segment.own_ns for _, _, segment in heads])
        suspects: list[tuple[int, Prefill]] = []
        for n, request, segment in heads:
            usual = traffic.usual(request)
            least_ns = max(LONG * usual_ns, STALL_TOKENS * usual.token_ns)
            if usual.knows_sizes and segment.own_ns >= least_ns:
                start = max(segment.start, segment.end - SLACK * segment.own_ns)
                suspects.append((n, Prefill(start, segment.end, request)))
            elif not usual.knows_sizes:
                # Those who came during a long prefill waited as long, and the first to come is the one that was read.
                free = max(segment.start, suspects[-1][1].end) if suspects else segment.start
                prefill = Prefill(segment.start, segment.end, request)
                if segment.end - free >= least_ns and self._stopped_for(prefill):
                    suspects.append((n, prefill))
        losses = _Losses([segment for _, segment in cut], [prefill for _, prefill in suspects])
        long = [prefill for n, prefill in suspects if self._stopped_for(prefill) or losses.others_were_hit(prefill, n)]
        timed = [Prefill(it.end - it.own_ns, it.end, request) for _, request, it in heads if it.kind == "prefill"]
        self.long = Prefills(long)
        self.all = Prefills(list({id(each.request): each for each in timed + long}.values()))

    def _stopped_for(self, prefill: Prefill) -> bool:
        """Most streams had their longest gap after it began, and as its first token neared."""
        token_ns = self._traffic.usual(prefill.request).token_ns
        stays, origin_ns = self._traffic.stays, self._traffic.evidence.origin_ns
        near = self._traffic.served_between(prefill.end - token_ns, prefill.start)
        flowing = near.start + np.flatnonzero(stays.left[near] > prefill.end - token_ns)
        stopped = 0
        for request in (stays.requests[n] for n in flowing if stays.requests[n].max_gap_ns):
            gap_ns, end = request.max_gap_ns or 0, (request.max_gap_end_ns or 0) - origin_ns
            in_time = prefill.start - token_ns <= end - gap_ns and end <= prefill.end + token_ns <= end + 2 * gap_ns
            stopped += in_time and gap_ns >= STALL_TOKENS * token_ns
        return bool(stopped > flowing.size / 2)


class _Losses:
    """How much longer each segment took than those of its kind do when no long prefill is near."""

    def __init__(self, segments: list[Segment], prefills: list[Prefill]) -> None:
        self._starts, self._ends, own, spare = (
            floats(getattr(segment, name) for segment in segments) for name in ("start", "end", "own_ns", "spare_ns")
        )
        self._ended_by = np.maximum.accumulate(self._ends)
        busy = Curve.of_intervals(floats(each.start for each in prefills), floats(each.end for each in prefills))
        calm, kinds = busy.between(self._starts, self._ends) == 0, np.array([each.kind for each in segments])
        self._lost, self._noise = spare.copy(), np.ones(spare.size)
        for kind in set(kinds.tolist()):
            alike = (kinds == kind) & (own > 0)
            usual = alike & calm if np.sum(alike & calm) >= max(MIN_REQUESTS, MIN_CALM * alike.sum()) else alike
            if usual.any():
                shares = spare[usual] / own[usual]
                # A slow one is the likelier to be there at any moment, but one that met a fault is not usual.
                lengths = own[usual] * (1 + np.minimum(shares, np.median(shares) + 2 * spread(shares)))
                self._lost[alike] -= np.quantile(shares, 0.5, weights=lengths, method="inverted_cdf") * own[alike]
                self._noise[alike] += spread(shares) * own[alike]

    def others_were_hit(self, prefill: Prefill, own: int) -> bool:
        """Calls to a hosted API may overlap and share no engine."""
        near = np.arange(np.searchsorted(self._ended_by, prefill.start), np.searchsorted(self._starts, prefill.end))
        overlaps = np.minimum(self._ends[near], prefill.end) - np.maximum(self._starts[near], prefill.start)
        met = (overlaps >= (prefill.end - prefill.start) / 4) & (near != own)
        if not met.any():
            return False
        lost, noise = np.minimum(self._lost[near[met]], overlaps[met]), self._noise[near[met]]
        beyond_chance = np.median(lost / noise) * np.sqrt(lost.size) >= BEYOND_CHANCE
        return bool(beyond_chance and np.median(lost / overlaps[met]) >= HIT_SHARE)
