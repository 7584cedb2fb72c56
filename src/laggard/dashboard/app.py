"""The script that Streamlit runs: the sidebar, then the chosen page. `page.py` says how to write one."""

from collections.abc import Mapping
from html import escape
from pathlib import Path

import streamlit as st

from laggard.dashboard import page, state
from laggard.dashboard.text import as_text, link
from laggard.errors import LaggardError
from laggard.records.selection import LABEL_PREFIX, is_selector
from laggard.runtime.links import PAGES
from laggard.runtime.units import DEFAULT_SINCE

HERE = Path(__file__).parent
TITLES = {"": "Overview", "ranks": "Ranks and GPUs", "slow": "Slow requests"}
RANGES = ("5m", "15m", "1h", "6h", DEFAULT_SINCE, "7d", "30d")
_FIXED = "fixed"


def draw_menu(titles: Mapping[str, str], current: str) -> None:
    """Streamlit's own menu would drop the range and the filters."""
    links = "".join(
        f'<a href="{escape(state.href(path))}"{" aria-current=page" if path == current else ""}>{title}</a>'
        for path, title in titles.items()
    )
    st.html(f'<nav class="menu"><b>Laggard</b>{links}</nav>')


def draw_controls() -> None:
    if not state.opened_files():
        _range()
        live = state.live_is_on()
        st.toggle(
            "Live", key=state.widget("live", live), on_change=state.change, args=({"live": "0" if live else None},)
        )
    _filters()
    zones = dict.fromkeys(filter(None, ("UTC", st.context.timezone, state.get("tz"))))
    page.choose("Time zone", "tz", {zone: zone for zone in zones})


def _range() -> None:
    since = state.get("since", DEFAULT_SINCE)
    titles = {_FIXED: "Selected range"} if state.is_fixed() else {}
    titles |= {each: f"Last {each}" for each in (*RANGES, since)}
    widget = state.widget("range", _FIXED if state.is_fixed() else since)

    def changed() -> None:
        state.change({"since": st.session_state[widget], "from": None, "to": None})

    st.selectbox("Range", list(titles), format_func=titles.__getitem__, key=widget, on_change=changed)


def _filters() -> None:
    """Only those that would narrow something, or already do."""
    try:
        found = page.ask_context()["filters"]
        if st.session_state["page"] == "flow":  # The application has routes of its own.
            found = {"route": page.ask("flows", route=None)["routes"]}
    except LaggardError:
        found = {}  # The page says why.
    for key in dict.fromkeys([*found, *filter(is_selector, state.shared())]):
        values = [*found.get(key, ()), *filter(None, [state.get(key)])]
        if len(values) > 1 or state.get(key):
            options = {"": "All", **{value: page.filter_label(key, value) for value in values}}
            # The list has an e-mail address only as its pseudonym.
            page.choose(as_text(key.removeprefix(LABEL_PREFIX).capitalize()), key, options, typed=key == "tenant")


titles = {path: TITLES.get(path, path.capitalize()) for path in PAGES}
current = st.navigation(
    [
        st.Page(f"views/{path or 'overview'}.py", title=title, url_path=path or None, default=not path)
        for path, title in titles.items()
    ],
    position="hidden",
)
st.session_state["page"] = current.url_path
st.set_page_config(page_title=f"{current.title} · Laggard", layout="wide", initial_sidebar_state=210)
st.html(HERE / "style.css")
with st.sidebar:
    draw_menu(titles, current.url_path)
    draw_controls()
    st.html(f"<script>{(HERE / 'browser.js').read_text()}</script>", unsafe_allow_javascript=True)
try:
    state.check()
except LaggardError as error:
    page.say_error(error)
    st.html(f'<p class="drawn">{link("Start again from the overview", "./")}</p>')
else:
    current.run()
