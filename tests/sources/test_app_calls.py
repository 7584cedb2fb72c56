from dataclasses import replace

import pytest

from laggard.sources.app.tree import roots_of
from laggard.sources.spans import Kind
from tests.support.app_spans import at, chat, engine, http, read, root, span

SPELLINGS = {
    "new": {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "acme",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.output_tokens": 5,
    },
    "old": {
        "gen_ai.system": "acme",
        "gen_ai.response.model": "m",
        "gen_ai.usage.prompt_tokens": "30",
        "gen_ai.usage.completion_tokens": 5.0,
    },
    "openllmetry": {
        "llm.request.type": "chat",
        "gen_ai.system": "acme",
        "gen_ai.request.model": "m",
        "gen_ai.usage.prompt_tokens": 10,
        "gen_ai.usage.cache_read_input_tokens": 20,
        "gen_ai.usage.completion_tokens": 5,
    },
    "openinference": {
        "openinference.span.kind": "LLM",
        "llm.provider": "acme",
        "llm.model_name": "m",
        "llm.token_count.prompt": 30,
        "llm.token_count.completion": 5,
    },
}


@pytest.mark.parametrize("attributes", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_row(attributes):
    [row] = read(root(99), span("call", 10, 90, "root", attributes, events={"first_token": at(40)})).requests
    assert (row.id, row.observer, row.sources, row.route) == ("call", "client", ["app"], "/ask")
    assert (row.replica, row.model, row.prompt_tokens, row.output_tokens) == ("acme", "m", 30, 5)
    assert (row.start_ns, row.first_chunk_ns, row.end_ns, row.attempts) == (at(10), at(40), at(90), None)


def test_a_call_is_named_by_its_response_and_lists_the_spans_below_it():
    said = {"gen_ai.response.id": "cmpl-1", "gen_ai.response.finish_reasons": '["length"]'}
    [row] = read(chat("call", 0, 90, "", said, ttft=25), http("post", 1, 20, "call")).requests
    assert (row.id, row.span_ids, row.replica) == ("cmpl-1", ["call", "post"], "engine:8000")
    assert (row.first_chunk_ns, row.finish_reason, row.http_status) == (at(25), "length", 200)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), 1e300, True, "many", 2**63])
def test_a_senseless_number_is_unmeasured(value):
    said = {"gen_ai.usage.input_tokens": value, "gen_ai.response.time_to_first_chunk": value}
    [row] = read(chat("call", 0, 90, "", said)).requests
    assert (row.prompt_tokens, row.first_chunk_ns) == (None, None)


@pytest.mark.parametrize("operation", ["invoke_agent", "create_agent", "execute_tool", "retrieval", "invoke_workflow"])
def test_agents_tools_and_retrieval_are_not_model_calls(operation):
    said = {"gen_ai.operation.name": operation, "gen_ai.provider.name": "acme"}
    assert len(read(root(99), chat("other", 0, 90, "root", said))) == 0


def test_wrappers_around_one_call_are_one_call_timed_by_the_outermost():
    inner = chat("sdk", 12, 88, "framework", {"gen_ai.usage.output_tokens": 7})
    [row] = read(root(99), chat("framework", 10, 90, ttft=30), inner).requests
    assert (row.id, row.start_ns, row.end_ns, row.output_tokens) == ("sdk", at(10), at(90), 7)
    assert row.first_chunk_ns == at(40)


def test_a_chain_that_names_its_model_is_not_the_call():
    records = read(chat("chain", 0, 99, ""), span("retrieve", 0, 40, "chain"), chat("call", 40, 90, "chain"))
    assert [(row.id, row.start_ns) for row in records.requests] == [("call", at(40))]
    assert len(records.flows) == 1


def test_failed_attempts_fold_into_the_one_that_answered():
    first = chat("a", 0, 20, "root", {"server.address": "east"}, error="TimeoutError")
    [row] = read(root(99), first, chat("b", 25, 30, model="mid", failed=True), chat("c", 40, 90, model="s")).requests
    assert (row.id, row.outcome, row.model, row.span_ids) == ("c", "completed", "s", ["a", "b", "c"])
    assert (row.start_ns, row.attempt_ns, row.attempts, row.failed_upstream) == (at(0), at(40), 3, "mid")


@pytest.mark.parametrize(("host", "blamed"), [("east", "east"), ("west", "big")])
def test_the_failed_upstream_is_what_the_next_attempt_left(host, blamed):
    first = chat("a", 0, 20, "root", {"server.address": host}, error="500")
    [row] = read(first, chat("b", 25, 30, "root", {"server.address": "west"}, model="small")).requests
    assert row.failed_upstream == blamed


def test_attempts_fold_across_the_spans_of_a_retry_wrapper_but_not_across_other_steps():
    steps = [span("one", 0, 20, "outer"), span("two", 30, 90, "outer")]
    attempts = [chat("a", 0, 20, "one", error="500"), chat("b", 30, 90, "two")]
    outer = span("outer", 0, 90)
    assert len(read(root(99), outer, *steps, *attempts).requests) == 2
    assert len(read(root(99), replace(outer, name="withRetries"), *steps, *attempts).requests) == 1


def test_a_librarys_own_resends_are_attempts():
    sends = [http("1", 1, 5, "call", 429), http("2", 30, 35, "call", 503), http("3", 60, 70, "call")]
    [row] = read(chat("call", 0, 90, ""), *sends).requests
    assert (row.attempts, row.attempt_ns, row.failed_upstream, row.http_status) == (3, at(60), "engine:8000", 200)


def test_a_failed_call_is_not_described_by_the_login_that_went_before_it():
    sends = [http("token", 1, 5, "call", host="login"), http("post", 6, 80, "call", 503)]
    [row] = read(chat("call", 0, 90, "", failed=True), *sends).requests
    assert (row.replica, row.http_status, row.attempts) == ("engine:8000", 503, None)


def test_a_gateways_fallback_is_told_on_the_applications_row():
    gateway = [http("post", 1, 89, "call"), span("gateway", 2, 88, "post", kind=Kind.SERVER)]
    tries = [chat("a", 3, 30, "gateway", error="500"), chat("b", 31, 87, "gateway", model="small")]
    [row] = read(chat("call", 0, 90, ""), *gateway, *tries).requests
    assert (row.start_ns, row.attempt_ns, row.end_ns) == (at(0), at(31), at(90))
    assert (row.model, row.failed_upstream) == ("small", "big")


@pytest.mark.parametrize(
    "calls",
    [
        [chat("a", 0, 20), chat("b", 30, 90)],
        [chat("a", 0, 40, error="500"), chat("b", 30, 90)],
        [chat("a", 0, 20, "root", {"gen_ai.operation.name": "embeddings"}, error="500"), chat("b", 30, 90)],
        [chat("loser", 0, 21, error="CancelledError"), chat("winner", 5, 20), chat("next", 30, 90)],
    ],
    ids=["successive", "overlapping", "another operation", "hedged"],
)
def test_calls_that_are_not_retries_stay_apart(calls):
    assert [row.attempts for row in read(root(99), *calls).requests] == [None] * len(calls)


def test_a_call_that_failed_for_good_waits_until_the_trace_is_closed():
    attempts = [chat("a", 0, 20, error="500"), chat("b", 30, 90, error="APITimeoutError")]
    assert len(read(root(99), *attempts, closed=False)) == 0
    [row] = read(root(99), *attempts).requests
    assert (row.outcome, row.attempts, row.finish_reason) == ("failed", 2, "APITimeoutError")


def test_the_root_changes_only_the_route():
    attempts = [chat("a", 0, 20, error="500"), chat("b", 30, 90, ttft=10)]
    [early], [late] = read(*attempts, closed=False).requests, read(root(99), *attempts).requests
    assert replace(early, route="/ask") == late


def test_a_plain_client_span_that_reached_an_engine_is_a_call():
    spans = [http("lost", 0, 5, "root", 503), http("db", 5, 8, "root", 500, "db"), http("post", 10, 90, "root")]
    [row] = read(root(99), *spans, served=[engine("post", 12, 88)]).requests
    assert (row.id, row.request_bytes, row.attempts, row.prompt_tokens) == ("post", 900, 2, None)


def test_a_client_span_that_ended_at_the_headers_is_not_the_users_time():
    assert read(root(99), http("post", 10, 15, "root"), served=[engine("post", 12, 88)]).requests == []


def test_a_root_has_no_parent_or_is_where_a_caller_came_in():
    assert not roots_of([chat("call", 0, 9)])
    assert roots_of([root(9)])
    assert roots_of([span("job", 0, 9, "elsewhere", kind=Kind.CONSUMER)])
    assert not roots_of([chat("call", 0, 9), span("gateway", 1, 8, "call", kind=Kind.SERVER)])
