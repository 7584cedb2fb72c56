"""How sure a share or a percentile is, when requests near in time are alike.

A percentile is as sure as the share of requests above it. For a share, the variance under a circular block bootstrap
has a closed form, so nothing is drawn. It says how many independent requests the sample is worth. Wilson's interval
for that many gives two levels, and the values at those levels bound the percentile.
"""

import math
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.reports.figures import Ranked
from laggard.reports.timings.table import Values

MIN_BLOCKS = 20  # Or the root of the number of requests, if that is less.
_NANOSECOND_MS = 1e-6


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    independent: float  # How many independent values the sample is worth.


class Spread:
    """One metric of one side, with a weight for each request."""

    def __init__(self, values: Values, row_weights: Array) -> None:
        order = np.argsort(values.ms)
        order = order[row_weights[values.row[order]] > 0]
        rows, self._ms, times = (part[order] for part in values)
        weights = row_weights[rows]
        self._mass, self.count = weights * times, int(times.sum())
        present = np.bincount(rows) > 0
        self._requests, self.requests = (np.cumsum(present) - 1)[rows], int(present.sum())
        self._totals = np.bincount(self._requests, self._mass)
        self._most_independent = self._mass.sum() ** 2 / np.sum(self._mass * weights) if self.count else 0.0
        self.ranked = Ranked.of(self._ms, times, weights)

    def percentile(self, level: float, z: float) -> Estimate:
        independent = min(self._most_independent, self._independent_at(level))
        # A tail that happened to meet no burst looks independent. Its lower bound has more above it, and shows them.
        independent = min(independent, self._independent_at(_wilson(level, independent, z)[0]))
        ms, low, high = self.ranked.at([level, *_wilson(level, independent, z)])
        return Estimate(ms, low, high, independent)

    def _independent_at(self, level: float) -> float:
        [ms] = self.ranked.at([level])
        # With ties, the share above a value and the share from it on differ, and either may be the uncertain one.
        edges = {int(np.searchsorted(self._ms, ms, "left")), int(np.searchsorted(self._ms, ms, "right"))}
        above = [np.bincount(self._requests[edge:], self._mass[edge:], self.requests) for edge in edges]
        return min(_independent(hits, self._totals) for hits in above)


def share(hits: Array, z: float, bursts: bool = True) -> Estimate:
    """Of the requests, in time order, for which `hits` is true."""
    independent = min(hits.size, _independent(hits.astype(float), np.ones(hits.size)) if bursts else math.inf)
    value = float(hits.mean())
    return Estimate(value, *_wilson(value, independent, z), independent)


def change(before: Estimate, after: Estimate) -> tuple[float, float]:
    """The interval of the difference. Each end takes the errors that lie on its side, which keeps a tail's skew."""
    difference = after.value - before.value
    return (
        difference - math.hypot(after.value - after.low, before.high - before.value),
        difference + math.hypot(after.high - after.value, before.value - before.low),
    )


def relative_change(before: Estimate, after: Estimate) -> tuple[float, float] | None:
    """The interval of after / before - 1. It leaves out 0 just when that of `change` does."""
    if min(before.low, after.value) < _NANOSECOND_MS:
        return None
    return _least_ratio(after, before) - 1, 1 / _least_ratio(before, after) - 1


def _least_ratio(top: Estimate, bottom: Estimate) -> float:
    """The r at which the interval of top - r * bottom begins at 0."""
    product = top.value * bottom.value
    lower, upper = top.low * (2 * top.value - top.low), bottom.high * (2 * bottom.value - bottom.high)
    return lower / (product + math.sqrt(max(product**2 - lower * upper, 0)))


def _independent(hits: Array, totals: Array) -> float:
    """Blocks of each length from 1 up are tried, and the one that leaves most doubt counts."""
    count, part = hits.size, hits.sum() / totals.sum()
    if not 1e-12 < part < 1 - 1e-12 or count < 2:
        return math.inf
    longest = int(min(count / 2, max(count / MIN_BLOCKS, math.sqrt(count))))
    excess = (hits - part * totals) / totals.sum()
    sums = np.cumsum(np.concatenate([[0], excess, excess[:longest]]))
    variance = 0.0
    for length in (longest >> halvings for halvings in range(longest.bit_length())):
        step = 1 + length // 8  # Neighbouring blocks are nearly the same.
        blocks = sums[length : count + length : step] - sums[:count:step]
        variance = max(variance, float(np.mean(blocks**2)) * count / length * count / (count - length))
    return float(part * (1 - part) / variance) if variance else math.inf


def _wilson(part: float, count: float, z: float) -> tuple[float, float]:
    pull = z * z / count
    middle, reach = part + pull / 2, math.sqrt(pull * part * (1 - part) + pull * pull / 4)
    return max(0.0, (middle - reach) / (1 + pull)), min(1.0, (middle + reach) / (1 + pull))
