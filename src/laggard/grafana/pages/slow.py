"""Which requests were slow. Prometheus holds no single requests, so its charts lead to the dashboard's list."""

from laggard.grafana import promql
from laggard.grafana.links import request_link
from laggard.grafana.pages.common import TO_SLOW, causes_over_time
from laggard.grafana.panel import SECONDS, Page, Panel
from laggard.store.queries.panels import requests as sql

_LIMITS_S = (0.1, 1, 10, 100)
_ABOUT = "An id leads to its trace. `gap` is its longest, `own` its own work, and `lost` what its main cause took."
_COLUMNS = {
    "id": {"links": [request_link("id", "ended_ns")], "custom.width": 300},
    **dict.fromkeys(("latency", "ttft", "gap", "own", "lost"), SECONDS),
}

_RATES = [
    Panel("lines", "Slow requests", "reqps", sql.slower_than(_LIMITS_S), promql.slower_than(_LIMITS_S), links=TO_SLOW),
    causes_over_time("Time by cause", "All completed requests.", only_tail=False),
]
PAGE = Page("slow", "Slow requests", [_RATES, [Panel("table", "Slowest", "", sql.slowest(), {}, _ABOUT, _COLUMNS)]])
