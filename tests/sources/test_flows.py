import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.runtime.codec import Batch, pack, unpack
from laggard.sources.spans import Kind
from tests.support.app_spans import chat, engine, http, read, root, span


def phases(*given_spans, **more):
    [flow] = read(*given_spans, **more).flows
    return dict(zip(flow.phases, flow.phase_ms, strict=True))


def test_a_request_is_divided_among_all_its_phases():
    before = [span("validate", 0, 5), span("vectorSearch", 5, 45), span("router", 47, 50)]
    calls = [chat("a", 50, 150, error="TimeoutError"), chat("b", 170, 400, ttft=30)]
    after = [span("INSERT", 405, 415, "root", {"db.system": "postgresql"})]
    assert phases(root(420), *before, *calls, *after) == {
        "input": 5,
        "context": 40,
        "route": 3,
        "generation": 30,
        "stream": 200,
        "fallback": 120,
        "finalisation": 20,
        "unattributed": 2,
    }


def test_parallel_work_counts_once_by_what_was_waited_for():
    parallel = [span("guardrail", 0, 30), span("retrieve", 0, 50), span("rerank", 10, 20)]
    assert phases(root(90), *parallel, chat("a", 50, 70), chat("b", 50, 90)) == {"context": 50, "generation": 40}


@pytest.mark.parametrize("end", [70, 500])
def test_work_in_the_background_takes_nothing_from_what_was_waited_for(end):
    spans = [span("audit", 0, end), span("retrieve", 0, 50), chat("call", 50, 90)]
    assert phases(root(90), *spans) == {"context": 50, "generation": 40}


def test_an_attribute_comes_before_a_rule_and_a_rule_before_convention():
    spans = [span("search 1", 0, 10, "root", {"laggard.phase": "Finalization"}), span("search 2", 10, 30)]
    spans += [span("SELECT", 10, 30, "search 2", {"db.system": "redis"}), span("rerank", 30, 60)]
    divided = phases(root(60), *spans, spans={"search *": "input"})
    assert divided == {"input": 20, "context": 30, "finalisation": 10}


def test_only_whole_words_outside_paths_count():
    spans = [span("research", 0, 10), span("GET /v1/search", 10, 20), chat("call", 20, 30)]
    assert phases(root(30), *spans) == {"generation": 10, "unattributed": 20}


def test_a_call_inside_a_guardrail_is_input_and_one_after_the_answer_is_finalisation():
    spans = [span("guardrail", 0, 20), chat("check", 0, 20, "guardrail"), chat("call", 20, 60)]
    spans += [span("moderation", 60, 90), chat("recheck", 60, 90, "moderation")]
    assert phases(root(90), *spans) == {"input": 20, "generation": 40, "finalisation": 30}


@pytest.mark.parametrize(("name", "own"), [("router", "route"), ("call with retry", "unattributed")])
def test_a_wrapper_around_the_answer_does_not_take_its_time(name, own):
    divided = phases(root(90), span(name, 0, 90), chat("call", 10, 90, name, ttft=30))
    assert divided == {own: 10, "generation": 30, "stream": 50}


def test_a_span_named_fallback_is_fallback_with_all_in_it():
    spans = [chat("a", 0, 30, error="500"), span("fallback", 30, 90), chat("b", 35, 90, "fallback")]
    assert phases(root(95), *spans) == {"fallback": 90, "finalisation": 5}


def test_resends_within_a_call_are_fallback():
    sends = [http("1", 0, 10, "call", 429), http("2", 50, 60, "call")]
    assert phases(root(90), chat("call", 0, 90, ttft=70), *sends) == {"generation": 20, "stream": 20, "fallback": 50}


def test_nothing_is_finalisation_when_the_answer_never_came():
    spans = [chat("plan", 0, 20), span("tool", 20, 50), chat("answer", 50, 90, error="500")]
    assert phases(root(90, failed=True), *spans) == {"context": 30, "generation": 20, "fallback": 40}


@pytest.mark.parametrize("skew", [0, 60_000, -60_000])
def test_the_engine_lends_its_first_token_whatever_its_clock_says(skew):
    served = [engine("post", 10 + skew, 90 + skew, first=40 + skew)]
    spans = [chat("call", 10, 90), http("post", 10, 15, "call")]
    assert phases(root(90), *spans, served=served) == {"generation": 30, "stream": 50, "unattributed": 10}


@pytest.mark.parametrize("parent", ["root", "post"])
def test_an_engines_row_stands_in_for_a_call_without_a_span(parent):
    divided = phases(root(95), http("post", 0, 12, "root"), served=[engine(parent, 10, 90, first=40)])
    assert divided == {"generation": 30, "stream": 50, "finalisation": 5, "unattributed": 10}


def test_only_closed_traces_of_applications_that_use_a_model_give_a_flow():
    assert read(root(90), span("search", 0, 50)).flows == []
    assert read(root(90), chat("call", 0, 50), closed=False).flows == []
    assert read(chat("call", 0, 50, "")).flows == []


def test_a_span_whose_parent_was_lost_still_counts():
    assert phases(root(50), chat("call", 0, 50, "lost")) == {"generation": 50}


def test_a_routes_budgets_override_the_common_ones():
    rules = {"budgets": {"total": "1s", "generation": "20ms"}, "routes": {"/ask": {"total": "2s"}}}
    [flow] = read(root(90), chat("call", 0, 50), **rules).flows
    assert (flow.route, flow.total_budget_ms, flow.budget_ms, flow.request_ids) == ("/ask", 2000, [20, None], ["call"])


def test_without_a_route_the_roots_name_serves_less_its_query():
    entry = span("GET /ask?key=secret", 0, 90, "elsewhere", kind=Kind.SERVER)
    assert read(entry, chat("call", 0, 50, entry.span_id)).flows[0].route == "GET /ask"


@pytest.mark.parametrize("deep", [True, False])
def test_ten_thousand_spans_are_read(deep):
    spans = [chat(str(n), n, n + 1, str(n - 1) if deep and n else "root", error="500") for n in range(10_000)]
    assert sum(phases(root(10_000), *spans).values()) == 10_000


@st.composite
def tangles(draw):
    """Any parents, cycles and repeats among them, and any times."""
    ids, times = st.sampled_from(["root", *"abcdefg"]), st.floats(0, 120)
    spans = [root(100), chat("sure", 1, 2)]
    for _ in range(draw(st.integers(0, 9))):
        where = (draw(ids.filter(lambda id: id != "root")), *sorted([draw(times), draw(times)]), draw(ids))
        each = draw(st.sampled_from([span(*where), http(*where), chat(*where), chat(*where, ttft=5)]))
        each.name, each.failed = draw(st.sampled_from(["x", "retry", "router", "stream"])), draw(st.booleans())
        spans.append(each)
    return spans, [engine(draw(ids), *sorted([draw(times), draw(times)]), first=draw(times))]


@given(tangles())
def test_the_parts_always_add_up_and_every_row_can_be_stored(tangle):
    spans, served = tangle
    records = read(*spans, served=served)
    [flow] = records.flows
    assert min(flow.phase_ms) > 0
    assert sum(round(ms * 1e6) for ms in flow.phase_ms) == flow.end_ns - flow.start_ns
    listed = [span_id for row in records.requests for span_id in row.span_ids]
    assert len(listed) == len(set(listed))
    assert unpack(pack(Batch("test", 1, records))).rejected == []
    assert read(*reversed({each.span_id: each for each in spans}.values()), served=served) == records
