"""What a request's own work needs where no steps were recorded: about what the quickest of its size took."""

from dataclasses import dataclass
from operator import methodcaller
from typing import Literal, NamedTuple, get_args

import numpy as np

from laggard.diagnosis.arrays import Array, non_negative_least_squares
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.inferred.clumps import clumps_of
from laggard.records.latency import handed_over_ns
from laggard.records.rows import Request

MIN_REQUESTS = 5
MAX_LEARNED_FROM = 5000
QUICKEST = 0.15  # The share of requests that beat the estimate.
ROUNDS = 30
STALL_TOKENS = 5  # A stall lasts as long as this many tokens take.

# `intake` is the front end and the wait for the running step, which an engine's span does not tell apart.
# `head` is queue and prefill together, as a client sees them. `whole` has no first token to cut it at.
Kind = Literal["intake", "queue", "prefill", "head", "decode", "whole"]
KINDS: tuple[Kind, ...] = get_args(Kind)
_INTAKE, _QUEUE, PREFILL, HEAD, _DECODE, _WHOLE = range(len(KINDS))


@dataclass(slots=True)
class Segment:
    """A part of one request's time. Times count from the evidence's origin."""

    kind: Kind
    start: float
    end: float
    own_ns: float = 0
    spare_ns: float = 0  # What neither its own work nor a cause has taken.


class Segments(NamedTuple):
    """The fields of Segment for many requests. Each has a row of four places, and a place without a length is empty."""

    kind: Array  # Its place in KINDS.
    start: Array
    end: Array
    own_ns: Array
    spare_ns: Array

    def of(self, place: int) -> list[Segment]:
        own = zip(*(each[place].tolist() for each in self), strict=True)
        return [Segment(KINDS[kind], start, end, *ns) for kind, start, end, *ns in own if start < end]


def prompt_sizes(requests: Columns[Request]) -> Array:
    return np.asarray(np.maximum(1, requests.floats("prompt_tokens") - np.nan_to_num(requests.floats("cached_tokens"))))


def later_tokens(requests: Columns[Request]) -> Array:
    """The tokens of one sequence after its first. Chunks stand in where no tokens were counted."""
    tokens, gaps = requests.floats("output_tokens") / np.maximum(requests.counts("engine_ids"), 1), requests.ints(_gaps)
    return np.where(np.isnan(tokens) & (gaps > 0), gaps, np.maximum(0, tokens - 1))


def from_spans(request: Request) -> bool:
    return request.sources[:1] == ["spans"]


def _is_clumped(request: Request) -> bool:
    return bool(request.gap_counts and clumps_of(request))


def _gaps(request: Request) -> int:
    return sum(request.gap_counts)


def cut(requests: Columns[Request], evidence: Evidence) -> Segments:
    """Cuts each request into segments at the engine's marks if there are any, or else at the first chunk."""
    arrival, scheduled, first_token, first_chunk, last_token, end = (
        evidence.times_of(requests, f"{mark}_ns")
        for mark in ("arrival", "first_scheduled", "first_token", "first_chunk", "last_token", "end")
    )
    handed_over, unscheduled = requests.ints(handed_over_ns) > 0, np.isnan(scheduled)
    entered = np.where(handed_over, evidence.times_of(requests, handed_over_ns), evidence.last_attempts(requests))
    first = np.where(np.isnan(first_token) & (requests.ints(_is_clumped) == 0), first_chunk, first_token)
    has_head = ~np.isnan(first) | (~requests.equal("outcome", "completed") & np.isnan(first_chunk))
    kind = np.tile([_INTAKE, _QUEUE, _WHOLE, _DECODE], (len(requests), 1))
    kind[has_head, 2] = np.where(unscheduled[has_head], HEAD, PREFILL)
    start = np.column_stack([arrival, entered, np.where(unscheduled, entered, scheduled), first])
    start[unscheduled, :2] = start[requests.ints(from_spans) == 0, 0] = np.nan
    ends = np.fmin(np.column_stack([entered, scheduled, first, end]), np.fmin(last_token, end)[:, None])
    return Segments(kind, start, ends, np.zeros(start.shape), np.zeros(start.shape))


class OwnWorkEstimate:
    """Learned from the completed requests of one model on one replica."""

    def __init__(self, requests: Columns[Request], evidence: Evidence) -> None:
        done = requests.take(requests.equal("outcome", "completed"))
        by_tokens = np.count_nonzero(done.floats("prompt_tokens") >= 0) >= len(done) / 2
        self._sizes = prompt_sizes if by_tokens else methodcaller("floats", "request_bytes")
        sizes, lengths = self._sizes(done), later_tokens(done)
        self.knows_sizes = not np.isnan(sizes).all()
        self._median_size, self._median_length = (
            1.0 if np.isnan(each).all() else float(np.nanmedian(each)) for each in (sizes, lengths)
        )
        if len(done) > MAX_LEARNED_FROM:  # Evenly by size, so that the few largest stay in.
            order = np.argsort(-np.nan_to_num(sizes), kind="stable")
            done = done.take(np.append(order[:100], order[100 :: len(done) // MAX_LEARNED_FROM + 1]))
        segments, self._prices = cut(done, evidence), dict[int, list[float]]()
        working_ns = _working_ns(done, segments)
        for kind in (PREFILL, HEAD, _DECODE, _WHOLE):
            if (seen := np.nonzero((segments.kind == kind) & (working_ns > 0)))[0].size >= MIN_REQUESTS:
                self._prices[kind] = _lower_envelope(np.column_stack(self._work(kind, done))[seen[0]], working_ns[seen])
        self.token_ns = self._prices[_DECODE][0] if _DECODE in self._prices else 0.0

    def divide(self, requests: Columns[Request], segments: Segments) -> tuple[Array, Array]:
        """Their own and their spare time. Where too few requests are like one, it has neither, and is unexplained."""
        length, working_ns = np.fmax(segments.end - segments.start, 0), _working_ns(requests, segments)
        own_ns, is_known = np.zeros(length.shape), segments.kind <= _QUEUE
        got_going = ~requests.equal("outcome", "failed") | (np.count_nonzero(length, axis=1) > 1)
        for kind, prices in self._prices.items():
            estimate_ns = sum(price * amount for price, amount in zip(prices, self._work(kind, requests), strict=True))
            alike = (segments.kind == kind) & got_going[:, None]
            own_ns = np.where(alike, np.minimum(working_ns, np.reshape(estimate_ns, (-1, 1))), own_ns)
            is_known |= alike
        return own_ns, (length - own_ns) * is_known

    def _work(self, kind: int, requests: Columns[Request]) -> list[Array]:
        prompt = np.nan_to_num(self._sizes(requests), nan=self._median_size)
        tokens = np.nan_to_num(later_tokens(requests), nan=self._median_length)
        if kind == _DECODE:
            return [np.maximum(tokens, 1)]
        return [np.ones(prompt.size), prompt, tokens if kind == _WHOLE else prompt**2]


def _working_ns(requests: Columns[Request], segments: Segments) -> Array:
    """Their lengths less a stall, which is nobody's own work even if most requests met it."""
    lengths: Array = np.fmax(segments.end - segments.start, 0)
    decode_ns, gaps, longest_ns = lengths[:, -1], requests.ints(_gaps), np.nan_to_num(requests.floats("max_gap_ns"))
    others_ns = (decode_ns - longest_ns) / np.maximum(gaps - 1, 1)
    stalled = (gaps > 1) & (longest_ns < decode_ns) & (longest_ns >= STALL_TOKENS * others_ns)
    lengths[stalled, -1] = (others_ns * gaps)[stalled]
    return lengths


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
