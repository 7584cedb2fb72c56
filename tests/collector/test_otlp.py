import asyncio
import gzip
import http.client
import json
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from types import SimpleNamespace

import grpc
import pytest
from aiohttp import web
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from laggard.collector import otlp
from laggard.collector.otlp import JSON, MAX_EXPORT_BYTES, MAX_IN_FLIGHT, PROTOBUF, Receiver, grpc_server
from laggard.errors import LaggardError
from laggard.store.database import StoreError
from tests.support.spans import as_json, as_protobuf, export, json_span, vllm_span

GOOD = vllm_span()
MIXED = export(GOOD, json_span(GOOD, spanId=""))
BODY = as_protobuf(export(GOOD))


class Store:
    def __init__(self):
        self.spans, self.rejected, self.failures, self.open = [], 0, 0, threading.Event()
        self.open.set()

    def take(self, spans, rejected):
        self.open.wait(30)
        if self.failures:
            self.failures -= 1
            raise StoreError("the disk is full")
        self.spans += spans
        self.rejected += rejected


@pytest.fixture
def server():
    store, loop = Store(), asyncio.new_event_loop()
    with closing(loop), closing(Receiver(store.take)) as receiver:
        app = web.Application()
        app.add_routes(receiver.routes())
        runner = web.AppRunner(app, auto_decompress=False, lingering_time=0)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        with grpc_server(receiver, "127.0.0.1", 0) as grpc_port:
            yield SimpleNamespace(store=store, receiver=receiver, port=runner.addresses[0][1], grpc_port=grpc_port)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())


def post(server, body, media_type=PROTOBUF, encoding="identity", path="/v1/traces", headers=()):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request(
            "POST", path, body, {"Content-Type": media_type, "Content-Encoding": encoding, **dict(headers)}
        )
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, body=response.read())


def reason(answer):
    if answer.headers["Content-Type"] == PROTOBUF:
        return Status.FromString(answer.body).message
    return json.loads(answer.body)["message"]


def call(server, body, service="trace.v1.TraceService", **options):
    """The answer's bytes, or the error."""
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            return channel.unary_unary(f"/opentelemetry.proto.collector.{service}/Export")(body, timeout=30, **options)
        except grpc.RpcError as error:
            return error


def send_with_sdk(server, transport, packed=False):
    if transport == "grpc":
        compression = grpc.Compression.Gzip if packed else None
        exporter = over_grpc.OTLPSpanExporter(f"http://127.0.0.1:{server.grpc_port}", compression=compression)
    else:
        compression = Compression.Gzip if packed else None
        exporter = over_http.OTLPSpanExporter(f"http://127.0.0.1:{server.port}/v1/traces", compression=compression)
    provider = TracerProvider(resource=Resource({"host.name": "node-1"}), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    provider.get_tracer("vllm").start_span("llm_request", attributes={**GOOD.attributes, "gen_ai.prompt": "hi"}).end()
    provider.shutdown()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_the_real_exporters_deliver(server, transport, packed):
    send_with_sdk(server, transport, packed)
    assert [(span.replica, span.attributes) for span in server.store.spans] == [("node-1", GOOD.attributes)]


def test_the_real_exporters_try_again_when_the_store_fails(server):
    server.store.failures = 2
    with ThreadPoolExecutor() as senders:
        list(senders.map(lambda transport: send_with_sdk(server, transport), ["grpc", "http"]))
    assert (len(server.store.spans), server.store.failures) == (2, 0)


def test_full_success_is_an_empty_answer_in_the_requests_type(server):
    two_members = gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])
    answers = [
        post(server, as_json(export(GOOD)), f"{JSON}; charset=utf-8"),
        post(server, two_members, encoding="GZIP"),
        post(server, iter([zlib.compress(BODY)]), encoding="deflate"),
        post(server, b""),
        post(server, b"{}", JSON),
    ]
    as_sent = [(200, JSON, b"{}"), *[(200, PROTOBUF, b"")] * 3, (200, JSON, b"{}")]
    assert [(answer.status, answer.headers["Content-Type"], answer.body) for answer in answers] == as_sent
    assert (call(server, b""), server.store.spans) == (b"", [GOOD] * 3)


def test_a_bad_span_is_a_partial_success(server):
    partial = json.loads(post(server, as_json(MIXED), JSON).body)["partialSuccess"]
    assert partial["rejectedSpans"] == "1"
    assert "span id" in partial["errorMessage"]
    for body in (post(server, as_protobuf(MIXED)).body, call(server, as_protobuf(MIXED))):
        assert ExportTraceServiceResponse.FromString(body).partial_success.rejected_spans == 1
    assert (server.store.spans, server.store.rejected) == ([GOOD] * 3, 3)


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"body": BODY[:-3]}, 400, "cut off"),
        ({"body": b"{", "media_type": JSON}, 400, "not JSON"),
        ({"body": BODY, "encoding": "gzip"}, 400, "not gzip"),
        ({"body": gzip.compress(BODY)[:-9], "encoding": "gzip"}, 400, "cut off"),
        ({"body": zlib.compress(BODY)[:-9], "encoding": "deflate"}, 400, "cut off"),
        ({"body": BODY, "encoding": "zstd"}, 415, "use gzip"),
        ({"body": BODY, "media_type": "text/plain"}, 415, PROTOBUF),
        ({"body": b"", "headers": {"Content-Length": str(MAX_EXPORT_BYTES + 1)}}, 413, "64 MiB"),
        ({"body": gzip.compress(bytes(1 << 20)) * 65, "encoding": "gzip"}, 413, "64 MiB"),
    ],
)
def test_a_bad_export_gets_its_status_and_reason_and_spoils_no_other(server, sent, status, cause):
    answer = post(server, **sent)
    assert answer.status == status
    assert cause in reason(answer)
    assert (post(server, BODY).status, server.store.spans) == (200, [GOOD])


def test_a_bad_export_over_grpc(server):
    error = call(server, BODY[:-3])
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "cut off" in error.details()
    too_large = call(server, bytes(MAX_EXPORT_BYTES + 1), compression=grpc.Compression.Gzip)
    assert too_large.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_grpc_takes_more_than_its_default_of_4_mib(server):
    assert call(server, as_protobuf(export(json_span(GOOD, traceState="x" * (5 << 20))))) == b""


def test_senders_are_told_to_come_back_while_too_many_exports_wait(server):
    server.store.open.clear()
    with ThreadPoolExecutor(MAX_IN_FLIGHT + 1) as senders:
        sent = [senders.submit(post, server, BODY) for _ in range(MAX_IN_FLIGHT + 1)]
        refused, error = next(as_completed(sent)).result(), call(server, BODY)
        server.store.open.set()
    assert (refused.status, refused.headers["Retry-After"], error.code()) == (503, "1", grpc.StatusCode.UNAVAILABLE)
    assert (post(server, BODY).status, len(server.store.spans)) == (200, MAX_IN_FLIGHT + 1)


def test_a_body_that_stalls_or_overfills_memory_is_let_go(server, monkeypatch):
    monkeypatch.setattr(otlp, "MAX_HELD_BYTES", len(BODY))
    assert post(server, BODY * 2).status == 503
    with monkeypatch.context() as patch:
        patch.setattr(otlp, "BODY_TIMEOUT_S", 0.05)
        assert post(server, BODY[:9], headers={"Content-Length": "99"}).status == 503
    assert post(server, BODY).status == 200


def test_metrics_and_logs_are_discarded_with_a_warning(server):
    answer = post(server, b"{}", JSON, path="/v1/metrics")
    assert answer.status == 200
    assert b"OTEL_METRICS_EXPORTER=none" in answer.body
    logs = ExportLogsServiceResponse.FromString(call(server, b"", "logs.v1.LogsService"))
    assert "discards logs" in logs.partial_success.error_message


def test_a_taken_grpc_port_names_its_flag(server):
    second = grpc_server(server.receiver, "127.0.0.1", server.grpc_port)
    with pytest.raises(LaggardError, match=r"is taken.*--grpc-port"), second:
        pass
