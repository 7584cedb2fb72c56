"""Which sizes of request are slow, and in which phase?"""

from html import escape
from typing import cast

import streamlit as st

from laggard.dashboard import drawing, page, state, tables
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import figure_text, link
from laggard.records.answers.figures import LEVEL_NAMES, Figure, Figures, is_rough
from laggard.records.answers.report import LatencyByShape, NamedShape
from laggard.records.latency import METRICS, TITLES
from laggard.records.shapes import bounds_label, shape_label

FIGURES: dict[str, str] = {**{level: level.upper() for level in LEVEL_NAMES}, "p99_over_p50": "P99/P50"}


def draw() -> None:
    left, right = st.columns((1, 2), gap="medium", vertical_alignment="bottom")
    with left:
        metric = page.choose("Latency", "metric", {name: TITLES[name] for name in METRICS}, "e2e")
    with right:
        figure = cast(Figure, page.choose("Figure", "figure", FIGURES, "p99", buttons=True))
    found: LatencyByShape = page.ask("latency", metric=metric)
    if not found["requests"]:
        page.no_requests()
        return
    if not (shapes := found["shapes"]):
        st.info(f"{TITLES[metric]} was not measured in this range. Pick another latency, or see Health for why.")
        return
    worst, finding = _worst(found, metric, figure)
    picked = next((shape for shape in shapes if shape["shape"] == state.get("cell")), worst)
    page.finding(finding)
    left, right = st.columns((3, 2), gap="medium")
    with left:
        st.html(_grid(shapes, metric, figure, picked))
        sketched = " Percentiles are from sketches, within 1%." if found["percentiles"] == "sketch" else ""
        shading = "Such a cell is shaded by its highest percentile that is not rough, and is grey if it has none."
        st.caption(f"Pick a cell to see its phases. {tables.ROUGH} {shading}{sketched}")
    with right:
        cell = _phases(picked)
    page.section(f"Each latency of {_name(picked)}")
    titles = TITLES | {"collective": "Collectives, within prefill and decode"}
    rows = [{"Latency": titles[name], **_columns(each)} for name, each in cell["latency_ms"].items()]
    tables.table(rows, "cell", about={"Shape": _name(picked)})
    page.section(f"{TITLES[metric]} of each shape", "prompt × output tokens")
    rows = [{"Shape": shape_label(shape), **_columns(shape["latency_ms"][metric])} for shape in shapes]
    tables.table(rows, "shapes", about={"Latency": TITLES[metric]})


def _at_least(figures: Figures, figure: Figure) -> float | None:
    """What a figure surely reaches. P99 may be rough, and yet it is no less than a lower percentile that is not."""
    levels = LEVEL_NAMES[: LEVEL_NAMES.index("p99" if figure == "p99_over_p50" else figure) + 1]
    ms = max((figures[level] for level in levels if not is_rough(figures, level)), default=None)
    if figure != "p99_over_p50" or ms is None:
        return ms
    return ms / figures["p50"] if figures["p50"] else None


def _worst(found: LatencyByShape, metric: str, figure: Figure) -> tuple[NamedShape, str]:
    """The one that is surely highest, and the sentence that says so."""

    def value(shape: NamedShape) -> float:
        return shape["latency_ms"][metric][figure] or 0

    worst = max(found["shapes"], key=lambda shape: (_at_least(shape["latency_ms"][metric], figure) or 0, value(shape)))
    its, overall = (_shown(latency[metric], figure) for latency in (worst["latency_ms"], found["latency_ms"]))
    title = f"The highest {FIGURES[figure]}"
    said = f"is that of {_name(worst)}: {its}, against {overall} over all requests."
    if value(highest := max(found["shapes"], key=value)) > value(worst):
        higher = f"That of {_name(highest)} is {_shown(highest['latency_ms'][metric], figure)}, on too few to tell."
        return worst, f"{title} that enough requests bear out {said} {higher}"
    return worst, f"{title} {said}"


def _name(shape: NamedShape) -> str:
    if "request_bytes" in shape:
        return f"payloads of {shape_label(shape)}"
    return f"{bounds_label(shape['prompt_tokens'])} prompt × {bounds_label(shape['output_tokens'])} output tokens"


def _shown(figures: Figures, figure: Figure) -> str:
    text = figure_text(figure, figures[figure])
    return f"{text}*" if figures[figure] is not None and is_rough(figures, figure) else text


def _columns(figures: Figures) -> dict[str, Value]:
    cells = {f"{level.upper()} ms": tables.percentile_cell(figures, level) for level in LEVEL_NAMES}
    ratio = figures["p99_over_p50"]
    return {"Count": figures["count"], **cells, "P99/P50": ratio and Cell(f"{ratio:.1f}×", fields={"": ratio})}


def _grid(shapes: list[NamedShape], metric: str, figure: Figure, picked: NamedShape) -> str:
    """A heat map whose cells are links. Shapes by payload get a map of their own."""
    most = max(_at_least(shape["latency_ms"][metric], figure) or 0 for shape in shapes)

    def cell(shape: NamedShape | None) -> str:
        if shape is None:
            return "<td></td>"
        figures = shape["latency_ms"][metric]
        least = _at_least(figures, figure)
        style = "" if least is None else f' style="background:rgba(213,94,0,{0.08 + 0.62 * least / (most or 1):.2f})"'
        href = escape(state.href_here({"cell": shape["shape"]}))
        return (
            f'<td><a href="{href}"{style}{" aria-current=true" if shape is picked else ""}>'
            f"<b>{_shown(figures, figure)}</b><small>n = {figures['count']:,}</small></a></td>"
        )

    def table(corner: str, rows: dict[str, list[NamedShape | None]], columns: list[str], title: str) -> str:
        body = "".join(f"<tr><th>{name}</th>{''.join(map(cell, row))}</tr>" for name, row in rows.items())
        foot = f"<tr><th></th>{''.join(f'<th>{name}</th>' for name in columns)}</tr>"
        axis = f'<tr><th></th><th colspan="{len(columns)}">{title}</th></tr>'
        return f'<table class="map"><tr><th>{corner}</th></tr>{body}{foot}{axis}</table>' if columns else ""

    by_payload: list[NamedShape | None] = [shape for shape in shapes if "request_bytes" in shape]
    with_tokens = [shape for shape in shapes if "request_bytes" not in shape]
    by_tokens = {(bounds_label(one["prompt_tokens"]), bounds_label(one["output_tokens"])): one for one in with_tokens}
    prompts = list(dict.fromkeys(prompt for prompt, _ in by_tokens))
    longest_first = sorted(by_tokens, key=lambda key: _least_output(by_tokens[key]), reverse=True)
    rows = {output: [by_tokens.get((prompt, output)) for prompt in prompts] for _, output in longest_first}
    payloads = [shape_label(shape) for shape in by_payload if shape]
    return table("Output tokens", rows, prompts, "Prompt tokens") + table("", {"": by_payload}, payloads, "Payload")


def _least_output(shape: NamedShape) -> int:
    return (shape["output_tokens"][0] or 0) if shape["output_tokens"] else -1


def _phases(shape: NamedShape) -> LatencyByShape:
    cell: LatencyByShape = page.ask("latency", shape=shape["shape"])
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
