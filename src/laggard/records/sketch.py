"""DDSketch as plain bin counts over nanoseconds, so that SQL merges sketches with `sumMap`.

The bins are a stored format: the rollups in `store/rolling.py` use the same base.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate

GAMMA = 1.018  # A bin's value is within (GAMMA - 1) / (GAMMA + 1) = 0.9% of all that it holds.
MAX_BIN = 2500  # Beyond what 64 bits of nanoseconds reach.
BINS_PER_DOUBLING = 1 / math.log2(GAMMA)


def sketch(durations_ns: Iterable[float]) -> dict[int, int]:
    """Counts by bin, the lowest first. Bin 0 holds what is too short to measure."""
    ordered, bins, at = sorted(durations_ns), dict[int, int](), 0
    while at < len(ordered):  # A stream's gaps are alike, so there are far fewer bins than gaps.
        key = math.ceil(math.log2(ns) * BINS_PER_DOUBLING) if (ns := ordered[at]) > 1 else 0
        below = bisect_right(ordered, GAMMA**key, at + 1)
        bins[key], at = bins.get(key, 0) + below - at, below
    return bins


def bin_ns(key: int) -> float:
    """The value that stands for all those in the bin."""
    return 2 * GAMMA**key / (GAMMA + 1) if key else 0.0


@cache
def bin_ms(key: int) -> float:
    return bin_ns(key) / 1e6


def quantiles_ns(bins: Mapping[int, int], levels: Sequence[float]) -> list[float]:
    """Interpolates between ranks as numpy does, which keeps the error bound on small and two-mode samples."""
    keys = sorted(bins)
    below = list(accumulate(bins[key] for key in keys))
    values = []
    for level in levels:
        position = level * (below[-1] - 1)
        low, high = (bin_ns(keys[bisect_right(below, rank)]) for rank in (math.floor(position), math.ceil(position)))
        values.append(low + (high - low) * (position % 1))
    return values
