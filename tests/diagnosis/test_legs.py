"""Prefill and decode apart: each leg is judged by its own engine's steps, and the call's verdict adds up."""

from dataclasses import replace

import pytest

from laggard.diagnosis import diagnose
from laggard.diagnosis.story import explain
from laggard.records.latency import measure
from laggard.records.rows import BLOCKS, REMOTE_KV, WIRE, Pause, Wait
from laggard.records.verdicts import UNEXPLAINED, charges_of, replica_of
from tests.support.engine_model import Job, ns
from tests.support.pools import apart, together
from tests.support.rows import MS

LONG_PROMPT = [Job("long", 3010, 20_000, 5)]
BURST = {"decode": {"slots": 8}, "jobs": [Job(f"burst{n}", 3000 + n, 20, 100) for n in range(16)]}
SERVED = ("first_scheduled_ns", "first_token_ns", "first_chunk_ns", "last_token_ns", "frontend_done_ns")


def slow_router(at):
    return 600 if 3000 <= at < 3500 else 2


def blocked_decode_front_end():
    return apart(decode={"blocks": [(3000, 3800)]})


# Cause: (what shows it, what looks like it and is not).
CASES = {"router": (lambda: apart(router_ms=slow_router), blocked_decode_front_end)}


def verdicts(records):
    found = {each.id: each for each in diagnose(together(records))}
    for each in found.values():
        assert min(each.own_ms, *each.cause_ms, 0) == 0
        assert each.own_ms + sum(each.cause_ms) == pytest.approx(each.latency_ms, abs=0.01)
        assert sum(each.cause_ttft_ms) <= (each.ttft_ms or 0) + 0.01
        assert not each.failed_causes
    return found


def main(verdict):
    return charges_of(verdict)[0]


def most_ms(found, cause):
    return max((it["ms"] for each in found.values() for it in charges_of(each) if it["cause"] == cause), default=0)


@pytest.mark.parametrize("at_once", [False, True])
def test_healthy_calls_are_mostly_their_own_work(at_once):
    found = verdicts(apart(at_once=at_once))
    assert len(found) == 80
    assert all(each.from_steps and each.prefill_own_ms > 8 for each in found.values())
    assert sum(each.own_ms for each in found.values()) > 0.85 * sum(each.latency_ms for each in found.values())
    assert max(most_ms(found, UNEXPLAINED), most_ms(found, "kv_transfer")) < 10


@pytest.mark.parametrize("at_once", [False, True])
def test_a_culprit_may_be_on_the_prefill_replica(at_once):
    victim = verdicts(apart(jobs=LONG_PROMPT, at_once=at_once))["r3100"]
    charge = main(victim)
    [culprit, *_] = charge["culprits"]
    assert (charge["cause"], culprit["request"], replica_of(victim, culprit)) == ("prefill_stall", "p-long", "prefill")
    assert charge["prefill_ms"] > 0.95 * charge["ms"] > 500
    assert victim.cause_ttft_ms[0] > 0.95 * charge["ms"]


def test_a_culprit_may_be_on_the_decode_replica():
    victim = verdicts(apart(**BURST))["r3100"]
    charge = main(victim)
    assert (charge["cause"], replica_of(victim, charge)) == ("queueing", "decode")
    assert charge["culprits"][0]["request"].startswith("burst")


def test_the_time_between_the_legs_is_the_routers_unless_the_decode_engine_was_not_listening():
    shows, looks_like_it = CASES["router"]
    charge = main(verdicts(shows())["r3100"])
    assert (charge["cause"], charge["basis"], charge["ms"]) == ("router", "measured", pytest.approx(600, abs=2))
    found = verdicts(looks_like_it())
    assert main(found["r3100"])["cause"] == "frontend_blocked"
    assert most_ms(found, "router") < 10


def test_a_pause_of_one_engine_is_not_charged_for_the_time_at_the_other():
    found = verdicts(apart(jobs=LONG_PROMPT, pauses=[Pause("api", "gc", ns(3200), ns(3500), "decode")]))
    assert "gc_pause" not in found["r3100"].causes


@pytest.mark.parametrize(
    ("told", "subject"),
    [([(WIRE, 20, 580)], WIRE), ([(WIRE, 450, 580)], "other"), ([(BLOCKS, 0, 500)], BLOCKS), ([], None)],
)
def test_a_transfer_says_what_most_of_its_wait_was_for(told, subject):
    records = apart(router_ms=slow_router)
    leg = next(each for each in records.requests if each.id == "r3100")
    leg.start_ns, leg.arrival_ns, leg.submitted_ns = (leg.start_ns - 598 * 10**6,) * 3
    for what, start, end in [("", 0, 598), *told]:
        records.waits.append(
            Wait(leg.id, REMOTE_KV, *(leg.start_ns + ms * 10**6 for ms in (start, end)), "decode", what)
        )
    charge = main(verdicts(records)["r3100"])
    assert (charge["cause"], charge.get("subject"), charge["ms"]) == ("kv_transfer", subject, pytest.approx(598, abs=2))


def held_for_blocks(decode_came_ms):
    """The verdict on a call whose prefill leg waited 600 ms for word from the decode engine, as SGLang's do."""
    records = apart(at_once=True)
    prefill, decode = (next(each for each in records.requests if each.id == name) for name in ("p-r3100", "r3100"))
    ready_ns, came_ns = prefill.submitted_ns, prefill.submitted_ns - 600 * MS
    prefill.start_ns = prefill.arrival_ns = prefill.submitted_ns = prefill.queued_ns = came_ns
    records.waits.append(Wait(prefill.id, REMOTE_KV, came_ns, ready_ns, "prefill", BLOCKS))
    if decode_came_ms is None:
        records.requests.remove(decode)
        records.requests[records.requests.index(prefill)] = replace(
            prefill, id="r3100", engine_ids=[prefill.id], end_ns=ready_ns, outcome="failed", **dict.fromkeys(SERVED)
        )
    else:
        decode.start_ns = decode.arrival_ns = came_ns + decode_came_ms * MS
    return verdicts(records)["r3100"]


@pytest.mark.parametrize(("decode_came_ms", "cause"), [(0, "kv_transfer"), (595, "router"), (None, UNEXPLAINED)])
def test_a_decode_engine_that_does_not_have_the_call_is_not_said_to_lack_blocks(decode_came_ms, cause):
    charge = main(held_for_blocks(decode_came_ms))
    assert (charge["cause"], charge["ms"]) == (cause, pytest.approx(600, rel=0.05))


def test_the_wait_for_a_late_decode_leg_is_neither_legs_time():
    on_time, late = ([leg["ms"] for leg in explain(held_for_blocks(ms))["legs"]] for ms in (0, 595))
    assert late == pytest.approx([on_time[0] - 595, on_time[1]], abs=0.01)


def test_a_prefill_leg_that_has_expired_leaves_its_time_unexplained():
    records = replace(together(apart(jobs=LONG_PROMPT)), legs=[])
    [victim] = (each for each in diagnose(records) if each.id == "r3100")
    assert (main(victim)["cause"], victim.prefill_own_ms) == (UNEXPLAINED, None)
    assert main(victim)["prefill_ms"] == pytest.approx(victim.prefill_ms, abs=0.01)


def test_a_call_without_a_decode_leg_is_judged_by_its_prefill_leg_and_has_no_first_token():
    records = apart(jobs=LONG_PROMPT)
    records.requests = [each for each in records.requests if each.id != "r3100"]
    alone = verdicts(records)["p-r3100"]
    assert (main(alone)["cause"], alone.outcome, alone.leg, alone.ttft_ms) == (
        "prefill_stall",
        "cancelled",
        "prefill",
        None,
    )


def test_what_a_client_saw_before_the_prefill_leg_is_only_inferred_to_be_the_routers():
    records = together(apart())
    call = records.requests[40]
    call.start_ns, call.observer = call.start_ns - 700 * 10**6, "client"
    [verdict] = diagnose(records, [call])
    assert (main(verdict)["cause"], main(verdict)["basis"]) == ("router", "inferred")
    assert verdict.own_ms + sum(verdict.cause_ms) == pytest.approx(measure(call)["e2e"], abs=0.01)
