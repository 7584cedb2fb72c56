"""The two legs of a call are one request."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.records.latency import PHASES, measure
from laggard.records.rows import INSTANTS, NO_DECODE_LEG, Request
from tests.sources.test_join import joined, outside, recorded, span_of
from tests.support.rows import MS, NOW


def legs(name="cmpl-1a2b3c4d5e6f", start_ns=NOW, decode_id=None):
    """504 ms of prefill leg, 10 in the router, and 66 of decode leg."""
    key = f"{name}-0-9f8e7d6c"
    known = {"leg": "prefill", "leg_key": key, "engine_ids": [key], "replica": "p", "request_bytes": 80}
    prefill = recorded(name, start_ns, queue=300, prefill=200, gaps=(), cached_tokens=16, **known)
    known = {"leg": "decode", "leg_key": key, "replica": "d", "request_bytes": 300, "cached_tokens": 49}
    return prefill, recorded(decode_id or name, prefill.end_ns + 10 * MS, queue=40, prefill=2, **known)


def moved(row, ms):
    return replace(row, **{name: t_ns + ms * MS for name in INSTANTS if (t_ns := getattr(row, name))})


@pytest.mark.parametrize("decode_id", [None, "cmpl-another"])
def test_a_call_lasts_from_the_prefill_front_end_to_the_decode_engines_last_byte(decode_id):
    prefill, decode = legs(decode_id=decode_id)
    [call] = joined(decode, prefill)
    ms = measure(call)
    assert (call.id, call.replica, call.prefill_replica, call.leg) == (decode.id, "d", "p", "")
    assert (call.output_tokens, call.cached_tokens, ms["e2e"], ms["ttft"]) == (3, 16, 580, 558)
    phases = {"frontend": 2, "queue": 300, "prefill": 200, "handover": 56, "decode": 20, "network": 2}
    assert {phase: ms[phase] for phase in PHASES if ms[phase] is not None} == phases


def test_a_prefill_clock_that_is_ahead_cannot_put_the_answer_before_its_cause():
    prefill, decode = legs()
    [call] = joined(moved(prefill, 60_000), decode)
    assert (measure(call)["e2e"], call.prefill_row_ns) == (567, prefill.end_ns + 60_000 * MS)


def test_a_leg_alone():
    prefill, decode = legs()
    [call], [failed] = joined(prefill), joined(replace(prefill, outcome="failed", finish_reason="error"))
    assert (call.outcome, call.finish_reason, call.output_tokens) == ("cancelled", NO_DECODE_LEG, None)
    assert (measure(call)["ttft"], measure(call)["queue"]) == (None, 300)
    assert (failed.outcome, failed.finish_reason) == ("failed", "error")
    assert joined(decode) == [decode]


def test_the_call_fails_with_either_leg_unless_its_user_was_answered():
    prefill, decode = legs()
    failed = {"outcome": "failed", "finish_reason": "error"}
    pairs = [
        (prefill, replace(decode, **failed)),
        (replace(prefill, **failed), replace(decode, outcome="cancelled")),
        (replace(prefill, **failed), decode),
    ]
    assert [[call.outcome for call in joined(*pair)] for pair in pairs] == [["failed"], ["failed"], ["completed"]]


def test_of_two_decode_legs_the_one_that_answered_gets_the_prefill_leg():
    prefill, decode = legs()
    found = joined(prefill, replace(decode, outcome="failed"), moved(decode, 100))
    assert sorted((call.outcome, call.prefill_replica) for call in found) == [("completed", "p"), ("failed", "")]


def sent_with(prefill, decode):
    """The decode leg of a router that sends both at once."""
    return replace(decode, start_ns=prefill.start_ns, arrival_ns=prefill.start_ns)


def test_of_two_prefill_legs_the_call_gets_the_one_that_did_not_fail():
    prefill, decode = (replace(leg, leg_key="the-routers-transfer") for leg in legs())
    refused = Request("refused", NOW - 5 * MS, NOW - MS, "failed", leg="prefill", leg_key=prefill.leg_key, replica="q")
    found = joined(refused, prefill, sent_with(refused, decode))
    assert sorted((call.outcome, call.prefill_replica) for call in found) == [("completed", "p"), ("failed", "q")]


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize("every_ms", [100, 505, 515, 590])
def test_calls_that_use_one_key_again_keep_their_own_legs(at_once, every_ms):
    rows = []
    for n in range(5):
        prefill, decode = (replace(leg, leg_key="7") for leg in legs(f"call-{n}", NOW + n * every_ms * MS))
        rows += [prefill, sent_with(prefill, decode) if at_once else decode]
    assert sorted((call.id, call.prefill_id) for call in joined(*rows)) == [(f"call-{n}",) * 2 for n in range(5)]


def test_legs_with_one_id_and_two_keys_are_of_two_calls():
    prefill, decode = legs()
    assert len(joined(prefill, replace(decode, leg_key="another"))) == 2


def test_a_proxy_before_the_router_times_the_whole_call_and_one_before_an_engine_only_its_leg():
    prefill, decode = legs()
    [call] = joined(prefill, decode, outside(replace(decode, start_ns=prefill.start_ns), request_bytes=50))
    assert (measure(call)["e2e"], call.sources, call.decode_start_ns) == (588, ["recorder", "proxy"], decode.start_ns)
    [call] = joined(prefill, decode, *(outside(leg, request_bytes=leg.request_bytes) for leg in (prefill, decode)))
    assert (measure(call)["e2e"], call.output_tokens) == (588, 3)


@given(st.integers(0, 10**6))
def test_each_call_is_one_row_whichever_source_saw_each_leg(seed):
    rng, rows = random.Random(seed), []
    for n in range(10):
        for leg in legs(f"cmpl-1a2b3c4d5e6f{n}", NOW + n * 7 * MS):
            views = [leg, span_of(leg, leg="", leg_key="", engine_ids=[])]
            rows += rng.sample(views, rng.randint(1, 2))
    rng.shuffle(rows)
    assert [(measure(call)["e2e"], call.output_tokens) for call in joined(*rows)] == [(580, 3)] * 10
