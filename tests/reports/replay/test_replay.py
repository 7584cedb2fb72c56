"""Each prediction is held against the made-up engine, run again under the change."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest

from laggard.collector.api.routes import QUESTIONS, Call
from laggard.diagnosis.replay import steps
from laggard.diagnosis.replay.fleet import Change
from laggard.diagnosis.replay.sample import SampleBuilder
from laggard.errors import LaggardError
from laggard.records.latency import measure
from laggard.records.rows import Records
from laggard.reports.replay.goals import excerpt_for
from laggard.reports.replay.packing import unpack
from laggard.reports.replay.predict import Predictor
from laggard.reports.replay.tune import tune
from laggard.runtime.codec import Batch
from laggard.runtime.config.objectives import parse_objective
from laggard.store.write import write_batch
from tests.support.engine_model import Engine, Job, ns
from tests.support.recordings import write_lines

SLOTS, BUDGET = "--max-num-seqs", "--max-num-batched-tokens"


def run(**settings):
    """A burst of one tenant's, and some long prompts."""
    burst = [Job(f"burst{n}", 5000 + n, 50, 40, "dune") for n in range(30)]
    long = [Job(f"long{n}", 2000 + 3100 * n, 3000, 20) for n in range(5)]
    return Engine(**{"seconds": 18, "slots": 12, "rate": 14, "jobs": burst + long} | settings).run()


def sampled(records, **options):
    builder = SampleBuilder(**options)
    builder.describe(records.processes)
    builder.add(records)
    return builder.sample()


def p99(records, metric):
    return np.quantile([measure(request)[metric] for request in records.requests], 0.99)


def objectives(*texts):
    return list(map(parse_objective, texts))


@pytest.fixture(scope="module")
def records():
    return run()


@pytest.fixture(scope="module")
def predictor(records):
    return Predictor(sampled(records))


@pytest.fixture(scope="module")
def folder(records, tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("recording"), [records])


def test_unchanged_it_gives_what_was_measured(predictor):
    basis = predictor.basis()
    assert basis["replay_error"] == pytest.approx(dict.fromkeys(("ttft", "itl", "tpot", "max_gap", "e2e"), 0), abs=0.05)
    assert (basis["closed_loop"], basis["from_steps"]) == (False, True)


@pytest.mark.parametrize(
    ("flag", "setting", "value", "metric"),
    [(SLOTS, "slots", 48, "ttft"), (SLOTS, "slots", 8, "ttft"), (BUDGET, "budget", 256, "max_gap")],
)
def test_a_changed_flag_is_predicted_within_its_range(predictor, records, flag, setting, value, metric):
    truth, found = p99(run(**{setting: value}), metric), predictor.predict(Change({flag: str(value)}))
    low, high = found["latency_ms"][metric]["p99_range"]
    assert abs(np.log(truth / p99(records, metric))) > 0.4
    assert found["latency_ms"][metric]["p99"] == pytest.approx(truth, rel=0.08)
    assert truth / 1.6 < low < truth < high < truth * 1.6


def test_the_caches_size_is_learned_from_steps_and_more_of_it_is_predicted():
    found = Predictor(sampled(run(slots=64, cache=4000))).predict(Change(cache=2))
    assert found["latency_ms"]["ttft"]["p99"] == pytest.approx(p99(run(slots=64, cache=8000), "ttft"), rel=0.2)


def test_without_steps_or_flags_costs_and_slots_are_fitted_from_requests(records):
    predictor = Predictor(sampled(Records(requests=records.requests)))
    found = predictor.predict(Change({SLOTS: "24"}))
    assert (predictor.flags_now["max-num-seqs"], predictor.basis()["from_steps"]) == (12, False)
    assert found["latency_ms"]["ttft"]["p99"] == pytest.approx(p99(run(slots=24), "ttft"), rel=0.25)


def test_load_replicas_and_each_remedy_move_the_tail_their_own_way(predictor):
    def after(metric, **change):
        found = predictor.predict(Change(**change))
        return found["latency_ms"][metric]["p99"] / found["measured_ms"][metric]["p99"]

    assert after("ttft", load=2) > 2
    assert after("ttft", replicas=3) < 0.3
    assert after("max_gap", long_prompts=(2000, 1)) < 0.7
    assert after("max_gap", prefill_replicas=1) < 0.2
    assert after("ttft", tenant_rate=("dune", 2)) < 0.5
    assert "would not keep up" in predictor.predict(Change(load=3))["notes"][0]


def test_it_declines_batches_far_beyond_those_seen_and_names_a_load_test():
    found = Predictor(sampled(Engine(seconds=8, slots=1, rate=6).run())).predict(Change({SLOTS: "64"}, load=20))
    assert (found["latency_ms"], found["throughput"]) == ({}, None)
    assert "decodes, recorded on one replica, would settle it" in found["declined"]


def test_tune_does_not_rule_out_less_load_where_it_has_seen_only_full_batches():
    sample = sampled(Engine(seconds=1, slots=64, rate=300).run())
    [replica] = sample.replicas
    table = replica.steps.table
    full = replace(replica.steps, table=table.take(np.flatnonzero(table.decodes > 56)))
    found = tune(Predictor(replace(sample, replicas=[replace(replica, steps=full)])), objectives("itl p99 < 5ms"))
    assert (found["met"], found["max_load"]) == (False, None)
    assert found["notes"][0].startswith("Not every change could be judged. One makes steps of")


def test_it_declines_a_metric_that_it_cannot_replay_unchanged():
    predictor = Predictor(sampled(Engine(seconds=8, held_back=(2000, 3500)).run()))
    found, tuned = predictor.predict(Change(load=1.2)), tune(predictor, objectives("ttft p99 < 500ms"))
    assert ("ttft" in found["latency_ms"], "first token" in found["declined"]) == (False, True)
    assert (tuned["met"], tuned["set"], tuned["max_load"], "too far off" in tuned["declined"]) == (
        False,
        {},
        None,
        True,
    )


def test_clients_that_wait_for_answers_are_noticed(records):
    in_turn, free_ns = [], [ns(client * 70) for client in range(4)]
    for number, request in enumerate(records.requests):
        length_ns, start_ns = request.last_token_ns - request.first_scheduled_ns, free_ns[number % 4]
        marks = {"start_ns": start_ns, "end_ns": start_ns + length_ns, "first_chunk_ns": start_ns + 2 * 10**7}
        in_turn.append(type(request)(request.id, **marks, prompt_tokens=9, output_tokens=request.output_tokens))
        free_ns[number % 4] += length_ns + 10**6
    basis = Predictor(sampled(Records(requests=in_turn))).basis()
    assert basis["closed_loop"]
    assert "wait for an answer" in basis["replay_notes"][0]


def test_only_the_traffic_since_the_flags_last_changed_is_replayed(records):
    [engine] = records.processes
    before = replace(engine, t_ns=ns(-5), settings=engine.settings | {SLOTS: "4"})
    restarted = replace(engine, t_ns=ns(9500), started_ns=ns(9000))
    changed = replace(records, processes=[before, restarted])
    later = sum(request.start_ns >= ns(9000) for request in records.requests)
    basis = Predictor(sampled(changed)).basis()
    assert (basis["replayed"], basis["flags_now"]["max-num-seqs"]) == (later, 12)
    assert sampled(changed, until_ns=ns(9000)).replicas[0].flags[SLOTS] == "4"


@pytest.mark.parametrize(("slots_before", "whole"), [("12", True), ("4", False)])
def test_a_replica_that_was_replaced_under_a_new_name_is_no_second_one(records, slots_before, whole):
    [engine] = records.processes
    requests = [replace(it, replica="old" if it.start_ns < ns(9000) else "new") for it in records.requests]
    old = replace(engine, replica="old", settings=engine.settings | {SLOTS: slots_before})
    basis = Predictor(sampled(Records(requests, processes=[old, replace(engine, replica="new")]))).basis()
    later = sum(request.replica == "new" for request in requests)
    assert (basis["replicas_now"], basis["replayed"]) == (1, len(requests) if whole else later)


def test_each_replica_keeps_its_requests_and_its_costs_and_another_model_is_left_out():
    fleet = Records()
    for name, model, scale in (("a", "m", 1), ("b", "m", 3), ("c", "other", 1)):
        own = Engine(seconds=8, scale=scale, seed=ord(name)).run()
        for table, rows in own.tables():
            labels = {"replica": name} | ({"model": model} if table == "requests" else {})
            getattr(fleet, table).extend(replace(row, **labels) for row in rows)
    basis = Predictor(sampled(fleet)).basis()
    assert (basis["replicas_now"], basis["replay_error"]["e2e"]) == (2, pytest.approx(0, abs=0.03))
    assert "other models" in basis["replay_notes"][0]


def test_a_pipeline_and_separate_prefill_engines_are_refused(records):
    with pytest.raises(LaggardError, match="separate engines"):
        sampled(Records([replace(each, prefill_start_ns=each.start_ns) for each in records.requests]))
    with pytest.raises(LaggardError, match="pipeline stages"):
        Predictor(sampled(Engine(seconds=3, stages=(0.5, 0.5)).run()))


def test_the_store_gives_the_same_answer_as_the_rows_even_when_steps_are_sampled(records, database, monkeypatch):
    monkeypatch.setattr(steps, "MAX_STEPS", 1200)
    write_batch(database, Batch("test", 1, copy.deepcopy(records)))
    stored = unpack(json.loads(json.dumps(QUESTIONS["replay_sample"](Call(database, {"start_ns": "0"})))))
    assert stored.replicas[0].steps.stride == 2
    assert Predictor(stored).predict(Change(load=1.2)) == Predictor(sampled(records)).predict(Change(load=1.2))


def test_an_excerpt_keeps_the_burst_and_so_finds_what_the_whole_traffic_needs():
    predictor = Predictor(sampled(run(seconds=75)))
    found = tune(predictor, objectives("ttft p99 < 400ms"), searched=1200)
    assert excerpt_for(predictor, [], 1200)[0].size < 0.7 * found["replayed"]
    assert (found["met"], list(found["set"])) == (True, ["max-num-seqs"])


def test_following_tune_meets_objectives_that_need_two_flags(predictor):
    found = tune(predictor, objectives("ttft p99 < 400ms", "max_gap p99 < 60ms"))
    after = run(slots=found["set"]["max-num-seqs"], budget=found["set"]["max-num-batched-tokens"])
    assert (found["met"], len(found["set"]), found["replicas"]) == (True, 2, 1)
    assert (p99(after, "ttft") < 400, p99(after, "max_gap") < 60) == (True, True)
    assert found["set"]["max-num-seqs"] <= 64
    assert "itl" in [each["metric"] for each in found["worse"]]


def test_the_load_that_fits_is_where_the_objective_breaks(predictor):
    found = tune(predictor, objectives("ttft p99 < 2s"))
    at, beyond = (predictor.predict(Change(load=found["max_load"] * more))["latency_ms"]["ttft"] for more in (1, 1.08))
    assert (found["met"], found["set"]) == (True, {})
    assert at["p99"] < 2000 < beyond["p99"]


def test_an_objective_for_one_tenant_counts_only_its_requests(predictor, records):
    found = tune(predictor, objectives("ttft p50 < 5s by tenant", "queue p99 < 1s"))
    bursts = [measure(each)["ttft"] for each in records.requests if each.tenant == "dune"]
    measured = {each["group"]: each["measured"] for each in found["objectives"]}
    assert (len(measured), measured["dune"]) == (3, pytest.approx(np.median(bursts), abs=0.01))
    assert "`queue p99 < 1s` is left out" in found["notes"][0]


def test_where_no_setting_will_do_tune_says_what_would_and_whatif_agrees(cli, folder):
    asked = ("--slo", "max_gap p99 < 13ms", "--slo", "ttft p99 < 400ms")
    result = cli("tune", folder, *asked, "--json")
    [remedy] = [each for each in result.json()["would_meet"] if "prefills" in each["change"]]
    [replay] = cli("whatif", folder, *remedy["whatif"], "--json").json()["replays"]
    assert (result.code, result.json()["met"]) == (1, False)
    assert replay["latency_ms"]["max_gap"]["p99"] < 13


def test_the_commands_print_the_flags_and_the_same_answer_twice(cli, folder):
    asked = ("whatif", folder, "--set", "max-num-seqs=24", "--load", "1.5", "--replicas", "2")
    found, out = cli(*asked, "--fan-out", 2, "--json").json(), " ".join(cli(*asked).out.split())
    [replay] = found["replays"]
    assert (replay["set"], replay["load"], replay["replicas"], len(found["fan_out"])) == (
        {"max-num-seqs": 24},
        1.5,
        2,
        1,
    )
    assert cli(*asked, "--json").json()["replays"] == found["replays"]
    assert out.startswith("With --max-num-seqs 24 (now 12), 1.5 times the load and 2 replicas (now 1):")
    assert "\n  --max-num-seqs " in cli("tune", folder, "--slo", "ttft p99 < 500ms").out
    assert cli("whatif", folder, "--json").json()["replay_error"] == found["replay_error"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--set=tensor-parallel-size=2", "give max-num-seqs=N"),
        ("--set=max-num-seqs=0", "give max-num-seqs=N"),
        ("--set=max-num-seqs=4 --set=max_num_seqs=5", "twice"),
        ("--set=max-num-batched-tokens=4", "would not start"),
        ("--set=num-gpu-blocks-override=9", "cannot hold the longest request"),
        ("--load=nan", "no multiple"),
        ("--replicas=0", "1 to 256"),
        ("--long-prompts=x", "has no length"),
        ("--tenant-rate=nobody=1", "'acme', 'birch', 'dune'"),
        ("--load=2 --only=tenant=acme", "all the load"),
    ],
)
def test_a_bad_change_is_refused_in_one_line(cli, folder, flags, said):
    result = cli("whatif", folder, *flags.split())
    assert (result.code, result.out) == (2, "")
    assert said in result.err.splitlines()[-1]


@pytest.mark.parametrize("name", ["queue", "preemption", "mixed_async"])
def test_real_recordings_of_the_release_replay_as_they_were(cli, shared, name):
    errors = cli("whatif", shared / "recordings" / name, "--load", "1", "--json").json()["replay_error"]
    assert [abs(errors[metric]) < 0.15 for metric in ("ttft", "itl", "max_gap", "e2e")] == [True] * 4
