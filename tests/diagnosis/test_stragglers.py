"""Several slow ranks, late launches, slow stages, and what only looks like them."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from laggard.diagnosis import diagnose
from laggard.diagnosis.model.ranks import laggards
from laggard.records.rows import Process
from tests.diagnosis.test_causes import NO_COLLECTIVES, SPELL, charges, run, slowed, totals
from tests.support.engine_model import Job, gpu_samples, host_samples, ns
from tests.support.two_hosts import skewed

ALWAYS = (0, 99_000)
GPUS = {"ranks": 4, "launch": 0.5, "rate": 3}


def lost_ms(records):
    by_rank = Counter()
    for _, charge in charges(records, "rank_straggler"):
        by_rank.update({culprit["rank"]: culprit["ms"] for culprit in charge["culprits"]})
    return by_rank


def assert_cost_is_shared_by(ranks, engine, fault, change=lambda records: records):
    lost, cost_ms = lost_ms(change(run(engine | fault))), totals(run(engine | fault)).total()
    cost_ms -= totals(run(engine)).total()
    assert lost == pytest.approx(dict.fromkeys(ranks, cost_ms / len(ranks)), rel=0.2)


@pytest.mark.parametrize("when", [SPELL, ALWAYS])
@pytest.mark.parametrize(("width", "slow"), [(3, (0, 1)), (4, (2, 3)), (8, (1, 4, 6))])
def test_equally_slow_ranks_share_what_they_cost(width, slow, when):
    engine = {"ranks": width, "rate": 3, "settings": {"--tensor-parallel-size": str(width)}}
    assert_cost_is_shared_by(slow, engine, {"slow": [(*when, 1.5, rank) for rank in slow]})


def test_without_a_known_layout_only_what_may_be_a_stage_is_spared():
    for when, slow in ((ALWAYS, {1, 2}), (SPELL, {2, 3})):
        assert lost_ms(run({"ranks": 4, "slow": [(*when, 1.5, rank) for rank in slow]})).keys() == slow


def drifting(seed, steps=1400, width=2):
    """As on a shared virtual machine, where each core is 1.45 times slower now and then, for a second or two."""
    rng = np.random.default_rng(seed)
    is_slow = np.repeat(rng.random((steps // 100, width)) < 0.25, 100, axis=0)
    return 10 * 1.45**is_slow * rng.lognormal(0, 0.1, (steps, width))


def test_drift_accuses_nobody_and_a_lag_of_its_size_that_lasts_is_found():
    assert [seed for seed in range(20) if list(laggards(drifting(seed)))] == []
    for seed in range(20):
        times = drifting(seed) + np.array([0, 3])
        [(column, waited)] = laggards(times)
        assert column == 1
        assert 0.5 < waited.sum() / np.diff(times).clip(0).sum() < 1.001


def test_ranks_that_take_turns_by_chance_accuse_nobody():
    rng = np.random.default_rng(0)
    assert not list(laggards(10 + 10 * (rng.random((2000, 8)) < 0.15) + rng.random((2000, 8)), True))


@pytest.mark.parametrize(("first_number", "at", "cause"), [(1, 0, "cold_start"), (1000, 300, "unexplained")])
def test_one_huge_step_is_no_straggler_even_on_a_rank_that_lags(first_number, at, cause):
    slow = [(*ALWAYS, 1.3, 1), (at, at + 10, 320, 1)]
    engine = {"ranks": 2, "rate": 0.01, "first_number": first_number, "slow": slow}
    ms = totals(run(engine | {"jobs": [Job("first", 0, 50, 100)]}))
    assert ms[cause] > 2500
    assert ms["rank_straggler"] == pytest.approx(0.3 * ms["own"], rel=0.1)


@pytest.mark.parametrize("when", [SPELL, ALWAYS])
@pytest.mark.parametrize(("late", "ms", "every"), [((2,), 3, 1), ((0, 3), 20, 1), ((1,), 60, 15)])
def test_a_rank_that_launches_late_is_named_from_host_times(late, ms, every, when):
    assert_cost_is_shared_by(late, GPUS, {"late": [(*when, ms, rank, every) for rank in late]})


@pytest.mark.parametrize("when", [SPELL, ALWAYS])
def test_so_is_one_whose_launch_takes_long(when):
    def began_on_time(records):
        scheduled = {step.step: step.start_ns for step in records.steps}
        return replace(records, ranks=[replace(row, start_ns=scheduled[row.step]) for row in records.ranks])

    assert_cost_is_shared_by([2], GPUS, {"late": [(*when, 8, 2, 1)]}, began_on_time)


def test_a_late_launch_that_the_step_before_hides_costs_nothing():
    records = run(GPUS | slowed(2))
    for step in records.steps:
        step.start_ns -= 7 * 10**6
    for row in records.ranks:
        early_ns = (1 if row.rank == 2 else 7) * 10**6
        row.start_ns, row.end_ns = row.start_ns - early_ns, row.end_ns - early_ns
    assert not lost_ms(records)


def test_one_late_launch_and_launches_late_by_turns_accuse_nobody():
    assert not lost_ms(run(GPUS | {"late": [(*ALWAYS, 900, 1, 1300)]}))
    assert not lost_ms(run(GPUS | {"late": [(*ALWAYS, 10, rank, n) for rank, n in enumerate((17, 19, 23, 29))]}))


@pytest.mark.parametrize("ahead_ms", [-4000, -3, 3, 4000])
def test_another_hosts_clock_makes_no_rank_late_and_hides_none(ahead_ms):
    def on_two_hosts(records):
        records.processes[0].host = "head"
        records.processes += [Process(ns(0), f"worker{n}", host="second" if n > 1 else "head") for n in range(4)]
        return skewed(records, ahead_ms * 10**6)

    assert not lost_ms(on_two_hosts(run(GPUS | slowed(2))))
    for late in ([0], [3], [2, 3]):
        assert_cost_is_shared_by(late, GPUS, {"late": [(*SPELL, 8, rank, 1) for rank in late]}, on_two_hosts)


@pytest.mark.parametrize("device", [{}, {"collectives": False, "launch": 0.5}], ids=["cpu", "gpu"])
@pytest.mark.parametrize("stages", [(0.3, 0.7), (0.2, 0.2, 0.2, 0.4)])
def test_a_stage_is_judged_by_its_own_usual_share(stages, device):
    engine = {"stages": stages, "rate": 3, "noise": 0.03, **device}
    for slow in (0, len(stages) - 1):
        for when in (SPELL, (3000, 99_000)):
            assert_cost_is_shared_by([slow], engine, {"slow": [(*when, 2.5, slow)]})
    assert not lost_ms(run(engine | slowed(2)))
    assert not lost_ms(run(engine | {"jobs": [Job("long", 4000, 20_000, 5)]}))


@pytest.mark.parametrize("shown", [0.2, 0.7])
def test_a_power_cap_that_flickers_accuses_no_gpu(shown):
    rng, gpus = random.Random(0), gpu_samples(4, ALWAYS, [1], sm_clock_mhz=1750)
    for sample in gpus:
        sample.throttle_mask = 4 * (rng.random() < shown)
    assert not charges(run(slowed(1.5, **NO_COLLECTIVES), gpus=gpus), "gpu_throttling")


def test_a_gpu_that_is_alone_at_its_cap_is_named():
    gpus = gpu_samples(4, SPELL, [1], sm_clock_mhz=1700, throttle_mask=4)
    found = charges(run(slowed(1.16, rank=1, **NO_COLLECTIVES), gpus=gpus), "gpu_throttling")
    assert {charge["culprits"][0]["rank"] for _, charge in found} == {1}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("damage", [0.01, 0.3, 0.95])
@pytest.mark.parametrize("engine", [GPUS, {"stages": (0.5, 0.5)}, {"stages": (0.5, 0.5), **GPUS, "collectives": False}])
def test_lost_and_wrong_rows_break_no_cause(engine, damage):
    fault = slowed(2.5, rank=1, late=[(*SPELL, 8, 1, 1)], seconds=8)
    rng, records = random.Random(0), run(engine | fault | {"rate": 3}, host=host_samples("worker0", SPELL, waiting=0.6))
    records.ranks = [row for row in records.ranks if rng.random() > damage]
    for row in (row for row in records.ranks if rng.random() < damage):
        setattr(row, rng.choice(["step_ns", "collective_ns"]), rng.choice([None, 0, 1, ns(0)]))
        row.end_ns = rng.choice([0, row.end_ns])
    for verdict in diagnose(records):
        assert not verdict.failed_causes
        assert verdict.own_ms + sum(verdict.cause_ms) == pytest.approx(verdict.latency_ms, abs=0.02)
