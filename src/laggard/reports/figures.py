"""A distribution as a report shows it."""

from laggard.records.answers.figures import LEVEL_NAMES, Figures
from laggard.records.summary import LEVELS, Distribution

MIN_BEYOND = 5  # A percentile rests on the values above it. With fewer than these it is marked `too_few`.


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
