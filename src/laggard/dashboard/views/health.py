"""Who reports, what was dropped, and what cannot be seen?"""

import streamlit as st

from laggard.client import Json
from laggard.dashboard import page


def draw(report: Json) -> None:
    health = page.ask("health")
    rows = [
        _row(agent["agent"], "agent", f"recording {'on' if agent['recording_on'] else 'off'}", agent)
        for agent in health["agents"]
    ]
    rows += [
        _row(
            each["replica"],
            each["process"],
            f"{each['engine']} {each['version']} {each['gpu'] or each['device']}",
            each,
        )
        for each in health["processes"]
    ]
    if rows:
        page.table(rows, text_columns=3)
    else:
        st.info("Nothing has reported in this range. Start an engine with `laggard run -- vllm serve MODEL`.")
    if not health["dropped"]:
        st.success("No drops were reported in this range.")
    said_by_agents = [line for agent in health["agents"] for line in agent["not_visible"]]
    page.not_visible(list(dict.fromkeys(report["not_visible"] + said_by_agents)))
    st.subheader("Store", anchor=False)
    st.caption(page.as_text(health["store"]))
    page.table([{"Table": name, "Rows": f"{table['rows']:,}"} for name, table in health["tables"].items()])


def _row(replica: str, part: str, about: str, heard: Json) -> Json:
    return {"Replica": replica, "Part": part, "About": about, "Last heard": f"{max(0, heard['age_s']):,.0f} s ago"}


page.show("Health", draw)
