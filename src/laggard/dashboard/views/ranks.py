"""How long does each rank take for a step, and how is its GPU?"""

import streamlit as st

from laggard.client import Json
from laggard.dashboard import charts, page
from laggard.units import duration

GPU_PANELS = {"sm_clock_mhz": "SM clock (MHz)", "temperature_c": "Heat (°C)", "power_w": "Power (W)"}


def draw(report: Json) -> None:
    for each in report["stragglers"]:
        where = f"Rank {each['rank']} of {each['replica']}" + (f", on {each['gpu'][:12]}," if each["gpu"] else "")
        why = f"; behind it {each['why']}" if each["why"] else ""
        st.warning(page.as_text(f"{where} cost requests {duration(each['lost_ms'])} ({each['basis']}{why})."))
    st.subheader("Step times", anchor=False)
    if report["ranks"]:
        _ranks(report["ranks"])
    else:
        st.info("No rank's steps in this range. Start the engine with `laggard run` and send it traffic.")
    st.subheader("GPUs", anchor=False)
    if report["gpus"]:
        _gpus(report["gpus"])
    else:
        st.info("No GPU readings in this range. On a machine with a GPU, `laggard doctor` says why.")


def _ranks(ranks: list[Json]) -> None:
    several = len({rank["replica"] for rank in ranks}) > 1

    def name(rank: Json) -> str:
        return f"{rank['replica']} rank {rank['rank']}" if several else f"rank {rank['rank']}"

    panels, kinds = {"step_p50_ms": "Step P50 (ms)", "step_p99_ms": "Step P99 (ms)"}, {"step_ms": "step"}
    if any(rank["collective_ms"] and rank["collective_ms"]["max"] for rank in ranks):
        panels["collective_p50_ms"], kinds["collective_ms"] = "Collectives P50 (ms)", "in collectives"
        st.caption("Ranks wait for each other, so their steps are alike. The slow one waits least in collectives.")
    charts.draw(charts.over_time(page.ask("timeline", of="ranks"), panels, name), "ranks", 60 + 140 * len(panels))
    rows = [
        {"Rank": name(rank), "GPU": rank["gpu"] or "-", "Time": title, **page.percentile_cells(rank[kind])}
        for kind, title in kinds.items()
        for rank in ranks
    ]
    page.table(rows, text_columns=3)
    st.caption(page.ROUGH)


def _gpus(gpus: list[Json]) -> None:
    def span(reading: Json | None) -> str:
        return f"{reading['min']:,.0f}–{reading['max']:,.0f}" if reading else "not measured"

    timeline = page.ask("timeline", of="gpus")
    charts.draw(charts.over_time(timeline, GPU_PANELS, lambda point: point["uuid"][:12]), "gpus", height=480)
    st.caption(f"Each point is the lowest clock, and the most heat and power, of {timeline['bucket_s']} s.")
    rows = [
        {
            "GPU": gpu["uuid"][:12],
            "Name": gpu["name"],
            "Rank": ", ".join(map(str, gpu["ranks"])) or "-",
            "Throttling, errors": ", ".join(gpu["trouble"])
            or ("not measured" if gpu["throttle_reasons"] is None else "none"),
            **{title: span(gpu[reading]) for reading, title in GPU_PANELS.items()},
        }
        for gpu in gpus
    ]
    page.table(rows, text_columns=4)


page.show("Ranks and GPUs", draw)
