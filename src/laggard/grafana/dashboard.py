"""Lays a page of panels out as a Grafana dashboard for either data source, with its variables and links."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from laggard.diagnosis.causes import BY_NAME
from laggard.grafana import promql
from laggard.grafana.promql import Queries
from laggard.records import Json
from laggard.records.colours import BLUE, GREY
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.verdicts import UNEXPLAINED
from laggard.runtime import links
from laggard.store.queries import panels

Source = Literal["clickhouse", "prometheus"]

PLUGINS: dict[Source, str] = {"clickhouse": "grafana-clickhouse-datasource", "prometheus": "prometheus"}
NAMES: dict[Source, str] = {"clickhouse": "ClickHouse", "prometheus": "Prometheus"}
UIDS = {source: f"laggard-{source}" for source in PLUGINS}  # Of the provisioned data sources.
CLICKHOUSE_PLUGIN_VERSION = "4.20.0"
MIN_INTERVAL = "15s"
SECONDS: Json = {"unit": "s"}
OPACITY = "custom.fillOpacity"  # Only a chart has it.
_PLUGIN_OF_KIND = {"figure": "stat", "list": "stat", "bars": "bargauge", "table": "table"}
SCHEMA_VERSION = 41  # Grafana 11.6, the oldest that the ClickHouse plugin runs on.
GRID_WIDTH = 24
_ON_RANGE_CHANGE, _HIDDEN, _SHARED_CROSSHAIR = 2, 2, 1
_ALL = {"includeAll": True, "current": {"text": "All", "value": "$__all"}}
_FROM, _TO, _ID, _END = 1, 2, 3, 4  # Marks, by which each value is found again in the link.
_RANGE = TimeRange(_FROM * 10**6, _TO * 10**6)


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
        "targets": _targets(panel, source, is_chart),
        "fieldConfig": {"defaults": defaults, "overrides": overrides},
        "options": _options(panel, source),
    }


def _targets(panel: Panel, source: Source, is_chart: bool) -> list[Json]:
    if source == "clickhouse":
        form = {"format": 0, "queryType": "timeseries"} if is_chart else {"format": 1, "queryType": "table"}
        editor = {"editorType": "sql", "pluginVersion": CLICKHOUSE_PLUGIN_VERSION}
        return [{"refId": "A", **editor, **form, "rawSql": panel.sql}]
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


def page_link(title: str, page: str) -> Json:
    return _link(title, links.range_link("", _RANGE, Selection(), page), {})


def request_link(id_column: str, end_column: str) -> Json:
    cell = "${{__data.fields.{}:percentencode}}".format
    marked = links.request_link("", _RANGE, str(_ID), _END)
    return _link("Open its trace", marked, {_ID: cell(id_column), _END: cell(end_column)})


def _link(title: str, marked: str, variables: dict[int, str]) -> Json:
    """One of `runtime.links`, with Grafana's variables in place of the marks."""
    parts, variables = urlsplit(marked), {_FROM: "${__from}", _TO: "${__to}", **variables}
    query = "&".join(f"{key}={variables[int(mark)]}" for key, mark in parse_qsl(parts.query))
    return {"title": title, "url": f"${{dashboard_url:raw}}{parts.path}?{query}", "targetBlank": True}


def dashboard_json(page: Page, source: Source, dashboard_url: str) -> Json:
    placed = [{"id": number, **panel} for number, panel in enumerate(_placed(page, source), start=1)]
    used = set(re.findall(r"\$\{?(\w+)", json.dumps(placed))) | {"dashboard_url"}
    tag = UIDS[source]
    link = {"asDropdown": False, "icon": "external link", "includeVars": False, "tags": [], "tooltip": ""}
    counterpart = page_link("Open in Laggard", page.name if page.name in links.PAGES else "")
    siblings = {"type": "dashboards", "title": "", "tags": [tag], "includeVars": True, "targetBlank": False}
    return {
        "uid": f"{tag}-{page.name}",
        "title": f"Laggard: {page.title} ({NAMES[source]})",
        "tags": ["laggard", tag],
        "schemaVersion": SCHEMA_VERSION,
        "time": {"from": f"now-{page.since}", "to": "now"},
        "graphTooltip": _SHARED_CROSSHAIR,
        "links": [link | siblings | {"keepTime": True}, link | counterpart | {"type": "link", "keepTime": False}],
        "templating": {"list": [each for each in _variables(source, page, dashboard_url) if each["name"] in used]},
        "annotations": {"list": [_changes(source, used)]},
        "panels": placed,
    }


def _changes(source: Source, variables: set[str]) -> Json:
    """They follow the filters that the page has."""
    marks = {"name": "Restarts and changes", "datasource": datasource(source), "enable": True, "iconColor": GREY}
    if source == "clickhouse":
        [target] = _targets(Panel("table", "", "", panels.changes(variables)), source, is_chart=False)
        return marks | {"target": target}
    target = {"refId": "A", "expr": promql.changes(variables), "interval": MIN_INTERVAL}
    return marks | {"target": target, "useValueForTime": True, "textFormat": "{{change}}"}


def _placed(page: Page, source: Source) -> Iterator[Json]:
    top = 0
    for row in page.rows:
        shown = [panel for panel in row if (panel.sql if source == "clickhouse" else panel.promql)]
        if not shown:
            continue
        width = GRID_WIDTH // len(shown)
        height = {"figure": 4, "table": 18}.get(shown[0].kind, 9)
        for column, panel in enumerate(shown):
            yield panel_json(panel, source) | {"gridPos": {"x": column * width, "y": top, "w": width, "h": height}}
        top += height


def _variables(source: Source, page: Page, dashboard_url: str) -> list[Json]:
    def listed(name: str, query: str) -> Json:
        asked = {"type": "query", "query": query, "datasource": datasource(source), "refresh": _ON_RANGE_CHANGE}
        return {"name": name, **asked, **_ALL}

    variables: list[Json] = [
        _preset("datasource", "datasource", "data source", UIDS[source]) | {"query": PLUGINS[source]},
        {"name": "dashboard_url", "type": "constant", "query": dashboard_url.rstrip("/"), "hide": _HIDDEN},
    ]
    if source == "prometheus":
        queries = {"model": promql.MODELS, "replica": promql.REPLICAS_WITH_RANKS}
        return variables + [listed(name, query) | {"allValue": ".*"} for name, query in queries.items()]
    return [
        *variables,
        listed("model", panels.choices("model", "requests")),
        listed("replica", panels.choices("replica", "ranks" if page.name == "ranks" else "requests")),
        listed("tenant", panels.choices("tenant", "requests")),
        {"name": "cause", "label": "main cause", "type": "custom", "query": ",".join([*BY_NAME, UNEXPLAINED]), **_ALL},
        _preset("metric", "custom", "metric", "e2e") | {"query": "e2e,ttft"},
        _preset("percent", "textbox", "% of requests", "99"),
        _preset("limit_ms", "textbox", "within (ms)", "1000"),
    ]


def _preset(name: str, kind: str, label: str, value: str) -> Json:
    return {"name": name, "label": label, "type": kind, "query": value, "current": {"text": value, "value": value}}
