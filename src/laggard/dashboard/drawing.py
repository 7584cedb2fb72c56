"""Draws Plotly figures, and holds those that several pages share."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import state
from laggard.dashboard.legend import legend
from laggard.dashboard.text import as_html
from laggard.records.answers.engines import Change
from laggard.records.answers.figures import Latencies, Level
from laggard.records.colours import GREY, PHASE_COLOURS
from laggard.records.summary import TimeRange
from laggard.runtime.units import duration, utc

Plotly = dict[str, Any]  # A trace, an axis or a shape, as Plotly takes it.

_CHANGE_LINE = {"color": GREY, "width": 1.5, "dash": "dash"}
_PHASE_OPACITIES: dict[Level, float] = {"p50": 0.5, "p99": 1}


def draw(figure: Any, key: str, height: int, title: str = "") -> None:
    """Under its title and legend. A bar whose `customdata` is from `state.href` opens that address when clicked."""
    entries = (f"<b>{as_html(title)}</b>" if title else "") + legend(figure.data)
    margin = {"l": 0, "r": 0, "t": 4, "b": 0} | figure.layout.margin.to_plotly_json()
    # Plotly's own drags would take a swipe from the page.
    figure.update_layout(height=height, margin=margin, showlegend=False, dragmode=False)
    figure.update_xaxes(fixedrange=True).update_yaxes(fixedrange=True)
    with st.container(key=f"chart-{key}", gap=None):
        st.html(f'<p class="legend">{entries}</p>')
        st.plotly_chart(figure, key=key, config={"displayModeBar": False})


def moments(times_ns: Iterable[int]) -> list[datetime]:
    """For a time axis. Plotly knows no zones, so these are the reader's wall clock."""
    zone = state.zone()
    return [utc(t_ns).astimezone(zone).replace(tzinfo=None) for t_ns in times_ns]


def draw_over_time(figure: Any, key: str, height: int, span: TimeRange, title: str = "", lowest: bool = True) -> None:
    """For a figure whose x axis holds `moments`. A drag over it sets the range of every page.

    Of several that stand one above the other, only the `lowest` labels its times.
    """
    label = {"text": f"Time ({state.zone().tzname(None)})" if lowest else "", "standoff": 4}
    figure.update_xaxes(type="date", range=moments(span), title=label, showticklabels=lowest)
    draw(figure.update_layout(meta={"span_ms": [t_ns / 1e6 for t_ns in span]}), key, height, title)


def mark_changes(figure: Any, changes: Sequence[Change], span: TimeRange, named: bool = True) -> Any:
    """A line at each, and a band as long as a rollout took. If `named`, a mark on top tells what changed."""
    shapes, marks = [], []
    for change in (each for each in changes if each["until_ns"] >= span.start_ns and each["t_ns"] < span.end_ns):
        began, ended = moments((max(change["t_ns"], span.start_ns), change["until_ns"]))
        upright = {"x0": began, "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
        shapes.append({"type": "line", "x1": began, "line": _CHANGE_LINE, **upright})
        if ended > began:
            shapes.append({"type": "rect", "x1": ended, "fillcolor": GREY, "opacity": 0.15, "line_width": 0, **upright})
        told = "<br>".join(map(as_html, [state.moment_text(change["t_ns"]), *textwrap.wrap(change["sentence"], 50)]))
        place = {"x": began, "xanchor": "center", "yref": "paper", "y": 1, "yanchor": "top", "showarrow": False}
        marks.append({"text": "▼", "hovertext": told, "borderpad": 0, **place})
    figure.layout.shapes += tuple(shapes)
    if named and marks:
        figure.layout.annotations += tuple(marks)
        figure.add_scatter(x=[None], y=[None], mode="lines", line=_CHANGE_LINE, name="▼ restart or change")
    return figure


def row_axis(labels: list[str]) -> Plotly:
    """A y axis with one row for each label, from the top down."""
    ticks = {"tickvals": list(range(len(labels))), "ticktext": labels, "range": [len(labels) - 0.5, -0.5]}
    return ticks | {"showgrid": False, "zeroline": False}


def time_bars(rows: Sequence[object], times_ms: Sequence[float | None], **style: Any) -> Any:
    """Horizontal bars, each labelled with its time."""
    labels = ["" if ms is None else duration(ms) for ms in times_ms]
    return go.Bar(y=rows, x=times_ms, text=labels, orientation="h", **style)


def phase_bars(mean_ms: Mapping[str, Mapping[str, float]]) -> Any:
    """A stacked bar for each group of requests."""
    bars = [
        time_bars(list(mean_ms), [phases.get(phase) for phases in mean_ms.values()], name=phase, marker_color=colour)
        for phase, colour in PHASE_COLOURS.items()
        if any(phase in phases for phases in mean_ms.values())
    ]
    text = {"minsize": 12, "mode": "hide"}
    figure = go.Figure(bars).update_traces(textposition="inside", textangle=0)
    return figure.update_layout(barmode="stack", xaxis_title="Mean ms", yaxis_autorange="reversed", uniformtext=text)


def phase_percentiles(latency: Latencies) -> Any | None:
    """Each phase's own P50 and P99, which do not add up. None without phases."""
    phases, bars = [phase for phase in PHASE_COLOURS if phase in latency], []
    for level, opacity in _PHASE_OPACITIES.items():
        rows, times_ms = [phases, [level.upper()] * len(phases)], [latency[phase][level] for phase in phases]
        marker = {"color": [PHASE_COLOURS[phase] for phase in phases], "opacity": opacity}
        bars.append(time_bars(rows, times_ms, marker=marker, hoverinfo="skip"))
    layout = {"barmode": "stack", "xaxis_title": "ms", "yaxis_autorange": "reversed"}
    return go.Figure(bars, layout) if phases else None
