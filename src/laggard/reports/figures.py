"""Percentiles: the exact estimator, a request's gaps, and a distribution as a report shows it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.answers.figures import LEVEL_NAMES, Figures
from laggard.records.rows import Request
from laggard.records.summary import LEVELS, Distribution

MIN_BEYOND = 5  # A percentile rests on the values above it. With fewer than these it is marked `too_few`.


class Ranked(NamedTuple):
    """The exact estimator: straight lines between values in rising order. With equal weights it is NumPy's rule."""

    places: Array  # From 0 up to that of the largest value.
    values: Array

    @classmethod
    def of(cls, rising: Array, counts: Array, weights: Array | float = 1) -> "Ranked":
        """Each value stands there `counts` times, and takes up the room of its weight each time."""
        ends = np.cumsum(counts * weights)
        places = np.column_stack([ends - counts * weights + weights / 2, ends - weights / 2]).ravel()
        return cls(places - places[:1], np.repeat(rising, 2))

    def at(self, levels: Sequence[float]) -> list[float]:
        return [float(each) for each in np.interp(np.array(levels) * self.places[-1], self.places, self.values)]


def quantiles(values: Array, levels: Sequence[float], counts: Array | None = None) -> list[float]:
    """As if each value stood there as often as its count says."""
    if counts is None:  # The same rule, without a full sort.
        return [float(each) for each in np.quantile(values, levels)]
    order = np.argsort(values)
    return Ranked.of(values[order], counts[order]).at(levels)


def exact_gaps(requests: Iterable[Request], chunks: dict[tuple[int, str], list[int]]) -> list[Array] | None:
    """In ms, for each request that has gaps. None unless all of them kept their chunks: the sketches must do then."""
    keys = [(each.end_ns, each.id) for each in requests if each.gap_bins]
    return [np.diff(chunks[key]) / 1e6 for key in keys] if all(key in chunks for key in keys) else None


def gap_sketch(requests: Iterable[Request]) -> Counter[int]:
    bins = Counter[int]()
    for request in requests:
        if request.gap_bins:
            bins.update(dict(zip(request.gap_bins, request.gap_counts, strict=True)))
    return bins


def figures(distribution: Distribution) -> Figures:
    # A nanosecond is the clock's own step; rounding there makes SQL and NumPy agree to the digit.
    p50, p90, p95, p99, p999 = (round(ms, 7) for ms in distribution.percentiles_ms)
    return {
        "count": distribution.count,
        "p50": p50,
        "p90": p90,
        "p95": p95,
        "p99": p99,
        "p99.9": p999,
        "max": distribution.max_ms,
        "p99_over_p50": p99 / p50 if p50 else None,
        "too_few": [name for name in LEVEL_NAMES if distribution.count < enough_for(LEVELS[name])],
    }


def enough_for(level: float) -> int:
    return round(MIN_BEYOND / (1 - level))
