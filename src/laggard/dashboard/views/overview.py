"""How bad is the tail, why, and what mends it?"""

from typing import cast

import streamlit as st

from laggard.dashboard import colours, page, state, tables
from laggard.dashboard.charts import drawing
from laggard.dashboard.charts.overview import tail_over_time
from laggard.dashboard.tables import Cell, Value, share_cell
from laggard.dashboard.text import as_html, html_sentence, link
from laggard.records.answers.figures import Figure, Figures, is_rough
from laggard.records.answers.report import LatencyByShape, Overview
from laggard.records.answers.tail import CostlyCulprit, CulpritKind, NamedCulprit, Tail, TailCause, with_basis
from laggard.records.answers.timelines import TailTimeline
from laggard.records.latency import TITLES
from laggard.records.verdicts import DIVIDED, NEARLY_ALL_JUDGED, OWN, OWN_WORK
from laggard.runtime.units import duration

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
    report = cast(Overview, page.ask("overview"))
    if not any(report[outcome] for outcome in ("requests", "failed", "cancelled", "running")):
        page.no_requests()
        return
    _verdict(report)
    if not (measured := {metric: TITLES[metric] for metric in DIVIDED if metric in report["latency_ms"]}):
        return
    left, right = st.columns((2, 1), gap="medium")
    with left:
        metric = page.choose("Latency", "metric", measured, buttons=True)
        previous = cast(LatencyByShape, page.ask("previous", metric=metric))
        _tiles(report["latency_ms"][metric], previous["latency_ms"].get(metric))
    with right:
        _blame(report, metric)
    with left:
        _over_time(report, metric)
    _more(report)


def _verdict(report: Overview) -> None:
    headline = report["headline"]
    links, colour = [link("The slowest requests", state.href("slow"))], colours.GREY
    if cause := next((cause for cause in report["causes"] if cause["cause"] == headline["cause"]), None):
        name, colour = cause["cause"], colours.look(cause["cause"]).colour
        links = [colours.swatch(name) + link(f"Requests hit by {name}", _cause_href(name))]
        links += [link(f"Culprit: {each['name']}", _culprit_href(each, name)) for each in _main_culprits(cause)]
    if report["stragglers"]:
        links.append(link("The slow ranks", state.href("ranks")))
    if report["failed"]:
        links.append(link(f"{report['failed']:,} failed", state.href("slow", {"outcome": "failed"})))
    advice = f"<p><b>Fix:</b> {html_sentence(fix)}</p>" if (fix := headline["fix"]) else ""
    st.html(
        f'<div class="verdict" style="border-color:{colour}"><h2>{as_html(headline["finding"])}</h2>{advice}'
        f'<p class="evidence">{"".join(f"<span>{each}</span>" for each in links)}</p></div>'
    )


def _tiles(figures: Figures, before: Figures | None) -> None:
    def tile(name: Figure) -> str:
        value, rough = figures[name], " (rough)" if is_rough(figures, name) else ""
        change = "no earlier period" if not before else "too few before"
        if before and (earlier := before[name]) and value is not None and not is_rough(before, name):
            change = f"{_change(value / earlier)} {_shown(name, earlier)}"
        return f"<div><small>{TILES[name]}{rough}</small><b>{_shown(name, value)}</b><small>{change}</small></div>"

    about = "Against the period of the same length just before"
    st.html(f'<div class="tiles" title="{about}">{"".join(map(tile, TILES))}</div>')


def _shown(name: Figure, value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}×" if name == "p99_over_p50" else duration(value)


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
    tables.table(_cause_rows(report["causes"], tail, metric), "causes", height=220)
    if culprits := _culprit_rows(tail, metric):
        page.section("Culprits", "and the least they cost that 1%")
        tables.table(culprits, "culprits")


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
    """The cause's own, and those of any other latency whose tail is mostly its doing."""
    others = [
        each for metric, own in cause["culprits_by_latency"].items() if cause["shares"][metric] >= 0.5 for each in own
    ]
    return list({each["name"]: each for each in cause["culprits"] + others}.values())


def _cause_rows(causes: list[TailCause], tail: Tail, metric: str) -> list[dict[str, Value]]:
    def row(cause: TailCause) -> dict[str, Value]:
        name, without_ms = cause["cause"], cause["p99_without_ms"].get(metric)
        return {
            "Cause": Cell(with_basis(name, cause["basis"]), _cause_href(name, metric), name),
            "Share": share_cell(cause["shares"][metric]),
            "P99 without": None if without_ms is None else Cell(f"≈ {duration(without_ms)}", value=without_ms),
        }

    causes = sorted(causes, key=lambda cause: -cause["shares"][metric])
    own = {
        "Cause": Cell(OWN_WORK, cause=OWN),
        "Share": share_cell(tail["own_shares"][metric]),
    }
    return [*(row(cause) for cause in causes if cause["shares"][metric] >= 0.005), {**own, "P99 without": None}]


def _culprit_rows(tail: Tail, metric: str) -> list[dict[str, Value]]:
    def row(kind: CulpritKind, culprit: CostlyCulprit) -> dict[str, Value]:
        name, cause = culprit["name"], culprit["cause"]
        label = _LABELS[kind].format(name)
        return {
            "Culprit": Cell(label, _href(kind, name, cause), cause),
            "Cost": Cell(duration(culprit["ms"]), _cause_href(cause, metric), value=culprit["ms"]),
        }

    by_kind = tail["culprits_by_latency"].get(metric, {})
    found = sorted(((kind, each) for kind, named in by_kind.items() for each in named), key=lambda pair: -pair[1]["ms"])
    return [row(kind, each) for kind, each in found[:MAX_CULPRITS]]


def _culprits_cell(cause: TailCause) -> Cell | None:
    if not (culprits := cause["culprits"]):
        return None
    href = _culprit_href(culprits[0], cause["cause"]) if len(culprits) == 1 else _cause_href(cause["cause"])
    return Cell(", ".join(each["name"] for each in culprits), href)


def _advice_rows(causes: list[TailCause]) -> list[dict[str, Value]]:
    return [
        {
            "Cause": Cell(cause["cause"], _cause_href(cause["cause"]), cause["cause"]),
            "Culprit": _culprits_cell(cause),
            "Advice": Cell(cause["advice"], prose=True),
        }
        for cause in causes
    ]


def _over_time(report: Overview, metric: str) -> None:
    timeline = cast(TailTimeline, page.ask("tail_timeline", metric=metric))
    if timeline["points"]:
        drawing.draw_over_time(tail_over_time(timeline), "tail", height=392)
    notes = [f"Drag over a time to make every page about it. Each column is {timeline['bucket_s']:,} s."]
    if report["percentiles"] == "sketch":
        notes.append("The figures above are from sketches, within 1%.")
    if (one_in := timeline["sampled_one_in"]) > 1:
        notes.append(f"The chart's causes rest on an even sample of 1 request in {one_in:,}.")
    rough = "p99" in report["latency_ms"][metric]["too_few"]
    if not rough and any("p99" in point["too_few"] for point in timeline["points"]):
        notes.append("Where one has few requests, its P99 is near its slowest.")
    counts = [f"{report[outcome]:,} {outcome}" for outcome in ("failed", "cancelled", "running") if report[outcome]]
    completed = f"{report['requests']:,} completed"
    st.caption(f"{', '.join([completed, *counts])}. {' '.join(notes)}")
    if rough:
        page.too_few(report["latency_ms"][metric]["count"])


def _more(report: Overview) -> None:
    if report["causes"]:
        page.section("What to do about each cause")
        tables.table(_advice_rows(report["causes"]), "advice", text_columns=3)
    if report["tail"] and (apart := report["tail"]["sets_apart"]):
        page.section("How the slowest requests differ", "these are correlations, not causes")
        page.lines([each["sentence"] for each in apart])
    if report["tail_mean_ms"]:
        page.section("Time by phase")
        groups = {"All requests": report["mean_ms"], "At or above P99": report["tail_mean_ms"]}
        drawing.draw(drawing.phase_bars(groups), "phases", height=160)
    st.html(f"<p>{link('What cannot be seen, and how to turn it on', state.href('health'))}</p>")


page.show("Overview", draw)
