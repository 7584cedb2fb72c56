import http.server
import socket
import subprocess
import threading

import grpc
import pytest
from google.rpc.status_pb2 import Status

from lab.process import LAGGARD, eventually
from laggard.collector.api.routes import QUESTIONS
from laggard.collector.otlp import PROTOBUF
from laggard.errors import LaggardError
from laggard.runtime import codec
from laggard.runtime.access import Tokens
from laggard.runtime.client import Client, Denied, Unavailable, client_for
from laggard.runtime.config.settings import Settings
from tests.support.credentials import READ, WRITE
from tests.support.spans import as_protobuf, export, vllm_span

SPANS = as_protobuf(export(vllm_span()))
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


def tokens_in(path):
    return Tokens("read", Settings(read_token_file=str(path)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["one\ntwo", "one\r\ntwo\r\n", "\n  one \t\r\rtwo\n\n"])
def test_a_file_is_read_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "token").write_bytes(text.encode(encoding))
    assert tokens_in(tmp_path / "token").current() == ["one", "two"]


@pytest.mark.parametrize("raw", [b"", b"\r\n", b"\xef\xbb\xbf", b"Bearer s3cret", b"s3cret\xff", b"s3cret" * 200])
def test_a_file_without_a_token_is_an_error_that_quotes_nothing(tmp_path, raw):
    (tmp_path / "token").write_bytes(raw)
    with pytest.raises(LaggardError, match="--read-token-file") as raised:
        tokens_in(tmp_path / "token").current()
    assert "s3cret" not in str(raised.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("token", [READ, "Zm9v/YmFy+s3cret=", "s3cret" * 100])
def test_a_token_given_in_place_of_its_file_is_not_repeated(token):
    with pytest.raises(LaggardError, match="--read-token-file cannot be read"):
        tokens_in(token).current()


def test_each_route_takes_only_its_own_token(serve):
    collector = serve(write_token=WRITE, read_token=READ)
    reads = [("GET", f"/api/v1/{name}", WRITE) for name in (*QUESTIONS, "alerts", "unknown")]
    writes = [("POST", path, READ) for path in ("/api/v1/batches", "/v1/traces", "/v1/logs", "/v1/metrics")]
    for method, path, other in [*reads, ("GET", "/metrics", WRITE), ("HEAD", "/api/v1/alerts", WRITE), *writes]:
        offers = None, "wrong", READ[:-1], f"{WRITE}x", "\xff", other
        statuses = [collector.ask(method, path, token=token).status for token in offers]
        assert statuses == [401, 401, 401, 401, 401, 403], path
    assert collector.ask("GET", f"/api/v1/alerts?token={READ}&access_token={READ}").status == 401
    assert collector.taken == []
    assert collector.ask("GET", "/healthz").status == 200
    assert collector.ask("GET", "/api/v1/alerts", headers={"authorization": f"bearer  {READ}"}).status == 200
    as_spans = {"Content-Type": PROTOBUF}
    assert Status.FromString(collector.ask("POST", "/v1/traces", SPANS, headers=as_spans).body).code == 16
    assert (collector.ask("POST", "/v1/traces", SPANS, WRITE, as_spans).status, len(collector.taken)) == (200, 1)


def test_grpc_takes_only_the_write_token_and_asks_before_the_body(serve):
    collector, never = serve(write_token=WRITE, read_token=READ), threading.Event()
    with grpc.insecure_channel(f"127.0.0.1:{collector.grpc_port}") as channel:
        for token, code in [("", "UNAUTHENTICATED"), ("wrong", "UNAUTHENTICATED"), (READ, "PERMISSION_DENIED")]:
            call = channel.stream_unary(EXPORT).future(
                iter(never.wait, True), 30, [("authorization", f"Bearer {token}")]
            )
            assert call.code().name == code
        never.set()
        channel.unary_unary(EXPORT)(SPANS, 30, [("authorization", f"Bearer {WRITE}")])
    assert len(collector.taken) == 1


@pytest.mark.parametrize("path", ["/api/v1/batches", "/v1/traces"])
def test_http_asks_before_the_body(serve, path):
    with socket.create_connection(("127.0.0.1", serve(write_token=WRITE).port), 30) as connection:
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_a_denied_batch_is_worth_sending_again_and_the_message_names_the_fix(serve):
    collector = serve(write_token=WRITE, read_token=READ)
    for token, cause in [("", "wants its write token"), ("stale", "is not the"), (READ, "the collector's read token")]:
        with pytest.raises(Unavailable, match=f"{cause}.*--write-token-file"):
            Client(collector.url, settings=Settings(write_token=token)).send(bytes(4 << 20))


def test_an_agent_waits_for_its_token_file_and_loses_nothing(serve, tmp_path):
    collector, token = serve(write_token=WRITE), tmp_path / "token"
    command = [*LAGGARD, "agent", f"--collector={collector.url}", f"--write-token-file={token}", "--gpu-hz=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as agent:
        try:
            assert "does not exist" in agent.stderr.readline()
            token.write_text("stale")
            assert any("is not the collector's write token" in line for line in agent.stderr)
            token.write_text(WRITE)
            assert codec.unpack(eventually(lambda: collector.taken)[0]).number <= 1
        finally:
            agent.terminate()


def test_a_token_is_rotated_without_a_gap(serve, tmp_path, caplog):
    def publish(text):
        """As the kubelet updates a Secret."""
        (version := tmp_path / f"version-{len(list(tmp_path.iterdir()))}").mkdir()
        (version / "token").write_text(text)
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").rename(tmp_path / "data")

    def taken():
        return [each for each in ("old", "new") if collector.ask("POST", "/api/v1/batches", b"", each).status == 200]

    publish("old")
    collector = serve(write_token_file=str(tmp_path / "data/token"), read_token=READ)
    agent = client_for(collector.settings)
    for text, good in [("old\nnew", ["old", "new"]), ("new\nold", ["old", "new"]), ("new", ["new"]), ("", ["new"])]:
        agent.send(b"")
        publish(text)
        assert taken() == good
    assert "going on with what was read before" in caplog.text
    publish(READ)
    for call in (lambda: agent.send(b""), lambda: agent.get("alerts")):
        with pytest.raises(Denied, match="serves neither"):
            call()


def test_a_request_that_cannot_be_parsed_leaves_no_token_in_the_log(serve, caplog):
    with socket.create_connection(("127.0.0.1", serve(read_token=READ).port), 30) as connection:
        for_health = "GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
        connection.sendall(f"{for_health}Authorization: Bearer {READ}\x00\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert READ not in caplog.text


def test_a_redirect_is_not_followed():
    seen = []

    class Redirecting(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_response(307)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Redirecting) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with pytest.raises(Unavailable, match="redirects"):
                client_for(Settings(port=server.server_port, read_token=READ)).get("alerts")
        finally:
            server.shutdown()
    assert seen == ["/api/v1/alerts?"]


def test_only_a_reader_is_told_why_the_collector_is_not_ready(serve):
    collector = serve(obstacle="the disk of /srv/secret is full", write_token=WRITE, read_token=READ)
    anyone, reader = (collector.ask("GET", "/healthz", token=token) for token in (None, READ))
    assert anyone.status == 503
    assert b"/srv/secret" not in anyone.body
    assert reader.status == 503
    assert b"/srv/secret" in reader.body
    assert collector.ask("GET", "/healthz?alive").status == 200
