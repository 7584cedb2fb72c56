"""What each cause cost a request, on average and in the tail."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import floats
from laggard.reports.tail.contrast import MIN_SLOW
from laggard.reports.timings.table import CauseTime


class Charged(NamedTuple):
    weight: float  # How many requests it stands for.
    latency_ms: float
    causes: Sequence[str]
    cause_ms: Sequence[float]


def cause_times(requests: list[Charged]) -> dict[str, CauseTime] | None:
    """The tail is the slowest 1%, and at least MIN_SLOW requests."""
    if not requests:
        return None
    requests = sorted(requests, key=lambda each: -each.latency_ms)
    weights = floats(each.weight for each in requests)
    slower = np.cumsum(weights) - weights
    in_tail = np.clip(max(weights.sum() / 100, MIN_SLOW) - slower, 0, weights)
    shares = np.column_stack([weights / weights.sum(), in_tail / in_tail.sum()]).tolist()
    mean_ms, tail_ms = defaultdict[str, float](float), defaultdict[str, float](float)
    for request, (of_all, of_tail) in zip(requests, shares, strict=True):
        for cause, ms in zip(request.causes, request.cause_ms, strict=True):
            mean_ms[cause] += ms * of_all
            tail_ms[cause] += ms * of_tail
    return {cause: CauseTime(round(mean_ms[cause], 3), round(tail_ms[cause], 3)) for cause in sorted(mean_ms)}
