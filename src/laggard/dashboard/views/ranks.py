"""Which rank or GPU holds the others up, and what was it doing then?"""

from typing import Literal, cast

import streamlit as st

from laggard.dashboard import page, state, tables
from laggard.dashboard.charts import drawing
from laggard.dashboard.charts import fleet as fleet_charts
from laggard.dashboard.tables import Cell, Value
from laggard.dashboard.text import as_html, html_sentence
from laggard.records.answers.fleet import DeviceAtWorst, Fleet, NoFleet
from laggard.records.answers.tail import Straggler
from laggard.records.summary import UNDER_CUDA
from laggard.runtime.units import duration

Column = Literal[
    "lag_percent", "clock_below_percent", "step_ms", "sm_clock_mhz", "temperature_c", "power_w", "memory_gib"
]
COLUMNS: dict[Column, str] = {
    "lag_percent": "Lag %",
    "clock_below_percent": "Clock below peers %",
    "step_ms": "Step ms",
    "sm_clock_mhz": "Clock MHz",
    "temperature_c": "Heat °C",
    "power_w": "Power W",
    "memory_gib": "Memory GiB",
}
NOTHING = (
    "Start the engine with `laggard run -- vllm serve MODEL` and send it traffic, or pick a longer range. "
    "On a machine with a GPU, `laggard doctor` says why it gives no readings."
)


def draw() -> None:
    fleet = cast(Fleet | NoFleet, page.ask("fleet", lines=state.get("lines")))
    if "panels" not in fleet or not (fleet["devices"] or fleet["panels"]):
        advice = "Clear the filters, or pick a longer range." if state.selection().pairs() else NOTHING
        st.html(f'<p class="notice"><b>No ranks\' steps or GPU readings in this range.</b> {html_sentence(advice)}</p>')
        return
    _stragglers(fleet)
    if fleet["panels"] or fleet["maps"]:
        page.section("Over time", _how_drawn(fleet))
        figure, height = fleet_charts.over_time(fleet)
        drawing.draw_over_time(figure, "fleet", height)
    _devices(fleet)
    page.not_visible(_not_visible(fleet["devices"]))


def _stragglers(fleet: Fleet) -> None:
    if stragglers := fleet["stragglers"]:
        estimate = " Estimated from a sample." if stragglers[0]["estimated"] else ""
        page.section("Stragglers", f"By the time that all requests lost to each, not only the slowest.{estimate}")
        tables.table(list(map(_straggler_row, stragglers)), "stragglers", text_columns=5, height=150)
    elif any(device["rank"] is not None for device in fleet["devices"]):
        limit = "" if any(each["lag_basis"] for each in fleet["devices"]) else " Lag itself is not measured here."
        st.html(f"<p><b>No request's verdict blames a rank or a GPU in this range.</b>{as_html(limit)}</p>")


def _straggler_row(each: Straggler) -> dict[str, Value]:
    cause = each["why"] if each["why"] and each["basis"] == "inferred" else "rank_straggler"
    return {
        "Straggler": Cell(f"rank {each['rank']}", cause=cause),
        "Replica": each["replica"] and Cell(each["replica"], state.href_here({"replica": each["replica"]})),
        "GPU": each["gpu"],
        "Evidence": each["basis"] + (f"; behind it {each['why']}" if each["why"] else ""),
        "Requests": Cell("those it slowed", state.href("slow", {"cause": cause, "replica": each["replica"]})),
        "Lost": Cell(duration(each["lost_ms"]), value=each["lost_ms"]),
    }


def _how_drawn(fleet: Fleet) -> str:
    notes = [f"Each point covers {fleet['bucket_s']:,.0f} s."]
    if fleet["maps"]:
        notes.append(f"Worst rows first: grey is level, full colour {fleet_charts.FULL_COLOUR_PERCENT}% or more.")
    if fleet["throttled"].keys() - {fleet_charts.AT_FULL_LOAD}:
        notes.append("Panels are shaded while a GPU was throttled by more than its power cap.")
    if fleet["share_of_steps"] < 1:
        notes.append(f"{100 * fleet['share_of_steps']:.2g}% of the steps were read.")
    if fleet["cut_short"]:
        notes.append("The range has too many readings, so this is its end: pick an earlier range for more.")
    if unread := fleet["unread_gpus"]:
        notes.append(
            f"Only the worst replicas' GPUs were read: pick a replica or a shorter range for the other {unread:,}."
        )
    return " ".join([*notes, "Drag to pick a range."])


def _devices(fleet: Fleet) -> None:
    devices, chosen = fleet["devices"], state.get("lines").splitlines()
    if not devices:
        return
    first = f"The worst {len(devices):,} of {fleet['device_count']:,}. " if len(devices) < fleet["device_count"] else ""
    page.section("Each at its worst", f"{first}Click a name to draw its lines, and again to remove them.")
    columns = {name: title for name, title in COLUMNS.items() if any(each[name] is not None for each in devices)}
    has_gpus = any(device["gpu"] for device in devices)

    def row(device: DeviceAtWorst) -> dict[str, Value]:
        name, reasons = device["name"], device["throttle_reasons"]
        lines = [each for each in chosen if each != name] if name in chosen else [*chosen[-5:], name]
        trouble = ", ".join(device["events"] + (reasons or [])) or ("not measured" if reasons is None else "none")
        trouble = "not read" if device["unread"] and not device["events"] else trouble
        gpu = {"GPU": " ".join(filter(None, [(device["gpu"] or "")[:12], device["gpu_name"]])), "Trouble": trouble}
        return {
            "Name": Cell(f"✓ {name}" if name in chosen else name, state.href_here({"lines": "\n".join(lines)})),
            **(gpu if has_gpus else {}),
            **{title: device[figure] for figure, title in columns.items()},
        }

    tables.table(list(map(row, devices)), "ranks-and-gpus", text_columns=3 if has_gpus else 1, height=300)


def _not_visible(devices: list[DeviceAtWorst]) -> list[str]:
    ranks, lines = [device for device in devices if device["rank"] is not None], []
    with_peers = [device for device in ranks if device["has_peers"]]
    if not ranks:
        lines.append("No rank's steps were recorded, so lag is not measured. `laggard run` records them.")
    elif not with_peers:
        lines.append("No rank has a peer that does the same work, so none can lag behind another.")
    if blind := [each for each in with_peers if not each["lag_basis"]]:
        why = UNDER_CUDA if any(each["gpu"] for each in blind) else "Their time in collectives was not recorded."
        lines.append(f"Lag is not measured for {len(blind):,} of {len(ranks):,} ranks. {why}")
    if sampled := sum(each["lag_basis"] == "sampled" for each in ranks):
        lines.append(f"For {sampled:,} ranks, lag is inferred from one collective a step, so it may be far more.")
    if not any(device[figure] is not None for device in devices for figure in ("sm_clock_mhz", "temperature_c")):
        lines.append("No GPU's clock or temperature was read. On a machine with a GPU, `laggard doctor` says why.")
    return lines


page.show("Ranks and GPUs", draw)
