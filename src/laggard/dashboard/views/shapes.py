"""Which sizes of request are slow?"""

import streamlit as st

from laggard.client import Json
from laggard.dashboard import charts, page
from laggard.records.latency import METRICS, TITLES
from laggard.records.shapes import bounds_label
from laggard.records.summary import LEVELS

FIGURES = {**{level: level.upper() for level in LEVELS}, "p99_over_p50": "P99/P50"}


def draw(report: Json) -> None:
    if page.nothing_completed(report):
        return
    left, right = st.columns(2)
    metric = left.selectbox("Time", METRICS, index=METRICS.index("e2e"), format_func=TITLES.__getitem__, key="metric")
    figure = right.selectbox("Figure", list(FIGURES), index=1, format_func=FIGURES.__getitem__, key="figure")
    charts.draw(charts.shape_map(report["shapes"], metric, figure), "shapes", height=360)
    page.table(
        [
            {
                "Prompt tokens": bounds_label(shape["prompt_tokens"]),
                "Output tokens": bounds_label(shape["output_tokens"]),
                **page.percentile_cells(shape["latency_ms"].get(metric)),
            }
            for shape in report["shapes"]
        ],
        text_columns=2,
    )
    st.caption(f"{page.ROUGH} Such cells are grey.")


page.show("Shapes", draw)
