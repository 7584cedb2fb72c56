"""Which phase of which route spends the application's time, and its budget?"""

from typing import Any

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import colours, page, state, tables
from laggard.dashboard.charts import drawing
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, as_text, html_sentence
from laggard.records import Json
from laggard.runtime.units import duration


def draw() -> None:
    flows = page.ask("flows")["flows"]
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


def _percentiles(figures: Json | None) -> dict[str, Value]:
    cells = tables.percentile_cells(figures)
    return {title: cells[title] for title in ("P50 ms", "P99 ms")}


def _phase_row(name: str, phase: Json) -> dict[str, Value]:
    budget = {"Budget ms": phase["budget_ms"], "Over it": phase["over_budget"]}
    return {"Phase": name, **_percentiles(phase["latency_ms"]), **budget}


def _route_row(name: str, flow: Json) -> dict[str, Value]:
    return {
        "Route": Cell(name, state.href_here({"flow": name})),
        "Mostly": flow["spent_by"],
        "Requests": flow["count"],
        "Failed": flow["failed"],
        **_percentiles(flow["latency_ms"]),
        "Budget ms": flow["budget_ms"],
        "Over it": flow["over_budget"],
    }


def _phase_bars(phases: Json) -> Any:
    names = list(map(as_html, phases))
    bars = [
        go.Bar(
            y=names,
            x=[phase[field] for phase in phases.values()],
            text=[duration(phase[field]) for phase in phases.values()],
            name=title,
            marker_color=colour,
            orientation="h",
            hoverinfo="skip",
        )
        for title, field, colour in (("Usual", "usual_ms", colours.GREY), ("Slowest 1%", "tail_mean_ms", colours.BLUE))
    ]
    budgets_ms = [phase["budget_ms"] for phase in phases.values()]
    tick = {"symbol": "line-ns", "size": 26, "line": {"width": 3, "color": colours.VERMILION}}
    bars += [go.Scatter(y=names, x=budgets_ms, name="Budget", mode="markers", marker=tick)] * any(budgets_ms)
    return go.Figure(bars, {"xaxis": {"title": "ms", "rangemode": "tozero"}, "yaxis_autorange": "reversed"})


page.show("Flow", draw)
