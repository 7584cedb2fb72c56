"""Real results against the figures that their tools wrote."""

import gzip
import json
from collections import Counter

import numpy as np
import pytest

from laggard.records.groups import grouped
from laggard.records.latency import gaps_ns, measure
from laggard.records.own_figures import OnlySummary
from laggard.records.rows import RUN, UNTIMED
from tests.support.load_tools import read


def loaded(path):
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def values(requests, metric):
    measured = (measure(request)[metric] for request in requests if request.outcome == "completed")
    return [ms for ms in measured if ms is not None]


def gaps(found):
    return [gap / 1e6 for trace in found.traces for gap in gaps_ns(trace.chunk_ns)]


def agree(ms, p50, p99, method="linear"):
    return np.percentile(ms, [50, 99], method=method).tolist() == pytest.approx([p50, p99], rel=0.01)


@pytest.mark.parametrize(
    ("name", "untimed"), [("h100x8-405b-16qps", 379), ("h100x8-405b-32qps", 378), ("mi300x8-405b-16qps-stall", 378)]
)
def test_vllm_agrees_but_for_the_zeros_that_it_counts(shared, name, untimed):
    path = shared / f"public/vllm-bench/dstack-{name}.json.gz"
    found, published = read(path), loaded(path)
    assert Counter(request.outcome for request in found.requests) == {"completed": published["completed"]}
    assert sum(request.finish_reason == UNTIMED for request in found.requests) == untimed
    ttfts = values(found.requests, "ttft")
    assert len(ttfts) == published["completed"] - untimed
    assert agree(ttfts + [0] * untimed, published["median_ttft_ms"], published["p99_ttft_ms"])
    assert agree(gaps(found), published["median_itl_ms"], published["p99_itl_ms"])


def test_a_current_vllm_result_agrees(shared):
    path = shared / "recordings/wire/bench_serve.json"
    found, published = read(path), loaded(path)
    assert len(values(found.requests, "e2e")) == published["completed"]
    for metric in ("ttft", "tpot", "itl"):
        ms = gaps(found) if metric == "itl" else values(found.requests, metric)
        assert agree(ms, published[f"median_{metric}_ms"], published[f"p99_{metric}_ms"])


def test_the_crashed_run_has_failures_and_no_times(shared):
    requests = read(shared / "public/vllm-bench/dstack-mi300x8-405b-1000qps-failed.json.gz").requests
    assert Counter((request.outcome, request.finish_reason) for request in requests) == {
        ("failed", "ClientPayloadError"): 983,
        ("completed", UNTIMED): 17,
    }
    assert values(requests, "ttft") == []


@pytest.mark.parametrize("name", ["blis-codellama34b-chunk64", "blis-codellama34b-chunk4096", "simulated-old-layout"])
def test_guidellm_agrees_in_each_run_by_its_own_ranks(shared, name):
    path = shared / f"public/guidellm/{name}.json.gz"
    found = read(path)
    runs = grouped(found.requests, lambda request: request.labels.get(RUN)).values()
    for requests, published in zip(runs, loaded(path)["benchmarks"], strict=True):
        totals = published.get("request_totals") or published["metrics"]["request_totals"]
        assert Counter(request.outcome for request in requests) == Counter(
            completed=totals["successful"], failed=totals["errored"], cancelled=totals["incomplete"]
        )
        for metric, theirs, to_ms in (("ttft", "time_to_first_token_ms", 1), ("e2e", "request_latency", 1000)):
            levels, ms = published["metrics"][theirs]["successful"]["percentiles"], values(requests, metric)
            # Where the median falls between two ranks, guidellm's rounding takes either.
            assert any(
                agree(ms, levels["p50"] * to_ms, levels["p99"] * to_ms, way) for way in ("inverted_cdf", "higher")
            )
    assert (found.notes, found.traces) == ("", [])


def test_aiperf_agrees_without_its_warm_up(shared):
    folder = shared / "public/aiperf/inferencex-kimi-mi355x"
    found, published = read(folder / "profile_export.jsonl.gz"), loaded(folder / "profile_export_aiperf.json")
    assert len(found.requests) == published["request_count"]["avg"]
    ours = {"time_to_first_token": "ttft", "request_latency": "e2e", "inter_token_latency": "tpot"}
    measured = {name: values(found.requests, metric) for name, metric in ours.items()}
    for name, ms in (measured | {"inter_chunk_latency": gaps(found)}).items():
        assert agree(ms, published[name]["p50"], published[name]["p99"])
    with pytest.raises(OnlySummary):
        read(folder / "profile_export_aiperf.json")


def test_an_older_aiperf_and_its_gpu_export(shared):
    folder = shared / "public/aiperf/qwen0.6b-rtx6000ada"
    assert len(values(read(folder / "profile_export.jsonl").requests, "ttft")) == 10
    samples = read(folder / "gpu_telemetry_export.jsonl").rows
    assert (len(samples), samples[0].sm_clock_mhz, samples[0].power_limit_w) == (20, 255, 300)


@pytest.mark.parametrize("provider", ["bedrock", "lepton", "replicate", "together"])
def test_llmperf_agrees(shared, provider):
    summary = shared / f"public/llmperf/{provider}_70b_summary.json"
    requests, published = read(summary.with_name(f"{provider}_70b_individual_responses.json")).requests, loaded(summary)
    assert Counter(request.outcome for request in requests) == Counter(
        completed=published["results_num_completed_requests"], failed=published["results_number_errors"]
    )
    for metric, theirs in (("ttft", "ttft_s"), ("e2e", "end_to_end_latency_s")):
        p50, p99 = (published[f"results_{theirs}_quantiles_{level}"] * 1000 for level in ("p50", "p99"))
        assert agree(values(requests, metric), p50, p99)
    with pytest.raises(OnlySummary):
        read(summary)
