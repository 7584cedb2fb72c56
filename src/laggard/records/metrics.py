"""What the collector shows at /metrics, and the Prometheus dashboards read."""

from typing import Literal, NamedTuple

OTHER = "other"  # Stands for the values of a label beyond its limit.
WINDOW_S = 60  # Gauges describe this long, and what has not reported in it is left out.
HEADLINE_METRICS = ("ttft", "itl", "e2e")
MAX_LINES = 10  # A panel of ranks or GPUs draws the worst.
MIN_SHAPE_REQUESTS = 100  # With fewer, a shape's P99 is only its slowest request, and is not ranked.

# Bucket n ends at 10^(n / PER_DECADE) ms, so edges are 4.7% apart. A histogram shows some of them.
PER_DECADE = 50
LAST_BUCKET = 328  # Just over an hour.
BAND_STRIDE = 4  # The buckets in one band of TAIL_TIME.
REPLICA = "engine_replica"  # Thanos drops a label named `replica`, which tells the copies of a Prometheus apart.
PERCENTILES = {"p50": 0.5, "p99": 0.99}
MINUTE, HOUR = "1m", "1h"  # The windows of a shape's percentiles.


def edge_s(bucket: int) -> float:
    return float(f"{10 ** (bucket / PER_DECADE - 3):.5g}")


class Family(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    about: str
    buckets: tuple[int, ...] = ()  # Those that a histogram shows.

    def __str__(self) -> str:
        return self.name


def _counter(name: str, labels: str, about: str) -> Family:
    return Family(f"laggard_{name}_total", "counter", tuple(labels.split()), about)


def _gauge(name: str, labels: str, about: str) -> Family:
    return Family(f"laggard_{name}", "gauge", tuple(labels.split()), about)


def _histogram(name: str, labels: str, about: str, buckets: tuple[int, ...]) -> Family:
    return Family(f"laggard_{name}_seconds", "histogram", tuple(labels.split()), about, buckets)


def _every(stride: int) -> tuple[int, ...]:
    return tuple(range(0, LAST_BUCKET + 1, stride))


def _close_within(first: int, last: int) -> tuple[int, ...]:
    """Each bucket is a series, so they are close together only where the latency usually lies."""
    return *range(0, first, 5), *range(first, last, 2), *range(last, LAST_BUCKET, 10), LAST_BUCKET


_USUAL = {"ttft": (50, 240), "itl": (30, 180), "e2e": (100, 280)}  # 10 ms to 63 s; 4 ms to 4 s; 0.1 to 400 s.


REQUESTS = _counter("requests", "model outcome", "Requests that ended")
LATENCY = {
    name: _histogram(name, "model", f"{name} of completed requests", _close_within(*_USUAL[name]))
    for name in HEADLINE_METRICS
}
SHAPE_REQUESTS = _counter("shape_requests", "shape", "Completed requests")
SHAPE_PERCENTILE = _gauge("shape_percentile_seconds", "shape metric percentile window", "A latency of one shape")
PHASE_PERCENTILE = _gauge("phase_percentile_seconds", "model phase percentile", "Time in one phase")
REPLICA_PERCENTILE = _gauge(
    "replica_percentile_seconds", f"model {REPLICA} metric percentile", "A latency of one replica"
)

# These are shown only if the setting `histograms` names them.
HISTOGRAMS = ("replica", "shape", "phase")
REPLICA_LATENCY = {
    name: _histogram(f"replica_{name}", f"model {REPLICA}", f"{name} by replica", _every(5))
    for name in HEADLINE_METRICS
}
SHAPE_LATENCY = {name: _histogram(f"shape_{name}", "shape", f"{name} by shape", _every(2)) for name in HEADLINE_METRICS}
PHASE = _histogram("phase", "model phase", "Time of completed requests in one phase", _every(1))

CAUSE_TIME = _counter("cause_seconds", "model cause", "Time of completed requests, by cause or own work")
TAIL_TIME = _counter("band_cause_seconds", "cause band", "The same, by the band that the request's latency lies in")
BAND_EDGE = _gauge("band_edge_seconds", "band", "The latency at which a band ends")

STRAGGLER_TIME = _counter("straggler_seconds", f"{REPLICA} rank", "Time that completed requests lost to a slow rank")
RANK_STEP = _gauge("rank_step_seconds", f"{REPLICA} rank gpu percentile", "A rank's step time")
RANK_LAG = _gauge("rank_lag_seconds", f"{REPLICA} rank", "How much longer than its median peer a rank works in a step")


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

# `id` stays the same while a rollout grows and its sentence changes.
CHANGE_TIME = _gauge("change_timestamp_seconds", "id model change", "When engines began to restart or to change")
CHANGE_AGE = _gauge("change_age_seconds", "id model change", "Time since then")

STORE_UP = _gauge("store_up", "", "1 if this scrape could read the store, 0 if not")
DROPPED = _counter("dropped", "stage", "Records given up")
LATE = _counter("late_requests", "", "Requests left out as history: stored long after they ended")
AGENT_AGE = _gauge("agent_age_seconds", "agent", "Time since an agent's last heartbeat was stored")
BACKLOG = _gauge("verdict_backlog", "", "Recent requests that await a verdict")
LEFT_OUT = _gauge("left_out", "kind", "Replicas, ranks, GPUs or agents beyond the limit of this page")
