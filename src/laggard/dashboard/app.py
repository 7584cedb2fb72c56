"""The script that Streamlit runs: one question a page. `page.py` says how to write one."""

from pathlib import Path

import streamlit as st

from laggard.dashboard import page, sidebar, state
from laggard.dashboard.text import link
from laggard.errors import LaggardError
from laggard.runtime.links import PAGES

HERE = Path(__file__).parent
TITLES = {"": "Overview", "ranks": "Ranks and GPUs", "slow": "Slow requests"}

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
    sidebar.draw_menu(titles, current.url_path)
    sidebar.draw_controls()
    st.html(f"<script>{(HERE / 'links.js').read_text()}</script>", unsafe_allow_javascript=True)
try:
    state.check()
except LaggardError as error:
    page.say_error(error)
    st.html(f'<p class="drawn">{link("Start again from the overview", "./")}</p>')
else:
    current.run()
