"""The script that Streamlit runs: one question a page."""

import streamlit as st

from laggard.dashboard.page import RANGES
from laggard.units import DEFAULT_SINCE

st.set_page_config(page_title="Laggard", layout="wide")
navigation = st.navigation(
    [
        st.Page("views/overview.py", title="Overview", default=True),
        st.Page("views/shapes.py", title="Shapes"),
        st.Page("views/ranks.py", title="Ranks and GPUs"),
        st.Page("views/slow.py", title="Slow requests"),
        st.Page("views/health.py", title="Health"),
    ]
)
st.sidebar.selectbox("Last", RANGES, index=RANGES.index(DEFAULT_SINCE), key="since", bind="query-params")
st.sidebar.toggle("Live", value=True, key="live", bind="query-params")
navigation.run()
