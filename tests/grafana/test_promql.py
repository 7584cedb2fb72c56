"""The Prometheus dashboards' own queries, on a real Prometheus that scrapes a real collector."""

import json
import re
import shutil
import subprocess
import time
import urllib.request
from urllib.parse import urlencode

import pytest

from lab.process import Laggard, eventually, free_port
from laggard.records.latency import TITLES
from laggard.records.metrics import HEADLINE_METRICS
from laggard.records.shapes import SHAPES_BY_NAME, shape_bounds
from laggard.runtime import codec
from tests.grafana import expand
from tests.grafana.scene import AWKWARD, scene

pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs `prometheus` on PATH")

DASHBOARDS = expand.dashboards("prometheus")
PANELS = [(page, panel["title"]) for page, dashboard in DASHBOARDS.items() for panel in dashboard["panels"]]


class Prometheus:
    def __init__(self, port):
        self._url, self._opener = (
            f"http://127.0.0.1:{port}",
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )

    def ask(self, route, **parameters):
        with self._opener.open(f"{self._url}/api/v1/{route}?{urlencode(parameters)}", timeout=60) as answer:
            return json.load(answer)["data"]

    def scrape_of(self, requests):
        """The time in milliseconds of a scrape that saw that many."""

        def seen():
            query = f"timestamp(laggard_store_up) and on () sum(laggard_requests_total) == {requests}"
            try:
                found = self.ask("query", query=query)["result"]
            except OSError:  # It is still starting.
                return None
            return found and round(float(found[0]["value"][1]) * 1000)

        return eventually(seen)

    def __call__(self, page, title, **chosen):
        """Each series' values by its legend. The range runs from one scrape to another, so nothing is extrapolated."""
        series, range_ms, end_s = {}, self.to_ms - self.from_ms, self.to_ms / 1000
        steps = {"start": self.from_ms / 1000, "end": end_s, "step": f"{range_ms}ms"}
        for target in expand.panel("prometheus", page, title)["targets"]:
            query = expand.promql(target["expr"], DASHBOARDS[page], range_ms + 1, **chosen)
            when = {"time": end_s} if target["instant"] else steps
            for each in self.ask("query" if target["instant"] else "query_range", query=query, **when)["result"]:
                legend = re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"]).format(group="", **each["metric"])
                series[legend] = float((each.get("value") or each["values"][-1])[1])
        return series


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    with Laggard(folder, "up", "--slo", "e2e p90 < 600ms over 30d") as laggard:
        # A rise shows only in a series that was scraped before, so other traffic comes first.
        (earlier, _), (records, span) = scene(8, ago_s=250, seed=2), scene(60, ago_s=200, seed=3)
        laggard.wait_for_log("laggard: up.")
        laggard.client.send(codec.pack(codec.Batch("test", 1, earlier)))
        config = (expand.FOLDER / "prometheus/prometheus.yml").read_text()
        (folder / "prometheus.yml").write_text(config.replace(":4318", f":{laggard.port}").replace("15s", "2s"))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
        command += [f"--web.listen-address=127.0.0.1:{port}", "--scrape.discovery-reload-interval=200ms"]
        with (folder / "prometheus.log").open("w") as log, subprocess.Popen(command, cwd=folder, stderr=log) as process:
            try:
                prometheus = Prometheus(port)
                prometheus.from_ms = prometheus.scrape_of(len(earlier.requests))
                for _resend in range(2):
                    laggard.client.send(codec.pack(codec.Batch("test", 2, records)))
                sent_ms, total = time.time() * 1000, len(earlier.requests) + len(records.requests)
                # Ranges get 1 ms more, to hold their first scrape. What is extrapolated to it must round to no request.
                after_ms = max(sent_ms, prometheus.from_ms + 3 * total)
                prometheus.to_ms = eventually(lambda: (t_ms := prometheus.scrape_of(total)) > after_ms and t_ms)
                prometheus.report = laggard.client.get("report", **span._asdict())
                laggard.stop()
                yield prometheus
            finally:
                process.kill()


@pytest.mark.parametrize(("page", "title"), PANELS)
def test_a_panel_has_data(prometheus, page, title):
    series = prometheus(page, title, model="chat", replica="blue")
    assert series
    assert all(abs(value) < 1e12 for value in series.values())


def test_variables_list_their_choices(prometheus):
    choices = {"model": ["chat", AWKWARD], "replica": ["blue"]}
    for dashboard in DASHBOARDS.values():
        for variable in (each for each in dashboard["templating"]["list"] if each["type"] == "query"):
            family, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert prometheus.ask(f"label/{label}/values", **{"match[]": family}) == choices[variable["name"]]


def test_counts_are_the_reports_and_percentiles_within_five_percent(prometheus):
    report = prometheus.report
    counts = prometheus("overview", "Completed") | prometheus("overview", "Failed")
    assert counts == {"completed": report["requests"], "failed": report["failed"]}
    for metric in HEADLINE_METRICS:
        p99_s = prometheus("overview", f"P99: {TITLES[metric]}")["P99"]
        assert p99_s * 1000 == pytest.approx(report["latency_ms"][metric]["p99"], rel=0.05)


def test_shapes_are_the_reports(prometheus):
    def reported(name):
        [shape] = [s for s in prometheus.report["shapes"] if shape_bounds(SHAPES_BY_NAME[name]).items() <= s.items()]
        return shape

    counts = prometheus("shapes", "Requests")
    assert counts == {name: reported(name)["requests"] for name in counts}
    assert sum(counts.values()) == prometheus.report["requests"]
    # Where requests are few, a report's P99 lies between two that are far apart, and a histogram's at one of them.
    latency = {name: reported(name)["latency_ms"]["e2e"] for name in counts}
    expected = {name: each["p99"] / 1000 for name, each in latency.items() if "p99" not in each["too_few"]}
    drawn = prometheus("shapes", f"P99: {TITLES['e2e']}")
    assert expected
    assert {name: drawn[name] for name in expected} == pytest.approx(expected, rel=0.1)


def test_the_tail_has_no_shares_when_few_requests_have_verdicts(prometheus):
    [target] = expand.panel("prometheus", "overview", "Where the tail's time went")["targets"]
    query = expand.promql(target["expr"], DASHBOARDS["overview"], prometheus.to_ms - prometheus.from_ms + 1)
    # As if the verdicts held a tenth of each band's time.
    thinned = re.sub(r"(increase\(laggard_band_cause_seconds_total.*?end\(\)\))", r"(\1 / 10)", query)
    assert prometheus.ask("query", query=query, time=prometheus.to_ms / 1000)["result"]
    assert prometheus.ask("query", query=thinned, time=prometheus.to_ms / 1000)["result"] == []


def test_causes_and_stragglers_are_the_reports(prometheus):
    report, shares = prometheus.report, prometheus("overview", "Where the tail's time went")
    expected = {cause["cause"]: cause["share"] for cause in report["causes"]}
    expected["own"] = report["tail"]["own_shares"]["e2e"]
    assert sum(share > 0.05 for share in expected.values()) > 2
    assert {name: shares.get(name, 0) for name in expected} == pytest.approx(expected, abs=0.05)
    [straggler] = report["stragglers"]
    assert prometheus("ranks", "Stragglers") == {"blue rank 1": pytest.approx(straggler["lost_ms"] / 1000, rel=0.01)}
