"""Whether a change helped, and what the tail would be with fan-out, with hedging, or without a cause or a tenant."""

from typing import Literal, NotRequired, TypedDict, final, get_args

from laggard.records.answers.engines import Change, Difference
from laggard.records.answers.health import Behind

SideName = Literal["before", "after"]
SIDES: tuple[SideName, SideName] = ("before", "after")

Verdict = Literal["better", "worse", "mixed", "unchanged", "inconclusive"]
Reason = Literal[
    "latency", "failures", "cancellations", "unfinished", "empty", "shapes", "no_metric", "too_few", "noise", "rise"
]


class SideCounts(TypedDict):
    requests: int  # Those that completed.
    failed: int
    cancelled: int
    dropped_requests: int
    compared: int
    sample: str | None  # In words, if only a sample was compared.


def outcomes_of(side: SideCounts) -> dict[str, int]:
    return {"completed": side["requests"], "failed": side["failed"], "cancelled": side["cancelled"]}


class Percentile(TypedDict):
    metric: str
    percentile: str


class BeforeAndAfter(TypedDict):
    before_ms: float
    after_ms: float


class PercentileChange(Percentile, BeforeAndAfter):
    """An interval is its low end and its high end."""

    change_interval_ms: list[float]
    change: float | None  # As a share of `before_ms`. None where either side may be 0.
    change_interval: list[float] | None
    verdict: Verdict
    independent: list[int]  # How many independent values each side is worth.
    requests_needed: int | None
    as_measured: NotRequired[BeforeAndAfter]  # Where the other figures are at an equal mix of shapes.


class OutcomeChange(TypedDict):
    """Of the share of requests that failed, or that were cancelled. The figures are None if a side has no requests."""

    before_share: float | None
    after_share: float | None
    change_interval: list[float] | None
    verdict: Verdict | Literal["suspect"]  # `suspect` is a rise in too few bursts to be sure of, such as one outage.


class ShapeMix(TypedDict):
    known: bool
    reweighted: bool
    little_common: bool
    left_out: dict[SideName, float]  # The share of each side whose shapes the other lacks.


class CauseChange(BeforeAndAfter):
    """What a cause cost the average request, and each of the slowest."""

    cause: str
    change: Literal["grew", "shrank"]
    before_tail_ms: float
    after_tail_ms: float


class Curves(TypedDict):
    levels: list[float]
    before_ms: list[float]
    after_ms: list[float]


class ComparedFigures(TypedDict):
    verdict: Verdict
    reason: Reason
    requests_needed: int | None
    confidence: float
    trivial: float  # A smaller change does not count.
    before: SideCounts
    after: SideCounts
    metrics: list[PercentileChange]
    too_few: list[Percentile]  # Measured on both sides, but on too few requests to compare.
    failures: OutcomeChange
    cancellations: OutcomeChange
    mix: ShapeMix
    causes: list[CauseChange]
    differences: list[Difference]  # Between the sides' engines. Empty unless both were recorded.
    distributions: dict[str, Curves]  # By metric.


class Comparison(ComparedFigures):
    summary: str
    notes: list[str]


class CommandComparison(Comparison):
    """As `laggard compare` gives it, after it has waited for sources that are behind."""

    behind: list[Behind]
    complete: bool
    change: Change | None  # With `--last-change`.


class Pinned(TypedDict):
    baseline: str
    path: str
    requests: int
    sample: str | None
    behind: list[Behind]


Shown = Literal["p50", "p90", "p99", "p99.9"]
SHOWN: tuple[Shown, ...] = get_args(Shown)

# In milliseconds. `too_few` lists the percentiles that rest on too few values.
Percentiles = TypedDict(
    "Percentiles", {"p50": float, "p90": float, "p99": float, "p99.9": float, "too_few": list[Shown]}
)


class Cases(TypedDict):
    """One metric as measured, and what it would be if the calls were independent or close in time."""

    measured: Percentiles
    independent: Percentiles
    close_in_time: Percentiles | None


class FanOut(TypedDict):
    calls: int
    latency_ms: dict[str, Cases]  # By metric.
    assumptions: list[str]


class HedgedCases(Cases):
    delay_ms: float
    extra_requests: float  # This and the next are shares of the present load.
    extra_time: float | None


class Hedge(TypedDict):
    percentile: str | None  # If the delay was given as one.
    latency_ms: dict[str, HedgedCases]  # By metric.
    assumptions: list[str]


class P99Without(TypedDict):
    measured: float
    without: float | None  # None where too many requests have no verdict.
    too_few: bool


class Removal(TypedDict):
    p99_ms: dict[str, P99Without]  # By metric.
    assumptions: list[str]


@final
class WithoutCause(Removal):
    cause: str


@final
class WithoutTenant(Removal):
    tenant: str
    share_of_requests: float


class WhatIf(TypedDict):
    requests: int
    unjudged: int | None
    fan_out: list[FanOut]
    hedge: list[Hedge]
    without: list[WithoutCause | WithoutTenant]
    notes: list[str]
