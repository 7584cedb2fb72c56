import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.diagnosis import diagnose
from laggard.records.rows import AgentStatus, Verdict
from laggard.records.summary import TimeRange
from laggard.reports.figures import quantiles
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report
from laggard.reports.tail.metric import metrics_of, p99_without
from tests.diagnosis.test_causes import CASES, STOPPED, pause, run


def report_of(records):
    records.verdicts = list(diagnose(records))
    return build_report(summarize(records, TimeRange()))


@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(1, 5)), min_size=1), st.floats(0, 1))
def test_a_weighted_quantile_is_numpys_of_the_repeated_values(pairs, level):
    values, weights = np.array(pairs).T
    assert quantiles(values, [level], weights) == pytest.approx([np.quantile(np.repeat(values, weights), level)])


def test_a_small_fault_that_hit_nearly_everyone_is_not_credited_with_the_queue():
    def verdict(number, stalled_ms, queued_ms):
        parts = ["host_stall", "queueing"], [stalled_ms, queued_ms], [0, 0], [0, 0]
        return Verdict(f"r{number}", number, 1, 100 + stalled_ms + queued_ms, 100, *parts)

    verdicts = [verdict(n, 0, 0) for n in range(10)] + [verdict(n, 100, 800) for n in range(10, 100)]
    assert p99_without("host_stall", metrics_of(verdicts, np.ones(100), {})) == {"e2e": 900}


def test_a_burst_gets_its_tenant_and_the_flag_with_its_value():
    report = report_of(CASES["queueing"][0]())
    main, tail = report["causes"][0], report["tail"]
    assert (main["cause"], main["culprit"], tail["follows"]) == ("queueing", "tenant dune", "load")
    assert "queueing, led by tenant dune" in report["summary"]
    assert "--max-num-seqs (now 16)" in report["summary"]
    assert main["shares"]["ttft"] > 0.9 > 0.1 > main["shares"]["max_gap"]
    assert sum(cause["share"] for cause in report["causes"]) + tail["own_shares"]["e2e"] == pytest.approx(1, abs=0.05)
    assert "concurrency" in [each["field"] for each in tail["sets_apart"]]


def test_the_p99_without_a_pause_is_near_that_of_the_same_load_without_it():
    [cause, *_] = report_of(run(STOPPED, pauses=pause("gc")))["causes"]
    replay = report_of(run({"rate": STOPPED["rate"]}))["latency_ms"]["e2e"]["p99"]
    assert (cause["cause"], cause["p99_without_ms"]["e2e"]) == ("gc_pause", pytest.approx(replay, rel=0.15))


def test_a_healthy_tail_follows_the_lengths():
    report = report_of(run({"ranks": 4, "output": (5, 300), "rate": 10}))
    assert (report["tail"]["follows"], report["stragglers"]) == ("lengths", [])
    assert "just the largest" in report["summary"]
    assert [each["field"] for each in report["tail"]["sets_apart"]] == ["output_tokens"]


def test_a_slow_gpu_is_listed_with_how_it_is_known():
    report = report_of(CASES["gpu_throttling"][0]())
    [straggler] = report["stragglers"]
    assert straggler | {"lost_ms": 0} == {
        "rank": 1,
        "gpu": "GPU-1",
        "replica": "",
        "lost_ms": 0,
        "basis": "inferred",
        "why": "gpu_throttling",
    }
    assert "a throttled GPU (inferred): rank 1 on GPU-1" in report["summary"]
    assert any("CUDA graphs" in line for line in report["not_visible"])


def test_a_rank_that_cost_less_than_one_request_takes_is_no_straggler():
    records = CASES["rank_straggler"][0]()
    verdicts = list(diagnose(records))
    hit = [verdict for verdict in verdicts if "rank_straggler" in verdict.causes[:2]]
    records.verdicts = [verdict for verdict in verdicts if "rank_straggler" not in verdict.causes]
    records.verdicts.append(min(hit, key=lambda verdict: verdict.latency_ms))
    assert build_report(summarize(records, TimeRange()))["stragglers"] == []


def test_time_without_evidence_is_called_unexplained():
    assert "is unexplained" in report_of(run({"stops": [(5000, 3000)], "rate": 5}))["summary"]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--speculative-config.num_speculative_tokens", "Speculative decoding"),
        ("--pipeline-parallel-size", "Pipeline parallelism"),
        ("--data-parallel-size", "Data parallelism"),
        ("--max-loras", "LoRA"),
        ("--limit-mm-per-prompt", "A multimodal model"),
        ("--kv-transfer-config", "A KV connector"),
        ("--api-server-count", "Several API servers"),
    ],
)
def test_set_ups_that_blur_verdicts_are_named(flag, words):
    records = run({"seconds": 1})
    assert words not in str(report_of(records)["not_visible"])
    records.processes[0].settings[flag] = "2"
    assert words in str(report_of(records)["not_visible"])


@pytest.mark.parametrize("said", ["The agent cannot write its spool.", "No GPU readings: the driver lists no GPU."])
def test_missing_gpu_readings_are_listed_once_beside_what_an_agent_says(said):
    records = run({"seconds": 1})
    records.gpus, records.agents = [], [AgentStatus(1, "agent", not_visible=[said])]
    notes = report_of(records)["not_visible"]
    assert said in notes
    assert sum("readings" in note for note in notes) == 1


def test_requests_without_phases_do_not_dilute_the_means():
    records = run({"seconds": 1})
    whole = build_report(summarize(records, TimeRange()))["mean_ms"]
    records.requests += [type(each)(f"bare-{each.id}", each.start_ns, each.end_ns) for each in records.requests]
    assert build_report(summarize(records, TimeRange()))["mean_ms"] == whole


def test_each_latency_has_the_culprits_of_its_own_tail():
    by_latency = report_of(CASES["queueing"][0]())["tail"]["culprits_by_latency"]
    first = by_latency["ttft"]["tenants"][0]
    assert (first["name"], first["cause"]) == ("dune", "queueing")
    assert "queueing" not in [each["cause"] for each in by_latency["max_gap"]["tenants"]]
