"""Which requests count for an objective, and which against it. The store and files add up the same sums for this."""

from collections.abc import Iterable
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.records.objectives import Count, Objective

_WHOLE_WHEN_CANCELLED = ("ttft", "itl", "tpot", "max_gap")  # Any other would have grown, had the caller waited.


class Sums(NamedTuple):
    """Of the requests of one group and outcome that ended in one stretch of time."""

    t_ns: int
    group: str
    outcome: str
    requests: int
    measured: int  # Values of the metric: at most one a request, but for `itl`.
    over: int  # Of those values.
    unanswered: int  # For `ttft`: requests that ended past the limit with no first token.


class Percentiles(NamedTuple):
    """Of a group's completed requests, as a report has them."""

    median_ms: float
    level_ms: float


def counted(objective: Objective, sums: Iterable[Sums]) -> list[Count]:
    """The largest group first, and each group in time order. A stretch in which nothing counts is left out."""
    groups = []
    for group, own in grouped(sums, lambda each: each.group).items():
        weight = _gaps_a_request(own) if objective.metric == "itl" else 1
        counts = []
        for t_ns, rows in sorted(grouped(own, lambda each: each.t_ns).items()):
            total, bad, failed = map(sum, zip(*(_count(objective, row, weight) for row in rows), strict=True))
            counts += [Count(t_ns, group, total, bad, failed)] if total else []
        groups.append((-sum(count.total for count in counts), group, counts))
    return [count for _, _, counts in sorted(groups) for count in counts]


def _count(objective: Objective, sums: Sums, weight: int) -> tuple[int, int, int]:
    if sums.outcome == "failed":
        return (sums.requests * weight,) * 3
    if sums.outcome == "completed":
        return sums.measured, sums.over, 0
    known = sums.measured if objective.metric in _WHOLE_WHEN_CANCELLED else sums.over
    return known + sums.unanswered, sums.over + sums.unanswered, 0


def _gaps_a_request(sums: list[Sums]) -> int:
    """Counted as one gap among hundreds, half of all requests could fail within a P99."""
    completed = [each for each in sums if each.outcome == "completed"]
    return max(1, round(sum(each.measured for each in completed) / max(1, sum(each.requests for each in completed))))
