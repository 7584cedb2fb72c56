"""Decides which traces to keep. Percentiles never come from these."""

import random
from typing import Literal

from cachetools import LRUCache
from fastdigest import TDigest

from laggard.records.rows import Request
from laggard.records.shapes import Shape, shape_of

SLOW_LEVEL = 0.99
WINDOW = 10_000  # The P99 follows the last 10,000 to 20,000 requests of a shape.
REFRESH_EVERY = 32
MAX_SHAPES = 256
BYTES_PER_TRACE, BYTES_PER_CHUNK = 200, 10
SAVED_UP_S = 60

Reason = Literal["slow", "failed", "sample"]


class _RunningP99:
    def __init__(self) -> None:
        self._older, self._newer = TDigest(200), TDigest(200)
        self._count = 0
        self._threshold = float("-inf")

    def is_above(self, value: float) -> bool:
        above = value > self._threshold + 1  # A nanosecond covers the t-digest's rounding.
        self._newer.update(value)
        self._count += 1
        if self._count < 4 * REFRESH_EVERY or self._count % REFRESH_EVERY == 0:
            self._threshold = self._newer.merge(self._older).quantile(SLOW_LEVEL)
        if self._count % WINDOW == 0:
            self._older, self._newer = self._newer, TDigest(200)
        return above


class TracePicker:
    """Keeps a request that failed, that is above its shape's P99 end to end, in TTFT or in its longest gap, or that
    falls in the sample. The sample may spend only the upper half of the budget."""

    def __init__(self, sample: float, kb_per_s: float, rng: random.Random | None = None) -> None:
        self._sample, self._bytes_per_ns, self._rng = sample, kb_per_s * 1000 / 1e9, rng or random.Random()
        self._budget = self._full = kb_per_s * 1000 * SAVED_UP_S
        self._refilled_ns: int | None = None
        self._shapes: LRUCache[tuple[str, Shape], tuple[_RunningP99, ...]] = LRUCache(MAX_SHAPES)
        self.over_budget = 0

    def reason_to_keep(self, request: Request, chunks: int, now_ns: int) -> Reason | None:
        reason = self._reason(request)
        if reason is None:
            return None
        waited_ns = 0 if self._refilled_ns is None else now_ns - self._refilled_ns
        self._budget, self._refilled_ns = min(self._full, self._budget + waited_ns * self._bytes_per_ns), now_ns
        cost = BYTES_PER_TRACE + BYTES_PER_CHUNK * chunks
        if self._budget - cost < (self._full / 2 if reason == "sample" else 0):
            self.over_budget += 1
            return None
        self._budget -= cost
        return reason

    def _reason(self, request: Request) -> Reason | None:
        if request.outcome == "failed":
            return "failed"
        key = request.model, shape_of(request)
        if key not in self._shapes:
            self._shapes[key] = _RunningP99(), _RunningP99(), _RunningP99()
        e2e, ttft, max_gap = self._shapes[key]
        is_slow = e2e.is_above(request.end_ns - request.start_ns)
        if request.first_chunk_ns is not None:
            is_slow |= ttft.is_above(request.first_chunk_ns - request.start_ns)
        if request.max_gap_ns is not None:
            is_slow |= max_gap.is_above(request.max_gap_ns)
        if is_slow:
            return "slow"
        return "sample" if self._rng.random() < self._sample else None
