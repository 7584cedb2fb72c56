"""Figures over time: of requests, and of ranks and GPUs side by side. A point's `t_ns` is the start of its bucket."""

from typing import Generic, NotRequired, TypedDict, TypeVar, final

from laggard.records.answers.figures import Figures
from laggard.records.answers.report import Straggler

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


Values = list[float | None]  # One for each bucket of time.


class FleetStraggler(Straggler):
    estimated: bool


class DeviceAtWorst(TypedDict):
    """A rank with its GPU, or either of them alone."""

    name: str
    replica: str | None
    rank: int | None
    gpu: str | None
    gpu_name: str | None
    has_peers: bool
    lag_basis: str | None
    events: list[str]
    lag_percent: float | None
    clock_below_percent: float | None
    step_ms: float | None
    sm_clock_mhz: float | None
    temperature_c: float | None
    power_w: float | None
    memory_gib: float | None
    throttle_reasons: list[str] | None
    unread: bool  # Its GPU's readings were passed over, since the range has too many.


class MapRow(TypedDict):
    name: str
    cells: Values


class OtherRows(TypedDict):
    count: int
    cells: Values  # The highest among them.


class HeatMap(TypedDict):
    figure: str
    rows: list[MapRow]
    rest: OtherRows | None


class Band(TypedDict):
    count: int
    low: Values
    median: Values
    high: Values


class Panel(TypedDict):
    lines: dict[str, Values]
    band: Band | None


class FleetSeries(TypedDict):
    maps: list[HeatMap]
    panels: dict[str, Panel]
    throttled: dict[str, list[int]]  # For each reason, how many GPUs had it in each bucket.


class Fleet(FleetSeries):
    start_ns: int
    bucket_s: float
    buckets: int
    share_of_steps: float
    cut_short: bool
    unread_gpus: int
    stragglers: list[FleetStraggler]
    devices: list[DeviceAtWorst]  # The worst comes first.
    device_count: int


@final
class NoFleet(TypedDict):
    """The range has no steps of ranks, no GPU readings and no gauges."""

    devices: list[DeviceAtWorst]
