"""The figures of a comparison."""

from typing import Any

import plotly.graph_objects as go

from laggard.dashboard.colours import BLUE, GREEN, GREY, ORANGE, VERMILION
from laggard.records import Json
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


def forest(rows: list[Json], trivial: float) -> Any:
    """A line for each interval, as a ratio on a log axis, where halving and doubling look alike."""
    rows = [row for row in rows if row["change"] is not None]
    metrics = list(dict.fromkeys(row["metric"] for row in rows))
    places = [place + 0.5 * metrics.index(row["metric"]) for place, row in enumerate(rows)]
    ratios = [[max(1 + each, _LEAST_RATIO) for each in (row["change"], *row["change_interval"])] for row in rows]
    figure = go.Figure()
    for verdict, (colour, symbol) in LOOKS.items():
        own = [n for n, row in enumerate(rows) if row["verdict"] == verdict]
        reach = {"array": [ratios[n][2] - ratios[n][0] for n in own], "width": 0, "thickness": 2, "color": colour}
        figure.add_scatter(
            x=[ratios[n][0] for n in own],
            y=[places[n] for n in own],
            error_x=reach | {"arrayminus": [ratios[n][0] - ratios[n][1] for n in own]},
            mode="markers",
            name=verdict,
            marker={"color": colour, "symbol": symbol, "size": 10 if "triangle" in symbol else 7},
            hovertext=[_hover(rows[n]) for n in own],
            hoverinfo="text",
        )
    figure.add_vrect(1 - trivial, 1 + trivial, fillcolor=GREY, opacity=0.2, line_width=0, layer="below")
    for row, place in zip(rows, places, strict=True):
        figures = f"{duration(row['before_ms'])} → {duration(row['after_ms'])}"
        figure.add_annotation(text=figures, x=1.01, xref="paper", xanchor="left", y=place, showarrow=False)
    first_rows = {metric: next(row for row in rows if row["metric"] == metric) for metric in metrics}
    titles = [f"<b>{TITLES[row['metric']]}</b>  " * (row is first_rows[row["metric"]]) for row in rows]
    labels = [title + row["percentile"].upper() for title, row in zip(titles, rows, strict=True)]
    figure.update_yaxes(tickvals=places, ticktext=labels, range=[max(places, default=0) + 0.7, -0.7])
    figure.update_yaxes(showgrid=False, zeroline=False, fixedrange=True)
    ticks = _NEAR_TICKS if all(0.45 < ratio < 2.2 for each in ratios for ratio in each) else _FAR_TICKS
    names = ["0" if tick == 1 else f"{tick - 1:+.0%}" if tick <= 2 else f"{tick}×" for tick in ticks]
    figure.update_xaxes(type="log", tickvals=ticks, ticktext=names, showgrid=True, fixedrange=True, tickangle=0)
    return figure.update_layout(margin_r=135, showlegend=True, xaxis_title="← faster   ·   slower →")


def _hover(row: Json) -> str:
    low, high = row["change_interval"]
    lines = [f"{TITLES[row['metric']]} {row['percentile'].upper()}: {row['change']:+.1%} ({low:+.1%} to {high:+.1%})"]
    if "as_measured" in row:
        lines.append(f"As measured: {' → '.join(map(duration, row['as_measured'].values()))}")
    if row["requests_needed"]:
        lines.append(f"About {row['requests_needed']:,} requests a side would settle it")
    return "<br>".join(lines)


def distributions(curves: Json) -> Any:
    """Latency by percentile, on a scale of nines that gives the tail room."""
    nines = [1 / (1 - level) for level in curves["levels"]]
    figure = go.Figure()
    for side, line in (("before", {"color": GREY, "dash": "dash"}), ("after", {"color": BLUE})):
        ms = curves[f"{side}_ms"]
        hover = [
            f"{side}, P{100 * level:.4g}: {duration(each)}" for level, each in zip(curves["levels"], ms, strict=True)
        ]
        figure.add_scatter(x=nines, y=ms, name=side, mode="lines", line=line, hovertext=hover, hoverinfo="text")
    ticks = {name: 1 / (1 - level) for name, level in _LEVELS.items()}
    figure.update_xaxes(type="log", tickvals=list(ticks.values()), ticktext=list(ticks), showgrid=True)
    return figure.update_layout(yaxis={"title": "ms", "rangemode": "tozero"}, hovermode="x", margin_r=20)
