"""Which lengths of prompt and output are slow."""

from laggard.grafana import promql
from laggard.grafana.panel import Page, Panel
from laggard.records.latency import TITLES
from laggard.records.metrics import HEADLINE_METRICS, MIN_SHAPE_REQUESTS
from laggard.store.queries.panels import requests as sql

_NAMES = "A shape is named by the lower edges of its prompt and output lengths, in tokens."


def _ranked(title: str, unit: str, query: str, queries: promql.Queries) -> Panel:
    about = f"{_NAMES} Those with under {MIN_SHAPE_REQUESTS} requests are left out."
    return Panel("bars", title, unit, query, queries, about, empty=f"No shape has {MIN_SHAPE_REQUESTS} requests")


def _p99(metric: str) -> Panel:
    return _ranked(f"P99: {TITLES[metric]}", "s", sql.p99_by_shape(metric), promql.p99_by_shape(metric))


def _over_time(metric: str) -> Panel:
    queries = sql.p99_by_shape_over_time(metric), promql.p99_by_shape_over_time(metric)
    return Panel("lines", f"P99 over time: {TITLES[metric]}", "s", *queries, _NAMES)


_MIX = [
    Panel("bars", "Requests", "short", sql.requests_by_shape(), promql.requests_by_shape(), _NAMES),
    _ranked("P99/P50: End to end", "suffix:×", sql.p99_over_p50_by_shape(), promql.p99_over_p50_by_shape()),
]
PAGE = Page("shapes", "Shapes", [list(map(_p99, HEADLINE_METRICS)), _MIX, list(map(_over_time, HEADLINE_METRICS))])
