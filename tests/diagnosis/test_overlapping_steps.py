"""Pipelines and async scheduling, in which a step's work is not all within its own tick."""

from collections import Counter
from dataclasses import replace

import pytest

from laggard.diagnosis import diagnose
from laggard.records.verdicts import DIVIDED, charges_of
from tests.support.engine_model import Job
from tests.support.overlapping_steps import Overlapping

TWO, FOUR = (0.5,) * 2, (0.25,) * 4
LAYOUTS = pytest.mark.parametrize(("stages", "ahead"), [(TWO, 0), (TWO, 1), (FOUR, 0), (FOUR, 1)])


def judged(with_ranks=False, **engine):
    records = Overlapping(**{"seconds": 4, "rate": 8, "noise": 0.02, "output": (15, 30)} | engine).run()
    verdicts = {each.id: each for each in diagnose(records if with_ranks else replace(records, ranks=[]))}
    for each in verdicts.values():
        assert not each.failed_causes
        assert each.own_ms + sum(each.cause_ms) == pytest.approx(each.latency_ms, abs=0.02)
    return verdicts


def shares(verdicts, metric="e2e"):
    whole, parts = DIVIDED[metric]
    found, total = Counter(), sum(getattr(each, whole) for each in verdicts)
    for each in verdicts:
        found.update({cause: ms / total for cause, ms in zip(each.causes, getattr(each, parts), strict=True)})
    return found


@LAYOUTS
@pytest.mark.parametrize("rate", [3, 20])
def test_passing_through_the_stages_is_own_work(stages, ahead, rate):
    verdicts = judged(stages=stages, ahead=ahead, rate=rate).values()
    assert shares(verdicts)["queueing"] < 0.04
    assert shares(verdicts)["unexplained"] < 0.04
    assert shares(verdicts, "ttft")["unexplained"] < 0.1
    alone_ms = sum(8.05 * each.output_tokens + 0.04 * each.prompt_tokens for each in verdicts)
    assert sum(each.own_ms for each in verdicts) == pytest.approx(alone_ms, rel=0.12)


@pytest.mark.parametrize("stages", [(0.3, 0.7), (0.22, 0.22, 0.22, 0.34)])
def test_stages_that_differ_by_design_are_no_fault(stages):
    found = shares(judged(stages=stages, ahead=1, with_ranks=True).values())
    assert set(+found) <= {"queueing", "prefill_stall", "batch_size", "unexplained"}
    assert found["queueing"] + found["unexplained"] < 0.12


@LAYOUTS
def test_only_the_wait_for_a_slot_is_queueing(stages, ahead):
    jobs = [Job(f"burst{n}", 1000 + n, 20, 30, "burst") for n in range(16)]
    verdicts = judged(stages=stages, ahead=ahead, slots=4, rate=3, jobs=list(jobs))
    for job in jobs:
        each = verdicts[job.id]
        assert shares([each])["queueing"] * each.latency_ms == pytest.approx(job.first_step - job.at, rel=0.1, abs=12)


@LAYOUTS
def test_a_long_prefill_in_the_pipeline_stalls_the_others(stages, ahead):
    jobs = [Job("victim", 900, 20, 40), Job("long", 1000, 8000, 2)]
    stall = charges_of(judged(stages=stages, ahead=ahead, budget=8192, jobs=jobs)["victim"])[0]
    assert (stall["cause"], stall["culprits"][0]["request"]) == ("prefill_stall", "long")
    assert stall["ms"] == pytest.approx(320, rel=0.15)


def test_a_prefill_right_behind_another_loses_only_one_stage_to_it():
    jobs = [Job("first", 5000, 8000, 2), Job("second", 5001, 8000, 2)]
    second = judged(stages=FOUR, budget=8000, jobs=jobs)["second"]
    assert second.own_ms == pytest.approx(336, rel=0.1)


@LAYOUTS
@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_stage_of_a_busy_pipeline_is_the_straggler(stages, ahead, slow):
    engine = {"stages": stages, "ahead": ahead, "with_ranks": True}
    healthy, verdicts = judged(**engine), judged(**engine, slow=[(1500, 3000, 4, slow)])
    assert not shares(healthy.values())["rank_straggler"]
    victims = [each for each in verdicts.values() if each.latency_ms > healthy[each.id].latency_ms + 80]
    assert len(victims) > 5
    assert {(top["cause"], top["culprits"][0]["rank"]) for top, *_ in map(charges_of, victims)} == {
        ("rank_straggler", slow)
    }
    assert shares(victims)["unexplained"] < 0.1


@pytest.mark.parametrize(("launch", "ahead"), [(8, 1), (20, 1), (20, 3)])
def test_a_launch_by_the_scheduler_itself_is_part_of_the_step_that_it_launches(launch, ahead):
    verdicts = judged(ahead=ahead, prefill_launch=launch, scale=0.4, rate=15, with_ranks=True).values()
    assert shares(verdicts, "ttft")["unexplained"] < 0.1
    assert shares(verdicts, "max_gap")["prefill_stall"] > 3 * shares(verdicts, "max_gap")["unexplained"]
