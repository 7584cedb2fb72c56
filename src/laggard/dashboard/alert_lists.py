"""Draws alerts: those that fire, those that are over, and receivers that do not take them."""

import time
from urllib.parse import parse_qsl, urlsplit

import streamlit as st

from laggard.dashboard import colours, page, state, tables
from laggard.dashboard.text import as_html, html_sentence, link
from laggard.records.alerts import Alert
from laggard.records.answers.alerts import Delivery
from laggard.runtime.config.objectives.words import length
from laggard.runtime.links import PAGES

MAX_CARDS = 3  # More would push the objectives off the screen, so the rest go in a table.
_CARD_STYLE = "border-radius:4px;padding:.4rem .7rem;font-size:.875rem;line-height:1.45;overflow-wrap:anywhere"
_SEVERITY_COLOURS = {"page": colours.VERMILION, "ticket": colours.ORANGE}


def draw_firing(alerts: list[Alert]) -> None:
    page.section("Firing now", "" if alerts else "No alert is firing.")
    alerts = sorted(alerts, key=lambda alert: (alert.severity != "page", -alert.starts_ns))
    if alerts:
        st.html(f'<div style="display:grid;gap:.4rem">{"".join(map(_card, alerts[:MAX_CARDS]))}</div>')
    tables.table(list(map(_row, alerts[MAX_CARDS:])), "firing-alerts", text_columns=6)


def draw_recent(alerts: list[Alert]) -> None:
    page.section("Resolved alerts", "" if alerts else "None lately.")
    latest_first = sorted(alerts, key=lambda alert: -alert.starts_ns)
    tables.table(list(map(_row, latest_first)), "resolved-alerts", text_columns=6)


def draw_deliveries(deliveries: list[Delivery]) -> None:
    for each in deliveries:
        if each["last_error"]:
            said = (
                f"{each['receiver']} did not take the last alert ({each['last_error']}); {each['waiting']:,} waiting."
            )
            st.html(f'<p class="banner">{as_html(said)} {html_sentence("Try it with `laggard alert test`.")}</p>')


def _card(alert: Alert) -> str:
    colour = _SEVERITY_COLOURS[alert.severity]
    facts = [f"{alert.severity.capitalize()} since {state.moment_text(alert.starts_ns)} ({_lasted(alert)})"]
    if alert.cause:
        facts.append(f"Cause: {colours.swatch(alert.cause)}{as_html(alert.cause)}")
    if alert.culprit:
        facts.append(f"Culprit: <b>{as_html(alert.culprit)}</b>")
    hrefs = {"That time range": _here(alert.range_url), "A slow request": _here(alert.request_url)}
    facts += [link(title, href) for title, href in hrefs.items() if href]
    advice = f" <b>Fix:</b> {html_sentence(alert.advice)}" if alert.advice else ""
    lines = f"<b>{html_sentence(alert.summary)}</b>", " · ".join(facts), html_sentence(alert.description) + advice
    style = f"{_CARD_STYLE};border-left:4px solid {colour};background:{colour}1a"
    return f'<div style="{style}">{"<br>".join(filter(None, lines))}</div>'


def _row(alert: Alert) -> dict[str, tables.Value]:
    return {
        "Began": tables.Cell(state.moment_text(alert.starts_ns), _here(alert.range_url)),
        "Lasted": _lasted(alert),
        "What broke": tables.Cell(alert.summary, prose=True),
        "Cause": tables.Cell(alert.cause, _here(alert.request_url) if alert.cause else "", alert.cause),
        "Culprit": alert.culprit,
        "Advice": tables.Cell(alert.advice, prose=True),
    }


def _lasted(alert: Alert) -> str:
    return length(max(0, (alert.ends_ns or time.time_ns()) - alert.starts_ns) / 1e9)


def _here(url: str) -> str:
    """The reader may have reached the dashboard by another address than the one in alerts."""
    parts = urlsplit(url)
    path = parts.path.rpartition("/")[2]
    if not url or path not in PAGES:
        return ""
    return state.href(path, {**dict.fromkeys(state.selection().pairs()), **dict(parse_qsl(parts.query))})
