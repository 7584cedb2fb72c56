"""Verdicts on other time scales, on less evidence and on damaged evidence."""

import csv
import dataclasses
import gzip
import random
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.matrix import SHARED_LOAD
from laggard.cli.demo.player import RECORDING
from laggard.diagnosis import EngineHistory, diagnose, story
from laggard.diagnosis.model.ranks import laggards
from laggard.files.recording.read import read_recordings
from laggard.records.rows import TABLES, Records, Request
from tests.diagnosis.test_causes import CASES
from tests.support.engine_model import Engine, Job, ns

EPOCH = 10**17  # Above it a number is a moment, and below it a length of time.


@pytest.fixture(scope="module", params=["own", "outside"])
def recordings(request):
    """Real vLLM with faults in it: the demo's recording, and the outside ones where they are present."""
    if request.param == "own":
        return [read_recordings([RECORDING])]
    return [
        read_recordings([meta.parent])
        for meta in sorted(request.getfixturevalue("shared").glob("recordings/*/meta.json"))
    ]


def verdicts_of(records):
    return {verdict.id: story.explain(verdict) for verdict in diagnose(records)}


def assert_adds_up(verdict):
    parts = [verdict["own_ms"], *(cause["ms"] for cause in verdict["causes"])]
    assert min(parts) >= 0
    assert sum(parts) == pytest.approx(verdict["latency_ms"], abs=0.02)
    for cause in verdict["causes"]:
        shares = [culprit["ms"] for culprit in cause.get("culprits", ())]
        assert shares == sorted(shares, reverse=True)
        assert sum(shares) <= cause["ms"] + 0.01


def ten_times_quicker(records):
    origin = records.requests[0].start_ns

    def scaled(row):
        times = {
            f.name: t
            for f in dataclasses.fields(row)
            if f.name.endswith("_ns") and type(t := getattr(row, f.name)) is int
        }
        return dataclasses.replace(
            row, **{n: origin + (t - origin) // 10 if t > EPOCH else t // 10 for n, t in times.items()}
        )

    return Records(**{name: list(map(scaled, rows)) for name, rows in records.tables()})


def test_verdicts_hold_when_every_time_is_divided_by_ten(recordings):
    for records in recordings:
        quick = verdicts_of(ten_times_quicker(records))
        for request_id, verdict in verdicts_of(records).items():
            assert_adds_up(quick[request_id])
            found = {cause["cause"]: cause for cause in quick[request_id]["causes"]}
            for cause in (cause for cause in verdict["causes"] if cause["ms"] > 0.1 * verdict["latency_ms"]):
                assert found[cause["cause"]]["ms"] * 10 == pytest.approx(cause["ms"], rel=0.02)
                if cause["ms"] > 0.5 * verdict["latency_ms"] and cause.get("culprits"):
                    assert cause["culprits"][0] | {"ms": 0} in [
                        c | {"ms": 0} for c in found[cause["cause"]]["culprits"]
                    ]


@pytest.mark.parametrize("withheld", [["ranks"], ["pauses"], ["host"], ["ranks", "pauses", "host", "gpus"]], ids=str)
def test_withheld_evidence_goes_to_unexplained_and_never_to_a_confident_wrong_cause(recordings, withheld):
    moved_ms = 0
    for records in recordings:
        blind = verdicts_of(dataclasses.replace(records, **{table: [] for table in withheld}))
        for request_id, verdict in verdicts_of(records).items():
            before = defaultdict(float, {cause["cause"]: cause["ms"] for cause in verdict["causes"]})
            assert_adds_up(blind[request_id])
            for cause in blind[request_id]["causes"]:
                gained_ms = cause["ms"] - before[cause["cause"]]
                if cause.get("basis") != "measured":
                    moved_ms += max(0, gained_ms)
                    continue
                # Load's shares shift a little with the cost that is learned from other steps.
                allowed = 0.25 if cause["cause"] in SHARED_LOAD else 0.1
                assert gained_ms < max(allowed * verdict["latency_ms"], 100), (request_id, cause, verdict["causes"])
    assert moved_ms > 0


def test_a_short_window_is_judged_by_what_earlier_steps_cost():
    records, history = Engine(slow=[(8000, 99_000, 2, None)]).run(), EngineHistory()

    def window(start_ms, end_ms):
        tables = {
            name: [r for r in rows if ns(start_ms) <= getattr(r, TABLES[name].time) < ns(end_ms)]
            for name, rows in records.tables()
        }
        return Records(**tables), [request for request in tables["requests"] if request.start_ns > ns(start_ms + 2100)]

    def unexplained(verdicts):
        return np.median(
            [dict(zip(v.causes, v.cause_ms, strict=True)).get("unexplained", 0) / v.latency_ms for v in verdicts]
        )

    assert unexplained(diagnose(*window(0, 8000), history)) < 0.05
    assert unexplained(diagnose(*window(8000, 99_000), history)) > 0.4
    assert unexplained(diagnose(*window(8000, 99_000))) < 0.05


def test_a_culprit_that_still_runs_is_named():
    records = Engine(jobs=[Job("long", 4000, 20_000, 2000, "dune")]).run()
    records.running = [dataclasses.replace(records.requests.pop(), outcome="running", last_token_ns=None)]
    stories = [verdict["story"] for verdict in verdicts_of(records).values()]
    assert any("during the prefill of long (tenant dune, 20,000 prompt tokens)" in each for each in stories)


def test_without_steps_or_enough_requests_nothing_is_claimed():
    for verdict in verdicts_of(Records([Request(f"r{n}", 10**18, 10**18 + n * 10**9) for n in (1, 9)])).values():
        assert [cause["cause"] for cause in verdict["causes"]] == ["unexplained"]
        assert "its own work is not known" in verdict["story"]


@settings(max_examples=40)
@given(st.sampled_from(sorted(CASES)), st.integers(0, 10**6), st.sampled_from([0.001, 0.05, 0.9]))
@pytest.mark.filterwarnings("error")
def test_every_verdict_adds_up_whatever_is_lost_or_wrong(cause, seed, damage):
    rng, records = random.Random(seed), CASES[cause][0]()
    for name, rows in records.tables():
        rows[:] = [row for row in rows if rng.random() > damage]
        for row in (row for row in rows if rng.random() < damage):
            optional = [f.name for f in dataclasses.fields(row) if f.default is None]
            for field in rng.sample(optional, min(2, len(optional))):
                setattr(row, field, rng.choice([None, 0, 1, ns(rng.uniform(0, 12_000))]))
            if name == "requests":
                row.outcome = rng.choice(["completed", "failed", "cancelled"])
    for verdict in diagnose(records, records.requests[::7]):
        assert_adds_up(story.explain(verdict))


@pytest.mark.parametrize(("trace", "slow_ranks"), [("AR", [0]), ("ST", []), ("SE", [])])
def test_of_three_real_gpu_traces_only_the_one_with_a_slow_worker_accuses_it(shared, trace, slow_ranks):
    """ST's last stage has more work, and SE's sequences are uneven. Each micro-batch's forward pass is a step."""
    work, stage = defaultdict(lambda: defaultdict(float)), {}
    with gzip.open(shared / f"public/ranks/trace-{trace}.csv.gz", "rt") as file:
        for row in csv.DictReader(file):
            if row["optype"] == "forward-compute":
                work[int(row["step"]), int(row["mb_id"])][int(row["rank"])] += float(row["duration"])
                stage[int(row["rank"])] = int(row["stage"])
    by_stage = [[rank for rank in sorted(stage) if stage[rank] == each] for each in set(stage.values())]
    for groups in (by_stage, [sorted(stage)]):
        matrices = [
            (ranks, np.array([[work[step][rank] for rank in ranks] for step in sorted(work)])) for ranks in groups
        ]
        assert [ranks[column] for ranks, matrix in matrices for column, _ in laggards(matrix)] == slow_ranks
