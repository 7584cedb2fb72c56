from dataclasses import replace

import pytest

from laggard.records.rows import Gauge, Request
from laggard.store.alerts_progress import Habits, Pulse, Stopped
from tests.alerts.world import MINUTE, World, ns, once

ONCE = once("EngineHung")
STALL, RESUME = 20, 80
PLUGIN = Habits(last_step=5000, usual_step_ms=30, prefill_ms_per_token=0.5)
OUTSIDE = Habits(usual_answer_ms=200, usual_e2e_ms=2000)


def stalled(folder, habits, calls=0, more=lambda pulse, now: pulse, skew=0, until=130, **call):
    """Nothing advances from STALL to RESUME, while these calls are open. Rows land after 2 s."""
    world = World(folder)

    def pulse(*_):
        now = world.now - 2
        since = STALL if STALL <= now < RESUME else now
        waiting = [Request(f"r{n}", ns(since + skew), ns(now + skew), **call) for n in range(calls)]
        advanced = "completed_ns" if habits.last_step is None else "stepped_ns"
        beats_ns = [ns(at + skew) for at in range(now + 1)]
        return more(Pulse(replace(habits, **{advanced: ns(since + skew)}), waiting, beats_ns), now)

    world.quiet_replicas, world.pulse = lambda *_: ["a"], pulse
    return world.run(until)


def stopped(pulse, now):
    return replace(pulse, stopped=[Stopped("api", ns(STALL), ns(now))] * (STALL <= now < RESUME))


def scraped(frozen=True, running=2, kv=True):
    def more(pulse, now):
        usage = [(STALL if frozen and STALL <= at < RESUME else at) / 1000 for at in range(now + 1)]
        gauges = [Gauge(ns(at), "a", running, 0, used if kv else None) for at, used in enumerate(usage)]
        return replace(pulse, gauges=gauges)

    return more


HANGS = {
    "no step ends": {"habits": PLUGIN, "calls": 1, "submitted_ns": 1},
    "its clock is behind": {"habits": PLUGIN, "calls": 1, "submitted_ns": 1, "skew": -9},
    "its clock is ahead": {"habits": PLUGIN, "calls": 1, "submitted_ns": 1, "skew": 9},
    "the front end is stopped, and can tell of no call": {"habits": PLUGIN, "more": stopped},
    "the proxy's calls get no answer": {"habits": OUTSIDE, "calls": 3},
    "the proxy's streams never end": {"habits": OUTSIDE, "calls": 3, "first_chunk_ns": 1},
    "callers give up one after another": {
        "habits": replace(OUTSIDE, given_up_ns=[ns(STALL + 5), ns(STALL + 10)]),
        "calls": 1,
    },
    "gauges show work and stand still": {"habits": OUTSIDE, "more": scraped()},
}
SOUND = {
    "idle": {"habits": PLUGIN},
    "idle gauges": {"habits": OUTSIDE, "more": scraped(running=0)},
    "gauges that need not move": {"habits": OUTSIDE, "more": scraped(kv=False)},
    "a usual long prefill": {"habits": PLUGIN, "calls": 1, "submitted_ns": 1, "prompt_tokens": 100_000},
    "usual long steps": {"habits": replace(PLUGIN, usual_step_ms=50_000), "calls": 1, "submitted_ns": 1},
    "a slow upload": {"habits": PLUGIN, "calls": 1},
    "a long call through the proxy": {"habits": OUTSIDE, "calls": 1},
    "usual long calls": {"habits": replace(OUTSIDE, usual_answer_ms=50_000), "calls": 8},
    "long calls while the cache fills": {"habits": OUTSIDE, "calls": 8, "more": scraped(frozen=False)},
    "a cold start": {"habits": replace(PLUGIN, last_step=2), "calls": 4, "submitted_ns": 1},
    "a restart": {"habits": replace(PLUGIN, started_ns=ns(STALL + 1)), "calls": 4, "submitted_ns": 1},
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
    def agent_away(pulse, now):
        return replace(pulse, waiting_ns=[t for t in pulse.waiting_ns if not ns(STALL) < t < ns(RESUME - 10)])

    assert stalled(tmp_path, PLUGIN, 1, agent_away, submitted_ns=1).story == []


def test_the_resolution_leaves_out_the_time_for_which_the_recovery_had_to_hold(tmp_path):
    resolved = stalled(tmp_path, **HANGS["no step ends"]).sent[1]
    assert 60 <= int(resolved.summary.partition(" lasted ")[2].split()[0]) <= 66


def test_callers_that_leave_are_no_recovery(tmp_path):
    world = stalled(tmp_path, PLUGIN, 1, until=60, submitted_ns=1)
    assert "id=r0" in world.sent[0].request_url
    world.pulse = lambda *_: Pulse(replace(PLUGIN, stepped_ns=ns(STALL)))
    assert world.run(14 * MINUTE, every=10).story == ONCE[:1]
    assert "Not known to have recovered" in world.run(17 * MINUTE, every=10).sent[1].description
