"""Are the objectives met, how much budget is left, and what is firing."""

import time
from typing import Any, cast
from urllib.parse import parse_qsl, urlsplit

import plotly.graph_objects as go
import streamlit as st

from laggard.dashboard import colours, drawing, page, state, tables
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, html_sentence, link
from laggard.records.alerts import ENDINGS, NO_EVALUATOR, Alert, Alerts, alerts_from_json
from laggard.records.answers.objectives import Result, Status, Suggestion, Trend, outcomes_of
from laggard.records.colours import BLUE, GREY, ORANGE, VERMILION
from laggard.records.counting import BASELINE_DAYS
from laggard.records.outcomes import mostly_unfinished, unfinished_clause
from laggard.records.summary import TimeRange
from laggard.runtime.config.objectives import EXAMPLE, amount, budget, length, share, window_text
from laggard.runtime.links import PAGES
from laggard.runtime.units import number

HEIGHT = 210
_OPEN_FOR = 'Alerts lag behind their faults, so "Open for" is not how long the fault lasted.'
_BARS = {True: ("Met", BLUE), False: ("Missed", VERMILION), None: ("Too few to tell", GREY)}
_SIGNS = {True: "✓ ", False: "✕ ", None: ""}
MAX_CARDS = 3  # More would push the objectives off the screen, so the rest go in a table.
_SEVERITY_COLOURS = {"page": VERMILION, "ticket": ORANGE}


def draw() -> None:
    alerts = alerts_from_json(page.ask("alerts"))
    if not state.opened_files():
        draw_live(alerts)
    elif alerts["objectives"]:
        draw_objectives(alerts["objectives"])
    else:
        draw_suggestion()


def draw_live(alerts: Alerts) -> None:
    # In containers, so that a new alert does not draw over what lies below it.
    with st.container():
        if alerts["evaluator"] is None:
            page.banner(html_sentence(NO_EVALUATOR))
        for each in alerts["deliveries"]:
            if error := each["last_error"]:
                said = f"{each['receiver']} did not take the last alert ({error}); {each['waiting']:,} waiting."
                page.banner(f"{as_html(said)} Try it with <code>laggard alert test</code>.")
        draw_firing(alerts["firing"])
    with st.container():
        if alerts["objectives"]:
            draw_objectives(alerts["objectives"])
        else:
            draw_suggestion()
    page.section("Alerts that ended", _OPEN_FOR if alerts["recent"] else "None lately.")
    latest_first = sorted(alerts["recent"], key=lambda alert: -alert.starts_ns)
    rows = [{"Ending": _ending(alert), **_row(alert)} for alert in latest_first]
    tables.table(rows, "ended-alerts", text_columns=7)


def _ending(alert: Alert) -> Value:
    """An incident that an earlier release saved has none."""
    return Cell(ENDINGS[alert.ending], wraps=True) if alert.ending and alert.ending in ENDINGS else None


def draw_firing(alerts: list[Alert]) -> None:
    page.section("Firing now", "" if alerts else "No alert is firing.")
    alerts = sorted(alerts, key=lambda alert: (alert.severity != "page", -alert.starts_ns))
    if alerts:
        st.html(f'<div style="display:grid;gap:.4rem">{"".join(map(_card, alerts[:MAX_CARDS]))}</div>')
    tables.table(list(map(_row, alerts[MAX_CARDS:])), "firing-alerts", text_columns=6)


def _card(alert: Alert) -> str:
    colour = _SEVERITY_COLOURS[alert.severity]
    facts = [f"{alert.severity.capitalize()} since {state.moment_text(alert.starts_ns)} ({length(_open_s(alert))})"]
    if alert.cause:
        facts.append(f"Cause: {colours.swatch(alert.cause)}{as_html(alert.cause)}")
    if alert.culprit:
        facts.append(f"Culprit: <b>{as_html(alert.culprit)}</b>")
    hrefs = {"That time range": _here(alert.range_url), "A slow request": _here(alert.request_url)}
    facts += [link(title, href) for title, href in hrefs.items() if href]
    advice = f" <b>Fix:</b> {html_sentence(alert.advice)}" if alert.advice else ""
    change = html_sentence(alert.change) if alert.change not in alert.description else ""
    lines = (
        f"<b>{html_sentence(alert.summary)}</b>",
        " · ".join(facts),
        change,
        html_sentence(alert.description) + advice,
    )
    return f'<div class="card" style="--colour:{colour}">{"<br>".join(filter(None, lines))}</div>'


def _row(alert: Alert) -> dict[str, Value]:
    return {
        "Fired": tables.moment_cell(alert.starts_ns, state.zone(), _here(alert.range_url)),
        "Open for": _length_cell(_open_s(alert)),
        "What broke": Cell(alert.summary, prose=True),
        "Cause": Cell(alert.cause, _here(alert.request_url) if alert.cause else "", alert.cause),
        "Culprit": alert.culprit,
        "Advice": Cell(alert.advice, prose=True),
    }


def _open_s(alert: Alert) -> float:
    return max(0, (alert.ends_ns or time.time_ns()) - alert.starts_ns) / 1e9


def _length_cell(seconds: float, before: str = "") -> Cell:
    return Cell(before + length(seconds), fields={"s": round(seconds)})


def _here(url: str) -> str:
    """The reader may have reached the dashboard by another address than the one in alerts."""
    parts = urlsplit(url)
    path = parts.path.rpartition("/")[2]
    if not url or path not in PAGES:
        return ""
    return state.href(path, {**dict.fromkeys(state.selection().pairs()), **dict(parse_qsl(parts.query))})


def draw_objectives(texts: list[str]) -> None:
    """Files have no present, so their objectives are judged as `laggard check` judges them."""
    on_files = bool(state.opened_files())
    found = [entry for text in texts for entry in page.ask("check" if on_files else "objective", slo=text)["groups"]]
    entries = sorted(found, key=lambda entry: (_met(entry) is not False, not entry["total"]))
    keys = [(entry["objective"], entry["group"]) for entry in entries]
    asked = state.get("slo"), state.get("group")
    chosen = keys.index(asked) if asked in keys else 0
    how = "over this range, ignoring the" if on_files else "within 1% over its own window, ignoring the range and"
    page.section("Objectives", f"Each is measured {how} filters.")
    rows = [_result_row(each) | (_why_row(each) if on_files else _status_row(each)) for each in entries]
    rows = [{title: row[title] for title in row if any(each[title] for each in rows)} for row in rows]
    text_columns = 3 if "Group" in rows[0] else 2
    tables.table(rows, "objectives", text_columns, height=230, marked=chosen if len(rows) > 1 else None)
    if mostly_unfinished(outcomes := outcomes_of(entries[chosen])):
        st.html(f'<p class="notice">In its window, {unfinished_clause(outcomes)}.</p>')
    if note := entries[chosen].get("note"):
        st.html(f'<p class="aside">{html_sentence(note)}</p>')
    if why := entries[chosen]["why"]:
        st.html(f"<p><b>Fix:</b> {html_sentence(why['advice'])}</p>")
    draw_trend(entries[chosen])


def _met(entry: Result | Status) -> bool | None:
    if "met" in entry:
        return cast(Status, entry)["met"]
    return {"met": True, "missed": False, "unfinished": False}.get(entry["state"])


def _result_row(entry: Result) -> dict[str, Value]:
    left, measured, bad, total = entry["budget_left"], entry["measured"], entry["bad"], entry["total"]
    label = cast(Status, entry).get("label") or entry["state"].replace("_", " ").capitalize()
    judged, rough = entry["state"] in ("met", "missed"), entry["too_few"]
    shown = amount(measured, entry["unit"]) + (" (rough)" if rough else "")
    return {
        "State": _SIGNS[_met(entry)] + label,
        "Objective": Cell(entry["objective"], state.href_here({"slo": entry["objective"], "group": entry["group"]})),
        "Group": entry["by"] and (entry["group"] or "(none)"),
        "Measured": None if measured is None else Cell(shown, fields={entry["unit"]: measured, "is rough": rough}),
        "Bad": Cell(f"{share(bad / total)} of {total:,}", fields={"": bad, "out of": total}) if judged else None,
        "Budget left": None if left is None else tables.share_cell(budget(left), left),
    }


def _why_row(entry: Result) -> dict[str, Value]:
    if not (why := entry["why"]):
        return {"Mostly": None, "Culprit": None}
    culprit = why["culprits"][0]["label"] if why["culprits"] else why["culprit"]
    return {"Mostly": Cell(why["cause"], cause=why["cause"]), "Culprit": culprit and Cell(culprit, wraps=True)}


def _status_row(entry: Status) -> dict[str, Value]:
    window, covered_s, runs_out_ns = _length_cell(entry["window_s"]), entry["covered_s"], entry["runs_out_ns"]
    if entry["budget_left"] is not None and covered_s < 0.9 * entry["window_s"]:
        window = Cell(f"{length(covered_s)} of {window.text}", fields={"s": entry["window_s"], "covered s": covered_s})
    over = entry["burn_window"]
    rate = entry["burn_rates"][over] if over else None
    return {
        "Window": window,
        "Burn": None if rate is None else Cell(f"{number(rate)}× (last {over})", fields={"rate": rate, "over": over}),
        "Runs out": runs_out_ns and _length_cell(max(0, runs_out_ns - time.time_ns()) / 1e9, "in "),
    }


def draw_trend(entry: Status) -> None:
    """The budget is that of the objective's own window, so it is drawn only over that."""
    with_budget = entry["budget_left"] is not None and not state.is_fixed()
    own_window = {"since": window_text(entry["window_s"] * 10**9)} if with_budget else {}
    trend: Trend = page.ask("objective_trend", slo=entry["objective"], group=entry["group"], **own_window)
    name = f"{entry['objective']} · {entry['group'] or '(none)'}" if entry["by"] else entry["objective"]
    if not (points := trend["points"]):
        page.section("Trend", f"{name}: no request in this range counts towards it.")
        return
    page.section("Trend", f"{name}. A burn rate of 1× means just as many bad requests as the objective allows.")
    span = TimeRange(points[0]["t_ns"], points[-1]["t_ns"] + trend["bucket_s"] * 10**9)
    changes = page.ask_changes(**own_window, **dict.fromkeys(state.selection().pairs()))
    panels = st.columns(2 if with_budget else 1)
    with panels[0]:
        figure = drawing.mark_changes(burn_figure(trend), changes, span)
        drawing.draw_over_time(figure, "burn", HEIGHT, span, "Burn rate")
    if with_budget:
        with panels[1]:
            figure = drawing.mark_changes(budget_figure(trend), changes, span)
            drawing.draw_over_time(figure, "budget", HEIGHT, span, "Budget left")


def burn_figure(trend: Trend) -> Any:
    figure, width_ms = go.Figure(), trend["bucket_s"] * 1000
    for met, (name, colour) in _BARS.items():
        points = [point for point in trend["points"] if point["met"] is met and point["bad"]]
        figure.add_bar(
            x=drawing.moments(point["t_ns"] for point in points),
            y=[point["burn_rate"] for point in points],
            customdata=[(point["bad"], point["total"]) for point in points],
            hovertemplate="%{x}<br>%{y:.3~r}×: %{customdata[0]:,} bad of %{customdata[1]:,}<extra></extra>",
            name=name,
            marker={"color": colour, "line": {"width": 0}},
            width=width_ms * 0.9,
            offset=0,
        )
    figure.add_hline(y=1, line={"color": GREY, "dash": "dot", "width": 1})
    most = max(1.0, *(point["burn_rate"] or 0 for point in trend["points"]))
    axis = {"ticksuffix": "×", "range": [0, most * 1.1]}
    return figure.update_layout(barmode="overlay", yaxis=axis)


def budget_figure(trend: Trend) -> Any:
    points = trend["points"]
    times_ns = [points[0]["t_ns"], *(point["t_ns"] + trend["bucket_s"] * 10**9 for point in points)]
    left = [1, *(point["budget_left"] for point in points)]
    lowest = min(each for each in left if each is not None)
    line = go.Scatter(x=drawing.moments(times_ns), y=left, mode="lines", line_color=BLUE, showlegend=False)
    figure = go.Figure(line.update(hovertemplate="%{x}<br>%{y:.0%} left<extra></extra>"))
    figure.add_hline(y=0, line={"color": VERMILION, "dash": "dot", "width": 1})
    axis = {"tickformat": ",.0%", "range": [max(min(lowest, 0), -1) - 0.05, 1.05]}
    return figure.update_layout(yaxis=axis)


def draw_suggestion() -> None:
    alerts = "" if state.opened_files() else ", so only hangs, GPU faults and the like raise alerts"
    page.section("Objectives", f"None is set{alerts}.")
    how = f"Start with `--slo '{EXAMPLE}'`, or put `slo = [...]` in the file that `--config` names."
    page.notice("Set an objective.", html_sentence(how))
    range_ = {} if state.is_fixed() else {"since": f"{BASELINE_DAYS}d"}
    found: Suggestion = page.ask("suggest", **range_)
    if found["objectives"]:
        baseline = "this range" if state.is_fixed() else f"the last {BASELINE_DAYS} days"
        page.section("Suggested", f"The {found['requests']:,} requests of {baseline} met these, with room to spare.")
        st.code(found["toml"], language="toml")
    else:
        page.section("Suggested", "Nothing yet.")
    page.lines(found["too_little"] + found["notes"])


page.show("Objectives and alerts", draw, filters=())
