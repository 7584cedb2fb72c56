"""Each cause: a case that shows it and its culprit, and a case in which it must stay silent."""

from collections import Counter
from dataclasses import replace

import pytest

from laggard.diagnosis import diagnose, story
from laggard.records.rows import Pause, Request
from laggard.records.verdicts import culprit_name
from tests.support.engine_model import Engine, Job, gpu_samples, host_samples, ns

SPELL = (4000, 7000)
HOT = {"sm_clock_mhz": 1200, "throttle_mask": 0x20}
NOTICEABLE_MS = 20


def run(engine=None, **tables):
    records = Engine(**engine or {}).run()
    for name, rows in tables.items():
        getattr(records, name).extend(rows)
    return records


def burst(count, prompt=20, output=60):
    return [Job(f"burst{n}", 4000 + n, prompt, output, "dune") for n in range(count)]


def pause(kind, process="engine", at=5000, length=800):
    return [Pause(process, kind, ns(at), ns(at + length))]


def slowed(factor, rank=None, **more):
    return {"slow": [(*SPELL, factor, rank)], **more}


STOPPED = {"stops": [(5000, 800)], "rate": 40}
NO_COLLECTIVES = {"ranks": 4, "collectives": False}

# Cause: (what shows it, its culprit, what looks like it and is not).
CASES = {
    "queueing": (
        lambda: run({"slots": 16, "jobs": burst(60)}),
        "burst",
        lambda: run({"held_back": (4000, 5000), "rate": 5}),
    ),
    "kv_full": (
        lambda: run({"cache": 9000, "jobs": burst(8, 1000, 200)}),
        "burst",
        lambda: run({"slots": 8, "cache": 9000, "jobs": burst(8, 1000, 100), "rate": 5}),
    ),
    "preemption": (
        lambda: run({"cache": 5000, "jobs": burst(8, 400, 400), "rate": 2}),
        "burst",
        lambda: run({"slots": 16, "jobs": burst(60)}),
    ),
    "prefill_stall": (
        lambda: run({"jobs": [Job("long", 4000, 20_000, 5, "dune")]}),
        "long",
        lambda: run({"rate": 0.01, "jobs": [Job("long", 4000, 20_000, 50), Job("short", 9000, 50, 50)]}),
    ),
    "batch_size": (
        lambda: run({"slots": 512, "jobs": burst(300, 1, 200), "rate": 5}),
        "burst",
        lambda: run(slowed(3, rate=5)),
    ),
    "rank_straggler": (
        lambda: run(slowed(1.3, rank=2, ranks=4)),
        "rank 2",
        lambda: run({"ranks": 4, "slow": [(0, 99_000, 1.5, 2), (0, 99_000, 1.5, 3)]}),
    ),
    "gpu_throttling": (
        lambda: run(slowed(1.5, rank=1, **NO_COLLECTIVES), gpus=gpu_samples(4, SPELL, [1], **HOT)),
        "rank 1",
        lambda: run(
            slowed(1.3, **NO_COLLECTIVES), gpus=gpu_samples(4, SPELL, range(4), sm_clock_mhz=1500, throttle_mask=4)
        ),
    ),
    "gc_pause": (
        lambda: run(STOPPED, pauses=pause("gc")),
        "engine",
        lambda: run(pauses=pause("gc")),
    ),
    "jit_compile": (
        lambda: run(STOPPED, pauses=pause("compile", "worker0")),
        "worker0",
        lambda: run(STOPPED, pauses=pause("compile", "worker0", at=-9000, length=8000)),
    ),
    "host_stall": (
        lambda: run(STOPPED, host=host_samples("worker0", (5000, 5800), state="T")),
        "worker0",
        lambda: run(slowed(2), host=host_samples("worker0", (0, 0)) + host_samples("engine", SPELL, waiting=0.9)),
    ),
    "cpu_throttling": (
        lambda: run(
            {"stops": [(at, 60) for at in range(*SPELL, 100)]}, host=host_samples("engine", SPELL, throttled=0.6)
        ),
        "engine",
        lambda: run(host=host_samples("engine", SPELL, throttled=0.6)),
    ),
    "noisy_neighbour": (
        lambda: run(slowed(3), host=host_samples("worker0", SPELL, waiting=0.66, rival="gzip (pid 9)")),
        "gzip (pid 9)",
        lambda: run(slowed(2), gpus=gpu_samples(1, (0, 99_000), [0], pids=[7, 99])),
    ),
    "frontend_blocked": (
        lambda: run({"blocks": [(5000, 6000)]}),
        "api",
        lambda: run({"rate": 0.01, "blocks": [(5000, 6000)], "jobs": [Job("long", 4000, 50, 400)]}),
    ),
    "slow_client": (
        lambda: run({"jobs": [Job("reader", 4000, 50, 20, unread=1500)]}),
        "reader",
        lambda: replace(run({"blocks": [(5000, 6000)]}), pauses=[]),
    ),
    "cold_start": (
        lambda: run({"first_number": 1, "stops": [(1, 900)], "jobs": [Job("first", 0, 50, 20)]}),
        "",
        lambda: run({"stops": [(1, 900)], "jobs": [Job("first", 0, 50, 20)]}),
    ),
}


def charges(records, cause):
    explained = map(story.explain, diagnose(records))
    return [(verdict, charge) for verdict in explained for charge in verdict["causes"] if charge["cause"] == cause]


@pytest.mark.parametrize("cause", CASES)
def test_it_is_found_with_its_culprit(cause):
    shows, culprit, _ = CASES[cause]
    verdict, charge = max(charges(shows(), cause), key=lambda pair: pair[1]["ms"])
    assert verdict["causes"][0] == charge
    assert charge["ms"] > 100
    names = charge.get("subject"), *map(culprit_name, charge["culprits"][:1])
    assert any(name.startswith(culprit) for name in names if name is not None)
    assert culprit in verdict["story"] or cause == "slow_client"


@pytest.mark.parametrize("cause", CASES)
def test_it_stays_silent(cause):
    assert max((charge["ms"] for _, charge in charges(CASES[cause][2](), cause)), default=0) < NOTICEABLE_MS


def totals(records):
    ms = Counter()
    for verdict in diagnose(records):
        ms.update({"own": verdict.own_ms, **dict(zip(verdict.causes, verdict.cause_ms, strict=True))})
    return ms


def test_a_healthy_engine_leaves_little_unexplained():
    ms = totals(run({"ranks": 8}))
    assert ms.keys() <= {"own", "batch_size", "prefill_stall", "queueing", "unexplained"}
    assert ms["unexplained"] < 0.02 * ms.total()


def test_a_long_request_is_long_and_not_a_victim():
    records = run({"rate": 3, "jobs": [Job("long", 1000, 100, 900)]})
    [verdict] = diagnose(records, [request for request in records.requests if request.id == "long"])
    assert verdict.own_ms > 0.95 * verdict.latency_ms
    assert "normal speed" in story.explain(verdict)["story"]


def test_a_pause_gets_its_own_time_and_the_backlog_is_behind_it():
    records = run({**STOPPED, "slots": 24}, pauses=pause("gc"))
    assert max(charge["ms"] for _, charge in charges(records, "gc_pause")) == pytest.approx(800, rel=0.01)
    after = {request.id for request in records.requests if request.start_ns > ns(5850)}
    queued = [
        charge for verdict, charge in charges(records, "queueing") if verdict["id"] in after and charge["ms"] > 200
    ]
    assert queued
    assert {(c["behind"]["cause"], c["behind"]["culprits"][0]["process"]) for c in queued} == {("gc_pause", "engine")}
    assert not [verdict for verdict, _ in charges(records, "gc_pause") if verdict["id"] in after]


def test_ttft_and_the_longest_gap_have_their_own_causes():
    verdicts = [verdict for verdict in diagnose(run(STOPPED, pauses=pause("gc"))) if verdict.causes[0] == "gc_pause"]
    stalled = [verdict for verdict in verdicts if verdict.max_gap_ms > 700]
    assert {(round(v.cause_gap_ms[0], -1), v.cause_ttft_ms[0]) for v in stalled} == {(800, 0)}
    assert all(v.cause_ttft_ms[0] == pytest.approx(v.cause_ms[0]) for v in verdicts if v not in stalled)


def test_a_rank_that_was_slow_from_the_start_is_named_with_its_cost():
    healthy, slow = (
        totals(run({"ranks": 2, "rate": 2})),
        totals(run({"ranks": 2, "rate": 2, "slow": [(0, 99_000, 1.25, 1)]})),
    )
    assert slow["rank_straggler"] == pytest.approx(slow.total() - healthy.total(), rel=0.1)


def test_a_stragglers_gpu_is_behind_it():
    records = run(slowed(1.5, rank=1, ranks=4), gpus=gpu_samples(4, SPELL, [1], **HOT))
    _, charge = max(charges(records, "rank_straggler"), key=lambda pair: pair[1]["ms"])
    assert (charge["basis"], charge["culprits"][0]["gpu"], charge["behind"]["cause"]) == (
        "measured",
        "GPU-1",
        "gpu_throttling",
    )


def test_under_cuda_graphs_a_gpu_is_named_only_by_inference_and_only_if_steps_were_slow():
    assert {charge["basis"] for _, charge in charges(CASES["gpu_throttling"][0](), "gpu_throttling")} == {"inferred"}
    assert not charges(run(NO_COLLECTIVES, gpus=gpu_samples(4, SPELL, [1], **HOT)), "gpu_throttling")


def test_one_sampled_collective_names_the_rank_by_inference():
    records = run(slowed(1.5, rank=3, ranks=4))
    for rank in records.ranks:
        rank.sampled_collective_ns, rank.collective_ns = rank.collective_ns // 60 + 20_000, None
    _, charge = max(charges(records, "rank_straggler"), key=lambda pair: pair[1]["ms"])
    assert charge["basis"] == "inferred"
    assert charge["culprits"][0]["rank"] == 3
    assert charge["ms"] > 100


def test_a_newcomer_on_the_gpu_is_a_neighbour_by_inference():
    records = run(slowed(2), gpus=gpu_samples(1, SPELL, [0], pids=[7, 99]))
    verdict, charge = max(charges(records, "noisy_neighbour"), key=lambda pair: pair[1]["ms"])
    assert (charge["basis"], charge["culprits"][0]["process"]) == ("inferred", "pid 99")
    assert "shared its GPU" in verdict["story"]


def test_the_last_stage_of_a_pipeline_is_not_a_straggler():
    records = run({"ranks": 2, "slow": [(0, 99_000, 1.5, 1)]})
    records.processes[0].settings["--pipeline-parallel-size"] = "2"
    assert not charges(records, "rank_straggler")


def test_limits_are_learned_where_the_settings_are_unknown():
    for cause in ("queueing", "kv_full"):
        records = CASES[cause][0]()
        assert totals(replace(records, processes=[]))[cause] == pytest.approx(totals(records)[cause], rel=0.05)


def test_time_out_of_the_batch_is_not_queueing_just_because_others_ran():
    records = CASES["slow_client"][0]()
    for request in records.requests:
        for mark in ("arrival", "submitted", "first_scheduled", "first_token", "last_token", "frontend_done"):
            setattr(request, f"{mark}_ns", None)
        request.start_ns -= 10**9 * (request.id == "reader")
    records.requests.append(Request("refused", ns(4000), ns(5000), "failed", http_status=400))
    assert max(charge["ms"] for _, charge in charges(records, "queueing")) < 2 * NOTICEABLE_MS


def test_an_engine_that_does_not_count_its_queue_gets_the_same_verdicts():
    records = CASES["kv_full"][0]()
    expected = totals(records)["kv_full"]
    for step in records.steps:
        step.waiting = None
    assert totals(records)["kv_full"] == pytest.approx(expected, rel=0.1)


def test_throttling_that_never_lets_up_gets_only_its_own_time():
    always = (0, 14_000)
    stops = [(at, 20) for at in range(*always, 100)]
    ms = totals(run({"stops": stops}, host=host_samples("engine", always, throttled=0.2)))
    assert ms["cpu_throttling"] == pytest.approx(0.2 * ms.total(), rel=0.25)


def test_a_block_that_costs_nothing_end_to_end_still_explains_its_gap():
    [verdict] = diagnose(CASES["frontend_blocked"][2]())
    index = verdict.causes.index("frontend_blocked")
    assert (verdict.cause_ms[index], verdict.cause_gap_ms[index]) == (0, pytest.approx(1000, rel=0.02))


def test_a_lone_requests_delay_is_not_taken_for_the_usual():
    [verdict] = diagnose(run({"rate": 0.01, "jobs": [Job("reader", 0, 50, 20, unread=2000)]}))
    assert verdict.own_ms < 200


def test_a_block_in_the_middle_of_a_slow_read_is_not_what_held_it():
    records = run({"blocks": [(4500, 5700)], "jobs": [Job("reader", 4000, 50, 20, unread=2000)]})
    [verdict] = diagnose(records, [request for request in records.requests if request.id == "reader"])
    assert (verdict.causes[0], verdict.cause_ms[0]) == ("slow_client", pytest.approx(2000, rel=0.01))


@pytest.mark.parametrize("rate", [0.01, 20])
@pytest.mark.parametrize(
    ("waited_ms", "cause"), [(None, "unexplained"), (0, "unexplained"), (900, "unexplained"), (1100, "slow_client")]
)
def test_behind_a_proxy_a_client_is_blamed_only_if_the_proxy_waited_for_it(rate, waited_ms, cause):
    records = run({"rate": rate, "jobs": [Job("held", 4000, 50, 20, unread=2000)]})
    [held] = (request for request in records.requests if request.id == "held")
    held.sources, held.client_wait_ns = ["recorder", "proxy"], waited_ms and waited_ms * 10**6
    [verdict] = diagnose(records, [held])
    assert (verdict.causes[0], verdict.cause_ms[0]) == (cause, pytest.approx(2000, rel=0.01))


@pytest.mark.parametrize(("observer", "basis"), [("server", "measured"), ("client", "inferred")])
def test_by_a_clients_own_times_a_hop_may_have_held_the_output(observer, basis):
    records = CASES["slow_client"][0]()
    records.requests = [replace(request, observer=observer) for request in records.requests]
    assert [charge["basis"] for _, charge in charges(records, "slow_client")] == [basis]


def test_a_pause_in_one_data_parallel_scheduler_is_not_held_against_the_other():
    records, other = run(STOPPED, pauses=pause("gc")), run({"slow": [(5000, 5800, 3, None)]})
    for step in other.steps:
        step.scheduler = "other"
        step.join_ids, step.leaves = ([f"other-{name}" for name in names] for names in (step.join_ids, step.leaves))
    records.steps = sorted(records.steps + other.steps, key=lambda step: step.start_ns)
    records.requests += [replace(each, id=f"other-{each.id}") for each in other.requests]
    assert {verdict["id"].startswith("other") for verdict, _ in charges(records, "gc_pause")} == {False}


@pytest.mark.parametrize(("late_ms", "cause"), [(800, "gc_pause"), (2500, "slow_client")])
def test_a_last_token_that_the_schedulers_pause_held_back(late_ms, cause):
    records = run({"jobs": [Job("held", 4000, 20, 10)]})
    held = next(each for each in records.requests if each.id == "held")
    records.pauses.append(Pause("engine", "gc", held.last_token_ns, held.last_token_ns + 800_000_000))
    held.end_ns += late_ms * 1_000_000
    [verdict] = diagnose(records, [held])
    assert verdict.causes[0] == cause
