"""One call is one request, whoever saw it."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.records.latency import PHASES, measure, note_chunks
from laggard.records.rows import Request, Trace
from laggard.sources.join.match import calls
from laggard.sources.join.merge import Seen, merge
from tests.support.rows import MS, NOW, request

TRACE = "ab" * 16


def recorded(id="cmpl-1a2b3c4d5e6f", start_ns=NOW, **fields):
    return request(id, start_ns, **{"sources": ["recorder"], "replica": "pod", **fields})[0]


def span_of(row, **fields):
    made = {"sources": ["spans"], "span_ids": [f"{row.start_ns:x}"], "first_chunk_ns": None, "frontend_done_ns": None}
    return replace(
        row, **made | {"max_gap_ns": None, "max_gap_end_ns": None, "gap_bins": [], "gap_counts": []} | fields
    )


def outside(row, source="proxy", skew_ms=0, **fields):
    """4 ms each way."""
    start, end = row.start_ns + (skew_ms - 4) * MS, row.end_ns + (skew_ms + 4) * MS
    seen = Request(row.id, start, end, observer="client", sources=[source], output_tokens=row.output_tokens)
    note_chunks(seen, [row.first_token_ns + (skew_ms + 4 + n) * MS for n in (0, 7, 20)])
    return replace(seen, **fields)


def join(seen):
    return [merge(call.views) for call in calls(seen)]


def joined(*rows):
    return [seen.request for seen in join(map(Seen, rows))]


def test_the_engine_gives_the_marks_and_the_proxy_the_times():
    engine = recorded(tenant="body")
    [row] = joined(span_of(engine), outside(engine, tenant="header", client_wait_ns=MS), engine)
    ms = measure(row)
    assert (row.sources, row.observer, row.tenant, row.replica) == (
        ["recorder", "spans", "proxy"],
        "client",
        "header",
        "pod",
    )
    assert (ms["ttft"], ms["max_gap"], ms["queue"], ms["network"], row.client_wait_ns) == (34, 13, 5, 6, MS)
    assert sum(ms[phase] or 0 for phase in PHASES) == ms["e2e"] == 57


@pytest.mark.parametrize("skew_ms", [-90_000, -40, 40, 90_000])
def test_another_hosts_clock_changes_no_duration(skew_ms):
    engine = recorded()
    [true], [skewed] = joined(engine, outside(engine)), joined(engine, outside(engine, skew_ms=skew_ms))
    same = ("e2e", "ttft", "max_gap", "queue", "prefill", "decode")
    assert [measure(skewed)[name] for name in same] == [measure(true)[name] for name in same]


@pytest.mark.parametrize("skew_ms", [-360_000, 360_000])
def test_a_span_from_a_skewed_host_does_not_move_the_call_that_a_proxy_saw(skew_ms):
    engine, skewed = recorded(), recorded(start_ns=NOW + skew_ms * MS)
    [true], [row] = joined(span_of(engine), outside(engine)), joined(span_of(skewed), outside(engine))
    assert (row.start_ns, row.end_ns) == (true.start_ns, true.end_ns)
    assert measure(row)["prefill"] == measure(true)["prefill"] == 20


def test_a_trace_follows_its_row():
    engine = recorded()
    proxy = outside(engine, skew_ms=5000)
    trace = Trace(proxy.id, proxy.end_ns, chunk_ns=[proxy.first_chunk_ns, proxy.max_gap_end_ns])
    [(row, kept)] = join([Seen(engine), Seen(proxy, trace)])
    assert (kept.end_ns, kept.replica, kept.chunk_ns[0]) == (row.end_ns, "pod", row.first_chunk_ns)


def test_a_call_with_no_response_id_joins_by_its_size():
    engine, other = recorded(request_bytes=90, outcome="cancelled"), recorded("cmpl-other", request_bytes=91)
    proxy = outside(engine, id="proxy-" + "0" * 16, request_bytes=90, outcome="cancelled")
    assert [(row.id, len(row.sources)) for row in joined(engine, other, proxy)] == [(engine.id, 2), (other.id, 1)]


def test_parallel_calls_of_one_trace_find_their_own_engine_rows():
    engines = [span_of(recorded(str(n), NOW + n * MS), trace_id=TRACE, parent_span_id=f"call{n}") for n in (1, 2)]
    apps = [outside(row, "app", id=f"resp_{row.id}", trace_id=TRACE, span_ids=[row.parent_span_id]) for row in engines]
    assert [(row.id, row.engine_ids) for row in joined(*engines, *apps[::-1])] == [("resp_1", ["1"]), ("resp_2", ["2"])]


def test_two_response_ids_in_one_trace_are_two_calls():
    engine = recorded(trace_id=TRACE)
    assert len(joined(engine, outside(engine, "app", id="cmpl-another", trace_id=TRACE))) == 2


def test_a_retry_joins_the_attempt_that_answered():
    first, second = recorded(outcome="cancelled"), recorded(start_ns=NOW + 900 * MS)
    app = outside(second, "app", start_ns=NOW - 4 * MS, attempt_ns=second.start_ns - 4 * MS, attempts=2)
    given_up, row = joined(first, second, app)
    assert (given_up.sources, row.attempts, measure(row)["retry"]) == (["recorder"], 2, 900)


def test_work_after_a_cancel_stays_on_the_row():
    engine = recorded(gaps=[10] * 500)
    [row] = joined(engine, outside(engine, outcome="cancelled", end_ns=NOW + 100 * MS))
    assert (row.outcome, measure(row)["e2e"], row.last_token_ns) == ("cancelled", 104, engine.last_token_ns)


def test_the_spans_of_several_sequences_are_one_call():
    one, two = (span_of(recorded(start_ns=NOW + n, gaps=[10] * n), engine_ids=["chat"]) for n in (2, 5))
    [row] = joined(one, two)
    assert (row.output_tokens, row.prompt_tokens, row.end_ns, len(row.span_ids)) == (9, 50, two.end_ns, 2)


@pytest.mark.parametrize("shared", [{}, {"id": "cmpl-own", "trace_id": TRACE}])
def test_both_legs_of_a_disaggregated_call_count(shared):
    prefill = span_of(recorded(queue=300, prefill=200, gaps=()), replica="p", trace_id=TRACE)
    decode = span_of(recorded(start_ns=prefill.end_ns + MS, prefill=2), replica="d", **shared)
    [row] = joined(decode, prefill)
    ms = measure(row)
    assert (ms["queue"], ms["decode"], row.output_tokens, row.start_ns, row.end_ns) == (300, 20, 3, NOW, decode.end_ns)


def test_a_load_tool_without_ids_or_a_clock_joins_by_likeness():
    spans = [span_of(recorded(f"cmpl-{n}", NOW + n * 10**9, queue=n * 400)) for n in range(9)]
    tool = [outside(row, "client", -7 * 10**6, id=f"0badcafe-{n}", clock="none") for n, row in enumerate(spans)]
    rows = joined(*spans, *tool)
    assert [(row.id, row.clock, measure(row)["e2e"]) for row in rows] == [
        (span.id, "epoch", measure(span)["e2e"] + 8) for span in spans
    ]


@given(st.integers(0, 10**6), st.booleans())
def test_each_call_is_one_row_whoever_missed_it(seed, one_id):
    rng, rows = random.Random(seed), []
    for n in range(20):
        engine = recorded("cmpl-same" if one_id else f"cmpl-{n}", NOW + n * (200 if one_id else 3) * MS)
        views = [engine, span_of(engine), outside(engine), outside(engine, "app")]
        rows += views if one_id else rng.sample(views, rng.randint(1, 4))
    rng.shuffle(rows)
    found = joined(*rows)
    assert (len(found), sum(len(row.sources) for row in found)) == (20, len(rows))
