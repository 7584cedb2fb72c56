"""The report on a range of requests, and the parts of it that can be asked for alone."""

from typing import NotRequired, TypedDict

from laggard.records.answers.completeness import Lacking
from laggard.records.answers.figures import Estimator, Figures, Latencies
from laggard.records.answers.flows import Route
from laggard.records.answers.request import RequestFacts
from laggard.records.answers.tail import TailAnalysis


class Headline(TypedDict):
    finding: str
    fix: str | None
    cause: str | None  # The one that the fix is for.


class Headed(TypedDict):
    summary: str  # The finding and the fix as one text.
    headline: Headline


class ShapeBounds(TypedDict):
    """As `shapes.shape_bounds` gives them."""

    prompt_tokens: list[int | None] | None
    output_tokens: list[int | None] | None
    request_bytes: NotRequired[list[int | None] | None]


class CountedShape(ShapeBounds):
    requests: int
    latency_ms: Latencies


class NamedShape(ShapeBounds):
    shape: str
    latency_ms: Latencies


class Rank(TypedDict):
    replica: str
    rank: int
    gpu: str | None
    steps: int
    step_ms: Figures | None
    collective_ms: Figures | None


class Reading(TypedDict):
    min: float
    p50: float
    max: float


class GpuEventCount(TypedDict):
    kind: str
    code: int | None
    count: int


class Gpu(TypedDict):
    uuid: str
    name: str
    host: str
    index: int | None
    ranks: list[int]
    samples: int
    sm_clock_mhz: Reading | None
    memory_clock_mhz: Reading | None
    temperature_c: Reading | None
    power_w: Reading | None
    power_limit_w: Reading | None
    utilization_percent: Reading | None
    memory_used_bytes: Reading | None
    throttle_reasons: list[str] | None
    throttled_ms: dict[str, float | None]
    events: list[GpuEventCount]
    trouble: list[str]


class _Percentiles(TypedDict):
    requests: int  # The completed ones.
    percentiles: Estimator
    latency_ms: Latencies
    mean_ms: dict[str, float]  # Of `e2e` and each phase.
    tail_mean_ms: dict[str, float]  # The same, at or above P99.


class LatencyByShape(_Percentiles):
    shapes: list[NamedShape]


class _OverviewBody(_Percentiles, TailAnalysis):
    failed: int
    cancelled: int
    running: int
    models: list[str]


class Overview(Headed, _OverviewBody):
    """The part of a report that is quick to make on any range."""


class ReportBody(_OverviewBody, Lacking):
    """All that a report's headline is made from."""

    failures: dict[str, int]  # By reason, the most common first.
    first_ns: int | None
    last_ns: int | None
    sources: list[str]
    recording: str | None
    itl_percentiles: Estimator
    network: str | None
    shapes: list[CountedShape]
    flows: list[Route]
    ranks: list[Rank]
    gpus: list[Gpu]
    slowest: list[RequestFacts]
    dropped: dict[str, int]
    not_visible: list[str]


class SkipReason(TypedDict):
    reason: str
    count: int
    first: str


class Skipped(TypedDict):
    count: int
    reasons: list[SkipReason]


class FileRead(TypedDict):
    name: str
    kind: str
    rows: int
    skipped: Skipped
    notes: list[str]


class FilesRead(TypedDict, total=False):
    """Only an answer on files has these."""

    files: list[FileRead]
    skipped: int
    notes: list[str]


class BaseReport(Headed, ReportBody):
    """What is said alike of a store, of files and of one run in them."""


class Run(BaseReport):
    name: str


class Report(BaseReport, FilesRead):
    runs: NotRequired[list[Run]]  # Of files that hold several.
    run: NotRequired[str | None]  # The one that was chosen.
