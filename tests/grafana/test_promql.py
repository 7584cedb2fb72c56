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
from laggard.collector.metrics import SCRAPES_AT_ZERO
from laggard.records.latency import TITLES
from laggard.records.metrics import HEADLINE_METRICS, MIN_SHAPE_REQUESTS
from laggard.records.shapes import SHAPES_BY_NAME, shape_bounds
from laggard.runtime import codec
from tests.grafana import expand
from tests.grafana.scene import AWKWARD, RESTART, scene
from tests.support.manual import DOCS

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

    def scrape_of(self, requests, after_ms=0):
        """The time in milliseconds of a scrape that saw that many."""

        def seen():
            query = f"timestamp(laggard_store_up) and on () sum(laggard_requests_total) == {requests}"
            try:
                found = self.ask("query", query=query)["result"]
            except OSError:  # It is still starting.
                return None
            return found and (t_ms := round(float(found[0]["value"][1]) * 1000)) > after_ms and t_ms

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
    with Laggard(folder, "up", "--slo", "e2e p90 < 600ms over 30d", "--histograms", "replica") as laggard:
        # A rise shows only in a series that was scraped before, so other traffic comes first.
        (earlier, _), (records, span) = scene(8, ago_s=250, seed=2), scene(60, ago_s=200, seed=3, restarts=True)
        laggard.wait_for_log("laggard: up.")
        laggard.client.send(codec.pack(codec.Batch("test", 1, earlier)))
        config = (expand.FOLDER / "prometheus/prometheus.yml").read_text()
        (folder / "prometheus.yml").write_text(config.replace(":4318", f":{laggard.port}").replace("15s", "2s"))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
        command += [f"--web.listen-address=127.0.0.1:{port}", "--scrape.discovery-reload-interval=200ms"]
        with (folder / "prometheus.log").open("w") as log, subprocess.Popen(command, cwd=folder, stderr=log) as process:
            try:
                prometheus = Prometheus(port)
                prometheus.from_ms = 0
                for _ in range(SCRAPES_AT_ZERO + 1):
                    prometheus.from_ms = prometheus.scrape_of(len(earlier.requests), prometheus.from_ms)
                for _resend in range(2):
                    laggard.client.send(codec.pack(codec.Batch("test", 2, records)))
                sent_ms, total = time.time() * 1000, len(earlier.requests) + len(records.requests)
                # Ranges get 1 ms more, to hold their first scrape. What is extrapolated to it must round to no request.
                after_ms = max(sent_ms, prometheus.from_ms + 3 * total)
                for _ in range(SCRAPES_AT_ZERO + 1):
                    after_ms = prometheus.scrape_of(total, after_ms)
                prometheus.report = laggard.client.get("report", **span._asdict())
                prometheus.whole = laggard.client.get("report")
                hourly = 'sum(laggard_shape_percentile_seconds{window="1h", metric="e2e", percentile="p50"})'
                medians_s = sum(shape["latency_ms"]["e2e"]["p50"] for shape in prometheus.whole["shapes"]) / 1000
                eventually(lambda: prometheus.ask("query", query=f"abs({hourly} - {medians_s}) < 1e-6")["result"])
                eventually(lambda: prometheus.ask("query", query="laggard_change_age_seconds")["result"])
                prometheus.to_ms, prometheus.restart_ms = prometheus.scrape_of(total), span.start_ns // 10**6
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


def test_a_restart_is_marked_at_its_own_time(prometheus):
    for dashboard in DASHBOARDS.values():
        [marks] = dashboard["annotations"]["list"]
        query = expand.promql(marks["target"]["expr"], dashboard, prometheus.to_ms - prometheus.from_ms, model="chat")
        steps = {"start": prometheus.from_ms / 1000, "end": prometheus.to_ms / 1000, "step": 1}
        [series] = prometheus.ask("query_range", query=query, **steps)["result"]
        assert series["metric"][marks["textFormat"].strip("{}")] == RESTART
        assert {float(value) for _, value in series["values"]} == {prometheus.restart_ms}


def test_counts_are_the_reports_and_percentiles_within_five_percent(prometheus):
    report = prometheus.report
    counts = prometheus("overview", "Completed") | prometheus("overview", "Failed")
    assert counts == {"completed": report["requests"], "failed": report["failed"]}
    for metric in HEADLINE_METRICS:
        p99_s = prometheus("overview", f"P99: {TITLES[metric]}")["P99"]
        print(f"{metric}: P99 is off by {p99_s * 1000 / report['latency_ms'][metric]['p99'] - 1:.1%}")
        assert p99_s * 1000 == pytest.approx(report["latency_ms"][metric]["p99"], rel=0.05)


def test_shapes_are_the_reports(prometheus):
    def reported(name, report=prometheus.report):
        [shape] = [s for s in report["shapes"] if shape_bounds(SHAPES_BY_NAME[name]).items() <= s.items()]
        return shape

    counts = prometheus("shapes", "Requests")
    assert counts == {name: reported(name)["requests"] for name in counts}
    assert sum(counts.values()) == prometheus.report["requests"]
    for metric in HEADLINE_METRICS:
        drawn = prometheus("shapes", f"P99: {TITLES[metric]}")
        assert drawn.keys() >= {name for name, count in counts.items() if count >= MIN_SHAPE_REQUESTS} != set()
        expected = {name: reported(name, prometheus.whole)["latency_ms"][metric]["p99"] / 1000 for name in drawn}
        assert drawn == pytest.approx(expected, rel=0.001)


def test_the_manuals_queries_give_the_reports_p99(prometheus):
    queries = re.findall(r"(?m)^\| [^|]+ \| `(.*laggard_.*)` \|$", (DOCS / "deploy/grafana.md").read_text())
    assert len(queries) == 3
    range_ms, p99_s = prometheus.to_ms - prometheus.from_ms + 1, prometheus.report["latency_ms"]["ttft"]["p99"] / 1000
    for query, within in zip(queries, (0.05, 0.2, 0.26), strict=True):
        found = prometheus.ask("query", query=query.replace("5m", f"{range_ms}ms"), time=prometheus.to_ms / 1000)
        assert [float(each["value"][1]) for each in found["result"]] == [pytest.approx(p99_s, rel=within)], query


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
