"""Which requests were slowest, and where did one's time go?"""

import streamlit as st

from laggard.client import Json
from laggard.dashboard import charts, page
from laggard.records.latency import PHASES, TITLES
from laggard.records.rows import OUTCOMES
from laggard.units import duration, utc

ORDERS = ("e2e", "ttft", "max_gap", *PHASES)
KEPT = {
    "slow": "Its trace was kept because it was above the P99 of its shape.",
    "failed": "Its trace was kept because it failed.",
    "sample": "Its trace was kept as part of the uniform sample.",
    "file": "Its trace came from a file.",
}


def draw(_report: Json) -> None:
    left, right = st.columns(2)
    metric = left.selectbox("Slowest by", ORDERS, format_func=TITLES.__getitem__)
    outcome = right.selectbox("Outcome", OUTCOMES)
    # The list holds still once a row is picked, or a refresh would slide another request under the mark.
    key = f"list-{metric}-{outcome}-{st.session_state.get('since')}"
    if not (st.session_state.get(key, {}).get("selection", {}).get("rows") and st.session_state.get("listed")):
        st.session_state["listed"] = page.ask("slow", metric=metric, outcome=outcome)["requests"]
    requests = st.session_state["listed"]
    detail, picked = st.container(), []
    if requests:
        st.caption("Pick a row to see that request. The list holds still while one is picked.")
        rows = [_row(request) for request in requests]
        figures = {name: st.column_config.NumberColumn(format="%.0f") for name in rows[0] if name.endswith(" ms")}
        options: Json = {"hide_index": True, "column_config": figures, "placeholder": "-"}
        picked = st.dataframe(rows, key=key, on_select="rerun", selection_mode="single-row", **options).selection.rows
    if picked:
        st.query_params.update(id=requests[picked[0]]["id"], end_ns=str(requests[picked[0]]["end_ns"]))
    with detail:
        if "id" in st.query_params:
            _request(page.ask("request", id=st.query_params["id"], end_ns=st.query_params.get("end_ns")))
        elif requests:
            _request(page.ask("request", id=requests[0]["id"], end_ns=requests[0]["end_ns"]))
        else:
            st.info(f"No {outcome} requests in this range. Send traffic, or pick a longer range.")


def _row(request: Json) -> Json:
    times = request["latency_ms"]
    return {
        "Request": request["id"],
        "Ended (UTC)": f"{utc(request['end_ns']):%m-%d %H:%M:%S}",
        "Tenant": request["tenant"],
        "Mostly": request["main_cause"] and request["main_cause"]["cause"],
        "Prompt": request["prompt_tokens"],
        "Output": request["output_tokens"],
        **{f"{title} ms": times[name] for name, title in (("e2e", "Total"), ("ttft", "TTFT"), ("max_gap", "Gap"))},
    }


def _request(request: Json) -> None:
    st.markdown(f"#### {page.as_text(request['id'])}: {duration(request['latency_ms']['e2e'])}", anchors=False)
    facts = [request["outcome"]]
    facts += [f"{name} {request[name]}" for name in ("tenant", "model", "route", "replica") if request[name]]
    facts += [f"{n:,} {side} tokens" for side in ("prompt", "output") if (n := request[f"{side}_tokens"]) is not None]
    facts += [f"{duration(ms)} in collectives"] if (ms := request["latency_ms"]["collective"]) else []
    st.caption(page.as_text(" · ".join(facts)))
    if request["verdict"]:
        st.markdown(page.as_text(request["verdict"]["story"]))
    trace = request["trace"]
    charts.draw(
        charts.waterfall(request), f"waterfall-{request['start_ns']}", 380 if trace and trace["gap_ms"] else 260
    )
    note = KEPT[trace["reason"]] if trace else "Its token times were not kept, only its phases."
    st.caption(note + " Network is server-side: until the last byte was sent." * (request["observer"] == "server"))


page.show("Slow requests", draw)
