"""A distribution as an answer gives it."""

from typing import Literal, TypedDict, get_args

Level = Literal["p50", "p90", "p95", "p99", "p99.9"]
Figure = Literal[Level, "p99_over_p50"]
LEVEL_NAMES: tuple[Level, ...] = get_args(Level)  # The keys of `summary.LEVELS`, for indexing `Figures`.

# In milliseconds. A class could not name the key "p99.9".
Figures = TypedDict(
    "Figures",
    {
        "count": int,
        "p50": float,
        "p90": float,
        "p95": float,
        "p99": float,
        "p99.9": float,
        "max": float,
        "p99_over_p50": float | None,
        "too_few": list[Level],  # The percentiles that rest on too few values.
    },
)

Latencies = dict[str, Figures]  # By metric. One that was not measured is left out.
Estimator = Literal["exact", "sketch"]


def is_rough(figures: Figures, figure: Figure) -> bool:
    return ("p99" if figure == "p99_over_p50" else figure) in figures["too_few"]
