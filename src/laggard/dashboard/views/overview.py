"""How bad is the tail, why, and what fixes it?"""

import streamlit as st

from laggard.dashboard import colours, drawing, page, sides, state, tables, timeline_charts
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, figure_text, html_sentence, link
from laggard.records.answers.blame import CulpritKind, NamedCulprit
from laggard.records.answers.engines import Change, LoadPoint
from laggard.records.answers.figures import Figure, Figures, is_rough
from laggard.records.answers.report import LatencyByShape, Overview, Tail, TailCause, headline_lines, with_basis
from laggard.records.answers.timelines import TailTimeline, Timeline
from laggard.records.colours import GREEN, GREY, VERMILION
from laggard.records.latency import TITLES
from laggard.records.verdicts import DIVIDED, NEARLY_ALL_JUDGED, OWN, OWN_WORK
from laggard.runtime.units import duration, several

TILES: dict[Figure, str] = {"p50": "P50", "p99": "P99", "p99.9": "P99.9", "p99_over_p50": "P99/P50"}
SAME_WITHIN = 0.05
MAX_CULPRITS = 5
_LABELS: dict[CulpritKind, str] = {
    "requests": "request {}",
    "tenants": "tenant {}",
    "ranks": "{}",  # Its name is already "rank 1".
    "gpus": "GPU {}",
    "processes": "process {}",
    "replicas": "replica {}",
}


def draw() -> None:
    report: Overview = page.ask("overview")
    if not any(report[outcome] for outcome in ("requests", "failed", "cancelled", "running")):
        page.no_requests()
        return
    with st.container():  # So that a warning which comes or goes does not have the charts drawn anew.
        _opening(report)
    if not (measured := {metric: TITLES[metric] for metric in DIVIDED if metric in report["latency_ms"]}):
        return
    usual = report["headline"]["metric"] if report["headline"]["metric"] in measured else None
    left, right = st.columns((9, 5), gap="medium")
    with left:
        metric = page.choose("Latency", "metric", measured, usual, buttons=True)
        previous: LatencyByShape = page.ask("previous", metric=metric)
        _tiles(report["latency_ms"][metric], previous["latency_ms"].get(metric))
    with right:
        _blame(report, metric)
    with left:
        _over_time(report, metric)
    _more(report)


def _opening(report: Overview) -> None:
    """What is missed, why and who, and what to set, with the way to the evidence."""
    headline, lines = report["headline"], headline_lines(report["headline"])
    lines += [("Also", text) for text in headline["also"]]
    if warning := headline["warning"]:
        page.banner(f"<b>{html_sentence(warning)}</b>")
    links = [link("The slowest requests", state.href("slow", {"metric": headline["metric"]}))]
    if cause := headline["cause"]:
        links = [colours.swatch(cause) + link(f"Requests hit by {cause}", _cause_href(cause, headline["metric"]))]
        links += [link(f"Culprit: {each['name']}", _culprit_href(each, cause)) for each in headline["culprits"]]
    if report["stragglers"]:
        links.append(link("The slow ranks", state.href("ranks")))
    if report["failed"]:
        links.append(link(f"{report['failed']:,} failed", state.href("slow", {"outcome": "failed"})))
    if firing := sum(each["resolved_ns"] is None for each in report["alerts"]):
        links.append(link(f"{several(firing, 'alert')} firing", state.href("objectives")))
    if report["changes"]:
        links.append(link("Did the last change help?", state.href("compare", {"by": sides.BY_CHANGE})))
    colour = {"missed": VERMILION, "met": GREEN, None: GREY}[headline["state"]]
    told = "".join(f"<dt>{as_html(title)}</dt><dd>{html_sentence(text)}</dd>" for title, text in lines)
    evidence = "".join(f"<span>{each}</span>" for each in links)
    st.html(
        f'<div class="verdict" style="border-color:{colour}"><dl class="opening">{told}</dl>'
        f'<p class="evidence">{evidence}</p></div>'
    )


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
    if culprits := _culprit_rows(report["causes"], tail, metric):
        page.section("Culprits", "and the least they cost that 1%")
        tables.table(culprits, "culprits", about=latency)


def _cause_href(cause: str, metric: str | None = None) -> str:
    return state.href("slow", {"cause": cause, "metric": metric})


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


def _culprit_rows(causes: list[TailCause], tail: Tail, metric: str) -> list[dict[str, Value]]:
    """In plain overload, whoever stood ahead in the queue is not to blame."""
    overload = {cause["cause"] for cause in causes if metric in cause["overload_in"]}
    by_kind = tail["culprits_by_latency"].get(metric, {})
    found = [(kind, each) for kind, named in by_kind.items() for each in named if each["cause"] not in overload]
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
        "Culprit": Cell("; ".join(each["label"] for each in culprits), href, wraps=True) if culprits else None,
        "Advice": Cell(cause["advice"], prose=True),
    }


def _over_time(report: Overview, metric: str) -> None:
    timeline: TailTimeline = page.ask("tail_timeline", metric=metric)
    if load := report["load"]:
        st.html(f'<p class="aside"><b>Load:</b> {as_html(load["sentence"])}</p>')
    if timeline["points"]:
        loads: Timeline[LoadPoint] = page.ask("load", bucket_s=timeline["bucket_s"])
        timeline_charts.draw(timeline, loads, report["changes"])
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


def _change_row(change: Change) -> dict[str, Value]:
    when = tables.moment_cell(change["t_ns"], state.zone())
    return {"When": when, "Change": Cell(change["sentence"], prose=True)}


def _more(report: Overview) -> None:
    if report["changes"]:
        page.section("Changes", "the latest first")
        tables.table(list(map(_change_row, reversed(report["changes"]))), "changes", text_columns=2, height=170)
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


page.show("Overview", draw)
