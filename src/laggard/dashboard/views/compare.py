"""Did the change help?"""

import time
from typing import Any, NamedTuple, cast

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import page, state, tables
from laggard.dashboard.charts import drawing
from laggard.dashboard.colours import BLUE, GREEN, GREY, ORANGE, VERMILION
from laggard.dashboard.text import as_html, html_sentence
from laggard.records.answers.comparing import (
    SIDES,
    CauseChange,
    Comparison,
    Curves,
    PercentileChange,
    SideCounts,
    outcomes_of,
)
from laggard.records.latency import TITLES
from laggard.records.selection import LABEL_PREFIX, is_selector
from laggard.records.summary import TimeRange
from laggard.runtime.units import duration, number

BY_TIME = "time"
ROW_PX, MAX_FOREST_PX = 26, 480
NOW_STEP_NS = 5 * 10**9  # So that a click which changes only a chart finds the answer cached.
_SHORT_TITLES = {"ttft": "TTFT", "itl": "ITL", "tpot": "TPOT"}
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


def draw() -> None:
    parameters, names = choose_sides()
    found = cast(Comparison, page.ask("compare", **parameters))
    if not any(count for side in SIDES for count in outcomes_of(found[side]).values()):
        page.no_requests()
        return
    draw_verdict(found, names)
    if found["metrics"]:
        left, right = st.columns([4, 3], gap="medium")
        with left:
            draw_intervals(found)
        with right:
            draw_distributions(found)
            draw_causes(found["causes"])
    st.html(f'<ul class="lines">{"".join(f"<li>{html_sentence(note)}</li>" for note in found["notes"])}</ul>')


def choose_sides() -> tuple[dict[str, object], list[str]]:
    """The parameters of the question, and a name for each side."""
    values: dict[str, list[str]] = page.ask_context()["filters"]
    keys = [key for key in values if len(values[key]) > 1 and key != "shape"]
    keys += [key for key in [state.get("by")] if is_selector(key)]
    kinds = {BY_TIME: "This range with the one before"}
    kinds |= {key: f"Two values of {key.removeprefix(LABEL_PREFIX)}" if "." in key else f"Two {key}s" for key in keys}
    first, *others = st.columns(3)
    with first:
        by = page.choose("Sides", "by", kinds)
    if by == BY_TIME:
        return _two_ranges()
    # Keys of each kind's own, so that a replica's name is never taken for a model's.
    url_keys = [f"{side}.{by}" for side in SIDES]
    options = list(dict.fromkeys([*values.get(by, ()), *filter(None, map(state.get, url_keys))]))
    if not options:
        return _two_ranges()
    chosen = []
    for column, side, key, default in zip(others, SIDES, url_keys, options * 2, strict=False):
        with column:
            chosen.append(page.choose(side.capitalize(), key, dict(zip(options, options, strict=True)), default))
    return dict(zip(url_keys, chosen, strict=True)), [f"{by.removeprefix(LABEL_PREFIX)} {each}" for each in chosen]


def _two_ranges() -> tuple[dict[str, object], list[str]]:
    start_ns, end_ns = state.time_range()
    if not state.is_fixed():
        start_ns -= start_ns % NOW_STEP_NS
    after = TimeRange(start_ns, max(start_ns, min(end_ns, time.time_ns() // NOW_STEP_NS * NOW_STEP_NS)))
    before = TimeRange(max(0, 2 * after.start_ns - after.end_ns), after.start_ns)
    ranges = dict(zip(SIDES, (before, after), strict=True))
    parameters = {f"{side}.{edge}": t_ns for side, span in ranges.items() for edge, t_ns in span._asdict().items()}
    return parameters, [state.span_text(*span) for span in ranges.values()]


def draw_verdict(found: Comparison, names: list[str]) -> None:
    colour, _ = LOOKS[found["verdict"]]
    word = found["verdict"].capitalize()
    summary = as_html(found["summary"]).replace(word, f"<b>{word}</b>", 1)
    if found["reason"] == "empty" and state.get("by", BY_TIME) == BY_TIME:
        summary += " Pick a shorter range, or drag over the time after a change on the overview."
    sides = [
        f"<b>{side.capitalize()}</b> {as_html(name)}: {_counts(found[side])}"
        for side, name in zip(SIDES, names, strict=True)
    ]
    st.html(
        f'<div style="border-left:4px solid {colour};background:{colour}1f;border-radius:6px;padding:0.5rem 0.9rem">'
        f'<p style="font-size:1.05rem">{summary}</p>'
        f'<p style="font-size:0.8rem;opacity:0.8">{" &emsp; ".join(sides)}</p></div>'
    )


def _counts(side: SideCounts) -> str:
    completed = f"{side['requests']:,} completed"
    return f"{completed}, {side['failed']:,} failed" if side["failed"] else completed


def draw_intervals(found: Comparison) -> None:
    mix = ", at an equal mix" if found["mix"]["reweighted"] else ""
    page.section("Change", f"{found['confidence']:.0%} intervals{mix}. The band is ±{found['trivial']:.0%}")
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
            "Slowest": f"{number(each['before_tail_ms'])} → {number(each['after_tail_ms'])}",
            "Average": f"{number(each['before_ms'])} → {number(each['after_ms'])}",
        }
        for each in causes
    ]
    tables.table(rows, "causes", text_columns=2)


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


page.show("Compare", draw, live=False)
