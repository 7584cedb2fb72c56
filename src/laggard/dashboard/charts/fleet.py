"""Heat maps of lag over panels of readings, all on one time axis."""

from itertools import groupby
from typing import Any

import plotly.graph_objects as go

from laggard.dashboard.charts import drawing
from laggard.dashboard.colours import GREY, PALETTE, VERMILION
from laggard.dashboard.text import as_html
from laggard.records.answers.fleet import Band, Fleet, Values

Plotly = dict[str, Any]  # A trace, an axis or a shape, as Plotly takes it.

MAPS = {
    "lag_percent": "Lag behind its peers, % of the step",
    "clock_below_percent": "Clock below its peers', % (a sign of lag, not a measure of it)",
}
PANELS = {
    "step_ms": "Mean step time, ms",
    "sm_clock_mhz": "Lowest SM clock while busy, MHz",
    "temperature_c": "Temperature, °C",
    "power_w": "Power, W",
    "memory_gib": "GPU memory, GiB",
    "waiting": "Requests waiting",
    "kv_percent": "KV cache used, %",
}
FULL_COLOUR_PERCENT = 50  # Fixed, so that ordinary skew stays pale.
AT_FULL_LOAD = "sw_power_cap"  # A sound GPU has this reason too, so it shades no panel.
ROW_PX, PANEL_PX, TITLE_PX, AXIS_PX = 17, 62, 28, 44
_HEAT = [[0, "rgba(128,128,128,0.14)"], [0.1, "rgba(180,150,110,0.25)"], [0.5, "rgba(230,130,30,0.8)"], [1, VERMILION]]


class _Stack:
    """Panels from the top down. They share one x axis, and each has its title above it."""

    def __init__(self, times: list[Any]) -> None:
        self.times, self.traces = times, list[Plotly]()
        self._panels: list[tuple[str, int, Plotly]] = []

    def add(self, title: str, height: int, axis: Plotly, traces: list[Plotly]) -> str:
        self._panels.append((title, height, axis))
        name = f"y{len(self._panels) if len(self._panels) > 1 else ''}"
        self.traces += [{"x": self.times, "yaxis": name, **trace} for trace in traces]
        return name

    def figure(self, **layout: Any) -> tuple[Any, int]:
        total = top = sum(height + TITLE_PX for _, height, _ in self._panels)
        titles = []
        for n, (title, height, axis) in enumerate(self._panels, start=1):
            top -= TITLE_PX
            layout[f"yaxis{n}"] = axis | {"domain": [(top - height) / total, top / total]}
            where = {"xref": "paper", "yref": "paper", "x": 0, "y": top / total, "xanchor": "left", "yanchor": "bottom"}
            titles.append({"text": f"<b>{title}</b>", "showarrow": False, **where})
            top -= height
        layout["xaxis"] |= {"anchor": f"y{len(self._panels)}", "showspikes": True, "spikemode": "across"}
        layout["xaxis"] |= {"spikethickness": 1, "spikecolor": GREY, "showgrid": True}
        return go.Figure(self.traces, layout | {"annotations": titles}), total + TITLE_PX + AXIS_PX


def over_time(fleet: Fleet) -> tuple[Any, int]:
    """With its height."""
    bucket_ns = round(fleet["bucket_s"] * 1e9)
    edges = drawing.moments(fleet["start_ns"] + n * bucket_ns for n in range(fleet["buckets"] + 1))
    stack = _Stack([edge + (edges[1] - edges[0]) / 2 for edge in edges[:-1]])
    for found in fleet["maps"]:
        rows = [(as_html(_short(row["name"])), row["cells"]) for row in found["rows"]]
        rows += [(f"<i>worst of {rest['count']:,} others</i>", rest["cells"])] if (rest := found["rest"]) else []
        _add_map(stack, MAPS[found["figure"]], rows, edges, "%{z:.0f}%", zmax=FULL_COLOUR_PERCENT, colorscale=_HEAT)
    if throttled := fleet["throttled"]:
        rows = [(reason, [count or None for count in counts]) for reason, counts in throttled.items()]
        _add_map(stack, "Throttle reasons", rows, edges, "%{z} GPUs", colorscale=[[0, GREY], [1, GREY]])
    names = list(dict.fromkeys(name for panel in fleet["panels"].values() for name in panel["lines"]))
    # The worst comes first, so it gets the colour of lag and lies on top.
    looks = dict(zip(names, dict.fromkeys((VERMILION, *PALETTE)), strict=False))
    named, shapes = set[str](), []
    for figure, panel in fleet["panels"].items():
        traces = _band(panel["band"])
        traces += [_line(name, values, looks[name]) for name, values in reversed(panel["lines"].items())]
        for trace in traces:
            trace |= {"legendgroup": trace["name"], "showlegend": trace.get("showlegend", trace["name"] not in named)}
            named |= {trace["name"]} if trace["showlegend"] else set()
        axis = {"nticks": 4, "rangemode": "normal" if figure in ("sm_clock_mhz", "temperature_c") else "tozero"}
        yaxis = stack.add(PANELS[figure], PANEL_PX, axis, traces)
        shapes += _shades(throttled, edges, yaxis)
    legend = {"x": 1, "xanchor": "right", "traceorder": "reversed"}
    return stack.figure(xaxis={"range": [edges[0], edges[-1]]}, shapes=shapes, legend=legend, showlegend=True, bargap=0)


def _short(name: str) -> str:
    return name if len(name) <= 30 else f"{name[:10]}…{name[-19:]}"


def _add_map(stack: _Stack, title: str, rows: list[tuple[str, Any]], edges: list[Any], hover: str, **look: Any) -> None:
    cells: Plotly = {"type": "heatmap", "x": edges, "y": list(range(len(rows))), "z": [values for _, values in rows]}
    cells |= {"zmin": 0, "ygap": 2, "showscale": False, "hoverongaps": False}
    cells |= {"hovertemplate": f"%{{y}}: {hover}<br>%{{x}}<extra></extra>", **look}
    axis = {"tickvals": cells["y"], "ticktext": [name for name, _ in rows], "range": [len(rows) - 0.5, -0.5]}
    stack.add(title, ROW_PX * len(rows) + 6, axis | {"showgrid": False, "zeroline": False, "ticks": ""}, [cells])


def _line(name: str, values: Values, colour: str) -> Plotly:
    # A value with no neighbour makes no line, so it gets a dot.
    padded = [None, *values, None]
    sizes = [5 if before is None and after is None else 0 for before, after in zip(padded, padded[2:], strict=False)]
    look = {"line": {"color": colour, "width": 1.5}, "marker": {"size": sizes, "opacity": 1, "line": {"width": 0}}}
    return {"type": "scatter", "mode": "lines+markers", "y": values, "name": as_html(_short(name)), **look}


def _band(band: Band | None) -> list[Plotly]:
    """Bars, since a filled area would bridge the buckets that have no reading."""
    if band is None:
        return []
    if band["count"] == 1:
        return [_line("", band["median"], GREY) | {"showlegend": False}]
    spans = [
        None if low is None or high is None else high - low for low, high in zip(band["low"], band["high"], strict=True)
    ]
    look = {"marker": {"color": "rgba(128,128,128,0.25)", "line": {"width": 0}}, "hoverinfo": "skip"}
    return [
        {"type": "bar", "base": band["low"], "y": spans, "name": "all: lowest to highest", **look},
        _line("median", band["median"], GREY),
    ]


def _shades(throttled: dict[str, list[int]], edges: list[Any], yaxis: str) -> list[Plotly]:
    faults = [counts for reason, counts in throttled.items() if reason != AT_FULL_LOAD]
    look = {"type": "rect", "fillcolor": "rgba(213,94,0,0.1)", "line": {"width": 0}, "layer": "below"}
    shapes, first = [], 0
    for held, buckets in groupby(map(any, zip(*faults, strict=True))):
        stop = first + len(list(buckets))
        if held:
            shapes.append({"x0": edges[first], "x1": edges[stop], "yref": f"{yaxis} domain", "y0": 0, "y1": 1, **look})
        first = stop
    return shapes
