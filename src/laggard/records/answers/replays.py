"""What the recorded traffic would have met under a change, and the settings that meet some objectives."""

from typing import TypedDict

Flags = dict[str, int | float | bool]  # By the engine's flag, without its dashes.


class Measured(TypedDict):
    p50: float
    p90: float
    p99: float


class Predicted(Measured):
    p99_range: list[float]  # Its low end and its high end.


class Throughput(TypedDict):
    requests_per_s: float
    output_tokens_per_s: float


class PredictedThroughput(Throughput):
    output_tokens_per_s_range: list[float]


class LongPrompts(TypedDict):
    tokens: int
    replicas: int


class TenantRate(TypedDict):
    tenant: str
    requests_per_s: float


class Replay(TypedDict):
    set: Flags
    load: float
    replicas: int
    cache: float
    long_prompts: LongPrompts | None
    prefill_replicas: int
    tenant_rate: TenantRate | None
    change: str  # In words.
    measured_ms: dict[str, Measured]  # By metric, of the same requests as `latency_ms`.
    latency_ms: dict[str, Predicted]  # Without the metrics for which it declines.
    measured_throughput: Throughput
    throughput: PredictedThroughput | None
    declined: str | None  # Why, and what would settle it.
    notes: list[str]


class Fix(TypedDict):
    """The change that a report or an alert advises, from a replay of the latest traffic."""

    sentence: str
    set: Flags  # Empty where no flag helps, and more replicas or more cache do.
    paste: str
    whatif: list[str]  # The arguments that replay it.
    raises: list[str]  # Settings, by their names in `records.engines`.
    lowers: list[str]
    replayed: int  # Completed requests.
    measured_ms: dict[str, Measured]
    latency_ms: dict[str, Predicted]


class Basis(TypedDict):
    """What was replayed, and how far to trust that."""

    replayed: int  # Completed requests.
    engine: str
    flags_now: Flags
    replicas_now: int
    from_steps: bool
    closed_loop: bool
    replay_error: dict[str, float]  # By metric: replayed P99 over measured P99, less 1.
    replay_notes: list[str]


class Replays(Basis):
    replays: list[Replay]


class GoalResult(TypedDict):
    objective: str
    group: str
    unit: str  # `ms` or `ratio`.
    limit: float
    measured: float
    predicted: float | None
    met: bool
    sure: bool  # It is met even at the slow end of its range.


def goal_state(goal: GoalResult) -> str:
    if not goal["met"]:
        return "missed"
    return "met" if goal["sure"] or goal["predicted"] is None else "met narrowly"


class Worsening(TypedDict):
    metric: str
    percentile: str
    before_ms: float
    after_ms: float


class Remedy(TypedDict):
    change: str  # In words, with the flags that it needs.
    whatif: list[str]  # The arguments that replay it.


class Tuning(Basis):
    met: bool
    set: Flags  # If nothing meets the objectives, what comes closest.
    paste: str
    objectives: list[GoalResult]
    measured_ms: dict[str, Measured]
    latency_ms: dict[str, Predicted]
    worse: list[Worsening]
    max_load: float | None  # None if no load is low enough.
    replicas: int | None  # The fewest that meet the objectives at today's load. None if no number does.
    would_meet: list[Remedy]
    declined: str | None
    notes: list[str]


class LoadCurve(TypedDict):
    is_tuned: bool  # Otherwise it is with today's flags.
    loads: list[float]  # Times today's, without those for which the replay declines.
    values: list[float]


class LoadChart(TypedDict):
    title: str
    unit: str  # `ms` or `ratio`.
    limit: float | None
    measured: float
    curves: list[LoadCurve]


class FlagTrade(TypedDict):
    flag: str
    values: list[str]
    now: str
    p99_ms: dict[str, list[float]]  # By metric, for each of the values.


class Trades(Basis):
    requests_per_s: float  # As they arrived, which may be faster than they were served.
    tuning: Tuning | None  # None without an objective that can be replayed.
    change: str | None  # Its flags, in words.
    room: str  # The load and the replicas with which the objectives hold.
    notes: list[str]
    by_load: list[LoadChart]
    by_flag: list[FlagTrade]


class TradesOrWhyNot(TypedDict):
    trades: Trades | None
    why_not: str | None
