"""Lays a page out as a Grafana dashboard, with the variables that its queries use."""

import json
import re
from collections.abc import Iterator

from laggard.diagnosis.causes import BY_NAME
from laggard.grafana import promql
from laggard.grafana.links import page_link
from laggard.grafana.panel import PLUGINS, Page, Source, datasource, panel_json
from laggard.records import Json
from laggard.records.verdicts import UNEXPLAINED
from laggard.runtime import links
from laggard.store.queries.panels import requests as sql

NAMES: dict[Source, str] = {"clickhouse": "ClickHouse", "prometheus": "Prometheus"}
SCHEMA_VERSION = 41  # Grafana 11.6, the oldest that the ClickHouse plugin runs on.
GRID_WIDTH = 24
_ON_RANGE_CHANGE, _HIDDEN, _SHARED_CROSSHAIR = 2, 2, 1
_ALL = {"includeAll": True, "current": {"text": "All", "value": "$__all"}}


def provisioned_uid(source: Source) -> str:
    return f"laggard-{source}"


def dashboard_json(page: Page, source: Source, dashboard_url: str) -> Json:
    panels = [{"id": number, **panel} for number, panel in enumerate(_placed(page, source), start=1)]
    used = set(re.findall(r"\$\{?(\w+)", json.dumps(panels))) | {"dashboard_url"}
    tag = f"laggard-{source}"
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
        "panels": panels,
    }


def _placed(page: Page, source: Source) -> Iterator[Json]:
    top = 0
    for row in page.rows:
        panels = [panel for panel in row if (panel.sql if source == "clickhouse" else panel.promql)]
        if not panels:
            continue
        width = GRID_WIDTH // len(panels)
        height = {"figure": 4, "table": 18}.get(panels[0].kind, 9)
        for column, panel in enumerate(panels):
            yield panel_json(panel, source) | {"gridPos": {"x": column * width, "y": top, "w": width, "h": height}}
        top += height


def _variables(source: Source, page: Page, dashboard_url: str) -> list[Json]:
    def listed(name: str, query: str) -> Json:
        asked = {"type": "query", "query": query, "datasource": datasource(source), "refresh": _ON_RANGE_CHANGE}
        return {"name": name, **asked, **_ALL}

    variables: list[Json] = [
        _preset("datasource", "datasource", "data source", provisioned_uid(source)) | {"query": PLUGINS[source]},
        {"name": "dashboard_url", "type": "constant", "query": dashboard_url.rstrip("/"), "hide": _HIDDEN},
    ]
    if source == "prometheus":
        return variables + [listed(name, promql.choices(name)) | {"allValue": ".*"} for name in ("model", "replica")]
    return [
        *variables,
        listed("model", sql.choices("model", "requests")),
        listed("replica", sql.choices("replica", "ranks" if page.name == "ranks" else "requests")),
        listed("tenant", sql.choices("tenant", "requests")),
        {"name": "cause", "label": "main cause", "type": "custom", "query": ",".join([*BY_NAME, UNEXPLAINED]), **_ALL},
        _preset("metric", "custom", "metric", "e2e") | {"query": "e2e,ttft"},
        _preset("percent", "textbox", "% of requests", "99"),
        _preset("limit_ms", "textbox", "within (ms)", "1000"),
    ]


def _preset(name: str, kind: str, label: str, value: str) -> Json:
    return {"name": name, "label": label, "type": kind, "query": value, "current": {"text": value, "value": value}}
