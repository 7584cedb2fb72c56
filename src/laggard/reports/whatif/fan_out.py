"""The wait for the slowest of several calls."""

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.answers.whatif import Cases
from laggard.reports.figures import quantiles
from laggard.reports.timings.table import Timings
from laggard.reports.whatif.tail import SHOWN_LEVELS, percentiles, tail_of

OF_A_FAN_OUT = [
    "Each call is like a measured request, and the extra calls slow nothing down.",
    "Independent: the calls have nothing in common. Close in time: they fare like as many requests in a row.",
]


def fan_out(timings: Timings, metric: str, calls: int) -> Cases:
    ms = timings.values(metric).ms
    # All N are under a value as often as one is, to the power of N.
    levels = [level ** (1 / calls) for level in SHOWN_LEVELS]
    return {
        "measured": tail_of(ms, ms.size),
        "independent": percentiles(quantiles(ms, levels), ms.size, levels),
        "close_in_time": tail_of(slowest_in_a_row(ms, calls), ms.size / calls) if ms.size >= calls else None,
    }


def slowest_in_a_row(ms: Array, calls: int) -> Array:
    """The largest of each `calls` neighbours, by doubling the reach."""
    reach = 1
    while step := min(reach, calls - reach):
        ms, reach = np.maximum(ms[:-step], ms[step:]), reach + step
    return ms
