"""The overview's charts, on one time axis: latency, what the slowest requests lost their time to, and the load."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from laggard.dashboard import colours, drawing
from laggard.dashboard.text import as_html
from laggard.records.answers.engines import Change, LoadPoint
from laggard.records.answers.figures import Level
from laggard.records.answers.timelines import LatencyPoint, SlowestPoint, TailTimeline, Timeline
from laggard.records.colours import GREY
from laggard.records.summary import TimeRange
from laggard.records.verdicts import NO_VERDICT, OWN
from laggard.runtime.units import round_duration

VISIBLE_SHARE = 0.005  # Of the tallest bar: less than a pixel.
AXIS_PX = 56
_LINE_COLOUR = "#8A63E8"  # No cause has this colour, or any in _USES.
_USES = {"busy": ("#6E9A2E", "solid"), "slots in use": ("#A94FD6", "dash"), "KV cache in use": ("#5558D9", "dot")}
_LINES: dict[Level, tuple[float, str]] = {"p99": (2.2, "solid"), "p90": (1.2, "dash"), "p50": (1.2, "dot")}
_DENSITY = [[0, "rgba(31,127,194,0.14)"], [1, "rgba(31,127,194,0.85)"]]
_OUTLINE = {"color": "rgba(0,0,0,0)", "line": {"color": GREY, "width": 1.5}}
_MARGIN = {"l": 52, "r": 40, "autoexpand": False}  # The same for each chart, so that their times line up.


def draw(timeline: TailTimeline, loads: Timeline[LoadPoint], changes: Sequence[Change]) -> None:
    bucket_ns, slowest = timeline["bucket_s"] * 10**9, timeline["slowest"]
    by_time = {point["t_ns"]: point for point in timeline["points"]}
    span = TimeRange(min(by_time), max(by_time) + bucket_ns)
    starts_ns = range(*span, bucket_ns)
    # A bucket without requests stays in, so that silence is not drawn as data.
    points = [by_time.get(t_ns) for t_ns in starts_ns]
    middles = drawing.moments(t_ns + bucket_ns // 2 for t_ns in starts_ns)
    traces = [_density(drawing.moments([*starts_ns, span.end_ns]), points, timeline["edges_ms"])]
    traces += [_line(middles, points, level) for level in _LINES]
    charts = [("tail", "Latency", 130, go.Figure(traces, {"yaxis": _log_axis(timeline["edges_ms"])}))]
    if slowest:
        unit = "s" if timeline["edges_ms"][-1] >= 2000 else "ms"
        layout = {"yaxis": {"ticksuffix": f" {unit}", "nticks": 5}, "barmode": "stack"}
        charts.append(("slowest", "Slowest 1%", 110, go.Figure(_cause_bars(slowest, bucket_ns, unit), layout)))
    if loads["points"]:
        charts.append(("load", "Load", 80, _load(loads)))
    for place, (key, title, height, figure) in enumerate(charts, start=1):
        axis_px = AXIS_PX if place == len(charts) else 0
        drawing.mark_changes(figure, changes, span, named=place == 1)
        figure.update_layout(margin=_MARGIN | {"b": 6 + axis_px}, hovermode="closest")
        drawing.draw_over_time(figure, key, height + axis_px, span, title, lowest=bool(axis_px))


def _log_axis(edges_ms: list[float]) -> dict[str, Any]:
    low, high = math.log10(edges_ms[0]), math.log10(edges_ms[-1])
    steps = (1,) if high - low > 4 else (1, 3) if high - low > 2 else (1, 2, 5) if high - low > 0.7 else range(1, 10)
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for step in steps]
    ticks = ticks if high - low > 0.3 else [float(f"{ms:.3g}") for ms in (edges_ms[0], edges_ms[-1])]
    labels = list(map(round_duration, ticks))
    shown = [low - 0.03, high + 0.03]
    return {"type": "log", "range": shown, "tickvals": ticks, "ticktext": labels}


def _density(edges: list[Any], points: list[LatencyPoint | None], edges_ms: list[float]) -> Any:
    """Shaded by the logarithm of the count, or the tail would not show."""
    counts = [[point["counts"][band] if point else 0 for point in points] for band in range(len(edges_ms) - 1)]
    return go.Heatmap(
        x=edges,
        y=edges_ms,
        z=[[round(math.log(count), 2) if count else None for count in band] for band in counts],
        customdata=counts,
        zmin=0,
        zmax=math.log(max(8, *map(max, counts))),
        colorscale=_DENSITY,
        showscale=False,
        hoverongaps=False,
        hovertemplate="%{customdata:,} near %{y:,.3r} ms<extra></extra>",
    )


def _line(middles: list[Any], points: list[LatencyPoint | None], level: Level) -> Any:
    width, dash = _LINES[level]
    return go.Scatter(
        x=middles,
        y=[point[level] if point else None for point in points],
        name=level.upper(),
        mode="lines+markers",
        line={"color": _LINE_COLOUR, "width": width, "dash": dash},
        marker={"size": 3},
        hovertemplate="%{y:,.3r} ms at %{x}",
    )


def _cause_bars(slowest: list[SlowestPoint], bucket_ns: int, unit: str) -> list[Any]:
    """Own work lies at the bottom, and the largest cause on it. One that is never tall enough to see is not named."""
    parts_ms, totals_ms = [], Counter[str]()
    for bucket in slowest:
        unjudged = {NO_VERDICT: bucket["unjudged_ms"]} if bucket["unjudged_ms"] else {}
        parts_ms.append({OWN: bucket["own_ms"], **bucket["cause_ms"], **unjudged})
        totals_ms.update(parts_ms[-1])
    middles = drawing.moments(bucket["t_ns"] + bucket_ns // 2 for bucket in slowest)
    least_ms = VISIBLE_SHARE * max(sum(parts.values()) for parts in parts_ms)
    return [
        go.Bar(
            x=middles,
            y=[parts.get(cause, 0) / (1000 if unit == "s" else 1) for parts in parts_ms],
            width=0.9 * bucket_ns / 1e6,
            name=as_html(colours.cause_label(cause)),
            marker=_OUTLINE if cause == NO_VERDICT else colours.marker(cause),
            showlegend=any(parts.get(cause, 0) >= least_ms for parts in parts_ms),
            hovertemplate=f"%{{y:,.3r}} {unit} at %{{x}}",
        )
        for cause in sorted(totals_ms, key=lambda cause: (cause != OWN, -totals_ms[cause]))
    ]


def _load(loads: Timeline[LoadPoint]) -> Any:
    """Bars of requests a second, under lines of how full the engines were."""
    bucket_ns = round(loads["bucket_s"] * 1e9)
    by_time = {point["t_ns"]: point for point in loads["points"]}
    starts_ns = range(min(by_time), max(by_time) + 1, bucket_ns)
    points, middles = [by_time.get(t_ns) for t_ns in starts_ns], drawing.moments(t + bucket_ns // 2 for t in starts_ns)
    told = ["<br>".join(textwrap.wrap(as_html(point["sentence"]), 50)) if point else "" for point in points]
    shared = {"x": middles, "hovertext": told, "hoverinfo": "x+text"}
    rates, look = [point and point["requests_per_s"] for point in points], {"color": "rgba(128,128,128,0.35)"}
    traces = [go.Bar(y=rates, name="requests/s", width=0.9 * bucket_ns / 1e6, marker=look, **shared)]
    for (name, (colour, dash)), *shares in zip(_USES.items(), *map(_uses, points), strict=True):
        if any(share is not None for share in shares):
            line = {"color": colour, "dash": dash, "width": 1.5}
            traces.append(go.Scatter(y=shares, name=name, yaxis="y2", mode="lines", line=line, **shared))
    percent = {"overlaying": "y", "side": "right", "range": [0, 1.12], "tickvals": [0, 0.5, 1], "tickformat": ".0%"}
    rate = {"ticksuffix": "/s", "nticks": 4, "rangemode": "tozero", "showgrid": False}
    return go.Figure(traces, {"yaxis": rate, "yaxis2": percent})


def _uses(load: LoadPoint | None) -> list[float | None]:
    """As in _USES."""
    if not load:
        return [None] * len(_USES)
    running, slots = load["running"], load["slots"]
    return [load["busy"], running / slots if running is not None and slots else None, load["kv_usage"]]
