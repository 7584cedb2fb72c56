"""Which requests count for an objective, and which against it. The store and files add up the same sums for this."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from laggard.records.groups import grouped
from laggard.records.objectives import Count, Objective
from laggard.records.rows import Process, Verdict
from laggard.records.sketch import GAMMA

SUGGESTED_METRICS = ("ttft", "itl", "e2e")
BASELINE_DAYS = 7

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


@dataclass
class Misses:
    """What can explain a group's bad requests."""

    verdicts: list[Verdict] = field(default_factory=list)  # Of an even sample of the completed ones.
    failures: Counter[str] = field(default_factory=Counter)  # By `failure_reason`.
    processes: list[Process] = field(default_factory=list)
    judged_share: float | None = None  # Of that sample.
    usual: list[Verdict] = field(default_factory=list)  # Of an even sample of all requests, bad or not.


class Sketched(NamedTuple):
    """One of SUGGESTED_METRICS for the requests of one model, day and outcome."""

    model: str
    day: str  # Its date in UTC, or the name of a run.
    outcome: str
    metric: str
    bins: dict[int, int]


def counted(objective: Objective, sums: Iterable[Sums]) -> list[Count]:
    """The largest group first, and each group in time order. A stretch in which nothing counts is left out."""
    groups = []
    for group, own in grouped(sums, lambda each: each.group).items():
        weight = _gaps_a_request(own) if objective.metric == "itl" else 1
        counts = []
        for t_ns, rows in sorted(grouped(own, lambda each: each.t_ns).items()):
            total, bad, failed = map(sum, zip(*(_count(objective, row, weight) for row in rows), strict=True))
            if total:
                counts.append(Count(t_ns, group, total, bad, failed))
        if not _only_the_few_bad_show(objective, own, counts):
            groups.append((-sum(count.total for count in counts), group, counts))
    return [count for _, _, counts in sorted(groups) for count in counts]


def _count(objective: Objective, sums: Sums, weight: int) -> tuple[int, int, int]:
    """Total, bad and failed, as in `Count`."""
    if sums.outcome == "failed":
        failed = sums.requests * weight
        return failed, failed, failed
    if sums.outcome == "completed":
        return sums.measured, sums.over, 0
    known = sums.measured if objective.metric in _WHOLE_WHEN_CANCELLED else sums.over
    return known + sums.unanswered, sums.over + sums.unanswered, 0


def _only_the_few_bad_show(objective: Objective, sums: list[Sums], counts: list[Count]) -> bool:
    """Where no completed request has the metric, one failure among thousands would be all that counts."""
    completed = [each for each in sums if each.outcome == "completed"]
    if not completed or any(each.measured for each in completed):
        return False
    return sum(count.bad for count in counts) <= objective.allowed * sum(each.requests for each in sums)


def _gaps_a_request(sums: list[Sums]) -> int:
    """Counted as one gap among hundreds, half of all requests could fail within a P99."""
    completed = [each for each in sums if each.outcome == "completed"]
    return max(1, round(sum(each.measured for each in completed) / max(1, sum(each.requests for each in completed))))


def over_in_sketch(bins: Mapping[int, int], bad_from_ms: float) -> int:
    """How many values lie in bins whose own value is bad."""
    first_bad = math.log(bad_from_ms * 1e6 * (GAMMA + 1) / 2, GAMMA)
    return sum(count for key, count in bins.items() if key >= first_bad)
