"""The overview's chart: latency over time, above what the slowest requests lost their time to."""

import math
from collections import Counter
from typing import Any

import plotly.graph_objects as go

from laggard.dashboard import colours
from laggard.dashboard.charts import drawing
from laggard.dashboard.text import as_html
from laggard.records.answers.figures import Level
from laggard.records.answers.timelines import LatencyPoint, SlowestPoint, TailTimeline
from laggard.records.verdicts import NO_VERDICT, OWN

MAX_LISTED = 6
_LINE_COLOUR = "#8A63E8"  # No cause has it.
_LINES: dict[Level, tuple[float, str]] = {"p99": (2.2, "solid"), "p90": (1.2, "dash"), "p50": (1.2, "dot")}
_DENSITY = [[0, "rgba(31,127,194,0.14)"], [1, "rgba(31,127,194,0.85)"]]
_OUTLINE = {"color": "rgba(0,0,0,0)", "line": {"color": colours.GREY, "width": 1.5}}
_SPLIT = 0.42  # The lower panel's share of the height.


def tail_over_time(timeline: TailTimeline) -> Any:
    bucket_ns, has_causes = timeline["bucket_s"] * 10**9, bool(timeline["slowest"])
    by_time = {point["t_ns"]: point for point in timeline["points"]}
    starts_ns = range(min(by_time), max(by_time) + bucket_ns, bucket_ns)
    # A bucket without requests stays in, so that silence is not drawn as data.
    points = [by_time.get(t_ns) for t_ns in starts_ns]
    middles = drawing.moments(t_ns + bucket_ns // 2 for t_ns in starts_ns)
    edges = drawing.moments([*starts_ns, starts_ns[-1] + bucket_ns])
    traces = [_density(edges, points, timeline["edges_ms"])]
    traces += [_line(middles, points, level) for level in _LINES]
    unit = "s" if timeline["edges_ms"][-1] >= 2000 else "ms"
    layout = {
        "legend": {"font_size": 11},
        "xaxis": {"anchor": "y2" if has_causes else "y", "range": [edges[0], edges[-1]]},
        "yaxis": {"domain": [_SPLIT + 0.11 if has_causes else 0, 1], **_log_axis(timeline["edges_ms"])},
        "yaxis2": {"domain": [0, _SPLIT], "title": f"Slowest 1% ({unit})", "visible": has_causes},
        "legend2": {
            "traceorder": "normal",
            "orientation": "h",
            "x": 0,
            "y": _SPLIT,
            "yanchor": "bottom",
            "font_size": 11,
        },
        "barmode": "stack",
        "hovermode": "closest",
    }
    return go.Figure(traces + _cause_bars(timeline["slowest"], bucket_ns, unit), layout)


def _log_axis(edges_ms: list[float]) -> dict[str, Any]:
    low, high = math.log10(edges_ms[0]), math.log10(edges_ms[-1])
    steps = (1,) if high - low > 4 else (1, 3) if high - low > 2 else (1, 2, 5) if high - low > 0.7 else range(1, 10)
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for step in steps]
    ticks = ticks if high - low > 0.3 else [float(f"{ms:.3g}") for ms in (edges_ms[0], edges_ms[-1])]
    labels = [f"{ms / 1000:g} s" if ms >= 1000 else f"{ms:g} ms" for ms in ticks]
    return {
        "type": "log",
        "title": "Latency",
        "range": [low - 0.03, high + 0.03],
        "tickvals": ticks,
        "ticktext": labels,
    }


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
    """Own work lies at the bottom, and the largest cause on it. The legend lists those with the tallest bars."""
    parts_ms = [{OWN: bucket["own_ms"], **bucket["cause_ms"]} for bucket in slowest]
    for parts, bucket in zip(parts_ms, slowest, strict=True):
        if bucket["unjudged_ms"]:
            parts[NO_VERDICT] = bucket["unjudged_ms"]
    totals_ms: Counter[str] = Counter()
    for parts in parts_ms:
        totals_ms.update(parts)
    middles = drawing.moments(bucket["t_ns"] + bucket_ns // 2 for bucket in slowest)
    listed = sorted(totals_ms, key=lambda cause: -max(parts.get(cause, 0) for parts in parts_ms))[:MAX_LISTED]
    return [
        go.Bar(
            x=middles,
            y=[parts.get(cause, 0) / (1000 if unit == "s" else 1) for parts in parts_ms],
            width=0.9 * bucket_ns / 1e6,
            name=as_html(colours.cause_label(cause)),
            marker=_OUTLINE if cause == NO_VERDICT else colours.marker(cause),
            yaxis="y2",
            legend="legend2",
            showlegend=cause in listed,
            hovertemplate=f"%{{y:,.3r}} {unit} at %{{x}}",
        )
        for cause in sorted(totals_ms, key=lambda cause: (cause != OWN, -totals_ms[cause]))
    ]
