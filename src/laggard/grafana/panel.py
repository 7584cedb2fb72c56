"""A panel, and its JSON for either data source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Literal, NamedTuple

from laggard.grafana.promql import Queries
from laggard.records import Json
from laggard.records.colours import BLUE

Source = Literal["clickhouse", "prometheus"]

PLUGINS: dict[Source, str] = {"clickhouse": "grafana-clickhouse-datasource", "prometheus": "prometheus"}
CLICKHOUSE_PLUGIN_VERSION = "4.20.0"
MIN_INTERVAL = "15s"
SECONDS: Json = {"unit": "s"}
OPACITY = "custom.fillOpacity"  # Only a chart has it.
_PLUGIN_OF_KIND = {"figure": "stat", "list": "stat", "bars": "bargauge", "table": "table"}


@dataclass(frozen=True)
class Panel:
    """It is left out for a data source that has no query here."""

    kind: Literal["figure", "list", "bars", "table", "lines", "stack"]
    title: str
    unit: str  # Grafana's name for it.
    sql: str = ""
    promql: Queries = field(default_factory=dict)
    about: str = ""
    looks: Mapping[str, Json] = field(default_factory=dict)  # By series or column, Grafana's field properties.
    links: tuple[Json, ...] = ()
    empty: str = "No requests"


class Page(NamedTuple):
    name: str
    title: str
    rows: list[list[Panel]]
    since: str = "1h"


def datasource(source: Source) -> Json:
    return {"type": PLUGINS[source], "uid": "${datasource}"}


def coloured(colour: str) -> Json:
    return {"color": {"mode": "fixed", "fixedColor": colour}}


def panel_json(panel: Panel, source: Source) -> Json:
    is_chart = panel.kind not in _PLUGIN_OF_KIND
    defaults: Json = {"noValue": panel.empty, "links": list(panel.links), "unit": panel.unit}
    if is_chart:
        defaults |= {"color": {"mode": "palette-classic-by-name"}, "custom": _chart_style(panel)}
    elif panel.kind == "table":
        defaults = {}  # A unit would turn an id of digits into a number.
    else:
        defaults |= coloured(BLUE) | {"min": 0} | ({"max": 1} if panel.unit == "percentunit" else {})
    overrides = [
        {
            "matcher": {"id": "byName", "options": name},
            "properties": [{"id": key, "value": value} for key, value in look.items() if is_chart or key != OPACITY],
        }
        for name, look in panel.looks.items()
    ]
    return {
        "type": _PLUGIN_OF_KIND.get(panel.kind, "timeseries"),
        "title": panel.title,
        "description": panel.about,
        "datasource": datasource(source),
        "interval": MIN_INTERVAL,
        "targets": _sql_targets(panel, is_chart) if source == "clickhouse" else _promql_targets(panel, is_chart),
        "fieldConfig": {"defaults": defaults, "overrides": overrides},
        "options": _options(panel, source),
    }


def _sql_targets(panel: Panel, is_chart: bool) -> list[Json]:
    form = {"format": 0, "queryType": "timeseries"} if is_chart else {"format": 1, "queryType": "table"}
    editor = {"editorType": "sql", "pluginVersion": CLICKHOUSE_PLUGIN_VERSION}
    return [{"refId": "A", **editor, **form, "rawSql": panel.sql}]


def _promql_targets(panel: Panel, is_chart: bool) -> list[Json]:
    return [
        {"refId": name, "expr": expr, "legendFormat": legend, "range": is_chart, "instant": not is_chart}
        for name, (legend, expr) in zip(ascii_uppercase, panel.promql.items(), strict=False)
    ]


def _chart_style(panel: Panel) -> Json:
    if panel.kind == "stack":
        return {"drawStyle": "bars", "fillOpacity": 90, "stacking": {"mode": "normal"}, "axisSoftMin": 0}
    # A gap in the data stays a gap, and a point between two gaps shows.
    return {"drawStyle": "line", "showPoints": "auto", "spanNulls": False, "axisSoftMin": 0}


def _options(panel: Panel, source: Source) -> Json:
    # SQL gives a bar in each row, and Prometheus one in each series.
    reduced = {"calcs": ["lastNotNull"], "values": source == "clickhouse" and panel.kind != "figure", "limit": 50}
    figure = {"reduceOptions": reduced, "colorMode": "none", "graphMode": "none", "textMode": "value"}
    if panel.kind == "figure":
        return figure
    if panel.kind == "list":  # Grafana leaves out the name of a lone bar, and a lone straggler is the usual case.
        sizes = {"titleSize": 14, "valueSize": 18}
        return figure | {"textMode": "value_and_name", "orientation": "horizontal", "text": sizes}
    if panel.kind == "bars":
        return {"reduceOptions": reduced, "orientation": "horizontal", "displayMode": "basic", "valueMode": "text"}
    if panel.kind == "table":
        return {"showHeader": True, "cellHeight": "sm"}
    legend = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}
    return {"legend": legend, "tooltip": {"mode": "multi", "sort": "desc"}}
