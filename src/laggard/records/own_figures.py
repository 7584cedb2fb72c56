"""A run as the tool that made it summed it up, in a file that has no single requests."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from laggard.errors import LaggardError

MEDIAN, MAX = 50.0, 100.0


@dataclass
class OwnFigures:
    name: str  # Empty for the only run.
    completed: int | None = None
    failed: int | None = None
    latency_ms: dict[str, dict[float, float]] = field(default_factory=dict)  # By metric, and then by percentile.


class OnlySummary(LaggardError):
    """A refusal, unless the command can work with `runs`. Beside files that have single requests, it is a note."""

    def __init__(self, name: str, fix: str, runs: Sequence[OwnFigures] = (), notes: Sequence[str] = ()) -> None:
        super().__init__(f"{name}: holds a summary and no single requests; {fix}")
        self.fix, self.runs, self.notes = fix, list(runs), list(notes)


def level_name(percentile: float) -> str:
    return "max" if percentile == MAX else f"p{percentile:g}"
