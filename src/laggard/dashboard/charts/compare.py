"""The figures of a comparison."""

from typing import Any, NamedTuple

import plotly.graph_objects as go

from laggard.dashboard.colours import BLUE, GREEN, GREY, ORANGE, VERMILION
from laggard.records.answers.comparing import Curves, PercentileChange
from laggard.records.latency import TITLES
from laggard.runtime.units import duration

LOOKS = {  # Colour and symbol, so that colour is not the only sign.
    "worse": (VERMILION, "triangle-right"),
    "better": (GREEN, "triangle-left"),
    "mixed": (ORANGE, "diamond"),
    "unchanged": (BLUE, "square"),
    "inconclusive": (GREY, "circle"),
}
_LEAST_RATIO = 0.001  # A log axis cannot show -100%.
_NEAR_TICKS, _FAR_TICKS = (
    (0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2),
    (0.02, 0.1, 0.25, 0.5, 1, 2, 4, 10, 30, 100, 1000),
)
_LEVELS = {"P50": 0.5, "P90": 0.9, "P99": 0.99, "P99.9": 0.999}


class _Line(NamedTuple):
    """One change and its interval, as shares of the figure before."""

    row: PercentileChange
    place: float
    change: float
    low: float
    high: float


def _ratio(change: float) -> float:
    return max(1 + change, _LEAST_RATIO)


def _lines(rows: list[PercentileChange]) -> list[_Line]:
    """Of the changes that have a ratio. Half a place is left free between two metrics."""
    lines: list[_Line] = []
    for row in rows:
        if row["change"] is not None and row["change_interval"] is not None:
            place = 0.0
            if lines:
                place = lines[-1].place + (1 if row["metric"] == lines[-1].row["metric"] else 1.5)
            lines.append(_Line(row, place, row["change"], *row["change_interval"]))
    return lines


def forest(rows: list[PercentileChange], trivial: float) -> Any:
    """A line for each interval, as a ratio on a log axis, where halving and doubling look alike."""
    lines, figure = _lines(rows), go.Figure()
    for verdict, (colour, symbol) in LOOKS.items():
        own = [line for line in lines if line.row["verdict"] == verdict]
        reach = {
            "array": [_ratio(line.high) - _ratio(line.change) for line in own],
            "arrayminus": [_ratio(line.change) - _ratio(line.low) for line in own],
        }
        figure.add_scatter(
            x=[_ratio(line.change) for line in own],
            y=[line.place for line in own],
            error_x=reach | {"width": 0, "thickness": 2, "color": colour},
            mode="markers",
            name=verdict,
            marker={"color": colour, "symbol": symbol, "size": 10 if "triangle" in symbol else 7},
            hovertext=list(map(_hover, own)),
            hoverinfo="text",
        )
    figure.add_vrect(1 - trivial, 1 + trivial, fillcolor=GREY, opacity=0.2, line_width=0, layer="below")
    labels, last_metric = [], None
    for row, place, *_ in lines:
        figures = f"{duration(row['before_ms'])} → {duration(row['after_ms'])}"
        figure.add_annotation(text=figures, x=1.01, xref="paper", xanchor="left", y=place, showarrow=False)
        title = f"<b>{TITLES[row['metric']]}</b>  " if row["metric"] != last_metric else ""
        labels.append(title + row["percentile"].upper())
        last_metric = row["metric"]
    places = [line.place for line in lines]
    figure.update_yaxes(tickvals=places, ticktext=labels, range=[max(places, default=0) + 0.7, -0.7])
    figure.update_yaxes(showgrid=False, zeroline=False, fixedrange=True)
    ticks = _NEAR_TICKS if all(_ratio(line.low) > 0.45 and _ratio(line.high) < 2.2 for line in lines) else _FAR_TICKS
    names = ["0" if tick == 1 else f"{tick - 1:+.0%}" if tick <= 2 else f"{tick}×" for tick in ticks]
    figure.update_xaxes(type="log", tickvals=ticks, ticktext=names, showgrid=True, fixedrange=True, tickangle=0)
    return figure.update_layout(margin_r=135, showlegend=True, xaxis_title="← faster   ·   slower →")


def _hover(line: _Line) -> str:
    row, _, change, low, high = line
    lines = [f"{TITLES[row['metric']]} {row['percentile'].upper()}: {change:+.1%} ({low:+.1%} to {high:+.1%})"]
    if measured := row.get("as_measured"):
        lines.append(f"As measured: {duration(measured['before_ms'])} → {duration(measured['after_ms'])}")
    if row["requests_needed"]:
        lines.append(f"About {row['requests_needed']:,} requests a side would settle it")
    return "<br>".join(lines)


def distributions(curves: Curves) -> Any:
    """Latency by percentile, on a scale of nines that gives the tail room."""
    nines = [1 / (1 - level) for level in curves["levels"]]
    figure = go.Figure()
    for side, ms, line in (
        ("before", curves["before_ms"], {"color": GREY, "dash": "dash"}),
        ("after", curves["after_ms"], {"color": BLUE}),
    ):
        hover = [
            f"{side}, P{100 * level:.4g}: {duration(each)}" for level, each in zip(curves["levels"], ms, strict=True)
        ]
        figure.add_scatter(x=nines, y=ms, name=side, mode="lines", line=line, hovertext=hover, hoverinfo="text")
    ticks = {name: 1 / (1 - level) for name, level in _LEVELS.items()}
    figure.update_xaxes(type="log", tickvals=list(ticks.values()), ticktext=list(ticks), showgrid=True)
    return figure.update_layout(yaxis={"title": "ms", "rangemode": "tozero"}, hovermode="x", margin_r=20)
