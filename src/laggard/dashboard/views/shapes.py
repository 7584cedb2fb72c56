"""Which sizes of request are slow, and in which phase?"""

from html import escape

import streamlit as st

from laggard.dashboard import page, state, tables
from laggard.dashboard.charts import drawing
from laggard.dashboard.text import link
from laggard.records import Json
from laggard.records.latency import METRICS, TITLES
from laggard.records.shapes import bounds_label, shape_label
from laggard.records.summary import LEVELS
from laggard.runtime.units import duration

RATIO = "p99_over_p50"
FIGURES = {**{level: level.upper() for level in LEVELS}, RATIO: "P99/P50"}


def draw() -> None:
    left, right = st.columns((1, 2), gap="medium", vertical_alignment="bottom")
    with left:
        metric = page.choose("Latency", "metric", {name: TITLES[name] for name in METRICS}, "e2e")
    with right:
        figure = page.choose("Figure", "figure", FIGURES, "p99", buttons=True)
    found = page.ask("latency", metric=metric)
    if not found["requests"]:
        page.no_requests()
        return
    shapes = [shape | {"figures": shape["latency_ms"][metric]} for shape in found["shapes"]]
    if not shapes:
        st.info(f"{TITLES[metric]} was not measured in this range. Pick another latency, or see Health for why.")
        return
    worst = max(shapes, key=lambda shape: (not _is_thin(shape, figure), shape["figures"][figure] or 0))
    picked = next((shape for shape in shapes if shape["shape"] == state.get("cell")), worst)
    passed_over = any((shape["figures"][figure] or 0) > (worst["figures"][figure] or 0) for shape in shapes)
    st.html(
        f'<div class="verdict"><h2>The highest {FIGURES[figure]} is that of {_name(worst)}: {_shown(worst, figure)}, '
        f"against {_shown({'figures': found['latency_ms'][metric]}, figure)} over all requests."
        f"{' Some grey cells are higher, on too few requests to tell.' * passed_over}</h2></div>"
    )
    left, right = st.columns((3, 2), gap="medium")
    with left:
        st.html(_grid(shapes, figure, picked))
        sketched = " Percentiles are from sketches, within 1%." * (found["percentiles"] == "sketch")
        st.caption(f"Pick a cell to see its phases. {tables.ROUGH} Such cells are grey.{sketched}")
    with right:
        cell = _phases(picked)
    page.section(f"Each latency of {_name(picked)}")
    titles = TITLES | {"collective": "Collectives, within prefill and decode"}
    rows = [{"Latency": titles[name], **tables.percentile_cells(each)} for name, each in cell["latency_ms"].items()]
    tables.table(rows, "cell")
    page.section(f"{TITLES[metric]} of each shape", "prompt × output tokens")
    tables.table([{"Shape": shape_label(s), **tables.percentile_cells(s["figures"])} for s in shapes], "shapes")


def _name(shape: Json) -> str:
    if "request_bytes" in shape:
        return f"payloads of {shape_label(shape)}"
    return f"{bounds_label(shape['prompt_tokens'])} prompt × {bounds_label(shape['output_tokens'])} output tokens"


def _is_thin(shape: Json, figure: str) -> bool:
    return ("p99" if figure == RATIO else figure) in shape["figures"]["too_few"]


def _shown(shape: Json, figure: str) -> str:
    if (value := shape["figures"][figure]) is None:
        return "–"
    return (f"{value:.1f}×" if figure == RATIO else duration(value)) + "*" * _is_thin(shape, figure)


def _grid(shapes: list[Json], figure: str, picked: Json) -> str:
    """A heat map whose cells are links. Shapes by payload get a map of their own."""
    most = max((shape["figures"][figure] or 0 for shape in shapes if not _is_thin(shape, figure)), default=0)

    def cell(shape: Json | None) -> str:
        if shape is None:
            return "<td></td>"
        heat = 0.08 + 0.62 * (shape["figures"][figure] or 0) / (most or 1)
        style = "" if _is_thin(shape, figure) else f' style="background:rgba(213,94,0,{heat:.2f})"'
        href = escape(state.href_here({"cell": shape["shape"]}))
        return (
            f'<td><a href="{href}"{style}{" aria-current=true" * (shape is picked)}>'
            f"<b>{_shown(shape, figure)}</b><small>n = {shape['figures']['count']:,}</small></a></td>"
        )

    def table(corner: str, rows: dict[str, list[Json | None]], columns: list[str], title: str) -> str:
        body = "".join(f"<tr><th>{name}</th>{''.join(map(cell, row))}</tr>" for name, row in rows.items())
        foot = f"<tr><th></th>{''.join(f'<th>{name}</th>' for name in columns)}</tr>"
        axis = f'<tr><th></th><th colspan="{len(columns)}">{title}</th></tr>'
        return f'<table class="map"><tr><th>{corner}</th></tr>{body}{foot}{axis}</table>' * bool(columns)

    by_payload: list[Json | None] = [shape for shape in shapes if "request_bytes" in shape]
    by_tokens = {
        (bounds_label(shape["prompt_tokens"]), bounds_label(shape["output_tokens"])): shape
        for shape in shapes
        if "request_bytes" not in shape
    }
    prompts = list(dict.fromkeys(prompt for prompt, _ in by_tokens))
    longest_first = sorted(by_tokens, key=lambda key: (by_tokens[key]["output_tokens"] or [-1])[0], reverse=True)
    rows = {output: [by_tokens.get((prompt, output)) for prompt in prompts] for _, output in longest_first}
    payloads = [shape_label(shape) for shape in by_payload if shape]
    return table("Output tokens", rows, prompts, "Prompt tokens") + table("", {"": by_payload}, payloads, "Payload")


def _phases(shape: Json) -> Json:
    cell = page.ask("latency", shape=shape["shape"])
    page.section("Phases", _name(shape))
    if cell["tail_mean_ms"]:
        drawing.draw(drawing.phase_bars({"All": cell["mean_ms"], "Slowest 1%": cell["tail_mean_ms"]}), "phases", 220)
    elif bars := drawing.phase_percentiles(cell["latency_ms"]):
        drawing.draw(bars, "phases", 260)
    else:
        st.caption("Not measured. Start the engine with `laggard run`, or send its spans.")
    only = {"shape": shape["shape"]}
    links = link("Why its tail is slow", state.href("", only)), link("Its slowest requests", state.href("slow", only))
    st.html(f'<p class="evidence">{"".join(links)}</p>')
    return cell


page.show("Shapes", draw)
