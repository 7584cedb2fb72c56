"""How bad is the tail, and in which phase?"""

import streamlit as st

from laggard.client import Json
from laggard.dashboard import charts, page
from laggard.records.latency import TITLES
from laggard.units import duration, time_span


def draw(report: Json) -> None:
    if page.nothing_completed(report):
        page.not_visible(report["not_visible"])
        return
    first, _, rest = report["summary"].partition(" Fix: ")
    st.markdown(f"#### {page.as_text(first)}", anchors=False)
    if rest:
        st.markdown(f"**Fix:** {page.as_text(rest)}")
    counts = [f"{report[outcome]:,} {outcome}" for outcome in ("failed", "cancelled", "running")]
    span = time_span(report["first_ns"], report["last_ns"])
    st.caption(page.as_text(" · ".join([f"{report['requests']:,} completed", *counts, span, *report["models"]])))

    if report["causes"]:
        st.subheader("Time of the requests above P99", anchor=False)
        page.table(_causes(report), text_columns=2)

    timeline = page.ask("timeline", of="requests")
    for column, metric in zip(st.columns(2, gap="large"), ("e2e", "ttft"), strict=True):
        with column:
            _headline(metric, report["latency_ms"].get(metric), timeline)
    if any(point["requests"] < timeline["enough_for_p99"] for point in timeline["points"]):
        st.caption(f"Each point is {timeline['bucket_s']} s. With so few requests in one, its P99 is near its maximum.")

    st.subheader("Time by phase", anchor=False)
    if report["tail_mean_ms"]:
        groups = {"All requests": report["mean_ms"], "At or above P99": report["tail_mean_ms"]}
        charts.draw(charts.phase_bars(groups), "phases", height=190)
    titles = TITLES | {"network": f"network ({report['network']})"}
    page.table([{"": titles[name], **page.percentile_cells(each)} for name, each in report["latency_ms"].items()])
    st.caption(page.ROUGH)
    page.not_visible(report["not_visible"])


def _causes(report: Json) -> list[dict[str, str]]:
    def row(name: str, culprit: str | None, shares: Json, without_ms: float | None) -> dict[str, str]:
        percents = {TITLES[m]: f"{shares[m]:.0%}" if m in shares else "-" for m in ("e2e", "ttft", "max_gap")}
        without = duration(without_ms) if without_ms else ""
        return {"Cause": name, "Culprit": culprit or "", **percents, "P99 without it (estimate)": without}

    causes = [row(c["cause"], c["culprit"], c["shares"], c["p99_without_ms"].get("e2e")) for c in report["causes"]]
    return [*causes, row("own work", None, report["tail"]["own_shares"], None)]


def _headline(metric: str, figures: Json | None, timeline: Json) -> None:
    st.subheader(TITLES[metric], anchor=False)
    if figures is None:
        st.caption("Not measured.")
        return
    p50, p99, ratio = st.columns(3)
    for cell, level in ((p50, "p50"), (p99, "p99")):
        cell.metric(level.upper() + " (rough)" * (level in figures["too_few"]), duration(figures[level]))
    ratio.metric("P99/P50", figures["p99_over_p50"] and f"{figures['p99_over_p50']:.1f}×")
    charts.draw(charts.latency_over_time(timeline, metric), metric, height=240)


page.show("Overview", draw)
