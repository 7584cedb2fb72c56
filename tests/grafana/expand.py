"""Fills in a query as Grafana and its ClickHouse plugin (4.20) do."""

import json
import re
from pathlib import Path
from urllib.parse import quote

FOLDER = Path(__file__).parents[2] / "grafana"
ALL = "$__all"


def dashboards(source):
    return {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob(f"{source}/dashboards/*.json"))}


def panel(source, page, title):
    [found] = [each for each in dashboards(source)[page]["panels"] if each["title"] == title]
    return found


def defaults(dashboard):
    """As the dashboard opens."""
    variables = dashboard["templating"]["list"]
    return {each["name"]: each["current"]["value"] if "current" in each else each["query"] for each in variables}


def interpolate(text, values):
    """Only the two formats that the dashboards may use. Any other variable stays, and so fails its query."""
    text = re.sub(r"\$\{([\w.]+):percentencode}", lambda found: quote(str(values[found[1]]), safe=""), text)
    return re.sub(r"\$\{(\w+)(?::raw)?}", lambda found: str(values[found[1]]), text)


def sql(raw, values, from_ms, to_ms, interval_s=15):
    def conditional(found):
        assert found[1].count("(") == found[1].count(")")
        return "1=1" if values[found[2]] in ("", ALL) else found[1]

    in_browser = interpolate(re.sub(r"\$__conditionalAll\(([^,]*), \$(\w+)\)", conditional, raw), values)
    macros = {
        "fromTime_ms": f"fromUnixTimestamp64Milli({from_ms})",
        "toTime_ms": f"fromUnixTimestamp64Milli({to_ms})",
        "interval_s": str(interval_s),
    }
    return re.sub(r"\$(?:__)?(\w+)", lambda found: macros[found[1]], in_browser)


def promql(raw, dashboard, range_ms, **chosen):
    """`chosen` are plain names, which need no escaping."""
    values = {each["name"]: each["allValue"] for each in dashboard["templating"]["list"] if "allValue" in each}
    values |= dict.fromkeys(("__range", "__rate_interval"), f"{range_ms}ms") | chosen
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], raw)
