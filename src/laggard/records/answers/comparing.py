"""Whether a change helped."""

from typing import Literal, NotRequired, TypedDict

from laggard.records.answers.completeness import Behind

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
    distributions: dict[str, Curves]  # By metric.


class Comparison(ComparedFigures):
    summary: str
    notes: list[str]


class CommandComparison(Comparison):
    """As `laggard compare` gives it, after it has waited for sources that are behind."""

    behind: list[Behind]
    complete: bool


class Pinned(TypedDict):
    baseline: str
    path: str
    requests: int
    sample: str | None
    behind: list[Behind]
