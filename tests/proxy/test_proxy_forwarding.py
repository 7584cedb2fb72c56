"""What reaches the upstream, and what comes back."""

import json
import socket
import ssl
import threading

import pytest
import trustme

from laggard.proxy.connection import Connection
from laggard.proxy.upstream import Address, Link
from tests.proxy.rig import get, post, sent_until_blocked, soon
from tests.support.upstream import LAST_CHUNK, STREAM_HEAD, Upstream, chunk, read_head, response

OK = response({})


def test_only_host_and_the_hops_own_headers_change(proxy, upstream):
    kept = b"x-ODD:  caf\xc3\xa9 \r\nCookie: a\r\nCookie: b\r\nEmpty:\r\n"
    hop = b"Connection: keep-alive, X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\n"
    body = b"Transfer-Encoding: chunked\r\n\r\n0A;x=1\r\n\x00\xff\r\n\r\n0\r\n\r\r\n0\r\nSum: 1\r\n\r\n"
    upstream.replies(b"HTTP/1.1 200 Fine by me\r\n" + hop + kept + body)
    answer = proxy.ask(b"PUT /a%2f//b?c=%20 HTTP/1.1\r\n" + kept + b"host: front\r\n" + hop + body)
    [asked], host = upstream.requests, b"Host: 127.0.0.1:%d\r\n" % upstream.port
    assert asked.head + asked.raw_body == b"PUT /a%2f//b?c=%20 HTTP/1.1\r\n" + kept + host + body
    assert b"".join(answer) == b"HTTP/1.1 200 Fine by me\r\n" + kept + body
    assert proxy.channel.events == []


@pytest.mark.parametrize(
    ("base", "asked", "sent"),
    [
        ("/", "/v1/models", "/v1/models"),
        ("/v1", "/v1/models", "/v1/models"),
        ("/v1/", "/models?a", "/v1/models?a"),
        ("/v1", "/v1beta/models", "/v1/v1beta/models"),
        ("/openai/v1", "/v1/models", "/openai/v1/models"),
        ("/openai/v1", "/openai/v1/models", "/openai/v1/models"),
        ("/engine", "/v1/models", "/engine/v1/models"),
    ],
)
def test_a_base_path_is_put_in_front_once(base, asked, sent):
    assert Address(f"http://engine{base}").target(asked.encode()) == sent.encode()


def test_pipelined_requests_are_answered_in_order_on_one_upstream_connection(proxy, upstream):
    answers = {
        b"HEAD /": b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n",
        b"GET /204": b"HTTP/1.1 204 No Content\r\n\r\n",
        b"GET /304": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 99\r\n\r\n",
        b"POST /other": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK,
        b"GET /last": response(b"last"),
    }
    upstream.handler = lambda asked: (asked.read(), asked.send(answers[asked.head.partition(b" HTTP")[0]]))
    requests = get("/", method="HEAD") + get("/204") + get("/304") + post(path="/other") + b"\r\n" + get("/last")
    assert proxy.connect().send(requests).until(b"last") == b"".join(answers.values())
    assert len(upstream.connections) == 1


def test_a_client_that_expects_100_gets_it_from_the_upstream(proxy, upstream):
    upstream.handler = lambda asked: (asked.send(b"HTTP/1.1 100 Continue\r\n\r\n"), upstream.chat(asked))
    request = post(b"{}", "Expect: 100-continue")
    caller = proxy.connect().send(request[:-2])
    assert read_head(caller.file) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert b"chatcmpl-1" in caller.send(b"{}").response()[1]
    assert proxy.rows()[0].http_status == 200


def test_an_answer_before_the_upload_ends_arrives_and_closes_the_connection(proxy, upstream):
    upstream.handler = lambda asked: (asked.send(response({}, 413)), asked.read())
    request = post({"model": "m", "prompt": "a" * 100_000})
    caller = proxy.connect().send(request[:200])
    assert b"Connection: close" in caller.response()[0]
    assert caller.send(request[200:]).file.read() == b""
    [row] = proxy.rows()
    assert (row.outcome, row.http_status, row.model) == ("failed", 413, "m")


def test_an_old_client_gets_no_chunks(proxy, upstream):
    upstream.replies(STREAM_HEAD, chunk(b"one"), chunk(b"two"), LAST_CHUNK)
    answer = proxy.connect().send(b"GET / HTTP/1.0\r\n\r\n").file.read()
    assert answer == b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\nonetwo"
    assert b"Host: 127.0.0.1" in upstream.requests[0].head


def test_a_response_that_ends_by_closing_is_whole(proxy, upstream):
    upstream.replies(b'HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{"id": "a"}', close=True)
    assert proxy.connect().send(post()).file.read().endswith(b'close\r\n\r\n{"id": "a"}')
    assert [(row.id, row.outcome) for row in proxy.rows()] == [("a", "completed")]


def test_a_websocket_is_tunnelled(proxy, upstream):
    def echo(asked):
        asked.send(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nhello")
        while data := asked.file.read1():
            asked.send(data)

    upstream.handler = echo
    caller = proxy.connect().send(get("/v1/realtime", "Connection: keep-alive, Upgrade", "Upgrade: WebSocket"))
    assert caller.until(b"hello").startswith(b"HTTP/1.1 101")
    assert caller.send(b"\x81\x00GET /\n\n").until(b"\n\n") == b"\x81\x00GET /\n\n"
    assert b"Connection: Upgrade\r\nUpgrade: websocket" in upstream.requests[0].head


def test_a_call_that_offers_http2_stays_in_http1_and_is_timed(proxy, upstream):
    proxy.ask(post({"model": "m"}, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"))
    assert b"h2c" not in upstream.requests[0].head
    assert proxy.rows()[0].request_bytes == len(upstream.requests[0].body) == 14


def test_nothing_chooses_another_destination(upstream, proxy_to, monkeypatch):
    with Upstream() as other:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        proxy, authority = proxy_to(upstream.url), f"127.0.0.1:{other.port}"
        upstream.replies(redirect := response(b"", 307, headers=[f"Location: {other.url}/"]))
        assert b"".join(proxy.ask(get(f"{other.url}/a?b"))) == redirect
        proxy.ask(post(path="/v1/completions").replace(b"front", authority.encode()))
        assert proxy.ask(get(authority, method="CONNECT"))[0].startswith(b"HTTP/1.1 501")
        assert [asked.head.split()[1] for asked in upstream.requests] == [b"/a?b", b"/v1/completions"]
        assert other.connections == []
    assert proxy.rows()[0].finish_reason == "redirected"


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        b"Content-Length: 0\r\nContent-Length: 5\r\n\r\n",
        b"Content-Length: +0\r\n\r\n",
        b"Content-Length : 0\r\n\r\n",
        b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"Transfer-Encoding:\r\n\r\n",
        b"Transfer-Encoding:\r\n chunked\r\n\r\n0\r\n\r\n",
        b"A: b\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"A: b\rC: d\r\n\r\n",
        b"Host: second\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n1;a\nb\r\n0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n1\r\nabc0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n0x0\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n0\r\nGET / HTTP/1.1\r\n\r\n",
    ],
)
def test_a_request_that_could_be_read_in_two_ways_is_refused(proxy, upstream, rest):
    answer = proxy.connect().send(b"POST / HTTP/1.1\r\nHost: a\r\n" + rest + get("/hidden")).file.read()
    head, _, body = answer.partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400")
    assert "refused" in json.loads(body)["error"]["message"]
    assert upstream.requests == []


def test_connection_cannot_remove_the_length(proxy, upstream):
    upstream.replies(OK)
    proxy.ask(post(get("/hidden"), "Connection: Content-Length", path="/"))
    assert [asked.body for asked in upstream.requests] == [get("/hidden")]


@pytest.mark.parametrize(("sent", "status"), [(b"\x16\x03\x01\x02", 400), (get("/", "A: " + "a" * 70_000), 431)])
def test_other_protocols_and_huge_heads_are_refused_at_once(proxy, sent, status):
    assert proxy.ask(sent)[0].startswith(b"HTTP/1.1 %d" % status)


def test_bytes_after_a_response_reach_nobody(proxy, upstream):
    upstream.replies(OK + response(b"surplus"))
    caller = proxy.connect()
    assert [caller.send(get()).response()[1] for _ in range(2)] == [b"{}", b"{}"]


def test_clients_over_the_limit_are_refused_and_idle_ones_dropped(upstream, proxy_to, monkeypatch):
    monkeypatch.setattr("laggard.proxy.service.MAX_CONNECTIONS", 2)
    proxy = proxy_to(upstream.url)
    idle, slow = proxy.connect(), proxy.connect()
    for caller in (idle, slow):
        caller.send(get()).response()
    assert proxy.ask(get())[0].startswith(b"HTTP/1.1 503")
    monkeypatch.setattr("laggard.proxy.connection.HEAD_S", 0)
    assert slow.send(b"GET / HT").response()[0].startswith(b"HTTP/1.1 408")
    monkeypatch.setattr("laggard.proxy.connection.CLIENT_IDLE_S", 0)
    assert idle.file.read() == b""


def test_a_client_that_does_not_read_holds_the_upstream_back(proxy, upstream):
    sent = []

    def flood(asked):
        asked.send(b"HTTP/1.1 200 OK\r\n\r\n")
        sent.append(sent_until_blocked(asked.socket))
        asked.close()

    upstream.handler = flood
    caller = proxy.connect().send(get())
    assert soon(lambda: sent)[0] < 64 << 20
    read_head(caller.file)
    assert caller.file.read() == bytes(sent[0])


def test_an_upstream_that_does_not_read_holds_the_client_back(proxy, upstream):
    size, go = 64 << 20, threading.Event()
    upstream.handler = lambda asked: (go.wait(), asked.send(response(len(asked.read()))))
    caller = proxy.connect().send(get("/files", f"Content-Length: {size}", method="POST"))
    sent = sent_until_blocked(caller.socket, size)
    go.set()
    assert sent < size
    assert caller.send(bytes(size - sent)).response()[1] == b"%d" % size


def test_neither_side_delays_small_writes(proxy, upstream, monkeypatch):
    made = []
    for kind in (Connection, Link):
        original = kind.connection_made
        monkeypatch.setattr(kind, "connection_made", lambda self, t, f=original: (made.append(t), f(self, t)))
    proxy.ask(get())
    assert [t.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for t in made] == [1, 1]


@pytest.mark.parametrize(("name", "trusted", "status"), [("localhost", 1, 200), ("localhost", 0, 502), ("b", 1, 502)])
def test_tls_is_verified(proxy_to, monkeypatch, tmp_path, name, trusted, status):
    authority, context, names = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert(name).configure_cert(context)
    context.sni_callback = lambda _socket, asked_for, _context: names.append(asked_for)
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with Upstream(tls=context) as upstream:
        proxy = proxy_to(upstream.url)
        bodies = [proxy.ask(post())[1] for _ in range(2)]
        assert [row.http_status for row in proxy.rows(2)] == [status, status]
    assert (b"[DONE]" if status == 200 else b"SSL_CERT_FILE") in bodies[1]
    assert names == ["localhost"] * (1 if status == 200 else 2)
