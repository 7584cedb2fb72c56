"""An objective, and the counts that it is judged by."""

from dataclasses import dataclass, field
from typing import NamedTuple

from laggard.records.selection import Selection

DEFAULT_FOR_NS = 300 * 10**9


@dataclass(frozen=True)
class Objective:
    """`ttft p99 < 500ms for 5m`: at most 1% may take 500 ms or more, or fail."""

    text: str  # Spelled in one way, so that it can be the objective's name.
    metric: str  # One of METRICS, `flow`, or `flow.` and one of an application's phases.
    level: float  # 0.99 for p99.
    limit: float  # Milliseconds; for a ratio, how many times the median.
    is_ratio: bool = False
    selection: Selection = field(default_factory=Selection)
    by: str = ""  # It holds for each model, replica, route, tenant or shape by itself.
    for_ns: int | None = DEFAULT_FOR_NS  # None where it has `over_ns`.
    over_ns: int | None = None


class Count(NamedTuple):
    """The requests of one group that ended in one stretch of time. For `itl`, their gaps."""

    t_ns: int
    group: str  # The value of the objective's `by`, or "".
    total: int
    bad: int  # Over the limit, failed, or given up after the limit had passed.
    failed: int = 0
