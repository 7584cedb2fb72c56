import json
import random
import shlex
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from laggard.files import load

START = datetime(2026, 3, 2, tzinfo=UTC)


@pytest.fixture
def log(tmp_path):
    """Writes a request log: a row for each latency, or for each dict of fields."""

    def write(rows, every=timedelta(seconds=1), name="log.jsonl"):
        rows = [row if isinstance(row, dict) else {"latency_ms": row} for row in rows]
        lines = [{"timestamp": (START + n * every).isoformat(), "status": 200, **row} for n, row in enumerate(rows)]
        (tmp_path / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        return tmp_path / name

    return write


def failed(count, **fields):
    return [{"latency_ms": 1, "status": 503, **fields}] * count


@pytest.mark.parametrize("count", [7, 100, 101])
def test_the_verdict_turns_exactly_at_the_reports_percentile(cli, log, monkeypatch, count):
    rng = random.Random(count)
    path = log([round(rng.lognormvariate(5, 1), 3) for _ in range(count)])
    figures = cli("report", path, "--json").json()["latency_ms"]["e2e"]
    monkeypatch.setattr(load, "BLOCK_ROWS", 50)
    for name, key, unit in (("p99", "p99", "ms"), ("p50", "p50", "ms"), ("p99/p50", "p99_over_p50", "")):
        above, below = (f"e2e {name} < {figures[key] + step:.4f}{unit}" for step in (0.001, -0.001))
        found = cli("check", path, "--slo", above, "--slo", below, "--json").json()["objectives"]
        assert [(each["state"], each["measured"]) for each in found] == [
            ("met", figures[key]),
            ("missed", figures[key]),
        ]


def test_failures_spend_the_budget_however_fast_the_rest_are(cli, log):
    objective = "e2e p99 < 1s over 30d"
    within = cli("check", log([10] * 995 + failed(5)), "--slo", objective)
    assert (within.code, within.out.splitlines()[0]) == (0, "## Laggard check: passed")
    assert "50% |" in within.out
    spent = cli("check", log([10] * 980 + failed(20)), "--slo", objective)
    assert spent.code == 1
    assert all(said in spent.out for said in ("2.00× spent", "20 of 1,000 requests failed", "`HTTP 503`"))


@pytest.mark.parametrize(
    ("objective", "state"),
    [
        ("ttft p99 < 1s", "not_measured"),
        ("e2e p99 < 1s where model=other", "no_requests"),
        ("flow p99 < 1s", "no_requests"),
    ],
)
def test_no_evidence_is_no_pass(cli, log, objective, state):
    path = log([10] * 600 + failed(1))
    assert [each["state"] for each in cli("check", path, "--slo", objective, "--json").json()["objectives"]] == [state]
    done = cli("check", path, "--slo", objective)
    assert done.code == 1
    assert "not a pass" in done.out


def test_few_requests_are_said_to_be_few_and_can_still_miss(cli, log):
    passed, missed = (cli("check", log([50] * 9), "--slo", f"e2e p99 < {limit}") for limit in ("1s", "10ms"))
    assert (passed.code, missed.code) == (0, 1)
    assert "passed, on too few requests" in passed.out
    assert "only 9 values, and this percentile needs 500" in missed.out


def test_each_run_is_judged_apart(cli, log):
    rows = [{"latency_ms": 10, "run": "calm"}] * 600 + [{"latency_ms": 900, "run": "busy"}] * 5
    arguments = "check", log(rows), "--slo", "e2e p95 < 100ms", "--json"
    assert {each["run"]: each["state"] for each in cli(*arguments).json()["objectives"]} == {
        "calm": "met",
        "busy": "missed",
    }
    assert cli(*arguments, "--run", "calm").code == 0


def test_labels_stay_text_in_the_summary(cli, log):
    out = cli("check", log([{"latency_ms": 9, "tenant": "a|`<img>\x1b"}]), "--slo", "e2e p99 < 1ms by tenant").out
    assert "`a¦'<img>" in out
    assert "\x1b" not in out
    assert len({line.count("|") for line in out.splitlines() if line.startswith("|")}) == 1


def test_objectives_come_from_the_config_file_and_none_is_bad_usage(cli, log, tmp_path):
    (tmp_path / "a.toml").write_text('slo = ["e2e p50 < 1ms"]')
    assert cli("check", log([9]), "--config", tmp_path / "a.toml").code == 1
    for flags in ([], ["--slo", "fast"]):
        done = cli("check", log([9]), *flags)
        assert done.code == 2
        assert done.out == ""
        assert done.err.count("\n") == 1
        assert "ttft p99 < 500ms" in done.err


def test_the_public_run_that_crashed_fails_any_objective(cli, shared):
    path = shared / "public/vllm-bench/dstack-mi300x8-405b-1000qps-failed.json.gz"
    found = cli("check", path, "--slo", "ttft p50 < 1h", "--slo", "itl p99 < 1h", "--json").json()
    assert [(each["state"], each["why"]["cause"]) for each in found["objectives"]] == [("missed", "failed")] * 2


def test_suggestions_paste_as_toml_and_flags_and_hold_on_every_day(cli, log, tmp_path):
    rng, models = random.Random(1), {'the "big" one': 1000, "small": 50}
    rows = [
        {"latency_ms": ms * rng.lognormvariate(0, 0.2) * (3 if n // 100 == 3 else 1), "model": model}
        for n in range(700)
        for model, ms in models.items()
    ]
    path = log(rows, every=timedelta(days=1) / 200)
    out = cli("slo", "suggest", path).out
    objectives = tomllib.loads(out)["slo"]
    assert objectives == [
        'e2e p99 < 6s over 30d where model="the ""big"" one"',
        "e2e p99 < 300ms over 30d where model=small",
    ]
    assert "Too little" not in out
    assert "2026-03-05 sets the limit" in out
    flags = shlex.split(out.splitlines()[-1].lstrip("#"))
    assert flags[1::2] == objectives
    for day in range(7):
        start, end = ((START + timedelta(days=n)).isoformat() for n in (day, day + 1))
        assert cli("check", path, *flags, "--start", start, "--end", end).code == 0


def test_too_little_is_said_with_what_it_would_take(cli, log):
    found = cli("slo", "suggest", log([10] * 20), "--json").json()
    assert (found["enough"], found["objectives"]) == (False, [])
    assert all(said in " ".join(found["too_little"]) for said in ("needs 7", "20 completed", "P99 needs 500"))
    assert cli("slo", "suggest", log([10] * 120), "--json").json()["objectives"][0]["objective"].startswith("e2e p95 <")


def test_a_percentile_that_failures_would_break_is_not_suggested(cli, log):
    found = cli("slo", "suggest", log([10] * 980 + failed(20)), "--json").json()
    assert [each["objective"] for each in found["objectives"]] == ["e2e p95 < 15ms over 30d"]
    assert "2.0% of a day's requests failed" in found["notes"][0]


def test_on_a_collector_a_budget_has_its_own_window_and_a_baseline_is_a_week(cli, up, tmp_path):
    then = datetime.now(UTC) - timedelta(days=3)
    rows = (f"{(then + timedelta(seconds=n)).isoformat()},200\n" for n in range(60))
    (tmp_path / "old.csv").write_text("timestamp,latency_ms\n" + "".join(rows))
    assert cli("import", tmp_path / "old.csv", "--collector", up.url).code == 0

    def states(*flags):
        found = cli("check", up.url, "--slo", "e2e p50 < 1s", "--slo", "e2e p50 < 1s over 30d", "--json", *flags)
        return [each["state"] for each in found.json()["objectives"]]

    assert states() == ["no_requests", "met"]
    assert states("--since", "1h") == ["no_requests"] * 2
    assert cli("slo", "suggest", up.url, "--json").json()["requests"] == 60


@pytest.mark.parametrize(
    ("recording", "metric", "cause"),
    [
        ("long_prefill", "queue p95 < 10ms", "prefill_stall"),
        ("long_prefill", "network p99 < 1ms", None),
        ("long_prefill", "frontend p90 < 3ms", None),
        ("straggler", "collective p95 < 250ms", "rank_straggler"),
    ],
)
def test_a_phase_is_blamed_only_on_what_can_act_in_it(cli, shared, recording, metric, cause):
    [found] = cli("check", shared / "recordings" / recording, "--slo", metric, "--json").json()["objectives"]
    assert (found["state"], found["why"] and found["why"]["cause"]) == ("missed", cause)
