"""Which rank or GPU holds the others back."""

from laggard.grafana import promql
from laggard.grafana.panel import Page, Panel
from laggard.records.metrics import GPU_READINGS, MAX_LINES
from laggard.store.queries.panels import fleet as sql

_WORST = f"The worst {MAX_LINES}. From Prometheus, a point stands for the minute before it."
_LOST = "What completed requests lost to each rank, added up."
_LAG = (
    f"Time outside collectives in a step, less that of the slowest other rank of its engine and pipeline stage. "
    f"{_WORST}"
)
_NONE = "None seen"


def _gpus(title: str, unit: str, field: str) -> Panel:
    queries, about = (sql.gpus_over_time(field), promql.gpus_over_time(field)), GPU_READINGS[field].family.about
    return Panel("lines", title, unit, *queries, f"{about}. {_WORST}", empty="Not measured")


_RANKS = [
    Panel("list", "Stragglers", "s", sql.stragglers(), promql.stragglers(), _LOST, empty=_NONE),
    Panel("lines", "Lag", "s", sql.lag_over_time(), promql.lag_over_time(), _LAG, empty="No peers, or no timings"),
    Panel("lines", "P99 step time", "s", sql.steps_over_time(), promql.steps_over_time(), _WORST, empty="No ranks"),
]
_TROUBLE = [
    Panel("stack", "Throttled GPUs", "short", sql.throttled_over_time(), promql.throttled_over_time(), empty=_NONE),
    Panel("stack", "GPU errors", "short", sql.gpu_events_over_time(), promql.gpu_events_over_time(), empty=_NONE),
]
_HEAT = [_gpus("SM clock", "hertz", "sm_clock_mhz"), _gpus("Temperature", "celsius", "temperature_c")]
_USE = [_gpus("Power", "watt", "power_w"), _gpus("Memory", "bytes", "memory_used_bytes")]
PAGE = Page("ranks", "Ranks and GPUs", [_RANKS, _TROUBLE, _HEAT, _USE])
