"""OTLP out, with the real exporters and receivers of this file's own."""

import contextlib
import gzip
import logging
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service_grpc

from lab.process import Laggard, eventually, free_port
from laggard.agent.export import exporter as export
from laggard.agent.export.call import ExportedCall
from laggard.agent.export.config import GRPC, HTTP, export_config
from laggard.errors import LaggardError
from laggard.records.rows import Records, Verdict
from laggard.records.verdicts import set_charges
from laggard.reports.requests import describe_trace
from laggard.runtime.config.settings import Settings
from laggard.sdk import Recorder
from tests.support.rows import MS, NOW, request

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


def values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Receiver(service_grpc.TraceServiceServicer):
    def __init__(self, protocol, stack):
        self.exports, self.headers, self.refusing, self.awake = [], {}, False, threading.Event()
        self.awake.set()
        self.address = f"127.0.0.1:{self._over_grpc(stack) if protocol == GRPC else self._over_http(stack)}"
        self.environment = {ENDPOINT: f"http://{self.address}", "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}
        stack.callback(self.awake.set)

    def spans(self, name=None):
        spans = [span for each in self.exports for span in each.scope_spans[0].spans]
        return [span for span in spans if name in (None, span.name)]

    def Export(self, message, context):
        if not self._take(message, dict(context.invocation_metadata())):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")
        return service.ExportTraceServiceResponse()

    def _take(self, message, headers):
        self.awake.wait()
        self.headers = {name.lower(): value for name, value in headers.items()}
        self.exports += [] if self.refusing else message.resource_spans
        return not self.refusing

    def _over_grpc(self, stack):
        server = grpc.server(ThreadPoolExecutor(1))
        service_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, None)
        return port

    def _over_http(self, stack):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                taken = self.path == "/v1/traces" and take(
                    service.ExportTraceServiceRequest.FromString(body), self.headers
                )
                with contextlib.suppress(OSError):
                    self.wfile.write(b"HTTP/1.0 %d \r\n\r\n" % (200 if taken else 401))

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return server.server_port


@pytest.fixture(params=[HTTP, GRPC])
def receiver(request):
    with contextlib.ExitStack() as stack:
        yield Receiver(request.param, stack)


@pytest.fixture
def start(receiver, monkeypatch):
    """Starts an exporter whose collector is down."""
    monkeypatch.setattr(export, "REST_S", 0.01)
    monkeypatch.setattr(export, "STOP_WAIT_S", 30)
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logging.getLogger("opentelemetry"), name, getattr(logging.getLogger("opentelemetry"), name))
    exporter = export.Exporter(f"http://127.0.0.1:{free_port()}")

    def started(**variables):
        for name, value in (receiver.environment | {"OTEL_BSP_SCHEDULE_DELAY": "0"} | variables).items():
            monkeypatch.setenv(name, value)
        exporter.start()
        return exporter

    yield started
    receiver.awake.set()
    monkeypatch.setattr(export, "STOP_WAIT_S", 30)
    exporter.stop()


def kept(id="r", reason="slow", **fields):
    row, trace = request(id, **{"sources": ["recorder"], **fields})
    return Records(requests=[row], traces=[replace(trace, reason=reason)])


def test_a_slow_call_goes_under_its_caller_with_its_phases_at_their_times(receiver, start):
    exporter = start(
        OTEL_EXPORTER_OTLP_HEADERS="x-team=a%20b",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_RESOURCE_ATTRIBUTES="zone=b",
        OTEL_SERVICE_NAME="chat",
        OTEL_TRACES_SAMPLER="parentbased_always_off",
    )
    exporter.take(kept(trace_id=TRACE_ID, parent_span_id=PARENT_ID, model="m", route="/v1/chat/completions"))
    exporter.take(kept("ordinary", "sample"))
    exporter.stop()

    *phases, whole = receiver.spans()
    assert (whole.name, whole.trace_id.hex(), whole.parent_span_id.hex()) == ("laggard.request", TRACE_ID, PARENT_ID)
    assert {(span.trace_id, span.parent_span_id) for span in phases} == {(whole.trace_id, whole.span_id)}
    cuts = [NOW + ms * MS for ms in (0, 1, 6, 26, 46, 47, 49)]
    assert [(span.name, span.start_time_unix_nano, span.end_time_unix_nano) for span in phases] == list(
        zip(["frontend", "queue", "prefill", "decode", "frontend", "network"], cuts, cuts[1:], strict=False)
    )
    assert values(whole.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.response.id": "r",
        "gen_ai.response.time_to_first_chunk": 0.027,
        "gen_ai.usage.input_tokens": 50,
        "gen_ai.usage.output_tokens": 3,
        "laggard.outcome": "completed",
        "laggard.kept_as": "slow",
        "laggard.route": "/v1/chat/completions",
        "laggard.max_gap_ms": 10,
    }
    [sent] = receiver.exports
    assert {"service.name": "chat", "zone": "b"}.items() <= values(sent.resource.attributes).items()
    assert (sent.scope_spans[0].scope.name, receiver.headers["x-team"], exporter.take_dropped()) == (
        "laggard",
        "a b",
        0,
    )


def test_a_call_seen_twice_goes_once_and_a_reused_id_goes_again(receiver, start):
    exporter = start(OTEL_BSP_MAX_EXPORT_BATCH_SIZE="10")
    exporter.take(kept(sources=["proxy"], start_ns=NOW - MS, first_scheduled_ns=None))
    exporter.take(kept())
    exporter.take(kept(reason="failed", outcome="failed", start_ns=NOW + 1000 * MS))
    exporter.stop()
    first, second = receiver.spans("laggard.request")
    assert (first.status.code, second.status.code) == (first.status.STATUS_CODE_UNSET, first.status.STATUS_CODE_ERROR)
    assert (first.parent_span_id, len(receiver.spans("queue")), len(receiver.exports)) == (b"", 2, 2)
    assert first.trace_id != second.trace_id


def test_a_refusal_is_counted_and_said_without_keys_until_it_is_over(receiver, start, monkeypatch, capfd, caplog):
    monkeypatch.setattr(export, "VERDICT_WAIT_S", 0)
    receiver.refusing = True
    exporter = start(OTEL_EXPORTER_OTLP_HEADERS="Bearer secret")
    exporter.take(kept())
    assert eventually(exporter.take_dropped) == 1
    [said] = exporter.not_visible()
    assert receiver.address in said and ("HTTP 401" in said or "UNAUTHENTICATED" in said)
    assert "secret" not in said + capfd.readouterr().err + caplog.text
    receiver.refusing = False
    exporter.take(kept("next"))
    eventually(lambda: receiver.spans() and not exporter.not_visible())


def test_a_receiver_that_hangs_costs_only_counted_drops(receiver, start, monkeypatch):
    monkeypatch.setattr(export, "STOP_WAIT_S", 0.1)
    receiver.awake.clear()
    exporter = start(OTEL_BSP_MAX_QUEUE_SIZE="3")
    for number in range(10):
        exporter.take(kept(f"r{number}"))
    assert exporter.take_dropped() == 7
    exporter.stop()
    assert exporter.take_dropped() == 3


def test_the_collectors_row_and_verdict_are_used_unless_they_are_another_calls():
    row, _ = request(sources=["proxy"], first_scheduled_ns=None)
    joined, _ = request(start_ns=NOW - MS, queue=900)
    charges = [{"cause": "queue", "ms": 900, "basis": "measured", "culprits": [{"request": "big", "tenant": "t"}]}]
    verdict = set_charges(Verdict("r", joined.end_ns, 1, 944, 44, ["queue"], [900], concurrency=1), charges)
    call = ExportedCall(row, "slow")
    call.learn(describe_trace(request(start_ns=NOW - 1000 * MS)[0], None, verdict))
    assert call.verdict is None
    call.learn(describe_trace(joined, None, verdict))
    assert (call.request.end_ns, call.spans[1]) == (joined.end_ns, ("queue", NOW, NOW + 900 * MS))
    expected = {"own_ms": 44, "cause.queue_ms": 900, "main_cause": "queue", "basis": "measured", "culprit": "big"}
    assert {name: call.attributes()[f"laggard.{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({"OTEL_SERVICE_NAME": "a", ENDPOINT: " "}, None),
        ({ENDPOINT: "http://a", "OTEL_SDK_DISABLED": "TRUE"}, None),
        ({ENDPOINT: "http://a", "OTEL_TRACES_EXPORTER": "none"}, None),
        ({ENDPOINT: "http://a", "OTEL_TRACES_SAMPLER": "always_off"}, None),
        ({"OTEL_TRACES_EXPORTER": "console, otlp"}, HTTP),
        ({ENDPOINT: "https://a"}, HTTP),
        ({ENDPOINT: "a:9000"}, GRPC),
        ({ENDPOINT: "https://a", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://b:4317"}, GRPC),
        ({ENDPOINT: "http://a:4317", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": HTTP}, HTTP),
    ],
)
def test_the_variables_turn_it_on_and_pick_the_protocol(variables, protocol):
    config = export_config(variables)
    assert (config and config.protocol) == protocol


@pytest.mark.parametrize(
    ("name", "value"),
    [
        (ENDPOINT, "http://me:secret@a:port"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "nan"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(LaggardError, match=f"^{name} is (?!.*secret)"):
        export_config({ENDPOINT: "http://a", name: value})


def test_the_sdk_is_not_loaded_while_export_is_off():
    script = "import sys, laggard.agent.service as s; s.Exporter('').start(); print('opentelemetry' in sys.modules)"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "False\n"


@pytest.mark.parametrize("receiver", [GRPC], indirect=True)
def test_a_real_agent_exports_the_verdict_and_says_what_it_cannot_scrape(receiver, tmp_path):
    environment = receiver.environment | {"OTEL_BSP_SCHEDULE_DELAY": "0"}
    with Laggard(tmp_path, "up", "--scrape", f"http://127.0.0.1:{free_port()}", env=environment) as laggard:
        laggard.wait_for_log("laggard: up.")
        recorder = Recorder(socket=Settings(data=str(laggard.data)).socket_path)
        with recorder.request("first", prompt_tokens=9) as call, recorder.step({"first": 9}, prefill=["first"]):
            call.traceparent = f"00-{TRACE_ID}-{PARENT_ID}-00"
        recorder.close()
        [span] = laggard.wait_until(lambda: receiver.spans("laggard.request"))
        story = laggard.client.get("request", id="first")["verdict"]["story"]
        assert (span.trace_id.hex(), values(span.attributes)["laggard.story"]) == (TRACE_ID, story)
        assert "No metrics from 127.0.0.1" in str(laggard.client.get("report")["not_visible"])
