"""What every page shares: asking the collector, live refresh, and the states with nothing to draw."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import streamlit as st

from laggard.client import Client, Json
from laggard.errors import LaggardError
from laggard.records.summary import LEVELS
from laggard.settings import Settings
from laggard.units import DEFAULT_SINCE, number

RANGES = ("5m", "15m", "1h", "6h", DEFAULT_SINCE, "7d", "30d")
REFRESH_S = 2
ROUGH = "\\* Rough: fewer than 5 values lie beyond this percentile."


@st.cache_data(ttl=1, max_entries=64, show_spinner=False)
def _cached(url: str, question: str, parameters: dict[str, object]) -> Json:
    return Client(url, timeout_s=60).get(question, **parameters)


def ask(question: str, **parameters: object) -> Json:
    url = os.environ.get("LAGGARD_COLLECTOR") or Settings().collector_url
    return _cached(url, question, {"since": st.session_state.get("since", DEFAULT_SINCE), **parameters})


def as_text(text: object) -> str:
    """For Markdown. Labels come from traffic, and an image tag in one would make the browser fetch it."""
    # Links and :emoji: are found after escapes are read, so only a word joiner keeps them as text.
    unlinked = re.sub(r"(:(?=[^\s\d])|@|www)", "\\1\u2060", " ".join(str(text).split()), flags=re.IGNORECASE)
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", unlinked)


def sentence(text: str) -> str:
    """For Markdown: text in which `commands` stay commands."""
    parts = " ".join(text.split()).split("`")
    if len(parts) % 2 == 0:
        return as_text(text)
    return "".join(f" `{part}` " if position % 2 else as_text(part) for position, part in enumerate(parts))


def show(title: str, draw: Callable[[Json], None], live: bool = True) -> None:
    """Draws a page from the range's report, again every few seconds while Live is on."""
    st.title(title, anchor=False)

    @st.fragment(run_every=REFRESH_S if live and st.session_state.get("live", True) else None)
    def body() -> None:
        try:
            report = ask("report")
            if report["recording"]:
                st.info(f"**This is a recording, not live traffic:** {as_text(report['recording'])}")
            draw(report)
        except LaggardError as error:
            st.error(sentence(str(error)))

    body()


def nothing_completed(report: Json) -> bool:
    """Says what to do when there is no latency to draw."""
    if not report["requests"]:
        st.info(
            f"{as_text(report['summary'])} Start an engine with `laggard run -- vllm serve MODEL` and send it "
            "traffic, or pick a longer range."
        )
    return not report["requests"]


def percentile_cells(figures: Json | None) -> dict[str, str]:
    if figures is None:
        return {"Count": "not measured", **{f"{level.upper()} ms": "" for level in LEVELS}, "P99/P50": ""}
    cells = {f"{level.upper()} ms": number(figures[level]) + "*" * (level in figures["too_few"]) for level in LEVELS}
    ratio = figures["p99_over_p50"]
    return {"Count": f"{figures['count']:,}", **cells, "P99/P50": "" if ratio is None else f"{ratio:.1f}×"}


def table(rows: Sequence[dict[str, Any]], text_columns: int = 1) -> None:
    """Cells are plain text. Columns after the first few hold figures and stand right."""
    figures = {name: st.column_config.TextColumn(alignment="right") for name in list(rows[0])[text_columns:]}
    st.dataframe(rows, hide_index=True, height="content" if len(rows) <= 16 else 500, column_config=figures)


def not_visible(lines: Sequence[str]) -> None:
    if lines:
        st.subheader("Not visible", anchor=False)
        st.markdown("\n".join(f"- {sentence(line)}" for line in lines))
