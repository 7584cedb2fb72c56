"""Which phase of which route spends the application's time, and its budget?"""

from typing import Any

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import drawing, page, state, tables
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, as_text, html_sentence, link
from laggard.records.answers.report import Budgeted, Flows, Phase, Route
from laggard.records.colours import BLUE, GREY, VERMILION


def draw() -> None:
    found: Flows = page.ask("flows")
    if not (flows := found["flows"]) and found["routes"]:
        advice = link("Show all routes", state.href_here({"route": None}))
        page.notice(f"The application has no requests to {state.get('route')} in this range.", f"{advice}.")
        return
    if not flows:
        advice = (
            "Set your application's `OTEL_EXPORTER_OTLP_ENDPOINT` to the collector's URL, and give budgets under "
            "`[flow]` in the collector's config. Or pick a longer range."
        )
        page.notice("No application requests in this range.", html_sentence(advice))
        return
    names = [f"{flow['service']} {flow['route']}".strip() for flow in flows]
    index = names.index(state.get("flow")) if state.get("flow") in names else 0
    flow = flows[index]
    page.finding(flow["sentence"], VERMILION if flow["over_budget"] or flow["failed"] else GREY)
    left, right = st.columns(2, gap="medium")
    with left:
        drawing.draw(_phase_bars(flow["phases"]), "flow", height=66 + 44 * len(flow["phases"]))
    with right:
        rows = [{"Phase": name, **_against_budget(phase)} for name, phase in flow["phases"].items()]
        tables.table(rows, "phases", about={"Route": names[index]})
        st.caption(f"Slowest trace: {as_text(flow['slowest_trace'])}")
    page.section("Routes", "the worst first; pick one to see its phases")
    rows = [_route_row(name, each) for name, each in zip(names, flows, strict=True)]
    tables.table(rows, "routes", text_columns=2, marked=index)
    notes = [tables.ROUGH]
    if flow["sampled"]:
        notes.append("Counts and percentiles are of all flows. The bars are from an even sample of this route's.")
    st.caption(" ".join(notes))


def _against_budget(each: Budgeted) -> dict[str, Value]:
    p50, p99 = (tables.percentile_cell(each["latency_ms"], level) for level in ("p50", "p99"))
    return {"P50 ms": p50, "P99 ms": p99, "Budget ms": each["budget_ms"], "Over it": each["over_budget"]}


def _route_row(name: str, flow: Route) -> dict[str, Value]:
    counts = {"Requests": flow["count"], "Failed": flow["failed"]}
    route = Cell(name, state.href_here({"flow": name}))
    return {"Route": route, "Mostly": flow["spent_by"], **counts, **_against_budget(flow)}


def _phase_bars(phases: dict[str, Phase]) -> Any:
    names = list(map(as_html, phases))
    usual_ms, tail_ms = ([phase[mean] for phase in phases.values()] for mean in ("usual_ms", "tail_mean_ms"))
    bars = [
        drawing.time_bars(names, usual_ms, name="Usual", marker_color=GREY, hoverinfo="skip"),
        drawing.time_bars(names, tail_ms, name="Slowest 1%", marker_color=BLUE, hoverinfo="skip"),
    ]
    budgets_ms = [phase["budget_ms"] for phase in phases.values()]
    tick = {"symbol": "line-ns", "size": 26, "line": {"width": 3, "color": VERMILION}}
    if any(budgets_ms):
        bars.append(go.Scatter(y=names, x=budgets_ms, name="Budget", mode="markers", marker=tick))
    return go.Figure(bars, {"xaxis": {"title": "ms", "rangemode": "tozero"}, "yaxis_autorange": "reversed"})


page.show("Flow", draw, filters=["route"])
