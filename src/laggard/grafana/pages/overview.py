"""How bad is the tail, and why."""

from laggard.grafana import promql
from laggard.grafana.pages.common import CAUSES, TO_SLOW, causes_over_time
from laggard.grafana.panel import SECONDS, Page, Panel, coloured
from laggard.records.colours import BLUE, GREEN, GREY, ORANGE, PHASE_COLOURS, VERMILION
from laggard.records.latency import TITLES
from laggard.records.metrics import HEADLINE_METRICS
from laggard.store.queries.panels import fleet
from laggard.store.queries.panels import requests as sql

_LEVELS = {"p50": BLUE, "p90": ORANGE, "p99": VERMILION}
_OUTCOMES = {"completed": coloured(GREEN), "failed": coloured(VERMILION), "cancelled": coloured(GREY)}
_PHASES = {phase: coloured(colour) for phase, colour in PHASE_COLOURS.items()}
_TAIL = "Completed requests at or above the range's end-to-end P99. From Prometheus: of all models, and estimated."
_UNJUDGED = "No requests, or too few verdicts on the slowest"


def _count(outcome: str) -> Panel:
    return Panel("figure", outcome.title(), "short", sql.count(outcome), promql.count(outcome))


def _p99(metric: str) -> Panel:
    return Panel("figure", f"P99: {TITLES[metric]}", "s", sql.p99(metric), promql.p99(metric))


def _latency(metric: str) -> Panel:
    queries = sql.percentiles_over_time(metric, _LEVELS), promql.percentiles_over_time(metric, _LEVELS)
    looks = {level.upper(): coloured(colour) for level, colour in _LEVELS.items()}
    return Panel("lines", TITLES[metric], "s", *queries, looks=looks, links=TO_SLOW)


_FIGURES = [
    *map(_count, ("completed", "failed")),
    *map(_p99, HEADLINE_METRICS),
    Panel("figure", "P99/P50: End to end", "suffix:×", sql.p99_over_p50("e2e"), promql.p99_over_p50("e2e")),
]
_WHY = [
    Panel(
        "bars",
        "Where the tail's time went",
        "percentunit",
        sql.tail_shares(),
        promql.tail_shares(),
        _TAIL,
        CAUSES,
        empty=_UNJUDGED,
    ),
    causes_over_time("Tail time by cause", _TAIL, only_tail=True),
    Panel(
        "table",
        "Culprits",
        "",
        sql.tail_culprits(),
        {},
        "What each cost the judged requests of the tail, at least.",
        {"lost": SECONDS},
    ),
]
_LOAD = [
    Panel("lines", "P99 of each phase", "s", sql.phases_over_time(), promql.phases_over_time(), looks=_PHASES),
    Panel("stack", "Outcomes", "reqps", sql.outcomes_over_time(), promql.outcomes_over_time(), looks=_OUTCOMES),
]
_HEALTH = [
    Panel("stack", "Records dropped", "recps", fleet.drops_over_time(), promql.drops_over_time(), empty="None"),
    Panel("list", "Since each agent's heartbeat", "s", fleet.agent_ages(), promql.agent_ages(), empty="No agents"),
    Panel("lines", "Requests that await a verdict", "short", promql=promql.backlog_over_time()),
]
PAGE = Page("overview", "Overview", [_FIGURES, _WHY, list(map(_latency, HEADLINE_METRICS)), _LOAD, _HEALTH])
