"""What the collector shows at /metrics, and the Prometheus dashboards read."""

from typing import Literal, NamedTuple

OTHER = "other"  # Stands for the values of a label beyond its limit.
WINDOW_S = 60  # Gauges describe this long, and what has not reported in it is left out.
HEADLINE_METRICS = ("ttft", "itl", "e2e")
MAX_LINES = 10  # A panel of ranks or GPUs draws the worst.
MIN_SHAPE_REQUESTS = 100  # With fewer, a shape's P99 is only its slowest request, and is not ranked.

# Bucket n ends at 10^(n / PER_DECADE) ms. Edges are 4.7% apart, which bounds the error of any percentile.
PER_DECADE = 50
LAST_BUCKET = 328  # Just over an hour.
SHAPE_STRIDE = 2  # Shapes are many, so their histograms have every second edge.
BAND_STRIDE = 4  # The buckets in one band of TAIL_TIME.


def edge_s(bucket: int) -> float:
    return float(f"{10 ** (bucket / PER_DECADE - 3):.5g}")


class Family(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    about: str

    def __str__(self) -> str:
        return self.name


def _counter(name: str, labels: str, about: str) -> Family:
    return Family(f"laggard_{name}_total", "counter", tuple(labels.split()), about)


def _gauge(name: str, labels: str, about: str) -> Family:
    return Family(f"laggard_{name}", "gauge", tuple(labels.split()), about)


def _histogram(name: str, labels: str, about: str) -> Family:
    return Family(f"laggard_{name}_seconds", "histogram", tuple(labels.split()), about)


REQUESTS = _counter("requests", "model outcome", "Requests that ended")
LATENCY = {name: _histogram(name, "model", f"{name} of completed requests") for name in HEADLINE_METRICS}
SHAPE_LATENCY = {name: _histogram(f"shape_{name}", "shape", f"{name} by shape") for name in HEADLINE_METRICS}
PHASE = _histogram("phase", "model phase", "Time of completed requests in one phase")

CAUSE_TIME = _counter("cause_seconds", "model cause", "Time of completed requests, by cause or own work")
TAIL_TIME = _counter("band_cause_seconds", "cause band", "The same, by the band that the request's latency lies in")
BAND_EDGE = _gauge("band_edge_seconds", "band", "The latency at which a band ends")

STRAGGLER_TIME = _counter("straggler_seconds", "replica rank", "Time that completed requests lost to a slow rank")
RANK_STEP = _gauge("rank_step_seconds", "replica rank gpu percentile", "A rank's step time")
RANK_LAG = _gauge("rank_lag_seconds", "replica rank", "How much longer than its median peer a rank works in a step")


class Reading(NamedTuple):
    family: Family
    worst: str  # The aggregate that picks the reading which would explain a slow step.
    scale: float = 1


def _reading(name: str, about: str, worst: str, scale: float = 1) -> Reading:
    return Reading(_gauge(f"gpu_{name}", "gpu host index", about), worst, scale)


GPU_READINGS = {  # By the field of a GpuSample.
    "sm_clock_mhz": _reading("sm_clock_hertz", "Lowest SM clock while not idle", "min", 1e6),
    "temperature_c": _reading("temperature_celsius", "Highest temperature", "max"),
    "power_w": _reading("power_watts", "Highest power", "max"),
    "memory_used_bytes": _reading("memory_used_bytes", "Most memory in use", "max"),
    "utilization_percent": _reading("utilization_ratio", "Share of time with a kernel running", "avg", 0.01),
}
GPU_THROTTLED = _gauge("gpu_throttled", "gpu host index", "1 if its clock was held down, 0 if not")
GPU_REASON = _gauge("gpu_throttle_reason", "gpu host index reason", "1 for each reason that held its clock down")
GPU_EVENTS = _gauge("gpu_events", "gpu kind code", "Xid and ECC errors, and lost GPUs")

OBJECTIVE_MET = _gauge("objective_met", "objective group", "1 if it holds over its own window, 0 if not")
BUDGET_LEFT = _gauge("objective_budget_left_ratio", "objective group", "Share of the error budget left")
BURN_RATE = _gauge("objective_burn_rate", "objective group window", "At 1, the budget lasts just its window")

STORE_UP = _gauge("store_up", "", "1 if this scrape could read the store, 0 if not")
DROPPED = _counter("dropped", "stage", "Records given up")
LATE = _counter("late_requests", "", "Requests left out as history: stored long after they ended")
AGENT_AGE = _gauge("agent_age_seconds", "agent", "Time since an agent's last heartbeat was stored")
BACKLOG = _gauge("verdict_backlog", "", "Recent requests that await a verdict")
LEFT_OUT = _gauge("left_out", "kind", "Ranks, GPUs or agents beyond the limit of this page")
