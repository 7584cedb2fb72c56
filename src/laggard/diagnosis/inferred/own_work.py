"""What a request's own work needs where no steps were recorded: about what the quickest of its size took."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from laggard.diagnosis.arrays import Array, floats, non_negative_least_squares
from laggard.diagnosis.inferred.clumps import clumps_of
from laggard.records.latency import handed_over_ns, last_attempt_ns
from laggard.records.rows import Request

MIN_REQUESTS = 5
MAX_LEARNED_FROM = 5000
QUICKEST = 0.15  # The share of requests that beat the estimate.
ROUNDS = 30
STALL_TOKENS = 5  # A stall lasts as long as this many tokens take.

# `intake` is the front end and the wait for the running step, which an engine's span does not tell apart.
# `head` is queue and prefill together, as a client sees them. `whole` has no first token to cut it at.
Kind = Literal["intake", "queue", "prefill", "head", "decode", "whole"]


@dataclass(slots=True)
class Segment:
    """A part of one request's time. Times count from the evidence's origin."""

    kind: Kind
    start: float
    end: float
    own_ns: float = 0
    spare_ns: float = 0  # What neither its own work nor a cause has taken.


def prompt_size(request: Request) -> int | None:
    tokens = request.prompt_tokens
    return None if tokens is None else max(1, tokens - (request.cached_tokens or 0))


def later_tokens(request: Request) -> float | None:
    """Of one sequence, after the first. Chunks stand in where no tokens were counted."""
    if request.output_tokens is not None:
        return max(0, request.output_tokens / len(request.sequences) - 1)
    return sum(request.gap_counts) or None


def from_spans(request: Request) -> bool:
    return request.sources[:1] == ["spans"]


def cut(request: Request, origin_ns: int) -> list[Segment]:
    """At the engine's marks if there are any, or else at the first chunk."""
    entered, scheduled = handed_over_ns(request) or last_attempt_ns(request), request.first_scheduled_ns
    first = request.first_token_ns or (None if clumps_of(request) else request.first_chunk_ns)
    marks: list[tuple[Kind, int]] = [("queue", entered)] if scheduled else []
    if scheduled and request.arrival_ns and from_spans(request):
        marks.insert(0, ("intake", request.arrival_ns))
    if first is not None or (request.outcome != "completed" and request.first_chunk_ns is None):
        marks.append(("prefill", scheduled) if scheduled else ("head", entered))
        marks += [("decode", first)] if first else []
    else:
        marks.append(("whole", scheduled or entered))
    last = min(request.last_token_ns or request.end_ns, request.end_ns)
    ends = [t for _, t in marks[1:]] + [last]
    return [
        Segment(kind, start - origin_ns, min(end, last) - origin_ns)
        for (kind, start), end in zip(marks, ends, strict=True)
        if start < min(end, last)
    ]


class OwnWorkEstimate:
    """Learned from the completed requests of one model on one replica."""

    def __init__(self, requests: Sequence[Request], origin_ns: int) -> None:
        self._origin_ns = origin_ns
        done = [request for request in requests if request.outcome == "completed"]
        by_tokens = sum(request.prompt_tokens is not None for request in done) >= len(done) / 2
        self._size = prompt_size if by_tokens else lambda request: request.request_bytes
        sizes = [size for request in done if (size := self._size(request)) is not None]
        lengths = [length for request in done if (length := later_tokens(request)) is not None]
        self.knows_sizes = bool(sizes)
        self._median_size, self._median_length = (float(np.median(known or [1])) for known in (sizes, lengths))
        if len(done) > MAX_LEARNED_FROM:  # Evenly by size, so that the few largest stay in.
            done.sort(key=lambda request: -(self._size(request) or 0))
            done = done[:100] + done[100 :: len(done) // MAX_LEARNED_FROM + 1]
        seen: dict[Kind, list[tuple[Request, float]]] = {"prefill": [], "head": [], "decode": [], "whole": []}
        for request in done:
            for segment in cut(request, origin_ns):
                if (ns := _working_ns(request, segment)) > 0:
                    seen.get(segment.kind, []).append((request, ns))
        self._prices = {
            kind: _lower_envelope(
                np.array([self._work(kind, each) for each, _ in rows], float), floats(ns for _, ns in rows)
            )
            for kind, rows in seen.items()
            if len(rows) >= MIN_REQUESTS
        }
        self.token_ns = self._prices["decode"][0] if "decode" in self._prices else 0.0

    def segments(self, request: Request) -> list[Segment]:
        """Where too few requests are like it, nothing is its own and nothing is spare: it stays unexplained."""
        segments = cut(request, self._origin_ns)
        for segment in segments:
            length = segment.end - segment.start
            if segment.kind in ("intake", "queue"):
                segment.spare_ns = length
            elif (prices := self._prices.get(segment.kind)) and (request.outcome != "failed" or len(segments) > 1):
                work = self._work(segment.kind, request)
                estimate_ns = sum(price * amount for price, amount in zip(prices, work, strict=True))
                segment.own_ns = min(_working_ns(request, segment), estimate_ns)
                segment.spare_ns = length - segment.own_ns
        return segments

    def _work(self, kind: Kind, request: Request) -> list[float]:
        size, length = self._size(request), later_tokens(request)
        prompt = self._median_size if size is None else size
        tokens = self._median_length if length is None else length
        if kind == "decode":
            return [max(tokens, 1)]
        return [1, prompt, tokens] if kind == "whole" else [1, prompt, prompt**2]


def _working_ns(request: Request, segment: Segment) -> float:
    """Its length less a stall, which is nobody's own work even if most requests met it."""
    length, gaps, longest_ns = segment.end - segment.start, sum(request.gap_counts), request.max_gap_ns or 0
    if segment.kind != "decode" or gaps < 2 or longest_ns >= length:
        return length
    others_ns = (length - longest_ns) / (gaps - 1)
    return others_ns * gaps if longest_ns >= STALL_TOKENS * others_ns else length


def _lower_envelope(work: Array, times: Array) -> list[float]:
    """Prices that QUICKEST of the times lie under: quantile regression of the relative error, by reweighting."""
    scale, weights = times, np.ones(times.size)
    for _ in range(ROUNDS):
        root = np.sqrt(weights) / scale
        prices = non_negative_least_squares(work * root[:, None], times * root)
        scale = np.maximum(work @ prices, 1)
        errors = times / scale - 1
        weights = np.where(errors > 0, QUICKEST, 1 - QUICKEST) / np.maximum(np.abs(errors), 0.01)
    return list(prices.tolist())
