"""What a report is made from. The store fills one in with SQL, and files with NumPy."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from laggard.records.answers.engines import Change
from laggard.records.lives import Served, Work
from laggard.records.rows import AgentStatus, Flow, Process, Request, Verdict
from laggard.records.shapes import Shape
from laggard.records.sketch import quantiles_ns

LEVELS = {"p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "p99.9": 0.999}
EVIDENCE = ("steps", "pauses", "host", "gauges", "gpus", "legs")
SLOWEST = 3
ALL_UP_TO = 20_000  # Requests. Of more, a report reads a sample of the verdicts, from files and from the store.
WHOLE_WITHIN_MS = 0.001  # Phases this close to the latency add up to it.
UNDER_CUDA = (
    "Time in collectives is not measured on GPUs, with or without CUDA graphs. A slow GPU is then named only by "
    "inference: from late launches, from steps slow for their work while its clock is down, or with sample_collectives."
)
GPU_READINGS = (
    *("sm_clock_mhz", "memory_clock_mhz", "temperature_c", "power_w", "power_limit_w"),
    *("utilization_percent", "memory_used_bytes"),
)
THROTTLE_COUNTERS = ("power_cap", "sync_boost", "sw_thermal", "hw_thermal", "power_brake")


def failure_reason(http_status: int | None, finish_reason: str) -> str:
    return f"HTTP {http_status}" if http_status and http_status >= 400 else finish_reason


class TimeRange(NamedTuple):
    """Epoch nanoseconds, from `start_ns` up to but without `end_ns`. A request belongs to the time it ended."""

    start_ns: int = 0
    end_ns: int = 2**63 - 1

    def holds(self, t_ns: int) -> bool:
        return self.start_ns <= t_ns < self.end_ns

    def widened(self, before_ns: int, after_ns: int) -> "TimeRange":
        return TimeRange(max(0, self.start_ns - before_ns), min(self.end_ns + after_ns, TimeRange().end_ns))


@dataclass
class Distribution:
    count: int
    percentiles_ms: list[float]  # At LEVELS.
    max_ms: float

    def at(self, level: str) -> float:
        return self.percentiles_ms[list(LEVELS).index(level)]

    @classmethod
    def from_sketch(cls, bins: dict[int, int], max_ms: float) -> "Distribution":
        percentiles = [min(ns / 1e6, max_ms) for ns in quantiles_ns(bins, list(LEVELS.values()))]
        return cls(sum(bins.values()), percentiles, max_ms)


Latency = dict[str, Distribution]  # By metric.


@dataclass
class RankSummary:
    replica: str
    rank: int
    gpu: str
    steps: int
    step: Distribution | None
    collective: Distribution | None


@dataclass
class GpuSummary:
    uuid: str
    name: str
    host: str
    index: int | None
    samples: int
    readings: dict[str, tuple[float | None, ...]]  # Least, median and most of each of GPU_READINGS.
    throttle_mask: int | None  # Every reason seen.
    throttled_ns: dict[str, int | None]  # The rise of each of THROTTLE_COUNTERS.


class OtherRoutes(NamedTuple):
    """The routes that share a report's last entry."""

    routes: int
    over_budget: int  # How many of them had a flow that went over budget.


@dataclass
class PhaseSummary:
    latency: Distribution | None = None  # Of the completed flows that had this phase.
    budget_ms: float | None = None  # That of the latest flow that had this phase.
    over_budget: int | None = None  # None if no flow had a budget for it.
    overspent: int = 0  # Flows that went over this phase's budget, or that had this phase and went over their total.
    overspent_ms: float = 0  # What those flows spent on it, added up.


class FlowSamples(NamedTuple):
    """Each is all such flows of one route if they are few, and otherwise a sample that is picked by a hash."""

    usual: list[Flow]  # The completed ones, or all if none completed.
    tail: list[Flow]  # Those among them that are at or above P99.
    over: list[Flow]  # Those that went over budget, whatever their outcome.


@dataclass
class RouteSummary:
    """All but `samples` is of every flow."""

    service: str = ""
    route: str = ""
    others: OtherRoutes | None = None
    outcomes: Counter[str] = field(default_factory=Counter)
    latency: Distribution | None = None  # Of the completed flows.
    p99_ms: float = 0  # Of the completed flows, or of all if none completed.
    budget_ms: float | None = None  # That of the latest flow.
    over_budget: int | None = None  # None if no flow had any budget.
    failed_or_over: int = 0
    phases: dict[str, PhaseSummary] = field(default_factory=dict)
    slowest_trace: str = ""
    samples: FlowSamples = field(default_factory=lambda: FlowSamples([], [], []))


@dataclass
class Summary:
    outcomes: Counter[str] = field(default_factory=Counter)
    running: int = 0  # Requests that had not ended when they were last heard of.
    observers: set[str] = field(default_factory=set)
    sources: set[str] = field(default_factory=set)
    clocks: set[str] = field(default_factory=set)
    failures: Counter[str] = field(default_factory=Counter)  # By `failure_reason`.
    first_ns: int | None = None
    last_ns: int | None = None
    from_rollups: bool = False
    exact_itl: bool = False
    latency: Latency = field(default_factory=dict)
    shapes: dict[Shape, Latency] = field(default_factory=dict)
    mean_ms: dict[str, float] = field(default_factory=dict)  # Of `e2e` and each phase, where the phases add up.
    tail_ms: dict[str, float] = field(default_factory=dict)  # The same, at or above P99.
    verdicts: list[tuple[Verdict, int]] = field(default_factory=list)  # Each with how many requests it stands for.
    earlier: list[tuple[Verdict, float]] = field(default_factory=list)  # A sample from just before the range.
    served: Served = field(default_factory=Served)
    work: list[Work] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    routes: list[RouteSummary] = field(default_factory=list)  # Of an application's flows.
    slowest: list[Request] = field(default_factory=list)
    ranks: list[RankSummary] = field(default_factory=list)
    gpus: list[GpuSummary] = field(default_factory=list)
    gpu_events: Counter[tuple[str, str, int | None]] = field(default_factory=Counter)  # By UUID, kind and code.
    processes: list[Process] = field(default_factory=list)  # The latest row of each.
    agents: list[AgentStatus] = field(default_factory=list)  # The latest row of each.
    drops: Counter[str] = field(default_factory=Counter)  # By stage.
    dropped_requests: int = 0  # Among those.
    tables: set[str] = field(default_factory=set)  # Which of EVIDENCE have rows.
