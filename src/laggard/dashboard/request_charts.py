"""One request's waterfall, gaps and batch. Their x axes line up: time since it began.

Each row's label stands above its bars, so that the chart has the whole width of a phone.
"""

from collections.abc import Callable
from typing import Any

import plotly.graph_objects as go

from laggard.dashboard import colours
from laggard.dashboard.text import as_html
from laggard.records.answers.request import (
    BatchMember,
    GapsBySize,
    GapsInTime,
    RequestInContext,
    Stretch,
    TracedRequest,
)
from laggard.records.colours import GREY, PHASE_COLOURS
from laggard.records.verdicts import OWN
from laggard.runtime.units import duration

ROW_PX, MEMBER_PX, GAPS_PX, FRAME_PX = 34, 28, 96, 48
BAR_SHARE = 0.5  # Of a row's height. Its label has the rest.
MARGIN = {"l": 8, "r": 8, "autoexpand": False, "b": 44}
MIN_SHARE = 0.01  # Of the latency or of a stretch, for a cause to get a row.
STRETCHES = {"ttft": "up to its first token", "max_gap": "its longest gap", "rest": "the rest", "e2e": "the whole"}
KINDS = {  # What a member of a batch did: its title, colour and thickness.
    "waiting": ("waiting", PHASE_COLOURS["queue"], 0.18),
    "first_token": ("waiting or prefill", PHASE_COLOURS["queue"], 0.7),
    "decode": ("decode", PHASE_COLOURS["decode"], 0.45),
    "prefill": ("prefill", PHASE_COLOURS["prefill"], 0.8),
    "unmeasured": ("in flight", GREY, 0.45),
}
_INSIDE = {"ticklabelposition": "inside top", "ticklabeloverflow": "allow"}
_CULPRIT_WASH, _OWN_WASH = "rgba(213,94,0,0.16)", "rgba(128,128,128,0.16)"


def waterfall(request: RequestInContext) -> tuple[Any, int]:
    """With its height. A typical request's phases, its own and its legs', a row for each cause, and its gaps."""
    gaps, typical = request["gaps"], request["typical"]
    timed, causes = gaps if gaps and gaps["source"] != "sketch" else None, _totals(request)
    traces = {f"Typical · {duration(_length_ms(typical))}": typical["spans"]} if typical else {}
    traces[f"<b>This request</b> · {duration(_length_ms(request))}"] = request["spans"]
    for leg in request["legs"]:
        where, ms = f" on {as_html(leg['replica'])}" if leg["replica"] else "", sum(it["ms"] for it in leg["spans"])
        traces[f"Its {leg['leg']} leg{where} · {duration(ms)}"] = leg["spans"]
    figure, height = go.Figure(), ROW_PX * (len(traces) + len(causes)) + (GAPS_PX if timed else 0)
    for phase, colour in (PHASE_COLOURS | {"unmeasured": GREY}).items():
        bars = [
            (row, span["start_ms"], span["ms"], f"{phase} · {duration(span['ms'])}")
            for row, spans in enumerate(traces.values())
            for span in spans
            if span["phase"] == phase and span["ms"]
        ]
        if bars:
            figure.add_trace(_bars(bars, name=phase, marker_color=colour, width=0.9 * BAR_SHARE))
    for row, cause in enumerate(causes, start=len(traces)):
        figure.add_trace(_cause_bars(request["stretches"], cause, row))
    labels = [*traces, *(f"{as_html(colours.cause_label(cause))} · {duration(ms)}" for cause, ms in causes.items())]
    if timed:
        _gaps(figure, timed, typical["gap_ms"] if typical else None, GAPS_PX / height)
    return _framed(figure, labels, 0, longest_ms(request)), height + FRAME_PX


def longest_ms(request: RequestInContext) -> float:
    return max(_length_ms(each) for each in (request, request["typical"]) if each) or 1


def _length_ms(request: TracedRequest) -> float:
    return (request["end_ns"] - request["start_ns"]) / 1e6


def _totals(request: RequestInContext) -> dict[str, float]:
    """Own work first, then the causes that matter, largest first."""
    if not (verdict := request["verdict"]):
        return {}
    shown = {
        cause
        for stretch in request["stretches"]
        for cause, ms in stretch["parts"].items()
        if ms >= MIN_SHARE * verdict["latency_ms"] or (stretch["stretch"] != "rest" and ms >= stretch["ms"] / 2)
    }
    totals = {OWN: verdict["own_ms"] or 0} | {charge["cause"]: charge["ms"] for charge in verdict["causes"]}
    return {cause: ms for cause, ms in totals.items() if cause in shown}


def _cause_bars(stretches: list[Stretch], cause: str, row: int) -> Any:
    """A bar covers its whole stretch and is as thick as its share, since the order within a stretch is not known."""
    bars, thickness = [], []
    for stretch in stretches:
        if (share := stretch["parts"].get(cause, 0) / stretch["ms"]) >= MIN_SHARE:
            note = f"{duration(stretch['parts'][cause])}, {share:.0%} of {STRETCHES[stretch['stretch']]}"
            bars += [(row, start, end - start, note) for start, end in stretch["spans"]]
            thickness += [max(0.9 * share, 0.09) * BAR_SHARE] * len(stretch["spans"])
    return _bars(bars, marker=colours.marker(cause), width=thickness, showlegend=False)


def _gaps(figure: Any, gaps: GapsInTime, typical_ms: float | None, share: float) -> None:
    """In that share of the figure's height, at its foot."""
    dots = {"mode": "markers", "marker": {"color": PHASE_COLOURS["decode"], "size": 5}, "cliponaxis": False}
    notes = {"hovertext": list(map(duration, gaps["gap_ms"])), "hoverinfo": "text", "name": "token gap"}
    figure.add_scatter(x=gaps["at_ms"], y=gaps["gap_ms"], yaxis="y2", **dots, **notes)
    if typical_ms:
        level = {"mode": "lines", "line": {"color": GREY, "dash": "dot", "width": 1.5}, "hoverinfo": "skip"}
        name = f"typical gap, {duration(typical_ms)}"
        figure.add_scatter(x=[0, gaps["at_ms"][-1]], y=[typical_ms] * 2, name=name, yaxis="y2", **level)
    axis = {"domain": [0, 0.82 * share], "rangemode": "tozero", "nticks": 3, "ticksuffix": " ms", **_INSIDE}
    figure.update_layout(xaxis={"anchor": "y2"}, yaxis={"domain": [share, 1]}, yaxis2=axis)


def gap_sizes(gaps: GapsBySize) -> Any:
    """For a request that has only a sketch of its gaps."""
    counts = go.Histogram(x=gaps["gap_ms"], y=gaps["counts"], histfunc="sum", nbinsx=80)
    counts.update(marker_color=PHASE_COLOURS["decode"])
    axes = {"xaxis": {"title": "Gap (ms)", "rangemode": "tozero"}, "yaxis": {"title": "Gaps"}}
    return go.Figure(counts).update_layout(**axes)


def batch(
    members: list[BatchMember], from_ms: float, to_ms: float, href: Callable[[str, int | None], str]
) -> tuple[Any, int]:
    """With its height. The first member is the request itself. A bar leads to the `href` of its member's id and end."""
    figure = go.Figure()
    for kind, (title, colour, thickness) in KINDS.items():
        bars = [
            (row, start, end - start, f"{_about(member)}<br>{title} · {duration(end - start)}")
            for row, member in enumerate(members)
            for start, end, did in member["pieces"] or ()
            if did == kind
        ]
        if bars:
            hrefs = [href(members[row]["id"], members[row]["end_ns"]) for row, *_ in bars]
            look = {"marker_color": colour, "width": thickness * BAR_SHARE}
            figure.add_trace(_bars(bars, name=title, customdata=hrefs, **look))
    across = {"xref": "paper", "x0": 0, "x1": 1, "layer": "below", "line_width": 0}
    shapes = [
        {"type": "rect", "y0": row - 0.75, "y1": row + 0.25, "fillcolor": _CULPRIT_WASH if row else _OWN_WASH, **across}
        for row, member in enumerate(members)
        if member["culprit"] or not row
    ]
    labels = ["<b>This request</b>", *map(_member_label, members[1:])]
    return _framed(figure.update_layout(shapes=shapes), labels, from_ms, to_ms), MEMBER_PX * len(members) + FRAME_PX


def _about(member: BatchMember) -> str:
    return "<br>".join(as_html(line) for line in (member["id"], _whose(member)) if line)


def _whose(member: BatchMember) -> str:
    tenant, tokens = member["tenant"], member["prompt_tokens"]
    facts = [f"tenant {tenant}" if tenant else "", f"{tokens:,} prompt tokens" if tokens else ""]
    return ", ".join(filter(None, facts))


def _member_label(member: BatchMember) -> str:
    name = as_html(member["id"] if len(member["id"]) <= 22 else f"{member['id'][:13]}…{member['id'][-8:]}")
    label = " · ".join(filter(None, (name, as_html(_whose(member)))))
    return f"<b>culprit</b> {label}" if member["culprit"] else label


def _bars(bars: list[tuple[int, float, float, str]], **style: Any) -> Any:
    rows, starts, lengths, notes = ([bar[part] for bar in bars] for part in range(4))
    return go.Bar(y=rows, base=starts, x=lengths, hovertext=notes, hoverinfo="text", orientation="h", **style)


def _framed(figure: Any, labels: list[str], from_ms: float, to_ms: float) -> Any:
    title = {"text": "ms since it began", "standoff": 6, "font": {"size": 12}}
    figure.update_xaxes(range=[from_ms, to_ms], showgrid=True, tickformat=",~r", title=title)
    for row, label in enumerate(labels):
        place = {"xref": "paper", "x": 0, "xanchor": "left", "y": row - 0.48, "borderpad": 0}
        figure.add_annotation(text=label, font_size=12, showarrow=False, **place)
    rows = {"range": [len(labels) - 0.75, -0.75], "showticklabels": False, "zeroline": False, "showgrid": True}
    rows["tickvals"] = [row + 0.26 for row in range(len(labels))]  # A line under each row.
    return figure.update_layout(yaxis=rows, barmode="overlay", margin=MARGIN)
