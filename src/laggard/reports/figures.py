"""A distribution as a report shows it."""

from typing import Any

from laggard.records.summary import LEVELS, Distribution

MIN_BEYOND = 5  # A percentile rests on the values above it. With fewer than these it is marked `too_few`.


def figures(distribution: Distribution) -> dict[str, Any]:
    # A nanosecond is the clock's own step; rounding there makes SQL and NumPy agree to the digit.
    shown: dict[str, Any] = {"count": distribution.count}
    shown |= {level: round(ms, 7) for level, ms in zip(LEVELS, distribution.percentiles_ms, strict=True)}
    shown["max"] = distribution.max_ms
    shown["p99_over_p50"] = shown["p99"] / shown["p50"] if shown["p50"] else None
    shown["too_few"] = [name for name, level in LEVELS.items() if distribution.count < enough_for(level)]
    return shown


def enough_for(level: float) -> int:
    return round(MIN_BEYOND / (1 - level))
