"""An objective, and the counts that it is judged by."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from laggard.records.selection import Selection

DEFAULT_FOR_NS = 300 * 10**9
FLOW = "flow"
MAX_GROUPS = 100
MAX_DIAGNOSED = 300  # The most requests over a limit that are diagnosed to say why.
OTHER_GROUPS = "(others)"  # All past the largest MAX_GROUPS, as one.

Severity = Literal["page", "ticket"]


@dataclass(frozen=True)
class Objective:
    """`ttft p99 < 500ms for 5m`: at most 1% may take 500 ms or more, or fail."""

    text: str  # Spelled in one way, so that it can be the objective's name.
    metric: str  # One of METRICS, `flow`, or `flow.` and one of an application's phases.
    level: float  # 0.99 for p99.
    limit: float  # Milliseconds; for a ratio, how many times the median.
    is_ratio: bool = False
    selection: Selection = field(default_factory=Selection)
    by: str = ""  # It holds for each model, replica, route, tenant, shape or `label.NAME` by itself.
    for_ns: int | None = DEFAULT_FOR_NS  # None where it has `over_ns`.
    over_ns: int | None = None
    or_equal: bool = False  # Written with `<=`.

    @property
    def allowed(self) -> float:
        """The share that may be bad."""
        return round(1 - self.level, 12)

    @property
    def of_flows(self) -> bool:
        return self.metric.startswith(FLOW)

    def is_within(self, value: float) -> bool:
        """`value` is in the limit's unit."""
        return value <= self.limit if self.or_equal else value < self.limit

    def bad_from_ms(self, median_ms: float | None = None) -> float:
        """The least value that is bad. A ratio to no median, or to one of 0, makes none bad."""
        limit_ms = self.limit * (median_ms or math.inf) if self.is_ratio else self.limit
        return math.nextafter(limit_ms, math.inf) if self.or_equal else limit_ms

    def selection_of(self, group: str) -> Selection:
        named = {self.by: group} if group != OTHER_GROUPS else {}
        return Selection.from_pairs(self.selection.pairs() | named)


def narrowed(objective: Objective, selection: Selection) -> Objective | None:
    """For the requests that a filter leaves. None if the objective is about others. A flow has only a route."""
    own, more = objective.selection.pairs(), selection.pairs()
    if any(own.get(name, value) != value for name, value in more.items()):
        return None
    if objective.of_flows and more.keys() - {"route"}:
        return None
    return replace(objective, selection=Selection.from_pairs(own | more))


def tail_of(metric: str) -> Literal["e2e", "ttft", "max_gap"]:
    """The latency that a verdict divides, and of which an objective's metric is a part."""
    if metric in ("ttft", "retry", "queue", "prefill"):
        return "ttft"
    return "max_gap" if metric in ("itl", "max_gap") else "e2e"


class Count(NamedTuple):
    """The requests of one group that ended in one stretch of time. For `itl`, their gaps."""

    t_ns: int
    group: str  # The value of the objective's `by`, or "".
    total: int
    bad: int  # Over the limit, failed, or given up after the limit had passed.
    failed: int = 0  # Of the bad. For `itl`, a failed request weighs as many gaps as the average completed one.


class BurnRule(NamedTuple):
    """It holds when the budget burns at `rate` or faster in both windows. At a rate of 1 it lasts just `over`."""

    long_ns: int
    short_ns: int
    rate: float
    severity: Severity


# The SRE Workbook's rules for 30 days, as parts of the objective's window: 1 h, 6 h and 3 d.
_BURN_RULES: tuple[tuple[int, float, Severity], ...] = ((720, 14.4, "page"), (120, 6, "page"), (10, 1, "ticket"))
_SHORT_PART = 12
_MIN_LONG_S, _MIN_SHORT_S = 60, 15


def burn_rules(objective: Objective) -> list[BurnRule]:
    """The fastest comes first. An objective without `over` has no rules."""
    if objective.over_ns is None:
        return []
    # With every request bad, a p90 objective burns at only 10.
    reachable = round(1 + 0.9 * objective.level / objective.allowed, 2)
    rules = []
    for part, rate, severity in _BURN_RULES:
        long_s = max(round(objective.over_ns / part / 1e9), _MIN_LONG_S)
        short_s = max(round(long_s / _SHORT_PART), _MIN_SHORT_S)
        rules.append(BurnRule(long_s * 10**9, short_s * 10**9, min(rate, reachable), severity))
    return rules


def burn_rate(objective: Objective, total: int, bad: int) -> float | None:
    return bad / total / objective.allowed if total else None
