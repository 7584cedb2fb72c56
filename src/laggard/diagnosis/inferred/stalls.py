"""Without steps: when the engine was reading one request's prompt, and nobody else got far."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Curve, floats, spread
from laggard.diagnosis.inferred.own_work import HEAD, MIN_REQUESTS, PREFILL, STALL_TOKENS, Segment, Segments
from laggard.diagnosis.inferred.traffic import Traffic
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
        """Shares up to the segment's spare time among its prefills. The last share is for all that go unnamed."""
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
        requests, table = traffic.requests, traffic.segments_of(traffic.requests)
        filled = np.nonzero(table.start < table.end)
        owner, place = (each[np.argsort(table.start[filled], kind="stable")] for each in filled)
        cut = Segments(*(each[owner, place] for each in table))  # One after another, by their starts.
        is_head = np.isin(cut.kind, (PREFILL, HEAD)) & (cut.own_ns > 0)
        usual_ns = float(np.median(cut.own_ns[is_head])) if is_head.any() else 0.0
        suspects: list[tuple[int, Prefill]] = []
        knows_sizes, least_ns = np.zeros(len(requests), bool), np.zeros(len(requests))
        for model, places in requests.places_by("model").items():
            usual = traffic.usual(model)
            knows_sizes[places] = usual.knows_sizes
            least_ns[places] = max(LONG * usual_ns, STALL_TOKENS * usual.token_ns)
        may_be_long = np.where(knows_sizes[owner], cut.own_ns, cut.end - cut.start) >= least_ns[owner]
        heads = np.flatnonzero(is_head & may_be_long)
        for n, request in zip(heads.tolist(), requests.take(owner[heads]), strict=True):
            start, end = float(cut.start[n]), float(cut.end[n])
            if knows_sizes[owner[n]]:
                suspects.append((n, Prefill(max(start, end - SLACK * float(cut.own_ns[n])), end, request)))
                continue
            # Those who came during a long prefill waited as long, and the first to come is the one that was read.
            free = max(start, suspects[-1][1].end) if suspects else start
            if end - free >= least_ns[owner[n]] and self._stopped_for(prefill := Prefill(start, end, request)):
                suspects.append((n, prefill))
        losses = _Losses(cut, [prefill for _, prefill in suspects])
        long = [prefill for n, prefill in suspects if self._stopped_for(prefill) or losses.others_were_hit(prefill, n)]
        is_timed = is_head & (cut.kind == PREFILL)
        starts, ends = (cut.end - cut.own_ns)[is_timed].tolist(), cut.end[is_timed].tolist()
        timed = list(map(Prefill, starts, ends, requests.take(owner[is_timed])))
        self.long = Prefills(long)
        self.all = Prefills(list({(each.request.id, each.request.start_ns): each for each in timed + long}.values()))

    def _stopped_for(self, prefill: Prefill) -> bool:
        """Most streams had their longest gap after it began, and as its first token neared."""
        token_ns = self._traffic.usual(prefill.request.model).token_ns
        stays, evidence = self._traffic.stays, self._traffic.evidence
        near = self._traffic.served_between(prefill.end - token_ns, prefill.start)
        flowing = near.start + np.flatnonzero(stays.left[near] > prefill.end - token_ns)
        streams = stays.requests.take(flowing)
        gap_ns, end = streams.floats("max_gap_ns"), evidence.times_of(streams, "max_gap_end_ns")
        by = prefill.end + token_ns
        in_time = (prefill.start - token_ns <= end - gap_ns) & (end <= by) & (by <= end + 2 * gap_ns)
        return bool(np.sum(in_time & (gap_ns > 0) & (gap_ns >= STALL_TOKENS * token_ns)) > flowing.size / 2)


class _Losses:
    """How much longer each segment took than those of its kind do when no long prefill is near."""

    def __init__(self, segments: Segments, prefills: list[Prefill]) -> None:
        kinds, self._starts, self._ends, own, spare = segments
        self._ended_by = np.maximum.accumulate(self._ends)
        busy = Curve.of_intervals(floats(each.start for each in prefills), floats(each.end for each in prefills))
        calm = busy.between(self._starts, self._ends) == 0
        self._lost, self._noise = spare.copy(), np.ones(spare.size)
        for kind in np.unique(kinds):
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
