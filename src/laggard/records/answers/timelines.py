"""Figures over time. A point's `t_ns` is the start of its bucket."""

from typing import Generic, NotRequired, TypedDict, TypeVar

from laggard.records.answers.figures import Figures

Point = TypeVar("Point")


class RequestPoint(TypedDict):
    t_ns: int
    requests: int
    e2e_p50_ms: float | None
    e2e_p99_ms: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None


class GpuPoint(TypedDict):
    """Each reading at its worst. Files give only those that are drawn."""

    t_ns: int
    uuid: str
    sm_clock_mhz: float | None
    temperature_c: float | None
    power_w: float | None
    utilization_percent: NotRequired[float | None]
    memory_used_bytes: NotRequired[int | None]
    throttle_reasons: NotRequired[list[str]]


class Timeline(TypedDict, Generic[Point]):
    bucket_s: float
    enough_for_p99: NotRequired[int]
    points: list[Point]


class LatencyPoint(Figures):
    t_ns: int
    counts: list[int]  # Of the requests between each two of the timeline's `edges_ms`.


class SlowestPoint(TypedDict):
    """The means of a bucket's slowest 1%."""

    t_ns: int
    own_ms: float
    cause_ms: dict[str, float]
    unjudged_ms: float


class TailTimeline(TypedDict):
    bucket_s: int
    edges_ms: list[float]
    points: list[LatencyPoint]
    slowest: list[SlowestPoint]
    sampled_one_in: int
