from pathlib import Path

import numpy as np
import pytest
from streamlit.testing.v1 import AppTest

from benchmarks.compare import timings
from laggard.dashboard import page, source
from laggard.reports.comparing.verdict import compare
from laggard.runtime.client import Client
from laggard.runtime.config.settings import Settings

HOSTILE = "<img src=x>"


@pytest.fixture
def show(monkeypatch):
    """Draws the page for a URL's query. Gives its HTML, and what it asked the collector."""
    ms = np.random.default_rng(0).lognormal(5, 0.1, 600)
    context = {"recording": None, "stored": None, "filters": {"replica": ["a", HOSTILE, "c"]}}
    answers, asked = {"context": context, "compare": compare(timings(e2e=ms), timings(e2e=2 * ms))}, {}
    answers["completeness"] = {"summary": ""}

    def answer(_client, question, **parameters):
        asked[question] = parameters
        return answers[question]

    def draw(query):
        app = AppTest.from_file(Path(page.__file__).parent / "views/compare.py", default_timeout=120)
        app.session_state["page"] = "compare"
        app.query_params.update(query)
        assert not app.run().exception
        assert len(app.get("plotly_chart")) == 2
        return "".join(each.proto.body for each in app.get("html")), asked["compare"]

    monkeypatch.setattr(Client, "get", answer)
    monkeypatch.setattr(source, "collector", source.Collector(Settings()))
    return draw


def test_a_range_is_set_against_the_one_before_it(show):
    html, asked = show({"from": "5000", "to": "7000"})
    edges = [asked[f"{side}.{edge}_ns"] // 10**6 for side in ("before", "after") for edge in ("start", "end")]
    assert edges == [3000, 5000, 5000, 7000]
    assert "<b>Worse</b>: end-to-end P99 rose" in html


def test_two_replicas_come_from_the_url_and_their_names_stay_text(show):
    html, asked = show({"by": "replica", "before.replica": "c"})
    assert (asked["before.replica"], asked["after.replica"]) == ("c", HOSTILE)
    assert "&lt;img" in html
    assert HOSTILE not in html
