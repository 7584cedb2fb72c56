"""Draws Plotly figures, and holds those that several pages share."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import state
from laggard.records.answers.figures import Latencies, Level
from laggard.records.colours import PHASE_COLOURS
from laggard.records.summary import TimeRange
from laggard.runtime.units import duration, utc

Plotly = dict[str, Any]  # A trace, an axis or a shape, as Plotly takes it.

LEGEND = {"orientation": "h", "yanchor": "bottom", "y": 1.0, "x": 0, "traceorder": "normal"}
_PHASE_OPACITIES: dict[Level, float] = {"p50": 0.5, "p99": 1}


def draw(figure: Any, key: str, height: int, **options: Any) -> None:
    """`options` are those of `st.plotly_chart`. The figure's own margins and legend outrank the usual ones."""
    margin = {"l": 0, "r": 0, "t": 26, "b": 0} | figure.layout.margin.to_plotly_json()
    figure.update_layout(height=height, margin=margin, legend=LEGEND | figure.layout.legend.to_plotly_json())
    st.plotly_chart(figure, key=key, config={"displayModeBar": False}, **options)


def moments(times_ns: Iterable[int]) -> list[datetime]:
    """For a time axis. Plotly knows no zones, so these are the reader's wall clock."""
    zone = state.zone()
    return [utc(t_ns).astimezone(zone).replace(tzinfo=None) for t_ns in times_ns]


def draw_over_time(figure: Any, key: str, height: int) -> None:
    """For a figure whose x axes all hold `moments`. Names the zone, and lets a drag set the range of every page."""
    zone = state.zone()

    def dragged() -> None:
        for box in st.session_state[key]["selection"]["box"][-1:]:
            edges = sorted(datetime.fromisoformat(x).replace(tzinfo=zone).timestamp() for x in box["x"])
            state.change(state.range_keys(TimeRange(int(edges[0] * 1e9), int(edges[1] * 1e9) + 1)))

    # Plotly selects only in a panel that has markers or bars.
    for xaxis, yaxis in {(trace.xaxis, trace.yaxis) for trace in figure.data}:
        figure.add_scatter(x=[None], y=[None], mode="markers", showlegend=False, xaxis=xaxis, yaxis=yaxis)
    figure.update_xaxes(type="date").update_yaxes(fixedrange=True)
    lowest = [*figure.select_xaxes()][-1]
    lowest.update(title={"text": f"Time ({zone.tzname(None)})", "standoff": 4})
    figure.update_layout(dragmode="select", selectdirection="h")
    draw(figure, key, height, on_select=dragged, selection_mode="box")


def row_axis(labels: list[str]) -> Plotly:
    """A y axis with one row for each label, from the top down."""
    ticks = {"tickvals": list(range(len(labels))), "ticktext": labels, "range": [len(labels) - 0.5, -0.5]}
    return ticks | {"fixedrange": True, "showgrid": False, "zeroline": False}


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
    layout = {"showlegend": False, "barmode": "stack", "xaxis_title": "ms", "yaxis_autorange": "reversed"}
    return go.Figure(bars, layout) if phases else None
