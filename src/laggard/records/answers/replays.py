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
