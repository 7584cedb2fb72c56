"""Which phase of which route spends the application's time, and its budget?"""

from typing import Any, cast

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import colours, page, state, tables
from laggard.dashboard.charts import drawing
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, as_text, html_sentence
from laggard.records.answers.figures import Figures
from laggard.records.answers.flows import Flows, Phase, Route
from laggard.runtime.units import duration


def draw() -> None:
    flows = cast(Flows, page.ask("flows"))["flows"]
    if not flows:
        advice = (
            "Set your application's `OTEL_EXPORTER_OTLP_ENDPOINT` to the collector's URL, and give budgets under "
            "`[flow]` in the collector's config. Or pick a longer range."
        )
        st.html(f'<p class="notice"><b>No application requests in this range.</b> {html_sentence(advice)}</p>')
        return
    names = [f"{flow['service']} {flow['route']}".strip() for flow in flows]
    index = names.index(state.get("flow")) if state.get("flow") in names else 0
    flow = flows[index]
    colour = colours.VERMILION if flow["over_budget"] or flow["failed"] else colours.GREY
    st.html(f'<div class="verdict" style="border-color:{colour}"><h2>{as_html(flow["sentence"])}</h2></div>')
    left, right = st.columns(2, gap="medium")
    with left:
        drawing.draw(_phase_bars(flow["phases"]), "flow", height=90 + 44 * len(flow["phases"]))
    with right:
        tables.table([_phase_row(name, phase) for name, phase in flow["phases"].items()], "phases")
        st.caption(f"Slowest trace: {as_text(flow['slowest_trace'])}")
    page.section("Routes", "the worst first; pick one to see its phases")
    rows = [_route_row(name, each) for name, each in zip(names, flows, strict=True)]
    tables.table(rows, "routes", text_columns=2, marked=index)
    notes = [tables.ROUGH]
    if flow["sampled"]:
        notes.append("Counts and percentiles are of all flows. The bars are from an even sample of this route's.")
    if state.selection().pairs():
        notes.append("The filters are for model calls, and do not apply here.")
    st.caption(" ".join(notes))


def _percentiles(figures: Figures | None) -> dict[str, Value]:
    cells = tables.percentile_cells(figures)
    return {title: cells[title] for title in ("P50 ms", "P99 ms")}


def _phase_row(name: str, phase: Phase) -> dict[str, Value]:
    budget = {"Budget ms": phase["budget_ms"], "Over it": phase["over_budget"]}
    return {"Phase": name, **_percentiles(phase["latency_ms"]), **budget}


def _route_row(name: str, flow: Route) -> dict[str, Value]:
    return {
        "Route": Cell(name, state.href_here({"flow": name})),
        "Mostly": flow["spent_by"],
        "Requests": flow["count"],
        "Failed": flow["failed"],
        **_percentiles(flow["latency_ms"]),
        "Budget ms": flow["budget_ms"],
        "Over it": flow["over_budget"],
    }


def _phase_bars(phases: dict[str, Phase]) -> Any:
    names = list(map(as_html, phases))
    usual_ms, tail_ms = ([phase[mean] for phase in phases.values()] for mean in ("usual_ms", "tail_mean_ms"))
    bars = [
        go.Bar(
            y=names,
            x=times_ms,
            text=list(map(duration, times_ms)),
            name=title,
            marker_color=colour,
            orientation="h",
            hoverinfo="skip",
        )
        for title, times_ms, colour in (("Usual", usual_ms, colours.GREY), ("Slowest 1%", tail_ms, colours.BLUE))
    ]
    budgets_ms = [phase["budget_ms"] for phase in phases.values()]
    tick = {"symbol": "line-ns", "size": 26, "line": {"width": 3, "color": colours.VERMILION}}
    if any(budgets_ms):
        bars.append(go.Scatter(y=names, x=budgets_ms, name="Budget", mode="markers", marker=tick))
    return go.Figure(bars, {"xaxis": {"title": "ms", "rangemode": "tozero"}, "yaxis_autorange": "reversed"})


page.show("Flow", draw)
