"""Addresses in the dashboard. Times are epoch milliseconds, as in Grafana."""

from urllib.parse import urlencode

from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED

PAGES = ("", "shapes", "ranks", "slow", "flow", "objectives", "tune", "compare", "health")  # The first is the overview.


def range_link(
    dashboard_url: str, time: TimeRange, selection: Selection, page: str = "", metric: str | None = None
) -> str:
    query = {"from": time.start_ns // 10**6, "to": -(-time.end_ns // 10**6), **selection.pairs()}
    if metric in DIVIDED and metric != "e2e":
        query["metric"] = metric
    return f"{dashboard_url.rstrip('/')}/{page}?{urlencode(query)}"


def request_link(dashboard_url: str, time: TimeRange, request_id: str, end_ns: int) -> str:
    return f"{range_link(dashboard_url, time, Selection(), 'slow')}&{urlencode({'id': request_id, 'end_ns': end_ns})}"
