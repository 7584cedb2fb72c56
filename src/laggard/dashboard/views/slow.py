"""Which requests were slowest, and where did one's time go?"""

import re
from collections.abc import Mapping
from datetime import timezone
from typing import NamedTuple

import streamlit as st

from laggard.dashboard import colours, drawing, page, request_charts, source, state, tables
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, link
from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.verdict import MIN_SHARE_TO_BLAME
from laggard.records.answers.request import (
    Batch,
    BatchMember,
    Explanation,
    FoundRequest,
    Matches,
    RequestFacts,
    RequestInContext,
    SlowList,
    SlowRequest,
)
from laggard.records.latency import PHASES, TITLES
from laggard.records.rows import MAX_LABEL_CHARS, OUTCOMES
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED, OWN, OWN_WORK, UNEXPLAINED, culprit_name
from laggard.runtime.units import duration, several

CAUSES = {"": "Any", **{cause: cause for cause in (*sorted(BY_NAME), UNEXPLAINED)}}
UNKNOWN_ID = (
    "It may have expired, or not have arrived yet. "
    "Check the id and that this is the collector that saw it, or pick one below."
)
PAGE_ROWS, DOWNLOAD_PAGE_ROWS, MAX_DOWNLOADED = 50, 1000, 20_000
MAX_BLAMES = 3
AROUND_NS = 30 * 10**9
GAP_SOURCES = {"trace": "Gaps are from its kept trace", "steps": "Its trace was not kept, so gaps are from its steps"}


class _Asked(NamedTuple):
    """The parameters of the list."""

    outcome: str
    cause: str = ""
    culprit: str = ""
    metric: str | None = None


def draw() -> None:
    """A request that the URL names comes first. Otherwise the list does, and its first request follows."""
    if picked := _search_box():
        if request := _find(picked):
            _draw_request(request)
        page.section("The slowest in this range")
    asked = _choose_list()
    offset = int(state.get("offset")) if re.fullmatch("[0-9]{1,9}", state.get("offset")) else 0
    found: SlowList = page.ask("slow", **asked._asdict(), limit=PAGE_ROWS, offset=offset)
    if offset >= found["total"] > 0:  # The list has shrunk since the link was made.
        offset = (found["total"] - 1) // PAGE_ROWS * PAGE_ROWS
        found = page.ask("slow", **asked._asdict(), limit=PAGE_ROWS, offset=offset)
    if not (requests := found["requests"]):
        _say_none(asked)
        return
    if not picked:
        request = _ask_request(requests[0]["id"], requests[0]["end_ns"])
    _pages(asked, offset, found)
    same = (n for n, each in enumerate(requests) if request and all(each[k] == request[k] for k in ("id", "start_ns")))
    rows = [_linked(each, _listed_row(each, asked, state.zone())) for each in requests]
    about = {"Listed by": asked.metric and TITLES[asked.metric]}
    whole = _whole(asked, found["total"]) if found["total"] > len(requests) else None
    tables.table(rows, "slow-requests", 4, 400 if picked else 190, next(same, None), about, whole)
    if request and not picked:
        _draw_request(request)


def _search_box() -> str:
    widget = state.widget("find", sought := state.get("id")[: MAX_LABEL_CHARS + 1])

    def typed() -> None:
        state.change({"id": st.session_state[widget].strip(), "end_ns": None})

    hint = "Find by id, X-Request-Id, trace id or their start"
    st.text_input("Find a request", key=widget, on_change=typed, placeholder=hint, label_visibility="collapsed")
    return sought


def _find(sought: str) -> RequestInContext | None:
    """Several matches are listed to pick from. Of several with this very id, the latest is opened too."""
    if state.get("end_ns") and (request := _ask_request(sought, state.get("end_ns"))):
        return request
    found: Matches = page.ask("find", id=sought)
    if not (requests := found["requests"]):
        page.notice(f"No request has the id {sought}.", UNKNOWN_ID)
        return None
    if len(requests) > 1:
        page.section(f"{len(requests):,}{'+' if found['more'] else ''} requests match", "the latest first")
        tables.table([_linked(each, _row(each, state.zone())) for each in requests], "matches", 4, height=190)
    is_meant = len(requests) == 1 or found["by"] in ("id", "header")
    return _ask_request(requests[0]["id"], requests[0]["end_ns"]) if is_meant else None


def _ask_request(request_id: str, end_ns: int | str | None) -> RequestInContext | None:
    found: FoundRequest = page.ask("batch", id=request_id, end_ns=end_ns)
    return found["request"]


def _choose_list() -> _Asked:
    left, middle, right = st.columns(3)
    with right:
        outcome = page.choose("Outcome", "outcome", {each: each.capitalize() for each in OUTCOMES})
    if outcome == "running":  # These have no verdict yet, and are listed oldest first.
        return _Asked(outcome)
    with left:
        cause, culprit = page.choose("Cause", "cause", CAUSES), state.get("culprit")
    with middle:
        metrics = {name: TITLES[name] for name in (DIVIDED if cause or culprit else (*DIVIDED, *PHASES))}
        usual = BY_NAME[cause].shows_in if cause in BY_NAME else "e2e"
        metric = page.choose("What it added to" if cause or culprit else "Slowest by", "metric", metrics, usual)
    return _Asked(outcome, cause, culprit, metric)


def _say_none(asked: _Asked) -> None:
    if narrowed := [key for key in asked._fields if state.get(key)]:
        everything = link("List the slowest of any kind", state.href_here(dict.fromkeys(narrowed)))
        page.notice(f"No such {asked.outcome} request in this range.", f"{everything}.")
    else:
        page.no_requests()
        st.caption("Failed, cancelled and running requests are under Outcome.")


def _pages(asked: _Asked, offset: int, found: SlowList) -> None:
    """How many there are, which of them are listed, and the way to the others."""
    total, stop = found["total"], offset + len(found["requests"])
    blamed = " through ".join(filter(None, (asked.culprit, asked.cause)))
    said = several(total, f"{asked.outcome} request") + (f" lost time to {blamed}" if blamed else "")
    parts = [as_html(said + (f": {offset + 1:,} to {stop:,}" if stop - offset < total else ""))]
    for title, first in (("Previous", max(0, offset - PAGE_ROWS)), ("Next", stop)):
        if first != offset and first < total:
            parts.append(link(title, state.href_here({"offset": first or None, "id": None, "end_ns": None})))
    if asked.culprit:
        parts.append(link("Any culprit", state.href_here({"culprit": None, "offset": None})))
    st.html(f'<p class="pages">{"".join(f"<span>{part}</span>" for part in parts)}</p>')


def _whole(asked: _Asked, total: int) -> tables.Whole:
    parameters = {**state.time_range()._asdict(), **state.selection().pairs(), **asked._asdict()}
    zone = state.zone()

    def rows() -> tables.Rows:
        # By request, since one that arrives meanwhile moves others from one page to the next.
        found: dict[tuple[str, int], dict[str, Value]] = {}
        for offset in range(0, MAX_DOWNLOADED, DOWNLOAD_PAGE_ROWS):
            part: SlowList = source.collector.client.get("slow", **parameters, limit=DOWNLOAD_PAGE_ROWS, offset=offset)
            found |= {(each["id"], each["end_ns"]): _listed_row(each, asked, zone) for each in part["requests"]}
            if offset + DOWNLOAD_PAGE_ROWS >= part["total"]:
                break
        return list(found.values())

    which = f"all {total:,}" if total <= MAX_DOWNLOADED else f"the first {MAX_DOWNLOADED:,}"
    return tables.Whole(f"CSV of {which}", rows)


def _listed_row(request: SlowRequest, asked: _Asked, zone: timezone) -> dict[str, Value]:
    """With the time by which it is listed."""
    by = {}
    if blamed := "Lost to it" if asked.culprit else asked.cause:
        by[f"{blamed} ms"] = request["cause_ms"]
    elif asked.metric and asked.metric in PHASES:
        by[f"{asked.metric} ms"] = request["latency_ms"][asked.metric]
    return _row(request, zone, by)


def _linked(request: RequestFacts, row: dict[str, Value]) -> dict[str, Value]:
    return row | {"Request": Cell(request["id"], _href(request["id"], request["end_ns"]))}


def _row(request: RequestFacts, zone: timezone, more: Mapping[str, Value] = {}) -> dict[str, Value]:
    times, main = request["latency_ms"], request["main_cause"]
    columns = {"e2e": "Total", "ttft": "TTFT", "max_gap": "Longest gap"}
    return {
        "Request": request["id"],
        "Ended": tables.moment_cell(request["end_ns"], zone),
        "Tenant": request["tenant"],
        "Mostly": main and Cell(main["cause"], cause=OWN if main["cause"] == OWN_WORK else main["cause"]),
        **more,
        **{f"{title} ms": times[name] for name, title in columns.items()},
        "Prompt": _tokens(request["prompt_tokens"]),
        "Output": _tokens(request["output_tokens"]),
    }


def _tokens(count: int | None) -> Value:
    return None if count is None else Cell(f"{count:,}", fields={"tokens": count})


def _href(request_id: str, end_ns: int | None) -> str:
    return state.href_here({"id": request_id, "end_ns": end_ns})


def _draw_request(request: RequestInContext) -> None:
    latency_ms = request["latency_ms"]["e2e"]
    page.section(request["id"] + ("" if latency_ms is None else f": {duration(latency_ms)}"), _facts(request))
    if verdict := request["verdict"]:
        st.html(f"<p>{as_html(verdict['story'])}</p>{_culprits(request, verdict)}")
    else:
        st.caption("It has no verdict yet. A timed request gets one a few seconds after it ends.")
    figure, height = request_charts.waterfall(request)
    drawing.draw(figure, "waterfall", height)
    st.caption(" ".join(_notes(request)))
    if request["gaps"] and request["gaps"]["source"] == "sketch":
        page.section("Its token gaps", "By size only: neither its trace nor all its steps were kept.")
        drawing.draw(request_charts.gap_sizes(request["gaps"]), "gap-sizes", 130)
    if before := request["prefill_batch"]:
        _batch(request, before, "its prefill leg")
    if request["batch"] or not request["legs"]:
        _batch(request, request["batch"], "its decode leg" if request["legs"] else "it")


def _facts(request: RequestInContext) -> str:
    outcome, status, collective_ms = request["outcome"], request["http_status"], request["latency_ms"]["collective"]
    counts = {"prompt": request["prompt_tokens"], "output": request["output_tokens"]}
    tokens = ", ".join(f"{count:,} {side}" for side, count in counts.items() if count is not None)
    facts = [
        f"{'running at' if outcome == 'running' else outcome} {state.moment_text(request['end_ns'])}",
        f"HTTP {status}" if status and status >= 400 else None,
        request["finish_reason"] if outcome != "completed" else None,
        f"TTFT {duration(ttft_ms)}" if (ttft_ms := request["latency_ms"]["ttft"]) is not None else None,
        f"tokens: {tokens}" if tokens else None,
        *(f"{name} {request[name]}" for name in ("tenant", "model", "route", "replica") if request[name]),
        f"{duration(collective_ms)} in collectives" if collective_ms else None,
    ]
    return " · ".join(filter(None, facts))


def _culprits(request: RequestInContext, verdict: Explanation) -> str:
    """The first culprit of each large cause, once, with the way to its evidence."""
    ends_ns = {each["id"]: each["end_ns"] for each in request["batch"]["members"]} if request["batch"] else {}
    during = TimeRange(request["start_ns"] - AROUND_NS, request["end_ns"] + AROUND_NS)
    blames: dict[str, str] = {}
    for charge in verdict["causes"]:
        for culprit in charge.get("culprits", ())[:1]:
            name = culprit_name(culprit)
            shown = as_html(name)
            if "request" in culprit and name != request["id"]:
                shown = link(name, _href(name, ends_ns.get(name)))
            elif "rank" in culprit or "gpu" in culprit:
                replica = request["legs"][0]["replica"] if "leg" in culprit else request["replica"]
                shown = link(name, state.href("ranks", {"replica": replica, **state.range_keys(during)}))
            if (ms := culprit.get("ms", 0)) >= MIN_SHARE_TO_BLAME * verdict["latency_ms"]:
                cause = charge["cause"]
                cost = duration(ms) + (", inferred" if charge.get("basis") == "inferred" else "")
                blames.setdefault(name, f"<span>{colours.swatch(cause)}{shown} ({as_html(cause)}, {cost})</span>")
    title, listed = "Culprits" if len(blames) > 1 else "Culprit", " ".join([*blames.values()][:MAX_BLAMES])
    return f'<p class="culprits"><b>{title}:</b> {listed}</p>' if blames else ""


def _notes(request: RequestInContext) -> list[str]:
    notes, gaps = [], request["gaps"]
    if request["stretches"]:
        notes.append(
            "A cause's bar is as thick as its share of that stretch (to the first token, the longest gap, the rest); "
            "the order within a stretch is not known."
        )
    if typical := request["typical"]:
        notes.append(f"Typical is the median of {typical['median_of']:,} requests of its shape within half an hour.")
    else:
        notes.append("No other request of its shape completed within half an hour.")
    if gaps and gaps["source"] != "sketch":
        thinned = f"; each dot is the longest of {gaps['longest_of']}" if gaps["longest_of"] > 1 else ""
        notes.append(f"{GAP_SOURCES[gaps['source']]}{thinned}.")
    if request["observer"] == "server" and request["latency_ms"]["network"]:
        notes.append("Network is server-side.")
    return notes


def _batch(request: RequestInContext, batch: Batch | None, what: str) -> None:
    if not batch:
        page.section("The batch around it", "Not known: its source does not say when each request began.")
        return
    members, others = batch["members"], f"{batch['others']:,}{'+' if batch['capped'] else ''}"
    drawn = [member for member in members if member["pieces"] is not None]
    if batch["from_steps"]:
        title, notes = f"The batch around {what}", [f"{others} shared its steps or held the engine while it waited."]
    else:
        title = f"The requests that overlapped {what}"
        notes = [f"{others} in all. No steps are stored for it, so who shared its batch is not known."]
    if not batch["whole"]:
        notes.append("It had so many steps that only some of them were read.")
    if batch["steps_lost"]:
        notes.append("Some steps were lost.")
    if len(drawn) <= batch["others"]:
        notes.append(f"The {len(drawn) - 1} that matter most are drawn.")
    if len(drawn) > 1:
        notes.append("Click a bar to open one.")
    page.section(title, " ".join(notes))
    if not batch["others"]:
        return
    from_ms, to_ms = (0, request_charts.longest_ms(request)) if batch["whole"] else batch["window_ms"]
    figure, height = request_charts.batch(drawn, from_ms, to_ms, _href)
    key = "prefill-batch" if batch is request["prefill_batch"] else "batch"
    drawing.draw(figure, key, height)
    with st.expander("List them"):  # A label that changed would close it at a live refresh.
        if len(members) <= batch["others"]:
            st.caption(f"The first {len(members) - 1:,}.")
        tables.table(list(map(_member_row, members[1:])), key, text_columns=3, height=300)


def _member_row(member: BatchMember) -> dict[str, Value]:
    causes = sorted(member["blamed_ms"], key=lambda cause: -member["blamed_ms"][cause])
    start_ms = member["start_ms"]
    return {
        "Request": Cell(member["id"], _href(member["id"], member["end_ns"])),
        "Tenant": member["tenant"],
        "Blamed for": Cell(", ".join(causes), cause=causes[0]) if causes else None,
        "Blame ms": float(sum(member["blamed_ms"].values())) if causes else None,
        "Began at ms": None if start_ms is None else Cell(f"{start_ms:+,.0f}", fields={"": start_ms}),
        "Prompt": _tokens(member["prompt_tokens"]),
        "Output": _tokens(member["output_tokens"]),
        **{f"In {kind} ms": member["ms"].get(kind) for kind in ("prefill", "decode")},
    }


page.show("Slow requests", draw)
