import subprocess
import sys
from pathlib import Path

from lab.process import Laggard

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_applications_fallback_goes_over_its_budget(tmp_path, cli):
    with Laggard(tmp_path, "up", "--config", str(EXAMPLES / "rag_app.toml")) as up:
        up.wait_for_log("laggard: up.")
        example = [sys.executable, EXAMPLES / "rag_app.py", "--collector", up.url, "--requests", "6"]
        subprocess.run(example, check=True)
        up.wait_until(lambda: len(up.rows("flows")) == len(up.rows("requests")) == 6)
        report, text = cli("report", up.url, "--json").json(), cli("report", up.url).out
        assert sorted(row["attempts"] or 1 for row in up.rows("requests")) == [1, 1, 1, 1, 1, 2]
    routes = {route["route"]: route for route in report["flows"]}
    assert {name: (route["count"], route["budget_ms"]) for name, route in routes.items()} == {
        "/ask": (5, 800),
        "/summarise": (1, 2000),
    }
    assert routes["/ask"]["phases"]["fallback"]["over_budget"] == 1
    assert set(routes["/ask"]["phases"]) >= {"input", "context", "route", "generation", "stream", "finalisation"}
    assert "Route /ask" in text
