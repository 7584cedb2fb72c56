"""Each API's bodies give the same row, wherever they are split."""

import dataclasses
import gzip
import json
import zlib
from itertools import count, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.proxy.calls import Calls
from laggard.proxy.messages import BadMessage, Chunked, RequestHead, ResponseHead
from laggard.proxy.readers import MAX_ALL_HELD_BYTES, Allowance, Held, Unreadable
from laggard.records.rows import Request
from laggard.runtime.codec import checked
from tests.proxy.rig import KeptChannel, post
from tests.support.upstream import DONE, LAST_CHUNK, STREAM_HEAD, chat_event, chunk, event, response

JSON_HEAD = response(b"")
TOKEN, END = chat_event({"content": "é"}), chat_event({}, "stop") + DONE


def named(*events):
    return b"".join(event({"type": kind, **fields}, kind) for kind, fields in events)


RESPONSE = {"id": "resp_1", "model": "m", "object": "response", "error": None, "status": "in_progress", "usage": None}
CUT_SHORT = RESPONSE | {
    "status": "incomplete",
    "incomplete_details": {"reason": "max_output_tokens"},
    "usage": {"input_tokens": 20, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 16}},
}
RESPONSES = named(
    ("response.created", {"response": RESPONSE}),
    ("response.output_item.added", {"item": {"id": "msg_9"}}),
    ("response.reasoning_text.delta", {"delta": "a"}),
    ("response.output_text.delta", {"delta": ""}),
    ("response.output_text.delta", {"delta": "b"}),
    ("response.output_text.done", {"text": "b"}),
)
INPUT = {"input_tokens": 3, "cache_read_input_tokens": 16, "cache_creation_input_tokens": 1}
MESSAGE = {"id": "msg_1", "type": "message", "model": "m", "stop_reason": None, "usage": INPUT | {"output_tokens": 1}}
MESSAGES = named(
    ("message_start", {"message": MESSAGE}),
    ("content_block_start", {"content_block": {"type": "thinking", "thinking": ""}}),
    ("ping", {}),
    ("content_block_delta", {"delta": {"type": "thinking_delta", "thinking": "a"}}),
    ("content_block_delta", {"delta": {"type": "signature_delta", "signature": "s"}}),
    ("content_block_delta", {"delta": {"type": "input_json_delta", "partial_json": "{"}}),
)
MESSAGES_END = named(
    ("message_delta", {"delta": {"stop_reason": "tool_use"}, "usage": {"input_tokens": 3, "output_tokens": 5}}),
    ("message_stop", {}),
)
CHAT = b"".join(
    [
        b": keep-alive\n\nretry: 5\n\n",
        chat_event({"role": "assistant", "content": None, "tool_calls": []}),
        chat_event({"reasoning_content": "a"}),
        chat_event({"tool_calls": [{"index": 0}]}).replace(b"data: ", b"data:").replace(b' "model', b'\ndata: "model'),
        b'data: {"choices": [{"delta": {"content": "\xc3"}, "logprobs": -Infinity}]}\n\n',
        event({"choices": [{"finish_reason": "stop"}], "timings": {"cache_n": 16, "prompt_n": 4, "predicted_n": 5}}),
        DONE,
    ]
)
# Id, outcome, finish reason; prompt, cached and output tokens; chunks.
OWN = {
    "chat": ("chat/completions", CHAT, ("chatcmpl-1", "completed", "stop", 20, 16, 5, 3)),
    "responses": (
        "responses",
        RESPONSES + named(("response.incomplete", {"response": CUT_SHORT})),
        ("resp_1", "completed", "max_output_tokens", 20, 16, 5, 2),
    ),
    "responses failed": (
        "responses",
        RESPONSES + named(("response.failed", {"response": RESPONSE})),
        ("resp_1", "failed", "error", None, None, None, 2),
    ),
    "responses plain": ("responses", CUT_SHORT, ("resp_1", "completed", "max_output_tokens", 20, 16, 5, 0)),
    "messages": ("messages", MESSAGES + MESSAGES_END, ("msg_1", "completed", "tool_use", 20, 16, 5, 2)),
    "messages failed": ("messages", MESSAGES + named(("error", {})), ("msg_1", "failed", "error", 20, 16, None, 2)),
    "messages cut": ("messages", MESSAGES, ("msg_1", "failed", "cut", 20, 16, None, 2)),
    "messages plain": (
        "messages",
        MESSAGE | {"stop_reason": "end_turn"},
        ("msg_1", "completed", "end_turn", 20, 16, 1, 0),
    ),
    "embeddings": (
        "embeddings",
        {"id": "embd-1", "data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 4, "total_tokens": 4}},
        ("embd-1", "completed", "", 4, None, 0, 0),
    ),
}
RECORDED = {
    "chat_plain": ("chatcmpl-chat_plain", "completed", "length", 34, 0, 8, 0),
    "chat_stream": ("chatcmpl-chat_stream", "completed", "length", None, None, None, 8),
    "chat_stream_n2": ("chatcmpl-chat_stream_n2", "completed", "length", 34, 0, 16, 16),
    "chat_stream_no_id": ("chatcmpl-b986840c4cfd271e", "completed", "length", 34, 0, 8, 8),
    "chat_stream_usage": ("chatcmpl-chat_stream_usage", "completed", "length", 34, 0, 8, 8),
    "client_abort": ("chatcmpl-client_abort", "failed", "cut", None, None, None, 3),
    "completion_plain": ("cmpl-completion_plain", "completed", "length", 5, 0, 64, 0),
    "completion_stream_usage": ("cmpl-completion_stream_usage", "completed", "length", 5, 0, 8, 8),
    "error_too_long": ("error_too_long", "failed", "error", None, None, None, 0),
    "error_unknown_model": ("error_unknown_model", "failed", "error", None, None, None, 0),
    "llama_chat_stream_usage": ("chatcmpl-QfnDDykdkjbloUH93q575acjAC1lsXza", "completed", "length", 34, 33, 8, 8),
}


def read(pieces, head=STREAM_HEAD, api="chat/completions"):
    calls = Calls(channel := KeptChannel(), "engine:1")
    timer = calls.begin(RequestHead(post(b"")), f"/v1/{api}".encode(), 0)
    timer.uploaded(b"{}", True)
    timer.answered(ResponseHead(head))
    for now_ns, piece in enumerate(pieces, 1):
        timer.downloaded(piece, now_ns)
    timer.end("whole", len(pieces))
    calls.tell_unread()
    assert not timer.broken
    assert calls.allowance.left == MAX_ALL_HELD_BYTES
    return channel


def facts(channel):
    row, chunks = channel.rows[-1], len(channel.traces[-1].chunk_ns)
    assert channel.facts.get("not_visible") is None
    return row.id, row.outcome, row.finish_reason, row.prompt_tokens, row.cached_tokens, row.output_tokens, chunks


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


def splits(data):
    """At every byte at once, and in two at each place near a line's end."""
    places = [at for at in range(len(data)) if {*data[max(0, at - 2) : at + 2]} & {*b"\r\n"}]
    return [bytewise(data), *([data[:at], data[at:]] for at in [0, *places])]


def encoded(coding):
    return STREAM_HEAD[:-2] + f"Content-Encoding: {coding}\r\n\r\n".encode()


def recorded(shared, name):
    lines = (shared / f"recordings/wire/{name}.http").read_bytes().replace(b"\r\n", b"\n").splitlines(keepends=True)
    head, _, body = b"".join(line for line in lines if not line.startswith(b"#")).partition(b"\n\n")
    return head.replace(b"\n", b"\r\n") + b"\r\n\r\n", body


@pytest.mark.parametrize("name", OWN)
def test_each_api_is_read(name):
    api, body, expected = OWN[name]
    head, body = (STREAM_HEAD, body) if isinstance(body, bytes) else (JSON_HEAD, json.dumps(body).encode())
    assert {facts(read(pieces, head, api)) for pieces in splits(body)} == {expected}


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_any_line_end_will_do(line_end):
    body = b"\xef\xbb\xbf" + CHAT.replace(b"\n", line_end)
    assert {facts(read(pieces)) for pieces in splits(body)} == {OWN["chat"][2]}


@pytest.mark.parametrize(
    ("header", "said", "engine"),
    [
        (b"Server: llama.cpp\r\n", {}, "llama.cpp"),
        (b"Server: nginx\r\n", {"timings": {"predicted_n": 3}}, "llama.cpp"),
        (b"", {"system_fingerprint": "vllm-0.32.0-1a2b3c4d"}, "vllm"),
        (b"", {"choices": [{"finish_reason": "stop", "matched_stop": None}]}, "sglang"),
        (b"Server: uvicorn\r\n", {"system_fingerprint": "fp_44709d6fcb"}, ""),
    ],
)
def test_an_engine_is_known_by_its_response(header, said, engine):
    channel = read([TOKEN, event({"choices": [], **said}), END], STREAM_HEAD[:-2] + header + b"\r\n")
    assert [row.engine for row in channel.rows] == [engine]


def test_real_engines_are_read(shared):
    assert {path.stem for path in shared.glob("recordings/wire/*.http")} >= RECORDED.keys()
    for name, expected in RECORDED.items():
        head, body = recorded(shared, name)
        assert {facts(read(pieces, head)) for pieces in splits(body)} == {expected}


def test_real_engines_bytes_pass_one_at_a_time(shared, proxy, upstream):
    caller = proxy.connect()
    for number, (name, expected) in enumerate(RECORDED.items(), 1):
        head, body = recorded(shared, name)
        if b"chunked" in head:
            body = b"".join(chunk(body[at : at + 301]) for at in range(0, len(body), 301)) + LAST_CHUNK
        else:
            body = body[: int(ResponseHead(head).text(b"content-length"))]
        upstream.replies(*bytewise(head + body))
        for byte in bytewise(post()):
            caller.send(byte)
        assert caller.response()[1] == body
        proxy.rows(number)
        assert facts(proxy.channel) == expected


def test_an_event_is_timed_when_its_last_byte_passes():
    channel = read([chat_event({"role": "assistant"}), TOKEN[:-1], TOKEN[-1:], TOKEN + TOKEN, END])
    assert channel.traces[0].chunk_ns == [3, 4, 4]


@pytest.mark.parametrize(
    ("coding", "body"),
    [
        ("gzip", gzip.compress(CHAT)),
        ("gzip", gzip.compress(CHAT[:99]) + gzip.compress(CHAT[99:])),
        ("deflate", zlib.compress(CHAT)),
        ("deflate", zlib.compress(CHAT, wbits=-15)),
    ],
    ids=["gzip", "members", "zlib", "bare"],
)
def test_compressed_streams_are_read(coding, body):
    assert {facts(read(pieces, encoded(coding))) for pieces in ([body], bytewise(body))} == {OWN["chat"][2]}


@pytest.mark.parametrize(
    ("head", "pieces", "first_chunk_ns"),
    [
        (encoded("br"), [b"\x0b\x02"], None),
        (encoded("gzip"), [b"not gzip"], None),
        (encoded("gzip"), [gzip.compress(bytes(17 << 20), 1)], None),
        (STREAM_HEAD, [b"\x00\xff\n\n"], None),
        (STREAM_HEAD, [b"\x00\xff"], None),
        (STREAM_HEAD, [event({"token": "a"})], None),
        (STREAM_HEAD, [b"data: {broken\n\n", TOKEN, TOKEN, END], None),
        (STREAM_HEAD, [TOKEN, b'data: {"choices":' + b"[" * 100_000 + b"\n\n", TOKEN, END], 1),
        (STREAM_HEAD, [TOKEN, b"data: " + bytes(17 << 20), b"\n\n", TOKEN, END], 1),
        (JSON_HEAD, [b"<html>"], None),
    ],
    ids=count(),
)
def test_what_cannot_be_read_is_counted_and_gives_no_false_times(head, pieces, first_chunk_ns):
    channel = read(pieces, head)
    [row], [sentence] = channel.rows, channel.facts["not_visible"]
    assert (row.outcome, row.first_chunk_ns, row.max_gap_ns) == ("completed", first_chunk_ns, None)
    assert "since it started: 1." in sentence


def test_all_calls_share_one_allowance():
    one, other = Held(allowance := Allowance(10)), Held(allowance)
    one.add(bytes(6))
    with pytest.raises(Unreadable):
        other.add(bytes(6))
    one.take()
    other.add(bytes(10))


KEYS = [
    "id",
    "type",
    "choices",
    "delta",
    "text",
    "usage",
    "timings",
    "index",
    "finish_reason",
    "response",
    "message",
    "prompt_tokens",
    "status",
]
LEAVES = st.none() | st.integers() | st.sampled_from(["", "a b", "response.x.delta", "message_start", "message_delta"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=6
)


@settings(max_examples=50)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4))
def test_any_json_gives_a_valid_row(body):
    [row] = read([event(body)]).rows
    assert checked(Request, dataclasses.asdict(row)) == row


@given(st.lists(st.binary(min_size=1)), st.binary(), st.lists(st.integers(0, 200)))
def test_a_chunked_body_ends_at_the_right_byte(parts, after, cuts):
    sent = b"".join(map(chunk, parts)) + b"0;a=b\r\nSum: 1\r\n\r\n"
    data, body = sent + after, Chunked()
    pieces = [body.feed(data[start:end]) for start, end in pairwise([0, *sorted(cuts), None])]
    assert [b"".join(column) for column in zip(*pieces, strict=True)] == [sent, b"".join(parts), after]


def test_endless_framing_is_refused():
    for data in (b"1;" + b"a" * 10_000, b"0\r\n" + b"A: b\r\n" * 20_000):
        with pytest.raises(BadMessage):
            Chunked().feed(data)
