from dataclasses import replace

import pytest

from laggard.records.rows import Gauge, Request
from laggard.store.queries.alerts import ReplicaHistory, ReplicaState, Stopped
from tests.alerts.world import MINUTE, World, ns, once

ONCE = once("EngineHung")
STALL, RESUME = 20, 80
PLUGIN = ReplicaHistory(last_step=5000, usual_step_ms=30, prefill_ms_per_token=0.5)
OUTSIDE = ReplicaHistory(usual_answer_ms=200, usual_e2e_ms=2000)


def stalled(folder, history, calls=0, more=lambda state, now: state, skew=0, until=130, **call):
    """Nothing advances from STALL to RESUME, while these calls are open. Rows land after 2 s."""
    world = World(folder)

    def state(*_):
        now = world.now - 2
        since = STALL if STALL <= now < RESUME else now
        waiting = [Request(f"r{n}", ns(since + skew), ns(now + skew), **call) for n in range(calls)]
        advanced = "completed_ns" if history.last_step is None else "stepped_ns"
        beats_ns = [ns(at + skew) for at in range(now + 1)]
        return more(ReplicaState(replace(history, **{advanced: ns(since + skew)}), waiting, beats_ns), now)

    world.quiet_replicas, world.replica_state = lambda *_: ["a"], state
    return world.run(until)


def stopped(state, now):
    return replace(state, stopped=[Stopped("api", ns(STALL), ns(now))] if STALL <= now < RESUME else [])


def scraped(frozen=True, running=2, kv=True):
    def more(state, now):
        usage = [(STALL if frozen and STALL <= at < RESUME else at) / 1000 for at in range(now + 1)]
        gauges = [Gauge(ns(at), "a", running, 0, used if kv else None) for at, used in enumerate(usage)]
        return replace(state, gauges=gauges)

    return more


HANGS = {
    "no step ends": {"history": PLUGIN, "calls": 1, "submitted_ns": 1},
    "its clock is behind": {"history": PLUGIN, "calls": 1, "submitted_ns": 1, "skew": -9},
    "its clock is ahead": {"history": PLUGIN, "calls": 1, "submitted_ns": 1, "skew": 9},
    "the front end is stopped, and can tell of no call": {"history": PLUGIN, "more": stopped},
    "the proxy's calls get no answer": {"history": OUTSIDE, "calls": 3},
    "the proxy's streams never end": {"history": OUTSIDE, "calls": 3, "first_chunk_ns": 1},
    "callers give up one after another": {
        "history": replace(OUTSIDE, given_up_ns=[ns(STALL + 5), ns(STALL + 10)]),
        "calls": 1,
    },
    "gauges show work and stand still": {"history": OUTSIDE, "more": scraped()},
}
SOUND = {
    "idle": {"history": PLUGIN},
    "idle gauges": {"history": OUTSIDE, "more": scraped(running=0)},
    "gauges that need not move": {"history": OUTSIDE, "more": scraped(kv=False)},
    "a usual long prefill": {"history": PLUGIN, "calls": 1, "submitted_ns": 1, "prompt_tokens": 100_000},
    "usual long steps": {"history": replace(PLUGIN, usual_step_ms=50_000), "calls": 1, "submitted_ns": 1},
    "a slow upload": {"history": PLUGIN, "calls": 1},
    "a long call through the proxy": {"history": OUTSIDE, "calls": 1},
    "usual long calls": {"history": replace(OUTSIDE, usual_answer_ms=50_000), "calls": 8},
    "long calls while the cache fills": {"history": OUTSIDE, "calls": 8, "more": scraped(frozen=False)},
    "a cold start": {"history": replace(PLUGIN, last_step=2), "calls": 4, "submitted_ns": 1},
    "a restart": {"history": replace(PLUGIN, started_ns=ns(STALL + 1)), "calls": 4, "submitted_ns": 1},
}


@pytest.mark.parametrize("case", HANGS)
def test_a_hang_fires_within_30_s_and_resolves(tmp_path, case):
    world = stalled(tmp_path, **HANGS[case])
    assert world.story == ONCE
    assert world.times[0] - STALL <= 30
    assert world.times[1] > RESUME


@pytest.mark.parametrize("case", SOUND)
def test_what_only_looks_like_a_hang_is_silent(tmp_path, case):
    assert stalled(tmp_path, **SOUND[case]).story == []


def test_the_time_without_heartbeats_is_not_counted(tmp_path):
    def agent_away(state, now):
        return replace(state, waiting_ns=[t for t in state.waiting_ns if not ns(STALL) < t < ns(RESUME - 10)])

    assert stalled(tmp_path, PLUGIN, 1, agent_away, submitted_ns=1).story == []


def test_the_resolution_leaves_out_the_time_for_which_the_recovery_had_to_hold(tmp_path):
    resolved = stalled(tmp_path, **HANGS["no step ends"]).sent[1]
    assert 60 <= int(resolved.summary.partition(" lasted ")[2].split()[0]) <= 66


def test_callers_that_leave_are_no_recovery(tmp_path):
    world = stalled(tmp_path, PLUGIN, 1, until=60, submitted_ns=1)
    assert "id=r0" in world.sent[0].request_url
    world.replica_state = lambda *_: ReplicaState(replace(PLUGIN, stepped_ns=ns(STALL)))
    assert world.run(14 * MINUTE, every=10).story == ONCE[:1]
    assert "Not known to have recovered" in world.run(17 * MINUTE, every=10).sent[1].description
