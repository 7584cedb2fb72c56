"""Which requests were slowest, and where did one's time go?"""

from typing import cast

import streamlit as st

from laggard.dashboard import page, request_panel, state, tables
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, link
from laggard.diagnosis.causes import BY_NAME
from laggard.records.answers.request import FoundRequest, RequestInContext, SlowList, SlowRequest
from laggard.records.latency import PHASES, TITLES
from laggard.records.rows import MAX_LABEL_CHARS, OUTCOMES
from laggard.records.verdicts import DIVIDED, OWN, OWN_WORK, UNEXPLAINED

CAUSES = {"": "Any", **{cause: cause for cause in (*sorted(BY_NAME), UNEXPLAINED)}}


def draw() -> None:
    """A request that the URL names comes first. Otherwise the list does, and its first request follows."""
    if picked := state.get("id")[: MAX_LABEL_CHARS + 1]:
        request = _ask_request(picked, state.get("end_ns") or None)
        if request:
            request_panel.draw(request)
        else:
            _unknown(picked)
        page.section("The slowest in this range")
    requests, cause = _ask_list()
    if not picked:
        request = _ask_request(requests[0]["id"], requests[0]["end_ns"]) if requests else None
    same = (n for n, each in enumerate(requests) if request and all(each[k] == request[k] for k in ("id", "start_ns")))
    rows = [_row(each, cause) for each in requests]
    tables.table(rows, "slow-requests", text_columns=4, height=400 if picked else 190, marked=next(same, None))
    if request and not picked:
        request_panel.draw(request)


def _ask_request(request_id: str, end_ns: int | str | None) -> RequestInContext | None:
    return cast(FoundRequest, page.ask("batch", id=request_id, end_ns=end_ns))["request"]


def _unknown(request_id: str) -> None:
    st.html(
        f'<p class="notice"><b>No request has the id {as_html(request_id)}.</b> It may have expired, or not have '
        "arrived yet. Check the id and that this is the collector that saw it, or pick one below.</p>"
    )


def _ask_list() -> tuple[list[SlowRequest], str]:
    left, middle, right = st.columns(3)
    with right:
        outcome = page.choose("Outcome", "outcome", {each: each.capitalize() for each in OUTCOMES})
    if outcome == "running":  # These have no verdict yet, and are listed oldest first.
        cause = metric = ""
    else:
        with left:
            cause = page.choose("Cause", "cause", CAUSES)
        with middle:
            metrics = {name: TITLES[name] for name in (DIVIDED if cause else (*DIVIDED, *PHASES))}
            usual = "ttft" if cause in BY_NAME and BY_NAME[cause].delays_only_first_token else "e2e"
            metric = page.choose("What it added to" if cause else "Slowest by", "metric", metrics, usual)
    requests = cast(SlowList, page.ask("slow", cause=cause, metric=metric or None, outcome=outcome))["requests"]
    if not requests and (narrowed := [key for key in ("cause", "metric", "outcome") if state.get(key)]):
        everything = link("List the slowest of any kind", state.href_here(dict.fromkeys(narrowed)))
        st.html(f'<p class="notice"><b>No such {outcome} request in this range.</b> {everything}.</p>')
    elif not requests:
        page.no_requests()
        st.caption("Failed, cancelled and running requests are under Outcome.")
    return requests, cause


def _row(request: SlowRequest, cause: str) -> dict[str, Value]:
    times, main = request["latency_ms"], request["main_cause"]
    metric = state.get("metric")
    columns = {"e2e": "Total", "ttft": "TTFT", "max_gap": "Longest gap"} | (
        {metric: metric} if metric in PHASES else {}
    )
    return {
        "Request": Cell(request["id"], request_panel.href(request["id"], request["end_ns"])),
        f"Ended ({state.zone().tzname(None)})": f"{state.local(request['end_ns']):%Y-%m-%d %H:%M:%S}",
        "Tenant": request["tenant"],
        "Mostly": main and Cell(main["cause"], cause=OWN if main["cause"] == OWN_WORK else main["cause"]),
        **({f"{cause} ms": request["cause_ms"]} if cause else {}),
        **{f"{title} ms": times[name] for name, title in columns.items()},
        "Prompt": request["prompt_tokens"],
        "Output": request["output_tokens"],
    }


page.show("Slow requests", draw)
