"""The report on a range of requests, and the parts of it that can be asked for alone.

The slowest requests, or the tail, are those at or above P99. A cause's or a culprit's share is of their time.
"""

from typing import Literal, NotRequired, TypedDict

from laggard.records.alerts import Ending
from laggard.records.answers.blame import Advice, Blame, CulpritKind, NamedCulprit, Why, Widespread
from laggard.records.answers.engines import Change, Load
from laggard.records.answers.figures import Estimator, Figures, Latencies
from laggard.records.answers.files import FilesRead
from laggard.records.answers.health import Lacking
from laggard.records.answers.legs import Pools
from laggard.records.answers.objectives import ReportedResult
from laggard.records.answers.replays import Fix
from laggard.records.answers.request import RequestFacts
from laggard.records.shapes import ShapeBounds
from laggard.records.verdicts import Basis


class TailCause(Blame, Advice):
    cause: str
    share: float  # End to end.
    shares: dict[str, float]  # By latency.
    culprits_of: str  # The latency that `culprits` are of.
    culprits_by_latency: dict[str, list[NamedCulprit]]
    overload_in: list[str]  # The latencies in whose tail it is plain overload.
    p99_without_ms: dict[str, float]


class CostlyCulprit(TypedDict):
    """What one culprit cost over all causes, and the cause through which it cost most."""

    name: str
    ms: float
    cause: str


CostlyCulprits = dict[CulpritKind, list[CostlyCulprit]]


class Judged(TypedDict):
    """How much of one latency's tail has verdicts. `share` is of its requests or of its time, whichever is less."""

    requests: int
    unjudged: int
    share: float


class Difference(TypedDict):
    """How the slowest differ from the rest: in the share that has a label's `value`, or in a median."""

    field: str
    value: str | None
    slow: float
    rest: float
    sentence: str


class Tail(TypedDict):
    requests: int
    until_ns: int | None  # Set if the newest requests are left out, since their verdicts are still on their way.
    judged: dict[str, Judged]
    sampled: bool
    from_steps: bool
    own_shares: dict[str, float]  # Only of the latencies whose tail has enough verdicts.
    why: dict[str, Why]  # By latency.
    widespread: Widespread | None
    to_explain: str  # What evidence would explain the unexplained time.
    follows: str | None
    culprits: CostlyCulprits
    culprits_by_latency: dict[str, CostlyCulprits]
    sets_apart: list[Difference]
    pools: dict[str, Pools]  # By latency, with prefill and decode apart.


class Straggler(TypedDict):
    """A slow rank. `lost_ms` adds up what every request lost to it, not only the slowest."""

    rank: int
    gpu: str | None
    replica: str
    lost_ms: float
    basis: Basis
    why: str | None


class TailAnalysis(TypedDict):
    causes: list[TailCause]  # The largest end to end comes first.
    stragglers: list[Straggler]
    tail: Tail | None  # None if no request has a verdict.


def with_basis(cause: str, basis: Basis | None) -> str:
    """A cause's name as every reader shows it."""
    return f"{cause} (inferred)" if basis == "inferred" else cause


class Budgeted(TypedDict):
    latency_ms: Figures | None  # Of the completed flows.
    budget_ms: float | None
    over_budget: int | None


class Phase(Budgeted):
    usual_ms: float
    tail_mean_ms: float


class RouteFigures(Budgeted):
    service: str
    route: str
    count: int
    failed: int
    cancelled: int
    sampled: bool
    phases: dict[str, Phase]
    spent_by: str | None
    slowest_trace: str


class Route(RouteFigures):
    finding: str
    sentence: str  # The route's name, then the finding.


class Flows(TypedDict):
    flows: list[Route]
    routes: list[str]  # To choose from, whichever was chosen.


class Headline(TypedDict):
    """Three lines: `missed`, `why` and `fix`."""

    warning: str | None  # What the data lacks. It goes before them.
    state: Literal["missed", "met"] | None  # None without an objective that could be judged.
    title: str | None  # Of the first line.
    missed: str  # The missed objectives, or else the worst tail.
    why: str | None
    fix: str | None
    replay: Fix | None  # Where the fix has its number from.
    also: list[str]  # Other trouble, with another cause.
    metric: str  # The latency that the lines are about: `e2e`, `ttft` or `max_gap`.
    cause: str | None  # The one that the fix is for.
    culprits: list[NamedCulprit]
    finding: str  # All but the fix, as one text.


def headline_lines(headline: Headline) -> list[tuple[str, str]]:
    """Each with its title, which may be empty. The warning is not among them."""
    lines = [(headline["title"] or "", headline["missed"]), ("Why", headline["why"]), ("Fix", headline["fix"])]
    return [(title, text) for title, text in lines if text]


class Incident(TypedDict):
    """An alert that was open in the range."""

    name: str
    labels: dict[str, str]
    severity: str
    fired_ns: int
    resolved_ns: int | None
    ending: Ending | None
    cause: str | None
    culprit: str | None


class HitGroup(TypedDict):
    name: str
    requests: int
    of: int


class Hit(TypedDict):
    """The completed requests that the headline is about."""

    requests: int
    of: int
    sentence: str
    tenants: list[HitGroup]  # Those with the most.
    replicas: list[HitGroup]


class Headed(TypedDict):
    summary: str  # The finding and the fix as one text.
    headline: Headline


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
    objectives: list[ReportedResult]
    alerts: list[Incident]  # The earliest first, as with the next.
    changes: list[Change]
    load: Load | None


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


class BaseReport(Headed, ReportBody):
    """What is said alike of a store, of files and of one run in them."""

    hit: Hit | None


class Run(BaseReport):
    name: str


class Report(BaseReport, FilesRead):
    runs: NotRequired[list[Run]]  # Of files that hold several.
    run: NotRequired[str | None]  # The one that was chosen.
