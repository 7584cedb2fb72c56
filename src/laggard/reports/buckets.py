"""How long the buckets of a timeline are."""

from bisect import bisect_left
from collections.abc import Sequence

from laggard.records.times import SECOND

_HOUR_S, _DAY_S = 3600, 86_400
ROUND_SIZES_S = (
    *(1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800),
    *(_HOUR_S, 3 * _HOUR_S, 6 * _HOUR_S, 12 * _HOUR_S, _DAY_S, 7 * _DAY_S, 365 * _DAY_S),
)
COARSE_SIZES_S = (5, 15, 60, 300, 900, _HOUR_S, 3 * _HOUR_S, 6 * _HOUR_S, _DAY_S, 7 * _DAY_S)
ANY_SIZE_S = range(1, 2**63 // SECOND)


def bucket_size_s(first_ns: int | None, last_ns: int | None, most: int, sizes_s: Sequence[int] = ROUND_SIZES_S) -> int:
    """The least of the sizes of which `most` buckets cover the time, or else the largest."""
    span_ns = (last_ns or 0) - (first_ns or 0)
    return sizes_s[min(bisect_left(sizes_s, span_ns / (most * SECOND)), len(sizes_s) - 1)]
