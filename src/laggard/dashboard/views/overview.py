"""How bad is the tail, why, and what fixes it?"""

import math
from collections import Counter
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import colours, drawing, page, state, tables
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, figure_text, html_sentence, link
from laggard.records.answers.figures import Figure, Figures, Level, is_rough
from laggard.records.answers.report import (
    CulpritKind,
    LatencyByShape,
    NamedCulprit,
    Overview,
    Tail,
    TailCause,
    with_basis,
)
from laggard.records.answers.timelines import LatencyPoint, SlowestPoint, TailTimeline
from laggard.records.colours import GREY
from laggard.records.latency import TITLES
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED, NEARLY_ALL_JUDGED, NO_VERDICT, OWN, OWN_WORK
from laggard.runtime.units import duration

TILES: dict[Figure, str] = {"p50": "P50", "p99": "P99", "p99.9": "P99.9", "p99_over_p50": "P99/P50"}
SAME_WITHIN = 0.05
MAX_CULPRITS = 5
VISIBLE_SHARE = 0.005  # Of the tallest bar: less than a pixel.
_LABELS: dict[CulpritKind, str] = {
    "requests": "request {}",
    "tenants": "tenant {}",
    "ranks": "{}",  # Its name is already "rank 1".
    "gpus": "GPU {}",
    "processes": "process {}",
    "replicas": "replica {}",
}
_LINE_COLOUR = "#8A63E8"  # No cause has it.
_LINES: dict[Level, tuple[float, str]] = {"p99": (2.2, "solid"), "p90": (1.2, "dash"), "p50": (1.2, "dot")}
_DENSITY = [[0, "rgba(31,127,194,0.14)"], [1, "rgba(31,127,194,0.85)"]]
_OUTLINE = {"color": "rgba(0,0,0,0)", "line": {"color": GREY, "width": 1.5}}
_MARGIN = {"l": 52, "r": 4, "autoexpand": False, "b": 6}  # The same for each chart, so that their times line up.


def draw() -> None:
    report: Overview = page.ask("overview")
    if not any(report[outcome] for outcome in ("requests", "failed", "cancelled", "running")):
        page.no_requests()
        return
    _verdict(report)
    if not (measured := {metric: TITLES[metric] for metric in DIVIDED if metric in report["latency_ms"]}):
        return
    left, right = st.columns((9, 5), gap="medium")
    with left:
        metric = page.choose("Latency", "metric", measured, buttons=True)
        previous: LatencyByShape = page.ask("previous", metric=metric)
        _tiles(report["latency_ms"][metric], previous["latency_ms"].get(metric))
    with right:
        _blame(report, metric)
    with left:
        _over_time(report, metric)
    _more(report)


def _verdict(report: Overview) -> None:
    headline = report["headline"]
    links, colour = [link("The slowest requests", state.href("slow"))], GREY
    if cause := next((cause for cause in report["causes"] if cause["cause"] == headline["cause"]), None):
        name, colour = cause["cause"], colours.look(cause["cause"]).colour
        links = [colours.swatch(name) + link(f"Requests hit by {name}", _cause_href(name))]
        links += [link(f"Culprit: {each['name']}", _culprit_href(each, name)) for each in _main_culprits(cause)]
    if report["stragglers"]:
        links.append(link("The slow ranks", state.href("ranks")))
    if report["failed"]:
        links.append(link(f"{report['failed']:,} failed", state.href("slow", {"outcome": "failed"})))
    advice = f"<p><b>Fix:</b> {html_sentence(fix)}</p>" if (fix := headline["fix"]) else ""
    evidence = "".join(f"<span>{each}</span>" for each in links)
    page.finding(headline["finding"], colour, f'{advice}<p class="evidence">{evidence}</p>')


def _tiles(figures: Figures, before: Figures | None) -> None:
    def tile(name: Figure) -> str:
        value, rough = figures[name], " (rough)" if is_rough(figures, name) else ""
        change = "no earlier period" if not before else "too few before"
        if before and (earlier := before[name]) and value is not None and not is_rough(before, name):
            change = f"{_change(value / earlier)} {figure_text(name, earlier)}"
        return f"<div><small>{TILES[name]}{rough}</small><b>{figure_text(name, value)}</b><small>{change}</small></div>"

    about = "Against the period of the same length just before"
    st.html(f'<div class="tiles" title="{about}">{"".join(map(tile, TILES))}</div>')


def _change(ratio: float) -> str:
    if abs(ratio - 1) < SAME_WITHIN:
        return "as before:"
    if ratio < 1:
        return f'<span class="better">▼ {1 - ratio:.0%}</span> from'
    return f'<span class="worse">▲ {f"{ratio:.1f}×" if ratio >= 2 else f"{ratio - 1:.0%}"}</span> from'


def _blame(report: Overview, metric: str) -> None:
    if not (tail := report["tail"]):
        st.caption("No causes: verdicts come a few seconds after a request ends, and are kept for 14 days.")
        return
    if metric not in tail["own_shares"]:
        st.caption("No causes: too few of the slowest requests have a verdict.")
        return
    judged = tail["judged"][metric]
    about = "of the slowest 1%, from a sample" if tail["sampled"] else "of the slowest 1%"
    if judged["share"] < NEARLY_ALL_JUDGED:
        about += f", less the {judged['unjudged']:,} of {judged['requests']:,} that have no verdict"
    page.section("Causes", about)
    latency = {"Latency": TITLES[metric]}
    tables.table(_cause_rows(report["causes"], tail, metric), "causes", height=290, about=latency)
    if culprits := _culprit_rows(tail, metric):
        page.section("Culprits", "and the least they cost that 1%")
        tables.table(culprits, "culprits", about=latency)


def _cause_href(cause: str, metric: str = "e2e") -> str:
    return state.href("slow", {"cause": cause, "metric": None if metric == "e2e" else metric})


def _href(kind: CulpritKind, name: str, cause: str) -> str:
    """A process has no page of its own: its evidence is in the requests that it held up."""
    return {
        "requests": state.href("slow", {"id": name}),
        "tenants": state.href("slow", {"tenant": name}),
        "ranks": state.href("ranks"),
        "gpus": state.href("ranks"),
        "replicas": state.href("slow", {"replica": name}),
    }.get(kind, _cause_href(cause))


def _culprit_href(culprit: NamedCulprit, cause: str) -> str:
    tenant = culprit["tenant"] if culprit["kind"] == "tenants" else None
    return _href(culprit["kind"], tenant or culprit["name"], cause)


def _main_culprits(cause: TailCause) -> list[NamedCulprit]:
    """The cause's own, and those of any other latency whose tail is mostly due to it."""
    culprits = list(cause["culprits"])
    for metric, others in cause["culprits_by_latency"].items():
        if cause["shares"][metric] >= 0.5:
            culprits += others
    return list({each["name"]: each for each in culprits}.values())


def _cause_rows(causes: list[TailCause], tail: Tail, metric: str) -> list[dict[str, Value]]:
    def row(cause: Cell, share: float, without_ms: float | None = None) -> dict[str, Value]:
        without = None if without_ms is None else Cell(f"≈ {duration(without_ms)}", fields={"ms": without_ms})
        return {"Cause": cause, "Share": tables.share_cell(f"{share:.0%}", share), "P99 without": without}

    rows = []
    for each in sorted(causes, key=lambda cause: -cause["shares"][metric]):
        if (share := each["shares"][metric]) >= 0.005:
            name = Cell(with_basis(each["cause"], each["basis"]), _cause_href(each["cause"], metric), each["cause"])
            rows.append(row(name, share, each["p99_without_ms"].get(metric)))
    return [*rows, row(Cell(OWN_WORK, cause=OWN), tail["own_shares"][metric])]


def _culprit_rows(tail: Tail, metric: str) -> list[dict[str, Value]]:
    found = [(kind, each) for kind, named in tail["culprits_by_latency"].get(metric, {}).items() for each in named]
    rows: list[dict[str, Value]] = []
    for kind, culprit in sorted(found, key=lambda pair: -pair[1]["ms"])[:MAX_CULPRITS]:
        name, cause = culprit["name"], culprit["cause"]
        delayed = {"culprit": f"tenant {name}" if kind == "tenants" else name, "metric": metric}
        cost = tables.duration_cell(culprit["ms"], state.href("slow", delayed))
        rows.append({"Culprit": Cell(_LABELS[kind].format(name), _href(kind, name, cause), cause), "Cost": cost})
    return rows


def _advice_row(cause: TailCause) -> dict[str, Value]:
    name, culprits = cause["cause"], cause["culprits"]
    href = _culprit_href(culprits[0], name) if len(culprits) == 1 else _cause_href(name)
    return {
        "Cause": Cell(name, _cause_href(name), name),
        "Culprit": Cell(", ".join(each["name"] for each in culprits), href) if culprits else None,
        "Advice": Cell(cause["advice"], prose=True),
    }


def _over_time(report: Overview, metric: str) -> None:
    timeline: TailTimeline = page.ask("tail_timeline", metric=metric)
    if timeline["points"]:
        _draw_timeline(timeline)
    notes = [f"Drag over the chart to set the range of every page. Each column is {timeline['bucket_s']:,} s."]
    if report["percentiles"] == "sketch":
        notes.append("The figures above are from sketches, within 1%.")
    if (one_in := timeline["sampled_one_in"]) > 1:
        notes.append(f"The chart's causes rest on an even sample of 1 request in {one_in:,}.")
    rough = "p99" in report["latency_ms"][metric]["too_few"]
    if not rough and any("p99" in point["too_few"] for point in timeline["points"]):
        notes.append("In a column with few requests, P99 is close to the slowest one.")
    counts = [f"{report[outcome]:,} {outcome}" for outcome in ("failed", "cancelled", "running") if report[outcome]]
    completed = f"{report['requests']:,} completed"
    st.caption(f"{', '.join([completed, *counts])}. {' '.join(notes)}")
    if rough:
        count = report["latency_ms"][metric]["count"]
        st.caption(f"P99 is rough with only {count:,} measured: it rests on the slowest few. A longer range has more.")


def _more(report: Overview) -> None:
    if report["causes"]:
        page.section("What to do about each cause")
        tables.table(list(map(_advice_row, report["causes"])), "advice", text_columns=3)
    if tail := report["tail"]:
        differences = [each["sentence"] for each in tail["sets_apart"]]
        page.lines(differences, "How the slowest requests differ", "these are correlations, not causes")
    if report["tail_mean_ms"]:
        page.section("Time by phase")
        groups = {"All requests": report["mean_ms"], "At or above P99": report["tail_mean_ms"]}
        drawing.draw(drawing.phase_bars(groups), "phases", height=130)
    st.html(f"<p>{link('What cannot be seen, and how to turn it on', state.href('health'))}</p>")


def _draw_timeline(timeline: TailTimeline) -> None:
    """Latency over time, above what the slowest requests lost their time to."""
    bucket_ns, slowest = timeline["bucket_s"] * 10**9, timeline["slowest"]
    by_time = {point["t_ns"]: point for point in timeline["points"]}
    span = TimeRange(min(by_time), max(by_time) + bucket_ns)
    starts_ns = range(*span, bucket_ns)
    # A bucket without requests stays in, so that silence is not drawn as data.
    points = [by_time.get(t_ns) for t_ns in starts_ns]
    middles = drawing.moments(t_ns + bucket_ns // 2 for t_ns in starts_ns)
    traces = [_density(drawing.moments([*starts_ns, span.end_ns]), points, timeline["edges_ms"])]
    traces += [_line(middles, points, level) for level in _LINES]
    charts = [("tail", "Latency", 150, go.Figure(traces, {"yaxis": _log_axis(timeline["edges_ms"])}))]
    if slowest:
        unit = "s" if timeline["edges_ms"][-1] >= 2000 else "ms"
        layout = {"yaxis": {"ticksuffix": f" {unit}", "nticks": 5}, "barmode": "stack"}
        charts.append(("slowest", "Slowest 1%", 130, go.Figure(_cause_bars(slowest, bucket_ns, unit), layout)))
    for place, (key, title, height, figure) in enumerate(charts, start=1):
        axis_px = 56 if place == len(charts) else 0
        figure.update_layout(margin=_MARGIN | {"b": 6 + axis_px}, hovermode="closest")
        drawing.draw_over_time(figure, key, height + axis_px, span, title, lowest=bool(axis_px))


def _log_axis(edges_ms: list[float]) -> dict[str, Any]:
    low, high = math.log10(edges_ms[0]), math.log10(edges_ms[-1])
    steps = (1,) if high - low > 4 else (1, 3) if high - low > 2 else (1, 2, 5) if high - low > 0.7 else range(1, 10)
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for step in steps]
    ticks = ticks if high - low > 0.3 else [float(f"{ms:.3g}") for ms in (edges_ms[0], edges_ms[-1])]
    labels = [f"{ms / 1000:g} s" if ms >= 1000 else f"{ms:g} ms" for ms in ticks]
    shown = [low - 0.03, high + 0.03]
    return {"type": "log", "range": shown, "tickvals": ticks, "ticktext": labels}


def _density(edges: list[Any], points: list[LatencyPoint | None], edges_ms: list[float]) -> Any:
    """Shaded by the logarithm of the count, or the tail would not show."""
    counts = [[point["counts"][band] if point else 0 for point in points] for band in range(len(edges_ms) - 1)]
    return go.Heatmap(
        x=edges,
        y=edges_ms,
        z=[[round(math.log(count), 2) if count else None for count in band] for band in counts],
        customdata=counts,
        zmin=0,
        zmax=math.log(max(8, *map(max, counts))),
        colorscale=_DENSITY,
        showscale=False,
        hoverongaps=False,
        hovertemplate="%{customdata:,} near %{y:,.3r} ms<extra></extra>",
    )


def _line(middles: list[Any], points: list[LatencyPoint | None], level: Level) -> Any:
    width, dash = _LINES[level]
    return go.Scatter(
        x=middles,
        y=[point[level] if point else None for point in points],
        name=level.upper(),
        mode="lines+markers",
        line={"color": _LINE_COLOUR, "width": width, "dash": dash},
        marker={"size": 3},
        hovertemplate="%{y:,.3r} ms at %{x}",
    )


def _cause_bars(slowest: list[SlowestPoint], bucket_ns: int, unit: str) -> list[Any]:
    """Own work lies at the bottom, and the largest cause on it. One that is never tall enough to see is not named."""
    parts_ms, totals_ms = [], Counter[str]()
    for bucket in slowest:
        unjudged = {NO_VERDICT: bucket["unjudged_ms"]} if bucket["unjudged_ms"] else {}
        parts_ms.append({OWN: bucket["own_ms"], **bucket["cause_ms"], **unjudged})
        totals_ms.update(parts_ms[-1])
    middles = drawing.moments(bucket["t_ns"] + bucket_ns // 2 for bucket in slowest)
    least_ms = VISIBLE_SHARE * max(sum(parts.values()) for parts in parts_ms)
    return [
        go.Bar(
            x=middles,
            y=[parts.get(cause, 0) / (1000 if unit == "s" else 1) for parts in parts_ms],
            width=0.9 * bucket_ns / 1e6,
            name=as_html(colours.cause_label(cause)),
            marker=_OUTLINE if cause == NO_VERDICT else colours.marker(cause),
            showlegend=any(parts.get(cause, 0) >= least_ms for parts in parts_ms),
            hovertemplate=f"%{{y:,.3r}} {unit} at %{{x}}",
        )
        for cause in sorted(totals_ms, key=lambda cause: (cause != OWN, -totals_ms[cause]))
    ]


page.show("Overview", draw)
