"""The page alone, on a collector's canned answers."""

from dataclasses import asdict
from pathlib import Path

import pytest
from streamlit.testing.v1 import AppTest

from laggard.dashboard import page as shell
from laggard.records.alerts import Alert
from laggard.records.counting import Percentiles, Sums
from laggard.reports.objectives.suggest import suggest
from laggard.reports.objectives.verdict import judge
from laggard.runtime.config.objectives import parse_objective

S = 10**9
OBJECTIVE = parse_objective("e2e p99 < 1s over 30d by tenant")
ALERT = Alert(
    "ObjectiveBreached",
    1000 * S,
    "It broke for <img src=x>.",
    cause="queueing",
    culprit="tenant dune",
    advice="Add a replica.",
    range_url="https://elsewhere.example/laggard/?from=1&to=2",
    request_url="javascript:alert(1)",
)


@pytest.fixture
def drawn(monkeypatch):
    def draw(alerts, **answers):
        quiet = {"objectives": [], "firing": [], "recent": [], "deliveries": [], "evaluator": "a collector"}
        answers |= {"alerts": quiet | alerts, "changes": {"changes": []}}
        monkeypatch.setattr(shell, "ask", lambda question, **_: answers[question])
        monkeypatch.setattr(shell, "show", lambda _, draw, **__: draw())
        app = AppTest.from_file(str(Path(shell.__file__).parent / "views/objectives.py"), default_timeout=60)
        app.session_state["page"] = "objectives"
        assert not app.run().exception
        return "".join(each.proto.body for each in app.get("html"))

    return draw


def test_alerts_bring_their_cause_as_text_and_link_within_the_dashboard(drawn):
    resolved = asdict(ALERT) | {"summary": "An old one.", "ends_ns": 1600 * S}
    deliveries = [{"receiver": "Slack", "waiting": 2, "last_error": "HTTP 500"}]
    html = drawn({"firing": [asdict(ALERT)], "recent": [resolved], "deliveries": deliveries}, suggest=suggest([], 0))
    shown = "&lt;img src=x&gt;", "tenant dune", "Add a replica.", '"./?from=1&amp;to=2"', "10 minutes", "HTTP 500"
    assert [said for said in (*shown, "Set an objective", "P99 needs 500") if said not in html] == []
    assert [said for said in ("<img", "javascript:", "elsewhere") if said in html] == []


def test_the_time_that_an_alert_was_open_is_not_called_its_faults_duration(drawn):
    resolved = asdict(ALERT) | {"summary": "ObjectiveBreached lasted 40 s.", "ends_ns": 1600 * S}
    html = drawn({"recent": [resolved]}, suggest=suggest([], 0))
    assert "<th>Open for</th>" in html
    assert "Lasted" not in html


def test_an_objective_shows_its_budget_its_burn_and_how_much_of_its_window_it_covers(drawn):
    [entry] = judge(OBJECTIVE, [Sums(0, "dune", "completed", 1000, 1000, 4, 0)], {"dune": Percentiles(100, 800)})
    entry |= {"met": True, "label": "Met", "window_s": 30 * 86400, "covered_s": 3 * 86400, "runs_out_ns": None}
    entry |= {"burn_rates": {"1h": 2.5}, "burn_window": "1h"}
    point = {"t_ns": 0, "total": 1000, "bad": 4, "met": True, "burn_rate": 0.4, "budget_left": 0.6}
    trend = {"bucket_s": 60, "points": [point]}
    html = drawn({"objectives": [OBJECTIVE.text]}, objective={"groups": [entry]}, objective_trend=trend)
    assert [said for said in ("Met", "dune", "800 ms", "60%", "2.50×", "3 days of 30 days") if said not in html] == []
