"""Steps that either read prompts or decode, as SGLang's do. A request is then stalled by steps that it is not in."""

from dataclasses import dataclass, replace

import pytest

from laggard.diagnosis import diagnose
from laggard.records.rows import GRAMMAR, Process, Wait
from laggard.records.verdicts import charges_of
from tests.support.engine_model import Engine, Job, ns


@dataclass
class InTurns(Engine):
    """Prompts go first, and the decodes sit those steps out."""

    def _schedule(self, t, waiting, running):
        batch, evicted = super()._schedule(t, waiting, running)
        return {job: work for job, work in batch.items() if work.prefill} or batch, evicted


def judged(records):
    verdicts = {each.id: each for each in diagnose(records)}
    for each in verdicts.values():
        assert not each.failed_causes
        assert each.own_ms + sum(each.cause_ms) == pytest.approx(each.latency_ms, abs=0.02)
    return verdicts


def ms_of(verdict, cause):
    return dict(zip(verdict.causes, verdict.cause_ms, strict=True)).get(cause, 0)


@pytest.mark.parametrize("slots", [2, 64])
def test_every_chunk_of_a_long_prompt_is_a_stall_with_its_base_cost(slots):
    jobs = [Job("victim", 13_000, 50, 60), Job("long", 13_100, 8000, 2)]
    verdict = judged(InTurns(rate=3, slots=slots, budget=256, jobs=jobs).run())["victim"]
    [stall, *_] = charges_of(verdict)
    assert (stall["cause"], stall["culprits"][0]["request"]) == ("prefill_stall", "long")
    assert stall["ms"] == pytest.approx(32 * 8 + 8000 * 0.04 + 64, rel=0.05)
    assert verdict.own_ms == pytest.approx(60 * 8.05, rel=0.05)
    assert ms_of(verdict, "queueing") < 10


def test_a_token_that_left_before_its_step_ended_does_not_end_the_gap_after_it():
    records = InTurns(rate=3, budget=256, jobs=[Job("victim", 13_000, 50, 60), Job("long", 13_100, 8000, 2)]).run()
    for step in records.steps:
        step.executed_ns, step.end_ns = step.end_ns, step.end_ns + 1_000_000
    verdict = judged(records)["victim"]
    assert verdict.cause_gap_ms[verdict.causes.index("prefill_stall")] > 0.95 * verdict.max_gap_ms


def test_steps_sat_out_leave_nothing_unexplained_under_load():
    verdicts = judged(InTurns(seconds=4).run()).values()
    assert sum(ms_of(each, "unexplained") for each in verdicts) < 0.02 * sum(each.latency_ms for each in verdicts)


def test_only_the_time_until_it_is_back_belongs_to_an_eviction():
    jobs = [Job("holder", 13_000, 900, 130), Job("evicted", 13_010, 900, 400), Job("long", 15_500, 600, 2)]
    verdict = judged(InTurns(rate=2, cache=2000, budget=64, jobs=jobs).run())["evicted"]
    charges = {charge["cause"]: charge for charge in charges_of(verdict)}
    assert charges["preemption"]["culprits"][0]["request"] == "holder"
    assert "long" in [each["request"] for each in charges["prefill_stall"]["culprits"]]


def test_a_wait_at_an_idle_engine_is_no_part_of_the_step_that_follows():
    records = InTurns(seconds=3, jobs=[Job("late", 8000, 2000, 2)]).run()
    late = next(each for each in records.requests if each.id == "late")
    late.start_ns = late.arrival_ns = late.submitted_ns = ns(6000)
    records.waits = [Wait("late", GRAMMAR, ns(6000), ns(8000))]
    verdict = judged(records)["late"]
    assert ms_of(verdict, "grammar_compile") == pytest.approx(2000, abs=1)
    assert ms_of(verdict, "unexplained") < 10


def test_a_result_taken_in_after_the_next_launch_does_not_lengthen_its_step():
    """On a CPU the launch is the whole step. The first of several ranks runs in the scheduler's process."""
    records = InTurns(ranks=2, rate=3, jobs=[Job("victim", 13_000, 50, 60), Job("long", 13_100, 2000, 2)]).run()
    records.processes = [replace(records.processes[0], rank=0), Process(ns(0), "worker1", rank=1)]
    for step, following in zip(records.steps, records.steps[1:], strict=False):
        if following.start_ns == step.end_ns:
            step.end_ns = following.end_ns
    verdict = judged(records)["victim"]
    assert ms_of(verdict, "prefill_stall") == pytest.approx(88, rel=0.1)
    assert ms_of(verdict, "unexplained") < 10
