"""Plotly figures."""

import html
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import plotly.graph_objects as go
import streamlit as st
from plotly.subplots import make_subplots

from laggard.client import Json
from laggard.records.latency import PHASES
from laggard.records.shapes import bounds_label
from laggard.units import duration, number, utc

# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "#999999"
PHASE_COLOURS = dict(
    zip(
        PHASES,
        ("#555555", "#CC79A7", "#E69F00", "#D55E00", "#0072B2", "#F0E442", "#56B4E9", "#882255", "#009E73"),
        strict=True,
    )
)


def draw(figure: Any, key: str, height: int) -> None:
    legend = {"orientation": "h", "yanchor": "bottom", "y": 1.02, "x": 0, "traceorder": "normal"}
    # A fixed uirevision keeps the reader's zoom through a live refresh.
    figure.update_layout(height=height, margin={"l": 0, "r": 0, "t": 30, "b": 0}, legend=legend, uirevision=key)
    st.plotly_chart(figure, key=key, config={"displayModeBar": False})


def over_time(timeline: Json, panels: Mapping[str, str], name_of: Callable[[Json], str]) -> Any:
    """A panel for each field, on one time axis, with a line for each name. `panels` maps a field to its axis title."""
    lines = defaultdict(list)
    for point in timeline["points"]:
        lines[name_of(point)].append(point)
    figure = make_subplots(rows=len(panels), shared_xaxes=True, vertical_spacing=0.05)
    for (name, points), colour in zip(sorted(lines.items()), cycle(PALETTE)):
        for row, field in enumerate(panels, start=1):
            line = _line(points, field, timeline["bucket_s"], name, colour)
            figure.add_trace(line.update(showlegend=row == 1, legendgroup=name), row=row, col=1)
    for row, title in enumerate(panels.values(), start=1):
        figure.update_yaxes(title_text=title, rangemode="tozero", row=row, col=1)
    figure.update_xaxes(title_text="Time (UTC)", row=len(panels), col=1)
    return figure.update_layout(showlegend=True)


def latency_over_time(timeline: Json, metric: str) -> Any:
    lines = [
        _line(timeline["points"], f"{metric}_{level}_ms", timeline["bucket_s"], level.upper(), colour)
        for level, colour in zip(("p50", "p99"), PALETTE, strict=False)
    ]
    return go.Figure(lines).update_layout(xaxis_title="Time (UTC)", yaxis={"title": "ms", "rangemode": "tozero"})


def _line(points: Sequence[Json], field: str, bucket_s: int, name: str, colour: str) -> Any:
    """Broken where a bucket has no rows, so that silence is not drawn as data."""
    times: list[int] = []
    values: list[float | None] = []
    for point in points:
        if times and point["t_ns"] - times[-1] > bucket_s * 10**9:
            times.append(times[-1] + bucket_s * 10**9)
            values.append(None)
        times.append(point["t_ns"])
        values.append(point[field])
    x = [utc(t_ns).replace(tzinfo=None) for t_ns in times]
    style = {"line": {"color": colour, "width": 2}, "marker": {"size": 4}}
    return go.Scatter(x=x, y=values, name=html.escape(name), mode="lines+markers", **style)


def phase_bars(mean_ms: Mapping[str, Mapping[str, float]]) -> Any:
    """A stacked bar for each group of requests."""
    bars = [
        go.Bar(
            y=list(mean_ms),
            x=[phases.get(phase) for phases in mean_ms.values()],
            text=[duration(phases[phase]) if phase in phases else "" for phases in mean_ms.values()],
            name=phase,
            orientation="h",
            marker_color=colour,
        )
        for phase, colour in PHASE_COLOURS.items()
        if any(phase in phases for phases in mean_ms.values())
    ]
    text = {"minsize": 12, "mode": "hide"}
    figure = go.Figure(bars).update_traces(textposition="inside", textangle=0)
    return figure.update_layout(barmode="stack", xaxis_title="Mean ms", yaxis_autorange="reversed", uniformtext=text)


def shape_map(shapes: Sequence[Json], metric: str, figure_name: str) -> Any:
    """Cells with too few requests for the figure are grey."""

    def axis(side: str) -> list[str]:
        ordered = sorted(shapes, key=lambda shape: (shape[side] or [-1])[0])
        return list(dict.fromkeys(bounds_label(shape[side]) for shape in ordered))

    prompts, outputs = axis("prompt_tokens"), axis("output_tokens")
    solid: list[list[float | None]] = [[None] * len(prompts) for _ in outputs]
    thin: list[list[float | None]] = [[None] * len(prompts) for _ in outputs]
    figure, is_ratio = go.Figure(), figure_name == "p99_over_p50"
    for shape in shapes:
        figures = shape["latency_ms"].get(metric)
        if not figures or (value := figures[figure_name]) is None:
            continue
        x, y = prompts.index(bounds_label(shape["prompt_tokens"])), outputs.index(bounds_label(shape["output_tokens"]))
        rough = ("p99" if is_ratio else figure_name) in figures["too_few"]
        (thin if rough else solid)[y][x] = value
        label = (
            f"<b>{f'{number(value)}×' if is_ratio else duration(value)}{'*' * rough}</b><br>n = {figures['count']:,}"
        )
        figure.add_annotation(x=x, y=y, text=label, showarrow=False, font={"color": "#111111", "size": 15})
    cells = {"x": prompts, "y": outputs, "xgap": 3, "ygap": 3, "hoverinfo": "skip", "showscale": False}
    figure.add_heatmap(z=thin, colorscale=["#DDDDDD", "#DDDDDD"], **cells)
    figure.add_heatmap(z=solid, colorscale=["#FFF3D6", "#EE8A3C"], zmin=0, **cells)
    return figure.update_layout(
        xaxis={"title": "Prompt tokens", "type": "category"},
        yaxis={"title": "Output tokens", "type": "category", "showgrid": False},
    )


def waterfall(request: Json) -> Any:
    """Its spans, and under them each gap at the moment it ended."""
    trace = request["trace"]
    has_gaps = bool(trace and trace["gap_ms"])
    figure = make_subplots(rows=1 + has_gaps, shared_xaxes=True, row_heights=[0.6, 0.4][: 1 + has_gaps])
    spans = request["spans"]
    figure.add_bar(
        y=list(range(len(spans))),
        x=[span["ms"] for span in spans],
        base=[span["start_ms"] for span in spans],
        marker_color=[PHASE_COLOURS.get(span["phase"], GREY) for span in spans],
        orientation="h",
        hoverinfo="skip",
    )
    labels = [f"{span['phase']} · {duration(span['ms'])}" for span in spans]
    figure.update_yaxes(tickvals=list(range(len(spans))), ticktext=labels, autorange="reversed", row=1, col=1)
    if has_gaps:
        dots = {"mode": "markers", "marker_color": PHASE_COLOURS["decode"], "name": "gap"}
        figure.add_scatter(x=trace["chunk_ms"][1:], y=trace["gap_ms"], row=2, col=1, **dots)
        figure.update_yaxes(title_text="Gap (ms)", rangemode="tozero", row=2, col=1)
    figure.update_xaxes(title_text="ms since it began", row=1 + has_gaps, col=1)
    return figure.update_layout(showlegend=False)
