"""Waiting for a CPU is never a step's cost, and is told from being stopped."""

from collections import Counter

import pytest

from laggard.diagnosis import diagnose, story
from laggard.diagnosis.causes import BY_NAME
from laggard.records.rows import HostSample, Process
from tests.diagnosis.test_causes import CASES, SPELL, charges, run, slowed, totals
from tests.support.engine_model import Job, host_samples, ns

ALWAYS, SECONDS = (0, 99_000), 30


def worst(records, cause="host_stall"):
    return max(charges(records, cause), key=lambda pair: pair[1]["ms"])


@pytest.mark.parametrize("scale", [0.3, 1, 4])
@pytest.mark.parametrize("waiting", [0.33, 0.5, 0.84])
def test_a_wait_that_lasts_from_the_first_step_is_not_learned_as_work(waiting, scale):
    engine = {"rate": 2, "scale": scale, "noise": 0.08, "jobs": [Job("long", 3000, 2000, 20)]}
    host = host_samples("worker0", ALWAYS, SECONDS, waiting=waiting - 0.02)
    ms = totals(run(engine | {"slow": [(*ALWAYS, 1 / (1 - waiting), None)]}, host=host))
    assert ms["host_stall"] == pytest.approx(waiting * ms.total(), rel=0.15)


def test_a_wait_that_falls_on_a_few_short_steps_leaves_the_others_their_work():
    engine = {"rate": 2, "scale": 0.25}
    stops = [(at, 10) for at in range(0, 14_000, 20)]
    ms = totals(run(engine | {"stops": stops}, host=host_samples("worker0", ALWAYS, waiting=0.48)))
    assert ms["own"] == pytest.approx(totals(run(engine))["own"], rel=0.1)
    assert ms["host_stall"] == pytest.approx(0.5 * ms.total(), rel=0.2)


def test_the_ordinary_wait_of_a_small_host_is_nobodys_fault():
    host = host_samples("worker0", ALWAYS, waiting=0.2) + host_samples("engine", ALWAYS, waiting=0.9)
    assert not totals(run({"noise": 0.15}, host=host)).keys() & {"noisy_neighbour", "host_stall"}


def test_a_gpu_that_runs_on_while_its_host_waits_loses_at_most_the_launch():
    ms = totals(run({"launch": 0.3, "rate": 2}, host=host_samples("worker0", ALWAYS, waiting=0.8)))
    assert ms["noisy_neighbour"] + ms["host_stall"] < 0.05 * ms.total()


def test_a_starved_process_and_a_stopped_one_get_other_words():
    records = run(slowed(3), host=host_samples("worker0", SPELL, waiting=0.66))
    assert not charges(records, "noisy_neighbour")
    starved, stopped = worst(records)[0]["story"], worst(CASES["host_stall"][0](), "host_stall")[0]["story"]
    assert "worker0 waited for a CPU" in starved
    assert "stopped" not in starved
    assert "worker0 was stopped" in stopped
    assert "CPU" not in stopped
    assert "debugger" not in BY_NAME["noisy_neighbour"].advice


def busy(process, main, threads, usual_threads=0):
    """Cores used by its main thread and by its others: those given during SPELL."""
    rows = []
    for t in range(0, 14_000, 100):
        inside = min(max(t, SPELL[0]), SPELL[1]) - SPELL[0]
        cpu_ms, all_ms = main * inside, (main + threads) * inside + usual_threads * t
        rows.append(HostSample(ns(t), process, cpu_ns=round(cpu_ms * 1e6), process_cpu_ns=round(all_ms * 1e6)))
    return rows


@pytest.mark.parametrize(
    ("other", "its_host", "named"),
    [
        (busy("engine", 0, 0.9), "a", ("engine", "inferred")),
        (busy("api", 0.9, 0), "a", ("api", "inferred")),
        (busy("engine", 0, 0.9), "b", None),
        (busy("engine", 0.9, 0), "a", None),  # It spins while it waits for the starved worker.
        (busy("engine", 0, 0, usual_threads=1), "a", None),
    ],
)
def test_the_engines_own_process_is_named_if_its_work_rose_then(other, its_host, named):
    records = run(slowed(3), host=host_samples("worker0", SPELL, waiting=0.66) + other)
    records.processes += [Process(ns(0), "worker0", host="a"), Process(ns(0), other[0].process, host=its_host)]
    _, charge = worst(records, "noisy_neighbour" if named else "host_stall")
    assert (charge["culprits"][0]["process"], charge["basis"]) == (named or ("worker0", "measured"))
    assert charge["subject"] == ("own process" if named else "starved")


def test_one_rival_after_another_each_get_their_time():
    host = host_samples("worker0", ALWAYS, waiting=0.48, rival="Laggard (pid 5)")
    for sample in host[70:]:
        sample.rival = "engine"
    verdicts = map(story.explain, diagnose(run({"slow": [(*ALWAYS, 2, None)], "rate": 4}, host=host)))
    named = [(each["end_ns"], each["causes"][0]["culprits"][0]["process"]) for each in verdicts]
    assert {name for end_ns, name in named if end_ns < ns(6000)} == {"Laggard (pid 5)"}
    assert {name for end_ns, name in named if end_ns > ns(9000)} == {"engine"}


def test_a_process_is_not_its_own_rival_unless_its_other_threads_were_busy():
    host = host_samples("worker0", SPELL, waiting=0.66, rival="worker0")
    for sample in host[44:70:5]:
        sample.rival = "gzip (pid 9)"
    _, charge = worst(run(slowed(3), host=host), "noisy_neighbour")
    assert [culprit["process"] for culprit in charge["culprits"]] == ["gzip (pid 9)"]


def off_cpu(share, waiting, **engine):
    """During SPELL, each step is off the CPU for that share of its time."""
    host = host_samples("worker0", SPELL, waiting=waiting, rival="gzip (pid 9)")
    records = run(slowed(1 / (1 - share), rate=5) | engine, host=host)
    for rank in records.ranks:
        rank.cpu_ns = round(
            (rank.end_ns - rank.start_ns) * (1 - share * (ns(SPELL[0]) <= rank.start_ns < ns(SPELL[1])))
        )
    return records


def shares_in_spell(records):
    inside = [each for each in records.requests if ns(SPELL[0]) < each.start_ns and each.end_ns < ns(SPELL[1])]
    ms = Counter()
    for verdict in diagnose(records, inside):
        ms.update({"own": verdict.own_ms, **dict(zip(verdict.causes, verdict.cause_ms, strict=True))})
    return Counter({name: each / ms.total() for name, each in ms.items()})


def test_a_small_wait_that_the_steps_timed_is_named():
    assert shares_in_spell(off_cpu(0.15, waiting=0.15))["noisy_neighbour"] == pytest.approx(0.15, rel=0.2)


def test_a_run_queue_that_grew_while_idle_claims_only_what_the_steps_lost():
    assert shares_in_spell(off_cpu(0.2, waiting=0.8))["noisy_neighbour"] == pytest.approx(0.2, rel=0.2)


def test_time_between_the_ranks_steps_takes_nothing_from_a_timed_wait():
    records = off_cpu(0.75, waiting=0.8)
    for rank in records.ranks:
        if ns(SPELL[0]) <= rank.start_ns < ns(SPELL[1]):
            length = rank.end_ns - rank.start_ns
            rank.start_ns, rank.cpu_ns = rank.start_ns + length // 4, length // 4
            rank.step_ns = rank.end_ns - rank.start_ns
    assert shares_in_spell(records)["noisy_neighbour"] == pytest.approx(0.5, rel=0.15)


def test_the_wait_during_another_faults_time_is_not_the_neighbours():
    shares = shares_in_spell(off_cpu(0.2, waiting=0.8, **slowed(3)))
    assert shares["noisy_neighbour"] == pytest.approx(0.2 / 0.8 / 3, rel=0.2)


def test_a_rank_that_sleeps_is_not_starved():
    shares = shares_in_spell(off_cpu(0.5, waiting=0))
    assert shares["noisy_neighbour"] + shares["host_stall"] < 0.03


def test_even_noise_is_work_and_a_slow_spell_is_not():
    ms = totals(run({"noise": 0.25, "rate": 5}))
    assert ms["unexplained"] < 0.06 * ms.total()
    assert shares_in_spell(run(slowed(1.5, noise=0.25, rate=5)))["unexplained"] > 0.2


def test_ordinary_noise_is_work_and_wild_noise_is_not():
    ordinary, wild = (totals(run({"noise": noise, "rate": 2})) for noise in (0.15, 0.8))
    assert ordinary["unexplained"] < 0.02 * ordinary.total()
    assert wild["unexplained"] > 0.1 * wild.total()
