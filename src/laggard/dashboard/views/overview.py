"""How bad is the tail, why, and what mends it?"""

from typing import cast

import streamlit as st

from laggard.dashboard import blame, colours, page, state, tables
from laggard.dashboard.charts import drawing
from laggard.dashboard.charts.overview import tail_over_time
from laggard.dashboard.text import as_html, html_sentence, link
from laggard.records.answers.figures import Figure, Figures, is_rough
from laggard.records.answers.report import LatencyByShape, Overview
from laggard.records.answers.timelines import TailTimeline
from laggard.records.latency import TITLES
from laggard.records.verdicts import DIVIDED, NEARLY_ALL_JUDGED
from laggard.runtime.units import duration

TILES: dict[Figure, str] = {"p50": "P50", "p99": "P99", "p99.9": "P99.9", "p99_over_p50": "P99/P50"}
SAME_WITHIN = 0.05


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
        links = [colours.swatch(name) + link(f"Requests hit by {name}", blame.cause_href(name))]
        links += [
            link(f"Culprit: {each['name']}", blame.culprit_href(each, name)) for each in blame.main_culprits(cause)
        ]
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
    tables.table(blame.cause_rows(report["causes"], tail, metric), "causes", height=220)
    if culprits := blame.culprit_rows(tail, metric):
        page.section("Culprits", "and the least they cost that 1%")
        tables.table(culprits, "culprits")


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
        tables.table(blame.advice_rows(report["causes"]), "advice", text_columns=3)
    if report["tail"] and (apart := report["tail"]["sets_apart"]):
        page.section("How the slowest requests differ", "these are correlations, not causes")
        page.lines([each["sentence"] for each in apart])
    if report["tail_mean_ms"]:
        page.section("Time by phase")
        groups = {"All requests": report["mean_ms"], "At or above P99": report["tail_mean_ms"]}
        drawing.draw(drawing.phase_bars(groups), "phases", height=160)
    st.html(f"<p>{link('What cannot be seen, and how to turn it on', state.href('health'))}</p>")


page.show("Overview", draw)
