"""Which flags meet the objectives, how much load then fits, and what each flag trades."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import drawing, page, state
from laggard.dashboard.text import as_html, html_sentence
from laggard.records.answers.replays import FlagTrade, LoadChart, Trades, TradesOrWhyNot, Tuning, goal_state
from laggard.records.colours import BLUE, GREEN, GREY, ORANGE, PINK, VERMILION
from laggard.records.latency import TITLES
from laggard.runtime.config.objectives import EXAMPLE, amount
from laggard.runtime.units import duration, round_duration, several

HEIGHT = 230
FILTERS = ("model", "replica", state.FILE_KEY)
_COLOURS = {"ttft": BLUE, "itl": ORANGE, "max_gap": PINK, "e2e": GREY}
_SYMBOLS = {"ttft": "circle", "itl": "square", "max_gap": "diamond", "e2e": "x"}
Item = TypeVar("Item")


def draw() -> None:
    typed = _objectives_box()
    others = dict.fromkeys(state.selection().pairs().keys() - set(FILTERS))
    answer: TradesOrWhyNot = page.ask("trades", slo="\n".join(typed) or None, **others)
    if not (found := answer["trades"]):
        page.notice("There is nothing to replay.", html_sentence(answer["why_not"] or ""))
        return
    _answer(found)
    if found["by_load"]:
        page.section("Latency against load", "The recorded requests, arriving faster or slower.")
        for n, chart in _side_by_side(found["by_load"]):
            drawing.draw(_load_figure(chart, found), f"load-{n}", HEIGHT, chart["title"])
    if found["by_flag"]:
        page.section("What each setting trades", "P99 at today's load, with the other flags as they are.")
        for n, trade in _side_by_side(found["by_flag"]):
            drawing.draw(_flag_figure(trade), f"flag-{n}", HEIGHT, trade["flag"])
    errors = ", ".join(f"{TITLES[metric]} {round(100 * error):+}%" for metric, error in found["replay_error"].items())
    said = [
        f"It replays {found['replayed']:,} requests on {several(found['replicas_now'], 'replica')}, through "
        f"{found['engine']}'s scheduler. `laggard tune` gives ranges too, and takes far more requests.",
        f"With nothing changed, its P99 is off by: {errors}.",
    ]
    page.lines([*said, *found["replay_notes"], *found["notes"]], "How far to trust this")


def _objectives_box() -> list[str]:
    widget = state.widget("objectives", state.get("slo"))
    st.text_input(
        "Objectives, with semicolons between them. Without any, those of the collector count.",
        key=widget,
        placeholder=f"{EXAMPLE}; itl p99 < 80ms",
        on_change=lambda: state.change({"slo": st.session_state[widget].strip()}),
    )
    return [text for part in state.get("slo").split(";") if (text := part.strip())]


def _answer(found: Trades) -> None:
    if not (tuning := found["tuning"]):
        page.finding("Type an objective above to get the flags that meet it.")
        return
    said = {
        "Paste": [f"`{tuning['paste']}`"] * bool(tuning["paste"]),
        "Then": list(_results(tuning)) if tuning["set"] else [],
        "Worse": [
            f"{TITLES[each['metric']]} {each['percentile'].upper()} {duration(each['after_ms'])}, "
            f"from {duration(each['before_ms'])}."
            for each in tuning["worse"]
        ],
        "Room": [found["room"]] * bool(found["room"]),
        "Enough": [f"{each['change']}." for each in tuning["would_meet"]],
    }
    rows = "".join(
        f"<dt>{title}</dt>" + "".join(f"<dd>{html_sentence(text)}</dd>" for text in texts)
        for title, texts in said.items()
        if texts
    )
    colour = GREY if tuning["declined"] else GREEN if tuning["met"] else VERMILION
    page.finding(_verdict(tuning, found["change"]), colour, f'<dl class="opening">{rows}</dl>')


def _verdict(tuning: Tuning, change: str | None) -> str:
    if tuning["met"]:
        return f"Set {change} to meet the objectives." if change else "The objectives are met, so change nothing."
    if tuning["declined"]:
        return f"The replay cannot say what would meet the objectives. {tuning['declined']}"
    return "No setting meets the objectives." + (f" The closest is {change}." if change else "")


def _results(tuning: Tuning) -> Iterator[str]:
    for goal in tuning["objectives"]:
        name = " · ".join(filter(None, [goal["objective"], goal["group"]]))
        after, before = (amount(value, goal["unit"]) for value in (goal["predicted"], goal["measured"]))
        yield f"{name} is {goal_state(goal)}, at about {after}, from {before}."


def _side_by_side(items: Sequence[Item]) -> Iterator[tuple[int, Item]]:
    for first in range(0, len(items), 2):
        for n, column in zip(range(first, len(items)), st.columns(min(2, len(items))), strict=False):
            with column:
                yield n, items[n]


def _load_figure(chart: LoadChart, found: Trades) -> Any:
    figure, rate, unit = go.Figure(), found["requests_per_s"], chart["unit"]
    every = [load * rate for curve in chart["curves"] for load in curve["loads"]]
    for curve in chart["curves"]:
        figure.add_scatter(
            x=[load * rate for load in curve["loads"]],
            y=curve["values"],
            text=[
                f"{load:g}× the load: {amount(it, unit)}"
                for load, it in zip(curve["loads"], curve["values"], strict=True)
            ],
            name="With the change" if curve["is_tuned"] else "Today's flags",
            mode="lines",
            line={"color": GREEN if curve["is_tuned"] else BLUE, "dash": "dash" if curve["is_tuned"] else "solid"},
        )
    if limit := chart["limit"]:
        line = {"color": VERMILION, "dash": "dot"}
        figure.add_scatter(
            x=[min(every), max(every)],
            y=[limit] * 2,
            text=amount(limit, unit),
            name="Objective",
            mode="lines",
            line=line,
        )
    today = {"color": BLUE, "symbol": "diamond", "size": 11}
    measured = f"Measured: {amount(chart['measured'], unit)}"
    figure.add_scatter(x=[rate], y=[chart["measured"]], text=measured, name="Today", mode="markers", marker=today)
    values = [value for trace in figure.data for value in trace.y]
    return figure.update_traces(hoverinfo="text").update_layout(
        xaxis_title="Requests a second", yaxis=_axis(values, unit)
    )


def _flag_figure(trade: FlagTrade) -> Any:
    figure = go.Figure()
    labels = [("off" if value == "0" else value) + " (now)" * (value == trade["now"]) for value in trade["values"]]
    for metric, values in trade["p99_ms"].items():
        figure.add_scatter(
            x=labels,
            y=values,
            text=[f"{TITLES[metric]}: {duration(ms)}" for ms in values],
            name=as_html(TITLES[metric]),
            mode="lines+markers",
            line_color=_COLOURS[metric],
            marker_symbol=_SYMBOLS[metric],
            hoverinfo="text",
        )
    now = trade["values"].index(trade["now"])
    figure.add_vrect(x0=now - 0.3, x1=now + 0.3, fillcolor=GREY, opacity=0.15, line_width=0, layer="below")
    values = [ms for own in trade["p99_ms"].values() for ms in own]
    return figure.update_layout(xaxis_type="category", yaxis=_axis(values, "ms"), hovermode="x")


def _axis(values: Sequence[float], unit: str) -> drawing.Plotly:
    """Logarithmic, since a latency soars once the engine is full."""
    low, high = math.log10(min(values)) - 0.1, math.log10(max(values)) + 0.1
    steps: Iterable[float] = (1, 2, 5) if high - low < 2 else (1,)
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high)) for step in steps]
    labels = [f"{it:g}×" if unit == "ratio" else round_duration(it) for it in ticks]
    return {"type": "log", "range": [min(low, high - 0.5), high], "tickvals": ticks, "ticktext": labels}


page.show("Tune", draw, live=False, filters=FILTERS)
