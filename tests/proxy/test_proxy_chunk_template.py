"""The short way for a chunk like the last one changes nothing that is forwarded or recorded."""

import json
from types import SimpleNamespace
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from laggard.proxy import exchange
from laggard.proxy.calls import Calls
from laggard.proxy.exchange import template_of
from laggard.proxy.messages import RequestHead
from laggard.proxy.upstream import Address
from tests.proxy.rig import KeptChannel, post
from tests.support.upstream import DONE, LAST_CHUNK, STREAM_HEAD, chat_event, chunk

FORMS = [
    chat_event({"content": "@"}),
    chat_event({"content": "@"}, "stop"),
    chat_event({"role": "assistant", "text": "@"}),
    chat_event({"content": "@"}) * 2,
    b'event: content_block_delta\r\ndata: {"type":"content_block_delta","delta":{"text":"@"}}\r\n\r\n',
    b': "text":"@"\n\n',
]
ODD = [b"", b"\\", b'"', b"\\x", b"\n\n", b"\xff", b'a"},"finish_reason":"error","x":{"y":"']
texts = st.sampled_from(ODD) | st.text(max_size=20).map(lambda text: json.dumps(text)[1:-1].encode())


@st.composite
def reads(draw):
    """Runs of like events. Now and then one is split across chunks or reads, shares a read, or has the wrong size."""
    pieces = []
    for form in draw(st.lists(st.sampled_from(FORMS), max_size=4)):
        for text in draw(st.lists(texts, min_size=2, max_size=6)):
            event, cut = form.replace(b"@", text), draw(st.integers(1, 12))
            whole = chunk(event)
            odd = [[chunk(event[:cut]), chunk(event[cut:])], [whole[:cut], whole[cut:]], [b"1" + whole]]
            odd += [[whole * 3], [whole + whole[:cut], whole[cut:]]]
            pieces += draw(st.sampled_from([[whole]] * 12 + odd))
    return [STREAM_HEAD, *pieces, chunk(DONE) + LAST_CHUNK]


def outcome(pieces, learn):
    """What the client got and the agent was told, and how many pieces were parsed."""
    channel, written, (head, body) = KeptChannel(), [], post().split(b"\r\n\r\n")
    client = mock.Mock(congested=False, draining=False, write=written.append)
    pool, clock = SimpleNamespace(address=Address("http://h")), iter(range(1, 10**6))
    with mock.patch.multiple(exchange, UpstreamWriter=mock.Mock(), template_of=learn, monotonic_ns=lambda: next(clock)):
        call = exchange.Exchange(client, RequestHead(head + b"\r\n\r\n"), 0, pool, Calls(channel, "h"))
        call.from_client(body)
        with mock.patch.object(call, "_read", wraps=call._read) as parse:
            for piece in pieces:
                if not channel.rows:
                    call.from_upstream(piece)
        call.client_gone()
    [row], [trace] = channel.rows, channel.traces
    return (written, row.outcome, row.finish_reason, row.gap_counts, trace.chunk_ns), parse.call_count


@given(reads())
def test_it_is_the_same_as_parsing_each(pieces):
    assert outcome(pieces, template_of)[0] == outcome(pieces, lambda _: None)[0]


def test_a_steady_stream_is_parsed_only_at_its_ends():
    tokens = [chunk(chat_event({"content": "é\n" * n})) for n in range(1, 101)]
    told, parsed = outcome([STREAM_HEAD, *tokens[:90], b"".join(tokens[90:]), chunk(DONE) + LAST_CHUNK], template_of)
    assert (told[1], len(told[-1]), parsed) == ("completed", 100, 3)


def test_a_chunk_of_a_known_size_is_still_checked():
    def text(content):
        return chunk(chat_event({"content": content}))

    template = template_of(text("abc"))
    assert [template.count(data) for data in (text("xyz"), text("abc").replace(b"abc", b'","'))] == [1, 0]
