"""How much error budget is left, and how fast it burns."""

from laggard.grafana import promql
from laggard.grafana.pages.common import TO_SLOW
from laggard.grafana.panel import Page, Panel
from laggard.store.queries.panels import requests as sql

_WHICH = "From Prometheus: the collector's objectives. From ClickHouse: the one in the variables, over this range."
_BURN = f"The share of bad requests, over the share allowed. At 1 the budget just lasts. {_WHICH}"
_NONE = "No requests, or no such objective"

_BUDGET = [
    Panel("list", "Budget left", "percentunit", sql.budget_left(), promql.budget_left(), _WHICH, empty=_NONE),
    Panel("lines", "Budget", "percentunit", sql.budget_over_time(), promql.budget_over_time(), _WHICH, empty=_NONE),
]
_PACE = [
    Panel("lines", "Burn rate", "suffix:×", sql.burn_over_time(), promql.burn_over_time(), _BURN, {}, TO_SLOW, _NONE),
    Panel("stack", "Groups that miss their objective", "short", promql=promql.missed_over_time(), empty=_NONE),
]
PAGE = Page("objectives", "Objectives", [_BUDGET, _PACE], since="7d")
