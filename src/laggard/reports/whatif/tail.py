"""The percentiles that a what-if shows."""

from collections.abc import Iterable

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records import Json
from laggard.records.summary import LEVELS
from laggard.reports.figures import enough_for

SHOWN = {name: LEVELS[name] for name in ("p50", "p90", "p99", "p99.9")}


def figures(percentiles_ms: Iterable[float], count: float, levels: Iterable[float] = tuple(SHOWN.values())) -> Json:
    """`levels` are those of the `count` measured values that each percentile rests on."""
    too_few = [name for name, level in zip(SHOWN, levels, strict=True) if count < enough_for(level)]
    return {name: round(float(ms), 7) for name, ms in zip(SHOWN, percentiles_ms, strict=True)} | {"too_few": too_few}


def tail_of(ms: Array, count: float) -> Json:
    return figures(np.quantile(ms, list(SHOWN.values())), count)
