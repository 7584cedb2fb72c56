import http.client
import json

import msgspec
import pytest

from lab.process import Laggard
from laggard.records.answers.health import Completeness, Context, Health
from laggard.records.answers.report import LatencyByShape, Overview, Report
from laggard.records.answers.request import Explanations, SlowList
from laggard.records.answers.timelines import GpuPoint, RequestPoint, TailTimeline, Timeline
from laggard.records.wire import BATCH_MEDIA_TYPE
from laggard.runtime import codec
from tests.support.rows import traffic


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Laggard(tmp_path_factory.mktemp("collector")) as laggard:
        laggard.wait_for_log("laggard: up.")
        laggard.client.send(codec.pack(codec.Batch("test", 1, traffic(200))))
        yield laggard


def ask(collector, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", collector.port, timeout=30)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    with connection.getresponse() as response:
        answer = response.status, response.read().decode()
    connection.close()
    return answer


def test_the_slow_list_leads_to_a_trace_whose_spans_add_up(collector):
    slowest = collector.client.get("slow", limit=5)["requests"]
    totals = [request["latency_ms"]["e2e"] for request in slowest]
    assert totals == sorted(totals, reverse=True)
    assert totals[0] == collector.client.get("report")["latency_ms"]["e2e"]["max"]
    request = collector.client.get("request", id=slowest[0]["id"])
    assert sum(span["ms"] for span in request["spans"]) == pytest.approx(totals[0])
    assert len(request["trace"]["chunk_ms"]) == request["output_tokens"]


@pytest.mark.parametrize(
    ("question", "parameters", "promised"),
    [
        ("report", {}, Report),
        ("overview", {}, Overview),
        ("latency", {}, LatencyByShape),
        ("timeline", {"of": "requests"}, Timeline[RequestPoint]),
        ("timeline", {"of": "gpus"}, Timeline[GpuPoint]),
        ("tail_timeline", {}, TailTimeline),
        ("verdicts", {"slowest": 3}, Explanations),
        ("slow", {}, SlowList),
        ("health", {}, Health),
        ("context", {}, Context),
        ("completeness", {}, Completeness),
    ],
)
def test_an_answer_has_the_type_that_its_readers_cast_it_to(collector, question, parameters, promised):
    answer = collector.client.get(question, **parameters)
    assert msgspec.convert(answer, promised).keys() == answer.keys()


def test_an_empty_range_is_not_an_error(collector, cli):
    report = cli("report", collector.url, "--end", "2001-01-01T00:00:00Z", "--json").json()
    assert (report["requests"], report["latency_ms"]) == (0, {})
    assert not any(value for value in report.values() if isinstance(value, list))
    done = cli("report", collector.url, "--since", "90s")
    assert done.code == 0
    assert "a longer --since" in done.out


def test_health_and_metrics(collector):
    assert json.loads(ask(collector, "GET", "/healthz")[1])["status"] == "ok"
    assert 'laggard_rows_received_total{table="requests"} 200.0' in ask(collector, "GET", "/metrics")[1]


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "cause"),
    [
        ("GET", "/api/v1/report?since=soon", {}, 400, "like 90s"),
        ("GET", "/api/v1/report?start_ns=-1", {}, 400, "whole number"),
        ("GET", "/api/v1/slow?metric=e2e_ms,1", {}, 400, "give one of"),
        ("GET", "/api/v1/slow?limit=9999", {}, 400, "0 to 1000"),
        ("GET", "/api/v1/records?table=system.users", {}, 400, "give one of"),
        ("GET", "/api/v1/request?id=nobody", {}, 404, "no request has that id"),
        ("GET", "/api/v1/report", {"Host": "elsewhere.example"}, 403, "only to localhost"),
        ("POST", "/api/v1/batches", {"Content_Type": "text/plain"}, 415, BATCH_MEDIA_TYPE),
        ("POST", "/api/v1/batches", {"Content_Type": BATCH_MEDIA_TYPE}, 400, "not a Laggard batch"),
        ("POST", "/api/v1/batches", {"Content_Type": BATCH_MEDIA_TYPE, "Content_Length": str(2**30)}, 413, "size"),
    ],
)
def test_a_bad_call_gets_its_cause(collector, method, path, headers, status, cause):
    answer = ask(collector, method, path, b"junk" if method == "POST" else None, **headers)
    assert answer[0] == status
    assert cause in json.loads(answer[1])["laggard_error"]
