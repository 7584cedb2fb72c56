"""Each call is one stored request, however its spans are cut into exports and however often those are sent."""

from dataclasses import replace
from itertools import count

import pytest

from laggard.collector.joining import traces
from laggard.sources.spans import Kind
from laggard.store import inbox
from tests.support.collecting import join_all, rows, send_spans
from tests.support.spans import span, vllm_span
from tests.support.stores import empty

CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}
_traces = count(1)


@pytest.fixture(autouse=True)
def emptied(database):
    empty(database, "spans", "inbox", "requests", "flows", "drops", "notes")


def take(database, *exports):
    """Each with a restart after it."""
    for spans in exports:
        send_spans(database, *spans)
        join_all(database)


def later(made, ms, **fields):
    return replace(made, start_ns=made.start_ns + ms * 10**6, end_ns=made.end_ns + ms * 10**6, **fields)


def apart(made, **fields):
    return replace(made, trace_id=f"{next(_traces):032x}", **fields)


def chat(start_ms, end_ms, parent=None, tokens=(), **fields):
    usage = dict(zip(("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"), tokens, strict=False))
    return span("chat", start_ms, end_ms, parent, CHAT | usage, kind=Kind.CLIENT, **fields)


def server():
    return replace(chat(0, 500), kind=Kind.SERVER)


LOOK_ALIKES = {
    "one span id in several traces": lambda n: apart(vllm_span(f"cmpl-{n}-0"), span_id="01" * 8),
    "one span id, one time and no request id": lambda n: apart(server(), span_id="01" * 8),
    "one request id, overlapping": lambda n: later(apart(vllm_span()), 50 * n),
    "ids that end in a counter": lambda n: later(apart(vllm_span(f"cmpl-test-{n}")), 10 * n),
    "one id and one time on several replicas": lambda n: apart(vllm_span(), replica=f"pod-{n}"),
    "calls of one length in one trace": lambda n: chat(1000 * n, 1000 * n + 500),
    "one-token calls in one trace": lambda n: later(vllm_span(f"cmpl-{n}-0", output=1), 1001 * n, replica=f"pod-{n}"),
    "years apart, with odd ids": lambda n: later(apart(vllm_span(f"\\'\0\n{{a}}%s?{n}")), -n * 10**11),
}


@pytest.mark.parametrize("make", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_calls_that_look_alike_stay_apart_and_count_once(database, make):
    spans = list(map(make, range(4)))
    take(database, spans[:2], spans)
    assert len({(row.end_ns, row.id) for row in rows(database)}) == len(rows(database)) == 4


def test_an_engines_request_beside_a_hosted_call_is_not_that_call(database):
    root = span("ask", 0, 2000, kind=Kind.SERVER)
    take(database, [root, chat(0, 1500, root, tokens=(900, 200)), vllm_span(parent=root)])
    assert [row.sources for row in rows(database)] == [["spans"], ["app"]]


def test_hundreds_of_parallel_calls_in_one_trace_find_their_engines_spans(database):
    calls = [chat(-5, 1005) for _ in range(200)]
    take(database, calls + [vllm_span(f"cmpl-{n}-0", parent=call) for n, call in enumerate(calls)])
    assert [row.sources for row in rows(database)] == [["spans", "app"]] * 200


def test_a_part_of_a_trace_that_comes_again_is_no_second_flow(database):
    root = span("ask", 0, 900, kind=Kind.SERVER, service="app")
    gateway = span("forward", 10, 800, root, kind=Kind.SERVER, service="gateway")
    part = [gateway, chat(20, 700, gateway, service="gateway")]
    take(database, [root, *part])
    empty(database, "spans", "inbox")
    take(database, part)
    assert ([flow.service for flow in rows(database, "flows")], len(rows(database))) == (["app"], 1)


def test_a_trace_or_entry_that_cannot_be_read_is_counted_and_holds_up_nothing(database, monkeypatch):
    def read_trace(spans, *more, real=traces.read_trace):
        return 1 / 0 if spans[0].name == "poison" else real(spans, *more)

    monkeypatch.setattr(traces, "read_trace", read_trace)
    inbox.keep_spans(database, [inbox.StoredSpan(1, "odd", "01", "7")])
    take(database, [apart(span("poison", 0, 1)), vllm_span()])
    assert (len(rows(database)), sum(drop.count for drop in rows(database, "drops"))) == (1, 2)
