"""Which rank or GPU holds the others up, and what was it doing then?"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import drawing, page, state, tables
from laggard.dashboard.drawing import Plotly
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, html_sentence
from laggard.records.answers.report import Straggler
from laggard.records.answers.timelines import Band, DeviceAtWorst, Fleet, NoFleet, Values
from laggard.records.colours import BLUE, GREEN, GREY, ORANGE, PINK, SKY, VERMILION
from laggard.records.selection import LABEL_PREFIX
from laggard.records.summary import UNDER_CUDA, TimeRange
from laggard.records.verdicts import culprit_name

Column = Literal[
    "lag_percent", "clock_below_percent", "step_ms", "sm_clock_mhz", "temperature_c", "power_w", "memory_gib"
]
COLUMNS: dict[Column, str] = {
    "lag_percent": "Lag %",
    "clock_below_percent": "Clock below peers %",
    "step_ms": "Step ms",
    "sm_clock_mhz": "Clock MHz",
    "temperature_c": "Temperature °C",
    "power_w": "Power W",
    "memory_gib": "Memory GiB",
}
NOTHING = (
    "Start the engine with `laggard run -- vllm serve MODEL` and send it traffic, or pick a longer range. "
    "On a machine with a GPU, `laggard doctor` says why it gives no readings."
)
MAPS = {
    "lag_percent": "Lag behind its peers, % of the step",
    "clock_below_percent": "Clock below its peers', % (a sign of lag, not a measure of it)",
}
PANELS = {
    "step_ms": "Mean step time, ms",
    "sm_clock_mhz": "Lowest SM clock while busy, MHz",
    "temperature_c": "Temperature, °C",
    "power_w": "Power, W",
    "memory_gib": "GPU memory, GiB",
    "waiting": "Requests waiting",
    "kv_percent": "KV cache used, %",
}
FULL_COLOUR_PERCENT = 50  # Fixed, so that ordinary skew stays pale.
AT_FULL_LOAD = "sw_power_cap"  # A sound GPU has this reason too, so it shades no panel.
ROW_PX, PANEL_PX, TITLE_PX, AXIS_PX = 17, 62, 28, 44
_LINE_COLOURS = (VERMILION, BLUE, GREEN, PINK, ORANGE, SKY)  # The worst line comes first, and gets the colour of lag.
_TITLE = {"xref": "paper", "yref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False}
_SPIKE = {"showspikes": True, "spikemode": "across", "spikethickness": 1, "spikecolor": GREY}
_HEAT = [[0, "rgba(128,128,128,0.14)"], [0.1, "rgba(180,150,110,0.25)"], [0.5, "rgba(230,130,30,0.8)"], [1, VERMILION]]


def draw() -> None:
    fleet: Fleet | NoFleet = page.ask("fleet", lines=state.get("lines"))
    if "panels" not in fleet or not (fleet["devices"] or fleet["panels"]):
        advice = "Clear the filters, or pick a longer range." if state.selection().pairs() else NOTHING
        page.notice("No ranks' steps or GPU readings in this range.", html_sentence(advice))
        return
    _stragglers(fleet)
    if fleet["panels"] or fleet["maps"]:
        page.section("Over time", _how_drawn(fleet))
        figure, height = over_time(fleet)
        span = TimeRange(fleet["start_ns"], fleet["start_ns"] + round(fleet["bucket_s"] * 1e9) * fleet["buckets"])
        drawing.draw_over_time(drawing.mark_changes(figure, page.ask_changes(), span), "fleet", height, span)
    _devices(fleet)
    page.lines(_not_visible(fleet["devices"]), "Not visible")


def _stragglers(fleet: Fleet) -> None:
    filters = [key.removeprefix(LABEL_PREFIX) for key in state.selection().pairs()]
    whose = f" of this {' and '.join(filters)}" if filters else ""
    if stragglers := fleet["stragglers"]:
        estimate = " Estimated from a sample." if stragglers[0]["estimated"] else ""
        note = f"By the time that all requests{whose} lost to each, not only the slowest.{estimate}"
        page.section("Stragglers", note)
        tables.table(list(map(_straggler_row, stragglers)), "stragglers", text_columns=5, height=150)
    elif any(device["rank"] is not None for device in fleet["devices"]):
        limit = "" if any(each["lag_basis"] for each in fleet["devices"]) else " Lag itself is not measured here."
        if set(filters) - {"model", "replica"}:
            limit += " Other requests share the ranks below, and may have been slowed."
        said = f"No request{whose} has a verdict that blames a rank or a GPU in this range."
        st.html(f"<p><b>{as_html(said)}</b>{as_html(limit)}</p>")


def _straggler_row(each: Straggler) -> dict[str, Value]:
    cause = each["why"] if each["why"] and each["basis"] == "inferred" else "rank_straggler"
    name = culprit_name({"rank": each["rank"]})
    return {
        "Straggler": Cell(name, cause=cause),
        "Replica": each["replica"] and Cell(each["replica"], state.href_here({"replica": each["replica"]})),
        "GPU": each["gpu"],
        "Evidence": each["basis"] + (f"; behind it {each['why']}" if each["why"] else ""),
        "Requests": Cell("those it slowed", state.href("slow", {"culprit": name, "replica": each["replica"]})),
        "Lost": tables.duration_cell(each["lost_ms"]),
    }


def _how_drawn(fleet: Fleet) -> str:
    notes = [f"Each point covers {fleet['bucket_s']:,.0f} s."]
    if fleet["maps"]:
        notes.append(f"Worst rows first. Grey is no lag, and full colour is {FULL_COLOUR_PERCENT}% or more.")
    if fleet["throttled"].keys() - {AT_FULL_LOAD}:
        notes.append("Panels are shaded while a GPU was throttled by more than its power cap.")
    if fleet["share_of_steps"] < 1:
        notes.append(f"{100 * fleet['share_of_steps']:.2g}% of the steps were read.")
    if fleet["cut_short"]:
        notes.append("The range has too many readings, so this is its end: pick an earlier range for more.")
    if unread := fleet["unread_gpus"]:
        notes.append(
            f"Only the worst replicas' GPUs were read: pick a replica or a shorter range for the other {unread:,}."
        )
    return " ".join([*notes, "Drag to pick a range."])


def _devices(fleet: Fleet) -> None:
    devices, chosen = fleet["devices"], state.get("lines").splitlines()
    if not devices:
        return
    first = f"The worst {len(devices):,} of {fleet['device_count']:,}. " if len(devices) < fleet["device_count"] else ""
    page.section(
        "Worst readings of each rank and GPU", f"{first}Click a name to draw its lines, and again to remove them."
    )
    columns = {name: title for name, title in COLUMNS.items() if any(each[name] is not None for each in devices)}
    has_gpus = any(device["gpu"] for device in devices)

    def row(device: DeviceAtWorst) -> dict[str, Value]:
        name, reasons = device["name"], device["throttle_reasons"]
        lines = [each for each in chosen if each != name] if name in chosen else [*chosen[-5:], name]
        trouble = ", ".join(device["events"] + (reasons or [])) or ("not measured" if reasons is None else "none")
        trouble = "not read" if device["unread"] and not device["events"] else trouble
        gpu = {"GPU": " ".join(filter(None, [(device["gpu"] or "")[:12], device["gpu_name"]])), "Trouble": trouble}
        return {
            "Name": Cell(f"✓ {name}" if name in chosen else name, state.href_here({"lines": "\n".join(lines)})),
            **(gpu if has_gpus else {}),
            **{title: device[figure] for figure, title in columns.items()},
        }

    tables.table(list(map(row, devices)), "ranks-and-gpus", text_columns=3 if has_gpus else 1, height=300)


def _not_visible(devices: list[DeviceAtWorst]) -> list[str]:
    ranks, lines = [device for device in devices if device["rank"] is not None], []
    with_peers = [device for device in ranks if device["has_peers"]]
    if not ranks:
        lines.append("No rank's steps were recorded, so lag is not measured. `laggard run` records them.")
    elif not with_peers:
        lines.append("No rank has a peer that does the same work, so none can lag behind another.")
    if blind := [each for each in with_peers if not each["lag_basis"]]:
        why = UNDER_CUDA if any(each["gpu"] for each in blind) else "Their time in collectives was not recorded."
        lines.append(f"Lag is not measured for {len(blind):,} of {len(ranks):,} ranks. {why}")
    if sampled := sum(each["lag_basis"] == "sampled" for each in ranks):
        lines.append(f"For {sampled:,} ranks, lag is inferred from one collective a step, so it may be far more.")
    if not any(device[figure] is not None for device in devices for figure in ("sm_clock_mhz", "temperature_c")):
        lines.append("No GPU's clock or temperature was read. On a machine with a GPU, `laggard doctor` says why.")
    return lines


class _Panel(NamedTuple):
    title: str
    height: int
    axis: Plotly
    traces: list[Plotly]
    shapes: Sequence[Plotly] = ()


def over_time(fleet: Fleet) -> tuple[Any, int]:
    """Heat maps of lag above panels of readings, and the figure's height."""
    bucket_ns = round(fleet["bucket_s"] * 1e9)
    edges = drawing.moments(fleet["start_ns"] + n * bucket_ns for n in range(fleet["buckets"] + 1))
    panels = []
    for found in fleet["maps"]:
        rows = [(_short(row["name"]), row["cells"]) for row in found["rows"]]
        if rest := found["rest"]:
            rows.append((f"<i>worst of {rest['count']:,} others</i>", rest["cells"]))
        title = MAPS[found["figure"]]
        panels.append(_heat_map(title, rows, "%{z:.0f}%", x=edges, zmax=FULL_COLOUR_PERCENT, colorscale=_HEAT))
    if throttled := fleet["throttled"]:
        rows = [(reason, [count or None for count in counts]) for reason, counts in throttled.items()]
        panels.append(_heat_map("Throttle reasons", rows, "%{z} GPUs", x=edges, colorscale=[[0, GREY], [1, GREY]]))
    names = dict.fromkeys(name for panel in fleet["panels"].values() for name in panel["lines"])
    looks, shades = dict(zip(names, _LINE_COLOURS, strict=False)), _shades(throttled, edges)
    for figure, panel in fleet["panels"].items():
        traces = _band(panel["band"])
        traces += [_line(name, values, looks[name]) for name, values in reversed(panel["lines"].items())]
        axis = {"nticks": 4, "rangemode": "normal" if figure in ("sm_clock_mhz", "temperature_c") else "tozero"}
        panels.append(_Panel(PANELS[figure], PANEL_PX, axis, traces, shades))
    return _stacked(panels, edges)


def _stacked(panels: list[_Panel], edges: list[Any]) -> tuple[Any, int]:
    """From the top down, on one time axis, each with its title above it."""
    middles = [edge + (edges[1] - edges[0]) / 2 for edge in edges[:-1]]
    total = top = sum(panel.height + TITLE_PX for panel in panels)
    traces, shapes, titles, axes = [], [], [], {}
    for n, panel in enumerate(panels, start=1):
        yaxis, top = f"y{n}" if n > 1 else "y", top - TITLE_PX
        traces += [{"x": middles, "yaxis": yaxis, **trace} for trace in panel.traces]
        shapes += [{"yref": f"{yaxis} domain", **shape} for shape in panel.shapes]
        axes[f"yaxis{n}"] = panel.axis | {"domain": [(top - panel.height) / total, top / total]}
        titles.append({"text": f"<b>{panel.title}</b>", "y": top / total, **_TITLE})
        top -= panel.height
    axes["xaxis"] = {"anchor": f"y{len(panels)}", "showgrid": True, **_SPIKE}
    return go.Figure(traces, {"shapes": shapes, "annotations": titles, "bargap": 0} | axes), total + AXIS_PX


def _short(name: str) -> str:
    return as_html(name if len(name) <= 30 else f"{name[:10]}…{name[-19:]}")


def _heat_map(title: str, rows: list[tuple[str, Any]], hover: str, **style: Any) -> _Panel:
    cells = {"type": "heatmap", "y": list(range(len(rows))), "z": [values for _, values in rows], "zmin": 0, "ygap": 2}
    cells |= {"showscale": False, "hoverongaps": False, "hovertemplate": f"%{{y}}: {hover}<br>%{{x}}<extra></extra>"}
    axis = drawing.row_axis([name for name, _ in rows]) | {"ticks": ""}
    return _Panel(title, ROW_PX * len(rows) + 6, axis, [cells | style])


def _line(name: str, values: Values, colour: str) -> Plotly:
    # A value with no neighbour makes no line, so it gets a dot.
    padded = [None, *values, None]
    sizes = [5 if before is None and after is None else 0 for before, after in zip(padded, padded[2:], strict=False)]
    look = {"line": {"color": colour, "width": 1.5}, "marker": {"size": sizes, "opacity": 1, "line": {"width": 0}}}
    return {"type": "scatter", "mode": "lines+markers", "y": values, "name": _short(name), **look}


def _band(band: Band | None) -> list[Plotly]:
    """Bars, since a filled area would bridge the buckets that have no reading."""
    if band is None:
        return []
    if band["count"] == 1:
        return [_line("", band["median"], GREY)]
    spans = [
        None if low is None or high is None else high - low for low, high in zip(band["low"], band["high"], strict=True)
    ]
    look = {"marker": {"color": "rgba(128,128,128,0.25)", "line": {"width": 0}}, "hoverinfo": "skip"}
    return [
        {"type": "bar", "base": band["low"], "y": spans, "name": "all: lowest to highest", **look},
        _line("median", band["median"], GREY),
    ]


def _shades(throttled: dict[str, list[int]], edges: list[Any]) -> list[Plotly]:
    faults = [counts for reason, counts in throttled.items() if reason != AT_FULL_LOAD]
    look = {"type": "rect", "fillcolor": "rgba(213,94,0,0.1)", "line": {"width": 0}, "layer": "below"}
    shapes, first = [], 0
    for held, buckets in groupby(map(any, zip(*faults, strict=True))):
        stop = first + len(list(buckets))
        if held:
            shapes.append({"x0": edges[first], "x1": edges[stop], "y0": 0, "y1": 1, **look})
        first = stop
    return shapes


page.show("Ranks and GPUs", draw)
