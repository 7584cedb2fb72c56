"""The percentiles that a what-if shows."""

from collections.abc import Iterable

from laggard.diagnosis.arrays import Array
from laggard.records.answers.whatif import SHOWN, Percentiles
from laggard.records.summary import LEVELS
from laggard.reports.figures import enough_for, quantiles

SHOWN_LEVELS = tuple(LEVELS[name] for name in SHOWN)


def percentiles(percentiles_ms: Iterable[float], count: float, levels: Iterable[float] = SHOWN_LEVELS) -> Percentiles:
    """Each percentile rests on the one at its level in `levels`, among `count` measured values."""
    p50, p90, p99, p999 = (round(float(ms), 7) for ms in percentiles_ms)
    too_few = [name for name, level in zip(SHOWN, levels, strict=True) if count < enough_for(level)]
    return {"p50": p50, "p90": p90, "p99": p99, "p99.9": p999, "too_few": too_few}


def tail_of(ms: Array, count: float) -> Percentiles:
    return percentiles(quantiles(ms, SHOWN_LEVELS), count)
