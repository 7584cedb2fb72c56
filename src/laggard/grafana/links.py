"""Links from Grafana into the dashboard: those of `runtime.links`, with Grafana's variables in place of values."""

from urllib.parse import parse_qsl, urlsplit

from laggard.records import Json
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.runtime import links

_FROM, _TO, _ID, _END = 1, 2, 3, 4  # Marks, by which each value is found again in the link.
_RANGE = TimeRange(_FROM * 10**6, _TO * 10**6)


def page_link(title: str, page: str) -> Json:
    return _link(title, links.range_link("", _RANGE, Selection(), page), {})


def request_link(id_column: str, end_column: str) -> Json:
    cell = "${{__data.fields.{}:percentencode}}".format
    marked = links.request_link("", _RANGE, str(_ID), _END)
    return _link("Open its trace", marked, {_ID: cell(id_column), _END: cell(end_column)})


def _link(title: str, marked: str, variables: dict[int, str]) -> Json:
    parts, variables = urlsplit(marked), {_FROM: "${__from}", _TO: "${__to}", **variables}
    query = "&".join(f"{key}={variables[int(mark)]}" for key, mark in parse_qsl(parts.query))
    return {"title": title, "url": f"${{dashboard_url:raw}}{parts.path}?{query}", "targetBlank": True}
