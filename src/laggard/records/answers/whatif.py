"""What the tail would be with fan-out, with hedging, or without a cause or a tenant."""

from typing import Literal, TypedDict, final

Shown = Literal["p50", "p90", "p99", "p99.9"]
SHOWN: tuple[Shown, ...] = ("p50", "p90", "p99", "p99.9")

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
