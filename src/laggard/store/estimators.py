"""The three ways to estimate a percentile, as SQL.

- Exact: NumPy's linear rule on the values themselves.
- Sketch: the same rule on the bins of `records/sketch.py`, which is within 0.9% of the exact figure.
- Prometheus: the store counts values into the buckets of `records/metrics.py`, and `histogram_quantile` does the rest.

Use no other: ClickHouse's `quantile` draws a random sample, a t-digest misreads a distribution with two modes, and
`quantileDD` has other bins than the rollups.
"""

import math
from collections.abc import Sequence
from typing import Any

from laggard.records.metrics import LAST_BUCKET, PER_DECADE
from laggard.records.sketch import GAMMA
from laggard.records.summary import LEVELS, Distribution

EXACT_BELOW_ROWS = 10_000_000  # An exact percentile holds all its values in memory.


def exact(level: float, value: str) -> str:
    return f"quantileExactInclusive({level})({value})"


def exact_of_counted(level: float, value: str, count: str) -> str:
    """As if each row were there `count` times."""
    return f"quantileExactWeightedInterpolated({level})({value}, toUInt64({count}))"


def several(levels: Sequence[float], ms: str, rows: int) -> str:
    """An array with a percentile for each level: exact, or of too many rows from the sketch."""
    listed = ", ".join(map(str, levels))
    if rows < EXACT_BELOW_ROWS:
        return f"quantilesExactInclusive({listed})({ms})"
    # This keeps a count for each value, and so for each bin.
    binned = sketch_bin_ms(sketch_bin(f"assumeNotNull({ms})"))
    return f"quantilesExactWeightedInterpolatedIf({listed})({binned}, 1, isNotNull({ms}))"


def several_of_counted(levels: Sequence[float], values: str, counts: str) -> str:
    """An array with a percentile for each level, of an array of values and one of how often each occurs."""
    function = f"quantilesExactWeightedInterpolated({', '.join(map(str, levels))})"
    return f"arrayReduce('{function}', {values}, CAST({counts} AS Array(UInt64)))"


def distribution_sql(value: str, rows: int) -> str:
    """One column, for `distribution` to read."""
    return f"(count({value}), {several(list(LEVELS.values()), value, rows)}, max({value}))"


def distribution(row: Any) -> Distribution | None:
    count, percentiles, most = row
    return Distribution(count, list(percentiles), most) if count else None


def sketch_bin(ms: str) -> str:
    return f"ceil(log(greatest({ms} * 1e6, 1)) / log({GAMMA}))"


def sketch_bin_ms(key: str) -> str:
    """The value that stands for all those in the bin. `pow` is several times slower than `exp`."""
    return f"if({key} = 0, 0, exp({key} * {math.log(GAMMA)}) * {2 / (GAMMA + 1) / 1e6})"


def from_sketch(level: float, key: str, count: str) -> str:
    """In milliseconds, over rows that each hold one bin."""
    return exact_of_counted(level, sketch_bin_ms(key), count)


def sketch_count_from(ms: str, keys: str, counts: str) -> str:
    """How many values lie in the bins whose own value is at least `ms`. `keys` and `counts` are arrays."""
    first = f"log({ms} * {1e6 * (GAMMA + 1) / 2}) / {math.log(GAMMA)}"
    return f"arraySum((bin, n) -> if(bin >= {first}, n, 0), {keys}, {counts})"


def prometheus_bucket(ms: str) -> str:
    """The bucket after the last holds all that is longer."""
    return f"toUInt16(least(ceil({PER_DECADE} * log10(greatest({ms}, 1))), {LAST_BUCKET + 1}))"
