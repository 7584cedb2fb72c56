"""Hangs of one data-parallel engine among several, and pauses."""

from dataclasses import replace

import pytest

from laggard.records.rows import Request
from laggard.records.summary import TimeRange
from laggard.store.queries.alerts import ReplicaState, Stopped
from laggard.store.queries.alerts_engines import LiveProcess, Paused, Scheduler
from laggard.store.queries.progress import Progress
from tests.alerts.test_breach_timelines import SLO
from tests.alerts.test_hang_timelines import HANGS, ONCE, PLUGIN, RESUME, STALL, stalled
from tests.alerts.world import MINUTE, World, ns

BEGUN = {"engine_ids": ["e1"], "submitted_ns": ns(STALL - 1), "first_scheduled_ns": ns(STALL - 1)}
HANDED = {"engine_ids": ["new"], "submitted_ns": ns(STALL)}


def engine(rank, at, **fields):
    own = Scheduler(f"s{rank}", ns(0), ns(at), ns(at), 5000, 1, None, frozenset({f"e{rank}"}), (rank,))
    return replace(own, **fields)


def parallel(folder, call=BEGUN, calls=1, queue=0, others_until=999, extra=(), more=None, history=PLUGIN, **quiet):
    """Engine 1 takes no step from STALL to RESUME, while these calls are open. Engine 0 goes on."""
    world = World(folder)

    def schedulers(*_):
        now = world.now - 2
        if not STALL <= now < RESUME:
            return [engine(rank, now, least_waiting=0) for rank in range(2 + len(extra))]
        return [engine(0, min(now, others_until), least_waiting=queue), engine(1, STALL, **quiet), *extra]

    def state(*_):
        now = world.now - 2
        waiting = [Request(f"r{n}", ns(STALL - 1), ns(now), **call) for n in range(calls * (STALL <= now < RESUME))]
        stepped = replace(history, stepped_ns=max(each.stepped_ns for each in world.schedulers()))
        processes = [LiveProcess("engine", None, ns(-1))] * 2
        found = ReplicaState(stepped, waiting, [ns(at) for at in range(now + 1)], processes=processes)
        return replace(found, **more(now)) if more else found

    world.quiet_replicas, world.replica_state, world.schedulers = lambda *_: ["a"], state, schedulers
    return world


def pause(from_s, until_s, now, rank=None):
    return [Paused("a", rank, TimeRange(ns(from_s), ns(until_s if now >= until_s else now + 25)))] * (now >= from_s)


def restarted(*processes):
    return lambda _: {"processes": [LiveProcess(name, rank, ns(at)) for name, rank, at in processes]}


NAMED = {
    "in the middle of its batch": {},
    "without counts of its queue": {"holds": None},
    "before it began on its request": {"call": HANDED, "holds": 0},
    "with more requests than the other's queue": {"call": HANDED, "holds": 0, "calls": 4, "queue": 3},
    "beside an idle one": {"extra": [engine(2, 5, holds=0)]},
    "and the other then runs out of work": {"others_until": STALL + 12},
    "while another is paused": {"more": lambda now: {"pauses": pause(0, 999, now, rank=2)}},
}
SOUND = {
    "idle": {"calls": 0, "holds": 0},
    "idle while a long request runs on the other": {"call": {**BEGUN, "engine_ids": ["e0"]}, "holds": 0},
    "idle while requests queue on the other": {"call": HANDED, "holds": 0, "calls": 3, "queue": 3},
    "idle while the other does not count its queue": {"call": HANDED, "holds": 0, "queue": None},
    "done with its part of a request": {"call": {**BEGUN, "engine_ids": ["e0", "e1"]}, "holds": 0},
    "the same, without counts": {"call": {**BEGUN, "engine_ids": ["e0", "e1"]}, "holds": None},
    "a running request's first step was lost": {"call": {**HANDED, "engine_ids": ["e0"]}, "holds": 0},
    "an unseen engine serves": {"call": HANDED, "holds": 0, "history": replace(PLUGIN, unstepped_ns=ns(5))},
    "a usual long prefill": {"call": {**HANDED, "prompt_tokens": 100_000}, "holds": 0},
    "a cold start": {"last_step": 2},
    "all were restarted": {"more": restarted(("engine", None, STALL + 1))},
    "its worker was restarted": {"more": restarted(("engine", None, -1), ("worker1", 1, STALL + 1))},
    "another scheduler took its ranks": {"extra": [engine(1, STALL + 2, id="heir", first_ns=ns(STALL + 1), holds=0)]},
    "paused": {"more": lambda now: {"pauses": pause(STALL, RESUME - 10, now, rank=1)}},
    "paused before it began": {"call": HANDED, "holds": 0, "more": lambda now: {"pauses": pause(0, RESUME, now)}},
}


@pytest.mark.parametrize("case", NAMED)
def test_an_engine_that_hangs_among_others_is_named_once(tmp_path, case):
    world = parallel(tmp_path, **NAMED[case]).run(130)
    assert world.story == ONCE
    assert world.sent[0].labels == {"replica": "a", "engine": "rank 1"}
    assert world.sent[0].summary.startswith("In replica a, the engine of rank 1 has hung for")
    assert 15 <= world.times[0] - STALL <= 30
    assert world.times[1] > RESUME


@pytest.mark.parametrize("case", SOUND)
def test_an_engine_that_only_looks_hung_is_silent(tmp_path, case):
    assert parallel(tmp_path, **SOUND[case]).run(130).story == []


def test_among_several_idle_engines_none_is_singled_out(tmp_path):
    world = parallel(tmp_path, HANDED, extra=[engine(2, 5, holds=0)], holds=0).run(130)
    assert world.story == ONCE
    assert (world.sent[0].labels["engine"], world.sent[0].culprit) == ("unknown", "the engine of rank 1 or of rank 2")


def test_engines_in_lockstep_are_one_alert_that_blames_none_of_them(tmp_path):
    world = parallel(tmp_path, others_until=STALL + 1).run(130)
    assert world.story == ONCE
    assert (world.sent[0].labels, world.sent[0].culprit) == ({"replica": "a"}, "replica a")


def test_a_stopped_scheduler_is_one_alert_with_its_pid(tmp_path):
    def stopped(now):
        return {"stopped": [Stopped("engine", ns(STALL), ns(now - 0.5), 77)] * (STALL < now < RESUME)}

    world = parallel(tmp_path, more=lambda now: stopped(now + 0.4)).run(130)
    assert world.story == ONCE
    assert world.sent[0].culprit == "engine (pid 77)"


def test_a_replicas_hang_gives_way_to_an_engines_once_the_others_step_again(tmp_path):
    world = parallel(tmp_path, others_until=STALL).run(45)
    world.schedulers = lambda *_: [engine(0, world.now - 2), engine(1, STALL)]
    assert world.run(RESUME - 5).story == [*ONCE, ONCE[0]]
    assert "Only some of its engines advance" in world.sent[1].summary
    assert world.sent[2].labels["engine"] == "rank 1"


def test_an_engine_whose_agent_is_behind_is_not_hung(tmp_path):
    world = parallel(tmp_path)
    world.of_sources = lambda *_: [Progress("agent", ns(STALL if world.now < RESUME + 2 else world.now - 3))]
    assert world.run(130).story == []


def test_an_engines_hang_outlasts_its_callers_and_ends_with_a_restart(tmp_path):
    world = parallel(tmp_path, ranks=()).run(60)
    assert world.sent[0].labels["engine"] == "scheduler s1"
    world.schedulers = lambda *_: [engine(0, world.now), engine(1, STALL, ranks=())]
    world.replica_state = lambda *_: ReplicaState(replace(PLUGIN, stepped_ns=ns(world.now)))
    assert world.run(5 * MINUTE).story == ONCE[:1]
    history, processes = replace(PLUGIN, started_ns=ns(290)), [LiveProcess("engine", None, ns(290))]
    world.replica_state = lambda *_: ReplicaState(replace(history, stepped_ns=ns(world.now)), processes=processes)
    assert world.run(6 * MINUTE).story == ONCE


def paused(folder, case, until_s):
    inner = HANGS[case].get("more", lambda state, _: state)

    def more(state, now):
        return replace(inner(state, now), pauses=pause(STALL + 1, until_s, now))

    return stalled(folder, **{**HANGS[case], "more": more})


@pytest.mark.parametrize("case", [case for case in HANGS if "clock" not in case])
def test_a_pause_is_no_hang_and_the_clock_starts_when_it_resumes(tmp_path, case):
    assert paused(tmp_path / "long", case, RESUME - 10).story == []
    if "give up" not in case:  # Its callers gave up during the pause.
        world = paused(tmp_path / "short", case, 45)
        assert world.story == ONCE
        assert 15 <= world.times[0] - 45 <= 30


@pytest.mark.parametrize(("is_over", "words"), [(False, "is paused"), (True, "was paused or asleep for 40 s")])
def test_a_breach_during_a_pause_says_so(tmp_path, is_over, words):
    world = World(tmp_path, SLO).traffic(30).traffic(40, bad=1)
    world.held_by_pauses = lambda *_: [Paused("a", None, TimeRange(ns(0), ns(40)), is_over)]
    [alert] = world.run().sent
    assert (alert.cause, alert.culprit) == ("engine_paused", "replica a")
    assert words in alert.description
    assert ("Resume" in alert.advice) != is_over
