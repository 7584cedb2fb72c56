import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

import grpc
import pytest

from laggard.collector import otlp
from laggard.collector.api import routes
from laggard.collector.api.routes import QUESTIONS
from laggard.records.rows import MAX_LABEL_CHARS
from laggard.records.selection import MAX_LABEL_FILTERS
from laggard.runtime import listening
from laggard.runtime.client import Client, Refused

HEAD = b"POST /api/v1/batches HTTP/1.1\r\nHost: localhost\r\n"


def connect(collector, sent=b""):
    connection = socket.create_connection(("127.0.0.1", collector.port), 30)
    connection.sendall(sent)
    return connection


def test_too_many_questions_are_refused_while_writes_go_on(serve, monkeypatch):
    release = threading.Event()
    monkeypatch.setitem(QUESTIONS, "slow", lambda *_: release.wait(30))
    collector, calls = serve(), routes.MAX_QUESTIONS + 3
    with ThreadPoolExecutor(calls) as threads:
        answers = as_completed([threads.submit(collector.ask, "GET", "/api/v1/slow") for _ in range(calls)])
        refused = [next(answers).result() for _ in range(3)]
        assert {(each.status, each.headers["Retry-After"]) for each in refused} == {(503, "1")}
        assert collector.ask("POST", "/api/v1/batches", b"").status == 200
        release.set()
        assert {each.result().status for each in answers} == {200}


@pytest.mark.parametrize("tls", [False, True])
def test_a_connection_that_never_asks_is_closed(serve, credentials, monkeypatch, tls):
    monkeypatch.setattr(listening, "FIRST_REQUEST_S", 0.1)
    monkeypatch.setattr(listening, "SWEEP_S", 0.05)
    collector = serve(**credentials.settings()) if tls else serve()
    with connect(collector) as silent, connect(collector, b"\x16\x03" if tls else HEAD) as slow:
        assert (silent.recv(1), slow.recv(1)) == (b"", b"")


def test_idle_connections_give_way_and_a_call_under_way_does_not(serve, monkeypatch):
    monkeypatch.setattr(listening, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(listening, "FIRST_REQUEST_S", 600)
    collector = serve()
    with ExitStack() as stack:
        sending = stack.enter_context(connect(collector, HEAD + b"Content-Length: 2\r\n\r\na"))
        assert collector.ask("GET", "/healthz").status == 200
        idle = [stack.enter_context(connect(collector)) for _ in range(14)]
        assert collector.ask("GET", "/healthz").status == 200
        assert [each.recv(1) for each in idle[:8]] == [b""] * 8
        sending.sendall(b"b")
        assert sending.recv(12) == b"HTTP/1.1 200"


def test_a_grpc_body_that_never_comes_is_given_up(serve, monkeypatch):
    monkeypatch.setattr(otlp, "BODY_TIMEOUT_S", 0.1)
    collector, never = serve(), threading.Event()
    with grpc.insecure_channel(f"127.0.0.1:{collector.grpc_port}") as channel:
        export = channel.stream_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        assert export.future(iter(never.wait, True), 30).code().name == "CANCELLED"
        never.set()


def test_long_and_many_filters_are_refused_before_the_store_is_asked(serve):
    client = Client(serve(database=None).url)
    with pytest.raises(Refused, match=f"over {MAX_LABEL_CHARS} characters"):
        client.get("report", tenant="x" * (MAX_LABEL_CHARS + 1))
    with pytest.raises(Refused, match=f"over {MAX_LABEL_FILTERS} filters"):
        client.get("report", **{f"label.{n}": "x" for n in range(MAX_LABEL_FILTERS + 1)})
