"""Did the change help?"""

import time
from typing import cast

import streamlit as st

from laggard.dashboard import page, state, tables
from laggard.dashboard.charts import compare, drawing
from laggard.dashboard.text import as_html, html_sentence
from laggard.records.answers.comparing import SIDES, CauseChange, Comparison, SideCounts, outcomes_of
from laggard.records.latency import TITLES
from laggard.records.selection import LABEL_PREFIX, is_selector
from laggard.records.summary import TimeRange
from laggard.runtime.units import number

BY_TIME = "time"
ROW_PX, MAX_FOREST_PX = 26, 480
NOW_STEP_NS = 5 * 10**9  # So that a click which changes only a chart finds the answer cached.
_SHORT_TITLES = {"ttft": "TTFT", "itl": "ITL", "tpot": "TPOT"}


def draw() -> None:
    parameters, names = choose_sides()
    found = cast(Comparison, page.ask("compare", **parameters))
    if not any(count for side in SIDES for count in outcomes_of(found[side]).values()):
        page.no_requests()
        return
    draw_verdict(found, names)
    if found["metrics"]:
        left, right = st.columns([4, 3], gap="medium")
        with left:
            draw_intervals(found)
        with right:
            draw_distributions(found)
            draw_causes(found["causes"])
    st.html(f'<ul class="lines">{"".join(f"<li>{html_sentence(note)}</li>" for note in found["notes"])}</ul>')


def choose_sides() -> tuple[dict[str, object], list[str]]:
    """The parameters of the question, and a name for each side."""
    values: dict[str, list[str]] = page.ask_context()["filters"]
    keys = [key for key in values if len(values[key]) > 1 and key != "shape"]
    keys += [key for key in [state.get("by")] if is_selector(key)]
    kinds = {BY_TIME: "This range with the one before"}
    kinds |= {key: f"Two values of {key.removeprefix(LABEL_PREFIX)}" if "." in key else f"Two {key}s" for key in keys}
    first, *others = st.columns(3)
    with first:
        by = page.choose("Sides", "by", kinds)
    if by == BY_TIME:
        return _two_ranges()
    # Keys of each kind's own, so that a replica's name is never taken for a model's.
    url_keys = [f"{side}.{by}" for side in SIDES]
    options = list(dict.fromkeys([*values.get(by, ()), *filter(None, map(state.get, url_keys))]))
    if not options:
        return _two_ranges()
    chosen = []
    for column, side, key, default in zip(others, SIDES, url_keys, options * 2, strict=False):
        with column:
            chosen.append(page.choose(side.capitalize(), key, dict(zip(options, options, strict=True)), default))
    return dict(zip(url_keys, chosen, strict=True)), [f"{by.removeprefix(LABEL_PREFIX)} {each}" for each in chosen]


def _two_ranges() -> tuple[dict[str, object], list[str]]:
    start_ns, end_ns = state.time_range()
    if not state.is_fixed():
        start_ns -= start_ns % NOW_STEP_NS
    after = TimeRange(start_ns, max(start_ns, min(end_ns, time.time_ns() // NOW_STEP_NS * NOW_STEP_NS)))
    before = TimeRange(max(0, 2 * after.start_ns - after.end_ns), after.start_ns)
    ranges = dict(zip(SIDES, (before, after), strict=True))
    parameters = {f"{side}.{edge}": t_ns for side, span in ranges.items() for edge, t_ns in span._asdict().items()}
    return parameters, [state.span_text(*span) for span in ranges.values()]


def draw_verdict(found: Comparison, names: list[str]) -> None:
    colour, _ = compare.LOOKS[found["verdict"]]
    word = found["verdict"].capitalize()
    summary = as_html(found["summary"]).replace(word, f"<b>{word}</b>", 1)
    if found["reason"] == "empty" and state.get("by", BY_TIME) == BY_TIME:
        summary += " Pick a shorter range, or drag over the time after a change on the overview."
    sides = [
        f"<b>{side.capitalize()}</b> {as_html(name)}: {_counts(found[side])}"
        for side, name in zip(SIDES, names, strict=True)
    ]
    st.html(
        f'<div style="border-left:4px solid {colour};background:{colour}1f;border-radius:6px;padding:0.5rem 0.9rem">'
        f'<p style="font-size:1.05rem">{summary}</p>'
        f'<p style="font-size:0.8rem;opacity:0.8">{" &emsp; ".join(sides)}</p></div>'
    )


def _counts(side: SideCounts) -> str:
    completed = f"{side['requests']:,} completed"
    return f"{completed}, {side['failed']:,} failed" if side["failed"] else completed


def draw_intervals(found: Comparison) -> None:
    mix = ", at an equal mix" if found["mix"]["reweighted"] else ""
    page.section("Change", f"{found['confidence']:.0%} intervals{mix}. The band is ±{found['trivial']:.0%}")
    figure = compare.forest(found["metrics"], found["trivial"])
    drawing.draw(figure, "forest", min(MAX_FOREST_PX, 110 + ROW_PX * len(found["metrics"])))


def draw_distributions(found: Comparison) -> None:
    page.section("Distributions", "at an equal mix" if found["mix"]["reweighted"] else "")
    titles = {metric: _SHORT_TITLES.get(metric, TITLES[metric]) for metric in found["distributions"]}
    changed = [row["metric"] for row in found["metrics"] if row["verdict"] in ("worse", "better")]
    metric = page.choose("Metric", "metric", titles, next(iter(changed), None), buttons=True)
    drawing.draw(compare.distributions(found["distributions"][metric]), "distributions", 215)


def draw_causes(causes: list[CauseChange]) -> None:
    page.section("Causes", "ms in each of the slowest requests, and in the average one")
    if not causes:
        st.caption("None grew or shrank, or one side has no verdicts yet.")
    rows: list[dict[str, tables.Value]] = [
        {
            "Cause": tables.Cell(each["cause"], cause=each["cause"]),
            "Change": each["change"],
            "Slowest": f"{number(each['before_tail_ms'])} → {number(each['after_tail_ms'])}",
            "Average": f"{number(each['before_ms'])} → {number(each['after_ms'])}",
        }
        for each in causes
    ]
    tables.table(rows, "causes", text_columns=2)


page.show("Compare", draw, live=False)
