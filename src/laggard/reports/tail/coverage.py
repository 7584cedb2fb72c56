"""How many requests have no verdict, and how slow they are, from the percentiles of all requests.

Each percentile says how many requests are at least that slow. Those that the verdicts do not account for have none.
"""

import math

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.answers.tail import Judged
from laggard.records.summary import LEVELS, Distribution

TAIL = LEVELS["p99"]
SAME_MS = 1e-6  # The clock's own step.
NOISE_Z = 3  # A sample of verdicts may fall short by this many standard errors with none missing.


class Coverage:
    """Of one latency. `ms` and `weights` are the verdicts'. Without `of_all`, they stand for every request."""

    def __init__(self, ms: Array, weights: Array, of_all: Distribution | None) -> None:
        slowest_first = np.argsort(-ms, kind="stable")
        self._ms, self._weights = ms[slowest_first], weights[slowest_first]
        judged = round(float(weights.sum()))
        self._count = max(judged, of_all.count if of_all else 0)
        self.unjudged = self._count - judged
        self._percentiles: dict[float, float] = {}
        if of_all and self.unjudged:
            self._percentiles = dict(zip(LEVELS.values(), of_all.percentiles_ms, strict=True)) | {1: of_all.max_ms}
        self._missing, self._missing_ms = self._missing_from_tail()
        judged_in_tail = min(judged, self._at_or_above(TAIL) - self._missing)
        self.tail_from_ms = self._nth_slowest(judged_in_tail) - SAME_MS if judged_in_tail > 0 else math.inf

    @property
    def p99_of_all(self) -> float | None:
        """None when every request has a verdict, since the verdicts then give it."""
        return self._percentiles.get(TAIL)

    def of_tail(self) -> Judged:
        in_tail = self._ms >= self.tail_from_ms
        judged, judged_ms = round(float(self._weights[in_tail].sum())), float((self._ms * self._weights)[in_tail].sum())
        share = judged / (judged + self._missing)
        if self._missing_ms:
            share = min(share, judged_ms / (judged_ms + self._missing_ms))
        return {"requests": judged + self._missing, "unjudged": self._missing, "share": round(share, 4)}

    def slowest_possible(self) -> tuple[Array, Array]:
        """Times and counts that put the requests without a verdict as high as the percentiles allow."""
        ms, counts, placed = [], [], 0
        levels = sorted(self._percentiles, reverse=True)
        for upper, lower in zip(levels, [*levels[1:], None], strict=False):
            above = self.unjudged
            if lower is not None:
                room = self._count - 1 - math.floor(self._position(lower))
                above = min(above, room - round(self._judged_from(self._percentiles[lower] + SAME_MS)))
            if above > placed:
                ms.append(self._percentiles[upper])
                counts.append(above - placed)
                placed = above
        return np.array(ms, dtype=float), np.array(counts, dtype=float)

    def _missing_from_tail(self) -> tuple[int, float]:
        """How many of the tail's requests surely have no verdict, and the least time that they took together."""
        missing, missing_ms = 0, 0.0
        for level in sorted((level for level in self._percentiles if level >= TAIL), reverse=True):
            expected, from_ms = self._at_or_above(level), self._percentiles[level]
            judged = round(self._judged_from(from_ms - SAME_MS))
            short = min(self.unjudged, expected - judged)
            # With no verdict at all above P99, quicker requests must not stand in, whatever the reason.
            noise = 0 if level == TAIL and not judged else NOISE_Z * self._sampling_error(expected)
            if short > max(missing, noise):
                missing, missing_ms = short, missing_ms + (short - missing) * from_ms
        return missing, missing_ms

    def _sampling_error(self, requests: int) -> float:
        """Of the count of the slowest `requests`, by the weights that their verdicts have."""
        slowest = self._weights[: np.searchsorted(np.cumsum(self._weights), requests) + 1]
        return math.sqrt(requests * (np.average(slowest, weights=slowest) - 1)) if slowest.size else 0.0

    def _position(self, level: float) -> float:
        return round(level * (self._count - 1), 6)

    def _at_or_above(self, level: float) -> int:
        return self._count - math.ceil(self._position(level)) if self._count else 0

    def _judged_from(self, ms: float) -> float:
        return float(self._weights[self._ms >= ms].sum())

    def _nth_slowest(self, n: int) -> float:
        return float(self._ms[np.searchsorted(np.cumsum(self._weights), n)])
