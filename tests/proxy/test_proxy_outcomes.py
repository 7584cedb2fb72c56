"""The row that a call leaves, however it ends."""

import select
import socket
import threading
import time

import openai
import pytest

from lab.process import free_port
from laggard.proxy.calls import MAX_BODIES, REMEMBER_NS, FailedAttempt, Retries
from laggard.proxy.upstream import Pool
from tests.proxy.rig import CHAT, get, post, sent_until_blocked, soon
from tests.support.upstream import DONE, LAST_CHUNK, STREAM_HEAD, Upstream, chat_event, chunk, event, response

TOKEN, LAST_TOKEN = chunk(chat_event({"content": "a"})), chunk(chat_event({"content": "z"}, "stop"))
ERROR = chunk(event({"error": {"message": "secret"}}))
HELD_S = 0.1
TRACEPARENT = f"traceparent: 00-{'a' * 32}-{'b' * 16}-01"


def ending(row):
    return row.outcome, row.http_status, row.finish_reason


def test_a_row_has_the_calls_labels(proxy):
    proxy.ask(post({**CHAT, "user": "ann"}, path="/v1/chat/completions?key=secret"))
    proxy.ask(post({**CHAT, "user": "ann"}, "x-route: search", "X-TENANT: acme", TRACEPARENT))
    plain, labelled = proxy.rows(2)
    assert (plain.id, plain.model, plain.route, plain.tenant) == ("chatcmpl-1", "m", "/v1/chat/completions", "ann")
    assert (plain.max_tokens, plain.prompt_tokens, plain.output_tokens, plain.attempts) == (3, None, None, None)
    assert (labelled.route, labelled.tenant, labelled.trace_id) == ("search", "acme", "a" * 32)
    assert plain.start_ns < plain.first_chunk_ns <= plain.end_ns


def test_a_chunked_upload_counts_its_payload(proxy):
    head = get("/v1/completions", "Transfer-Encoding: chunked", method="POST")
    proxy.ask(head + chunk(b'{"max_tok') + chunk(b'ens": 200, "stream": true}') + LAST_CHUNK)
    assert [(row.request_bytes, row.max_tokens) for row in proxy.rows()] == [(35, 200)]
    assert len(proxy.channel.traces[0].chunk_ns) == 200


def test_without_an_id_in_the_body_it_takes_the_headers_or_makes_one(proxy, upstream):
    for headers in (["X-Request-Id: req_1"], []):
        upstream.replies(response({}, headers=headers))
        proxy.ask(post())
    given, made = proxy.rows(2)
    assert (given.id, made.id[:6], len(made.id)) == ("req_1", "proxy-", 22)


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([response({"error": {"message": "secret"}}, 429)], ("failed", 429, "error")),
        ([response({"error": "secret"})], ("failed", 200, "error")),
        ([STREAM_HEAD, TOKEN, ERROR, chunk(DONE), LAST_CHUNK], ("failed", 200, "error")),
        ([STREAM_HEAD, TOKEN], ("failed", 200, "cut")),
        ([STREAM_HEAD, TOKEN, LAST_CHUNK], ("failed", 200, "cut")),
        ([STREAM_HEAD, TOKEN, chunk(b'data: {"cho'), LAST_CHUNK], ("failed", 200, "cut")),
        ([STREAM_HEAD, LAST_TOKEN], ("failed", 200, "cut")),
        ([response({"id": "a"})[:-3]], ("failed", 200, "cut")),
        ([STREAM_HEAD, LAST_TOKEN, LAST_CHUNK], ("completed", 200, "stop")),
        ([STREAM_HEAD, TOKEN, chunk(DONE.strip()), LAST_CHUNK], ("completed", 200, "")),
    ],
)
def test_the_upstreams_ending_is_passed_on_and_judged(proxy, upstream, pieces, expected):
    upstream.replies(*pieces, close=True)
    answer = proxy.connect().send(post(CHAT, "Connection: close")).file.read()
    assert answer.replace(b"Connection: close\r\n", b"") == b"".join(pieces)
    assert ending(proxy.rows()[0]) == expected
    assert "secret" not in repr(proxy.channel.events)


@pytest.mark.parametrize(
    ("answer", "reason"), [(b"", "cut"), (b"SSH-2.0\r\n", "malformed"), (STREAM_HEAD + b"z\r\n", "malformed")]
)
def test_no_valid_answer_is_a_502(proxy, upstream, answer, reason):
    upstream.replies(answer, close=True)
    assert proxy.ask(post())[0].startswith(b"HTTP/1.1 502")
    assert ending(proxy.rows()[0]) == ("failed", 502, reason)


def test_a_dead_upstream_is_a_502_until_it_is_back(proxy_to):
    port = free_port()
    proxy = proxy_to(f"http://127.0.0.1:{port}")
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="k", max_retries=0) as client:
        with pytest.raises(openai.InternalServerError, match=f"cannot reach 127.0.0.1:{port}"):
            client.chat.completions.create(model="m", messages=[])
        assert [(*ending(row), row.model) for row in proxy.rows()] == [("failed", 502, "unreachable", "m")]
        with Upstream(port=port):
            assert client.chat.completions.create(model="m", messages=[]).id == "chatcmpl-1"


def test_a_silent_upstream_times_out(proxy, upstream, monkeypatch):
    monkeypatch.setattr("laggard.proxy.connection.UPSTREAM_SILENT_S", 0)
    upstream.replies()
    assert proxy.ask(post())[0].startswith(b"HTTP/1.1 504")
    assert ending(proxy.rows()[0]) == ("failed", 504, "timeout")


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        (b"", ("cancelled", None, "")),
        (STREAM_HEAD + TOKEN, ("cancelled", 200, "")),
        (STREAM_HEAD + TOKEN + ERROR, ("failed", 200, "error")),
        (STREAM_HEAD + LAST_TOKEN + chunk(DONE), ("completed", 200, "stop")),
    ],
)
def test_a_hang_up_closes_the_upstream_connection(proxy, upstream, sent, expected):
    closed = threading.Event()
    upstream.handler = lambda asked: (asked.read(), asked.send(sent), asked.file.read(), closed.set())
    caller = proxy.connect().send(post())
    soon(lambda: upstream.requests)
    caller.until(sent)
    caller.close()
    assert closed.wait(20)
    assert ending(proxy.rows()[0]) == expected


def test_a_call_ends_when_its_last_byte_has_left(proxy, upstream):
    upstream.replies(answer := response({"id": "a", "data": "0" * (12 << 20)}))
    caller = proxy.connect().send(post())
    caller.until(b"HTTP")
    assert proxy.channel.rows == []
    caller.close()
    assert proxy.rows()[0].outcome == "cancelled"
    assert b"".join(proxy.ask(post())) == answer
    assert proxy.rows(2)[1].outcome == "completed"


def test_a_kept_connection_that_closes_on_an_unread_request_is_replaced(proxy, upstream, monkeypatch):
    def close_on_the_next_request(asked):
        upstream.handler = upstream.chat
        upstream.chat(asked)
        select.select([asked.socket], [], [])
        raise ConnectionAbortedError

    monkeypatch.setattr("laggard.proxy.upstream.RESET_WITHIN_S", 20)
    upstream.handler = close_on_the_next_request
    assert [b"[DONE]" in proxy.ask(post())[1] for _ in range(2)] == [True, True]
    assert (len(upstream.requests), len(upstream.connections)) == (2, 2)


def test_a_kept_connection_that_had_closed_unnoticed_is_replaced(proxy, upstream, monkeypatch):
    proxy.ask(post())
    soon(lambda: proxy.channel.rows)
    take = Pool.take
    monkeypatch.setattr(Pool, "take", lambda pool: (upstream.connections[0].shutdown(socket.SHUT_RDWR), take(pool))[1])
    assert b"[DONE]" in proxy.ask(post())[1]


@pytest.mark.parametrize(("request_", "times_sent"), [(post(), 1), (get(), 2)])
def test_a_call_that_the_upstream_has_read_is_never_sent_again(proxy, upstream, request_, times_sent):
    proxy.ask(get())
    upstream.replies(close=True)
    assert proxy.ask(request_)[0].startswith(b"HTTP/1.1 502")
    assert len(upstream.requests) == 1 + times_sent


def test_the_openai_clients_retries_are_timed_from_the_first_try(proxy, upstream):
    def busy_twice(asked):
        asked.read()
        busy = response({}, 503, headers=["retry-after-ms: 1"])
        asked.send(busy) if len(upstream.requests) < 3 else upstream.chat(asked)

    upstream.handler = busy_twice
    with openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="k") as client:
        for _ in range(2):
            usage = {"include_usage": True}
            list(client.chat.completions.create(model="m", messages=[], stream=True, stream_options=usage))
    first, second, third, fresh = proxy.rows(4)
    assert [row.attempts for row in (first, second, third, fresh)] == [None, 2, 3, None]
    assert first.start_ns == third.start_ns < second.end_ns < third.attempt_ns
    assert (third.outcome, third.output_tokens) == ("completed", 3)
    assert third.failed_upstream == f"127.0.0.1:{upstream.port}"


def test_a_retry_is_not_tied_to_another_call(proxy, upstream):
    upstream.replies(response({}, 500))
    proxy.ask(post())
    proxy.ask(post({"model": "other"}, "x-stainless-retry-count: 1"))
    proxy.ask(post(CHAT, "x-stainless-retry-count: 1", "X-Tenant: other"))
    proxy.ask(post(CHAT, "x-stainless-retry-count: ²"))
    assert [row.attempts for row in proxy.rows(4)] == [None] * 4


def test_failed_attempts_are_forgotten():
    retries, attempt = Retries(), FailedAttempt(0, 1, 2)
    for number in range(MAX_BODIES + 1):
        retries.remember(b"%d" % number, attempt)
    assert retries.claim(b"0", 1, 3) is None
    assert retries.claim(b"1", 1, 3 + REMEMBER_NS) is None
    assert [retries.claim(b"1", 1, 3) for _ in range(2)] == [attempt, None]


def test_a_fault_in_reading_breaks_no_stream(proxy, monkeypatch):
    monkeypatch.setattr("laggard.proxy.dialects.Answer.take", lambda *_: 1 / 0)
    assert proxy.ask(post())[1].endswith(chunk(DONE) + LAST_CHUNK)
    assert [(row.outcome, row.first_chunk_ns) for row in proxy.rows()] == [("completed", None)]
    assert "could not read in full, since it started: 1." in soon(lambda: proxy.channel.facts.get("not_visible"))[0]


def test_with_recording_off_it_only_forwards(proxy):
    proxy.channel.on = False
    assert b"[DONE]" in proxy.ask(post())[1]
    assert proxy.channel.events == []


@pytest.mark.parametrize("reads_on", [True, False])
def test_the_wait_for_a_client_is_measured_and_that_for_the_upstream_is_not(proxy, upstream, reads_on):
    proxy.ask(post())
    assert proxy.rows()[0].client_wait_ns == 0

    blocked = []

    def flood(asked):
        asked.read()
        time.sleep(HELD_S)
        asked.send(b"HTTP/1.1 200 OK\r\n\r\n")
        blocked.append(sent_until_blocked(asked.socket))
        asked.close()

    upstream.handler = flood
    caller = proxy.connect().send(post())
    soon(lambda: blocked)
    time.sleep(HELD_S)
    caller.file.read() if reads_on else caller.close()
    row = proxy.rows(2)[1]
    assert HELD_S <= row.client_wait_ns / 1e9 <= (row.end_ns - row.start_ns) / 1e9 - HELD_S
