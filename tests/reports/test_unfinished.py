"""Runs whose requests were cancelled, failed or never ended."""

import json
from dataclasses import replace

import pytest

from laggard.records.rows import AgentStatus, Records, Request
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.reports.objectives.stored import check, objective_status
from laggard.runtime.codec import Batch
from laggard.runtime.config.objectives import parse_objective
from laggard.store.write import write_batch
from tests.support.rows import MS, NOW, request

SECOND = 1000 * MS
STATUS = {"completed": 200, "cancelled": 499, "failed": 503}


@pytest.fixture
def log(tmp_path):
    """Writes a request log with so many quick requests of each outcome, one outcome after another."""

    def write(name="log", more=(), **counts):
        rows = [{"status": STATUS[outcome]} for outcome, count in counts.items() for _ in range(count)] + list(more)
        lines = [
            {"timestamp": 1_772_000_000 + n, "latency_ms": 100, "ttft_ms": 20, **row} for n, row in enumerate(rows)
        ]
        (tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        return tmp_path / f"{name}.jsonl"

    return write


def states(found):
    return {entry["group"]: entry["state"] for entry in found}


@pytest.mark.parametrize("metric", ["e2e", "ttft"])
@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ({"completed": 7, "cancelled": 92, "failed": 1}, "93 of 100 requests did not finish (92 cancelled, 1 failed)"),
        ({"completed": 49, "cancelled": 49, "failed": 2}, "51 of 100 requests did not finish (49 cancelled, 2 failed)"),
    ],
)
def test_a_run_that_mostly_did_not_finish_does_not_pass_and_says_so_first(cli, log, metric, counts, said):
    checked = cli("check", log(**counts), "--slo", f"{metric} p50 < 1s")
    assert checked.code == 1
    assert checked.out.startswith("## Laggard check: failed (1 of 1 with most requests unfinished)")
    assert said in checked.out
    assert cli("report", log(**counts), "--json").json()["summary"].startswith(said)


def test_a_material_share_of_cancels_passes_and_is_said(cli, log):
    path = log(completed=80, cancelled=20)
    checked = cli("check", path, "--slo", "e2e p99 < 1s")
    assert checked.code == 0
    assert "20 of 100 requests did not finish (20 cancelled)" in checked.out
    assert cli("report", path, "--json").json()["summary"].startswith("20% of requests were cancelled.")
    rare = log(completed=200, cancelled=1)
    assert "cancelled" not in cli("check", rare, "--slo", "e2e p99 < 1s").out
    assert "cancelled" not in cli("report", rare, "--json").json()["summary"]


def test_a_tenant_fails_by_itself_but_not_for_one_cancel_and_a_shape_never_does(cli, log):
    rows = [{"status": 200, "tenant": "calm", "output_tokens": 200}] * 100
    rows += [{"status": 499, "tenant": tenant, "output_tokens": 1} for tenant in ["cut off"] * 20 + ["rare"]]
    by_tenant = cli("check", log(more=rows), "--slo", "e2e p99 < 1s by tenant", "--json").json()
    assert states(by_tenant["objectives"]) == {"calm": "met", "cut off": "unfinished"}
    assert cli("check", log(more=rows), "--slo", "e2e p99 < 1s by shape").code == 0


@pytest.mark.parametrize(
    ("before", "after", "verdict", "first"),
    [
        ({"completed": 600}, {"completed": 48, "cancelled": 552}, "worse", "After, 552 of 600"),
        ({"completed": 600, "cancelled": 700}, {"completed": 600, "cancelled": 700}, "inconclusive", "Before, 700 of"),
        ({"completed": 600, "cancelled": 700}, {"completed": 600}, "inconclusive", "Before, 700 of"),
    ],
)
def test_a_run_that_mostly_did_not_finish_is_never_unchanged(cli, log, before, after, verdict, first):
    found = cli("compare", log("before", **before), log("after", **after), "--json").json()
    assert found["verdict"] == verdict
    assert found["summary"].startswith(first)


def test_quicker_survivors_do_not_make_a_run_better(cli, log):
    before = log("before", completed=100, cancelled=900)
    after = log("after", cancelled=900, more=[{"status": 200, "latency_ms": 50}] * 100)
    found = cli("compare", before, after, "--json").json()
    assert (found["verdict"], found["reason"]) == ("inconclusive", "unfinished")


def store(database, hours_ago, completed, cancelled=0, running_for_ms=(), since_ended=0):
    """One minute of traffic, with a heartbeat near its end."""
    start_ns = NOW - hours_ago * 3600 * SECOND
    heartbeat_ns, outcomes = start_ns + 50 * SECOND, ["completed"] * completed + ["cancelled"] * cancelled
    rows = [request(f"r{n}", start_ns + n * MS, outcome=outcome)[0] for n, outcome in enumerate(outcomes)]
    running = [
        Request(f"open{n}", heartbeat_ns - ms * MS, heartbeat_ns, "running") for n, ms in enumerate(running_for_ms)
    ]
    rows += [replace(each, outcome="completed", end_ns=heartbeat_ns + MS) for each in running[:since_ended]]
    agents = [AgentStatus(heartbeat_ns, "node", running=len(running))]
    write_batch(database, Batch("test", hours_ago, Records(requests=rows, running=running, agents=agents)))
    return TimeRange(start_ns, start_ns + 60 * SECOND)


def checked(database, time, text):
    [entry] = check(database, parse_objective(text), time)
    return entry


def test_on_a_collector_cancels_fail_every_metric_and_the_objectives_page(database):
    time = store(database, 1, completed=8, cancelled=92)
    for metric in ("e2e", "ttft", "itl", "tpot", "max_gap", "queue"):
        assert checked(database, time, f"{metric} p99 < 1s")["state"] == "unfinished"
    [status] = objective_status(database, [parse_objective("e2e p99 < 1s")], time.end_ns)
    assert status["met"] is False


def test_requests_that_mostly_still_run_do_not_pass(database):
    time = store(database, 2, completed=8, running_for_ms=[500] * 92)
    assert checked(database, time, "e2e p99 < 1s")["state"] == "unfinished"
    assert stored.report(database, time)["summary"].startswith("92 of 100 requests did not finish (92 still running)")


@pytest.mark.parametrize("metric", ["e2e", "ttft"])
def test_a_running_request_is_bad_once_it_has_passed_the_limit(database, metric):
    time = store(database, 3, completed=80, running_for_ms=[500] * 10 + [30_000] * 10)
    entry = checked(database, time, f"{metric} p99 < 1s")
    assert (entry["state"], entry["bad"], entry["why"]["cause"]) == ("missed", 10, "running")
    assert checked(database, time, f"{metric} p99 < 1m")["state"] == "met"


def test_requests_that_ended_after_the_last_heartbeat_are_not_running(database):
    entry = checked(
        database, store(database, 4, completed=8, running_for_ms=[500] * 92, since_ended=92), "e2e p99 < 1s"
    )
    assert (entry["state"], entry["running"]) == ("met", 0)
