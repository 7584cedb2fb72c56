"""Runs on real GPUs that others published. They have no steps. It prints the figures of `docs/causes/accuracy.md`."""

import json
from itertools import permutations

import pytest

from laggard.cli.parser import build_parser
from laggard.cli.replaying import sample_of
from laggard.diagnosis.replay.fleet import Change
from laggard.reports.replay.predict import Predictor

SLOTS, BUDGET = "max-num-seqs", "max-num-batched-tokens"
SWEEPS = {"chunk64": {SLOTS: 32, BUDGET: 64}, "chunk4096": {SLOTS: 256, BUDGET: 4096}}
ALL_AT_ONCE = "1"  # The benchmark of each sweep whose arrivals are the same in both.


def as_recording(source, folder):
    marks = {"queued": "queued_ts", "first_scheduled": "scheduled_ts", "first_token": "first_token_ts"}
    lines = [
        {"id": row["request_id"], "prompt_tokens": row["input_toks"], "output_tokens": row["output_toks"]}
        | {mark: 10**18 + round(row[key] * 1e9) for mark, key in (marks | {"last_token": "last_token_ts"}).items()}
        for row in map(json.loads, (source / "requests.jsonl").read_text().splitlines())
    ]
    given = json.loads((source / "meta.json").read_text())["engine_kwargs"]
    flags = [f"--{flag}={given[flag.replace('-', '_')]}" for flag in (SLOTS, BUDGET, "data-parallel-size")]
    (folder / "meta.json").write_text(json.dumps({"engine": "vllm", "flags": flags}))
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "RTX4090_Llama-3.1-8B",
        "RTXPRO6000_Llama-3.1-8B",
        "RTXPRO6000_Qwen3-32B",
        "RTXPRO6000_Qwen3-30B-A3B-Instruct-2507",
    ],
)
def test_an_overloaded_gpu_is_replayed_from_its_requests_alone(cli, shared, tmp_path, capsys, name):
    found = cli("whatif", as_recording(shared / "public/llmservingsim" / name, tmp_path), "--load=1", "--json").json()
    with capsys.disabled():
        print(name, found["replay_error"])
    assert [abs(found["replay_error"][metric]) < 0.1 for metric in ("ttft", "e2e")] == [True, True]


@pytest.mark.parametrize(("name", "other"), list(permutations(SWEEPS)))
def test_a_budget_64_times_off_is_declined(cli, shared, capsys, name, other):
    source, changed = (shared / f"public/guidellm/blis-codellama34b-{each}.json.gz" for each in (name, other))
    given = build_parser().parse_args(["whatif", str(source), "--run", ALL_AT_ONCE])
    predictor = Predictor(sample_of(given, None), [f"{flag}={value}" for flag, value in SWEEPS[name].items()])
    change = Change({f"--{flag}": str(value) for flag, value in SWEEPS[other].items()})
    truth = cli("report", changed, "--run", ALL_AT_ONCE, "--json").json()["latency_ms"]
    forced = predictor.predict(change, may_decline=False)["latency_ms"]
    errors = {metric: round(forced[metric]["p99"] / truth[metric]["p99"] - 1, 2) for metric in ("ttft", "e2e")}
    with capsys.disabled():
        print(name, predictor.basis()["replay_error"], "and made to predict", other, errors)
    assert "times off the nearest" in predictor.predict(change)["declined"]
