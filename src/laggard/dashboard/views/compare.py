"""Did the change help?"""

import math
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import drawing, page, sides, tables
from laggard.dashboard.text import as_html
from laggard.records.answers.changes import (
    SIDES,
    CauseChange,
    Comparison,
    Curves,
    PercentileChange,
    SideCounts,
    outcomes_of,
)
from laggard.records.answers.engines import difference_text
from laggard.records.colours import BLUE, GREEN, GREY, ORANGE, VERMILION
from laggard.records.latency import TITLES
from laggard.runtime.units import duration, number

ROW_PX, MAX_FOREST_PX = 26, 520
MAX_TICKS = 5  # As many as a phone has room for.
_SHORT_TITLES = {"ttft": "TTFT", "itl": "ITL", "tpot": "TPOT"}
LOOKS = {  # Colour and symbol, so that colour is not the only sign.
    "worse": (VERMILION, "triangle-right"),
    "better": (GREEN, "triangle-left"),
    "mixed": (ORANGE, "diamond"),
    "unchanged": (BLUE, "square"),
    "inconclusive": (GREY, "circle"),
}
_LEAST_RATIO = 0.001  # A log axis cannot show -100%.
_RISES, _FALLS = (1.05, 1.1, 1.25, 1.5, 2, 4, 10, 30, 100, 1000), (0.95, 0.9, 0.8, 0.67, 0.5, 0.25, 0.1, 0.02)
_NOTE = {"xref": "paper", "xanchor": "left", "showarrow": False}
_LEVEL_TICKS = {"P50": 2, "P90": 10, "P99": 100, "P99.9": 1000}  # At 1 / (1 - level).


def draw() -> None:
    parameters, names = sides.choose()
    found: Comparison = page.ask("compare", **parameters)
    if not any(count for side in SIDES for count in outcomes_of(found[side]).values()):
        page.no_requests()
        return
    draw_verdict(found, names, parameters)
    page.lines(list(map(difference_text, found["differences"])), "What differs", "between the sides' engines")
    if found["metrics"]:
        left, right = st.columns([4, 3], gap="medium")
        with left:
            draw_intervals(found)
        with right:
            draw_distributions(found)
            draw_causes(found["causes"])
    page.lines(found["notes"])


def draw_verdict(found: Comparison, names: list[str], parameters: dict[str, object]) -> None:
    colour, _ = LOOKS[found["verdict"]]
    word = found["verdict"].capitalize()
    summary = as_html(found["summary"]).replace(word, f"<b>{word}</b>", 1)
    if found["reason"] == "empty" and "before.start_ns" in parameters:
        summary += " Type other times above, or drag over the time after a change on the overview."
    counts = [
        f"<b>{side.capitalize()}</b> {as_html(name)}: {_counts(found[side])}"
        for side, name in zip(SIDES, names, strict=True)
    ]
    about = f'<p style="font-size:0.8rem;opacity:0.8">{" &emsp; ".join(counts)}</p>'
    st.html(f'<div class="card" style="--colour:{colour}"><p style="font-size:1.05rem">{summary}</p>{about}</div>')


def _counts(side: SideCounts) -> str:
    completed = f"{side['requests']:,} completed"
    return f"{completed}, {side['failed']:,} failed" if side["failed"] else completed


def draw_intervals(found: Comparison) -> None:
    mix = ", at an equal mix" if found["mix"]["reweighted"] else ""
    page.section("Latency", f"{found['confidence']:.0%} intervals{mix}. The band is ±{found['trivial']:.0%}")
    figure = forest(found["metrics"], found["trivial"])
    drawing.draw(figure, "forest", min(MAX_FOREST_PX, 110 + ROW_PX * len(found["metrics"])))


def draw_distributions(found: Comparison) -> None:
    page.section("Distributions", "at an equal mix" if found["mix"]["reweighted"] else "")
    titles = {metric: _SHORT_TITLES.get(metric, TITLES[metric]) for metric in found["distributions"]}
    changed = [row["metric"] for row in found["metrics"] if row["verdict"] in ("worse", "better")]
    metric = page.choose("Metric", "metric", titles, next(iter(changed), None), buttons=True)
    drawing.draw(distributions(found["distributions"][metric]), "distributions", 215)


def draw_causes(causes: list[CauseChange]) -> None:
    page.section("Causes", "ms in each of the slowest requests, and in the average one")
    if not causes:
        st.caption("None grew or shrank, or one side has no verdicts yet.")
    rows: list[dict[str, tables.Value]] = [
        {
            "Cause": tables.Cell(each["cause"], cause=each["cause"]),
            "Change": each["change"],
            "Slowest": _from_to(each["before_tail_ms"], each["after_tail_ms"]),
            "Average": _from_to(each["before_ms"], each["after_ms"]),
        }
        for each in causes
    ]
    tables.table(rows, "causes", text_columns=2)


def _from_to(before_ms: float, after_ms: float) -> tables.Cell:
    fields = {"before ms": before_ms, "after ms": after_ms}
    return tables.Cell(f"{number(before_ms)} → {number(after_ms)}", fields=fields)


def forest(rows: list[PercentileChange], trivial: float) -> Any:
    """A line for each interval, as a ratio on a log axis, where halving and doubling look alike."""
    figure, labels = go.Figure(), {}
    place, last_metric, ends = -1.0, None, [1 - trivial, 1 + trivial]
    for row in rows:
        if row["change"] is None or row["change_interval"] is None:
            continue
        metric, verdict, changes = row["metric"], row["verdict"], (row["change"], *row["change_interval"])
        if metric != last_metric:  # Its title has a row, since a phone has no room for it beside the chart.
            place += 1.2
            figure.add_annotation(text=f"<b>{TITLES[metric]}</b>", x=0, xshift=-36, y=place, **_NOTE)
        place += 1
        labels[place] = row["percentile"].upper()
        ratio, low, high = (max(1 + change, _LEAST_RATIO) for change in changes)
        ends += [low, high]
        colour, symbol = LOOKS[verdict]
        marker = {"color": colour, "symbol": symbol, "size": 10 if "triangle" in symbol else 7}
        reach = {"array": [high - ratio], "arrayminus": [ratio - low], "width": 0, "thickness": 2, "color": colour}
        hover = {"hovertext": _hover(row, *changes), "hoverinfo": "text"}
        figure.add_scatter(x=[ratio], y=[place], error_x=reach, mode="markers", marker=marker, name=verdict, **hover)
        figures = f"{duration(row['before_ms'])} → {duration(row['after_ms'])}"
        figure.add_annotation(text=figures, x=1.01, y=place, **_NOTE)
        last_metric = metric
    figure.add_vrect(1 - trivial, 1 + trivial, fillcolor=GREY, opacity=0.2, line_width=0, layer="below")
    figure.update_yaxes(drawing.row_axis([*labels.values()]), tickvals=[*labels], range=[max(place, 0) + 0.7, -0.4])
    ticks = _ticks(min(ends), max(ends))
    names = ["0" if tick == 1 else f"{tick - 1:+.0%}" if tick <= 2 else f"{tick}×" for tick in ticks]
    figure.update_xaxes(type="log", tickvals=ticks, ticktext=names, showgrid=True, tickangle=0)
    return figure.update_layout(margin={"l": 44, "r": 124}, xaxis_title="← faster   ·   slower →")


def _ticks(low: float, high: float) -> list[float]:
    """Outwards from no change, each far enough from the last to be read."""
    least, ticks = math.log(high / low) / MAX_TICKS, [1.0]
    for ratios in (_RISES, _FALLS):
        last = 1.0
        for ratio in ratios:
            if abs(math.log(ratio / last)) >= least:
                ticks.append(last := ratio)
    return ticks


def _hover(row: PercentileChange, change: float, low: float, high: float) -> str:
    lines = [f"{TITLES[row['metric']]} {row['percentile'].upper()}: {change:+.1%} ({low:+.1%} to {high:+.1%})"]
    if measured := row.get("as_measured"):
        lines.append(f"As measured: {duration(measured['before_ms'])} → {duration(measured['after_ms'])}")
    if row["requests_needed"]:
        lines.append(f"About {row['requests_needed']:,} requests on each side would settle it")
    return "<br>".join(lines)


def distributions(curves: Curves) -> Any:
    """Latency by percentile, on a scale of nines that gives the tail room."""
    levels, figure = curves["levels"], go.Figure()
    nines = [1 / (1 - level) for level in levels]
    for side, ms, line in (
        ("before", curves["before_ms"], {"color": GREY, "dash": "dash"}),
        ("after", curves["after_ms"], {"color": BLUE}),
    ):
        hover = [f"{side}, P{100 * level:.4g}: {duration(each)}" for level, each in zip(levels, ms, strict=True)]
        figure.add_scatter(x=nines, y=ms, name=side, mode="lines", line=line, hovertext=hover, hoverinfo="text")
    figure.update_xaxes(type="log", tickvals=list(_LEVEL_TICKS.values()), ticktext=list(_LEVEL_TICKS), showgrid=True)
    return figure.update_layout(yaxis={"title": "ms", "rangemode": "tozero"}, hovermode="x", margin_r=20)


page.show("Compare", draw, live=False)
