"""Ranks and GPUs side by side."""

from typing import TypedDict, final

from laggard.records.answers.tail import Straggler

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
