"""Sending a second copy of a request that is late, and taking the first answer."""

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.answers.whatif import HedgedCases
from laggard.reports.figures import quantiles
from laggard.reports.timings.table import INPUT_SIZES, SIZES, Timings
from laggard.reports.whatif.asked import Delay
from laggard.reports.whatif.tail import SHOWN_LEVELS, percentiles, tail_of

OF_A_HEDGE = [
    "The copy fares like another request of about the same lengths. The loser is cancelled at once.",
    "Independent: any such request, as on another replica. Close in time: the next one sent after the delay.",
    "The extra load slows nothing down. Near capacity it does, and hedging can make the tail worse.",
]
PAIRS = 500_000
CLASSES_PER_DOUBLING = 2


def hedge(timings: Timings, metric: str, delay: Delay) -> HedgedCases:
    rows, ms, _ = timings.values(metric)
    delay_ms = delay.ms or quantiles(ms, [delay.level or 0])[0]
    starts_ms, random = timings.column("start_ms")[rows], np.random.default_rng(0)
    # If no other request has about its lengths, a request's copy is as slow as the request.
    anywhere, next_sent = np.tile(ms, (max(1, PAIRS // ms.size), 1)), ms.copy()
    for group in _alike(timings, metric, rows):
        alike = group[np.argsort(starts_ms[group], kind="stable")]
        others = np.arange(alike.size) + random.integers(1, alike.size, (len(anywhere), alike.size))
        anywhere[:, alike] = ms[alike[others % alike.size]]
        next_sent[alike] = ms[alike[_next_sent(starts_ms[alike], delay_ms)]]
    independent = np.minimum(ms, delay_ms + anywhere)
    return {
        "delay_ms": round(delay_ms, 7),
        "extra_requests": round(float(np.mean(ms > delay_ms)), 6),
        # The copy runs from the delay until one of the two has answered.
        "extra_time": round(float(np.maximum(independent - delay_ms, 0).mean() / ms.mean()), 6) if ms.any() else None,
        "measured": tail_of(ms, ms.size),
        "independent": percentiles(np.quantile(independent, SHOWN_LEVELS, axis=1).mean(axis=1), ms.size),
        "close_in_time": tail_of(np.minimum(ms, delay_ms + next_sent), ms.size),
    }


def _alike(timings: Timings, metric: str, rows: Array) -> list[Array]:
    """The groups of two or more with about the same lengths."""
    names = INPUT_SIZES if metric == "ttft" else SIZES
    sizes = np.column_stack([timings.column(name)[rows] for name in names])
    classes = np.nan_to_num(np.floor(CLASSES_PER_DOUBLING * np.log2(sizes + 1)), nan=-1)
    _, group, counts = np.unique(classes, axis=0, return_inverse=True, return_counts=True)
    return [each for each in np.split(np.argsort(group, kind="stable"), np.cumsum(counts)[:-1]) if each.size > 1]


def _next_sent(starts_ms: Array, delay_ms: float) -> Array:
    """For each request, the first one sent after the delay, or else the last. Without times, the next in the file."""
    own = np.arange(starts_ms.size)
    later = own + 1 if np.isnan(starts_ms).any() else np.searchsorted(starts_ms, starts_ms + delay_ms)
    return np.where(own == own[-1], own - 1, np.clip(later, own + 1, own[-1]))
