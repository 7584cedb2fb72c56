"""Rows that look like requests and are not, and requests that look like something else."""

import json

import pytest

from tests.support.load_tools import read, saved, sglang_run, vllm_run
from tests.support.tool_files import T, csv, lines

MS = [1000 + n * 7 % 30 * 10 for n in range(30)]  # In no order. The median is 1,145.


@pytest.fixture
def report(cli, tmp_path):
    def run(text, *flags):
        (tmp_path / "f").write_text(text)
        done = cli("report", tmp_path / "f", "--json", *flags)
        return done.err if done.code else json.loads(done.out)

    return run


def table(header, row, *more):
    return csv(header, [*(row(n, ms) for n, ms in enumerate(MS)), *more])


def records(record, *more):
    return lines([*(record(n, ms) for n, ms in enumerate(MS)), *more])


REQUESTS = {
    "the load that each met": table("concurrency,latency_ms", lambda n, ms: [1 + n * 3 % 7, ms]),
    "a ramp": table("concurrency,latency_ms", lambda n, ms: [1 + n, ms]),
    "a running count": table("total_requests,latency_ms", lambda n, ms: [1000 + n, ms]),
    "the size of their run": table("num_prompts,elapsed_ms", lambda n, ms: [30, ms]),
    "a prober's, with its rate": table("time,rps,latency_ms", lambda n, ms: [T + n, 1, ms]),
    "a prober's, counted": table("time,count,latency_ms", lambda n, ms: [T + n, 5 + n, ms]),
    "uneven, with the load": table("time,qps,latency_ms", lambda n, ms: [T + n * n, ms % 17, ms]),
    "estimated tokens": table("latency_ms,output_tokens", lambda n, ms: [ms, 70.5 + n]),
    "prompts' ids": table("prompt,latency_ms", lambda n, ms: [f"P{n + 70}", ms]),
    "the time since the start": table("elapsed_s,latency_ms", lambda n, ms: [5 + n, ms]),
    "statistics below": table("id,latency_ms", lambda n, ms: [n, ms], ["P99", 9000], ["Max", 9000], ["Overall", 9000]),
    "JMeter, fewer columns": table("elapsed,label,responseCode,Latency", lambda n, ms: [ms, "chat", 200, 50]),
    "JMeter, a debug sampler": table(
        "timeStamp,elapsed,label,responseMessage,threadName",
        lambda n, ms: [T * 1000 + n, ms, "chat", "OK", "t"],
        [T * 1000, 0, "Debug Sampler", "OK", "t"],
    ),
    "oha": table("request-start,DNS+dialup,Response-delay,request-duration", lambda n, ms: [n, 0, 0.1, ms / 1000]),
    "turns": records(lambda n, ms: {"request_id": f"r{n}", "parent_id": f"r{n - 1}", "latency_ms": ms}),
    "tools": records(lambda n, ms: {"duration_ms": ms, "tool_results": [{"duration_ms": 5}]}),
    "items": records(lambda n, ms: {"request_id": n, "duration_ms": ms, "items": [{"duration_ms": 5}]}),
    "attempts": records(lambda n, ms: {"latency_ms": ms, "requests": [{"duration_ms": 5}]}),
    "a typed summary": records(lambda n, ms: {"type": "request", "e2e_ms": ms}, {"type": "summary", "e2e_ms": 9000}),
    "prompts' types": records(lambda n, ms: {"type": "chat" if n else "summary", "e2e_ms": ms}),
    "a last count": records(lambda n, ms: {"elapsed_ms": ms}, {"elapsed_ms": 9000, "total_requests": 30}),
    "in a run": json.dumps([{"concurrency": 4, "latency": 1.1, "per_request": [{"e2e_ms": ms} for ms in MS]}]),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_the_requests_are_read_and_nothing_else(report, name):
    found = report(REQUESTS[name])
    assert (found["requests"], found["latency_ms"]["e2e"]["p50"]) == (30, 1145)


@pytest.mark.parametrize(
    "text",
    [
        "model,requests,total_time_s\na,100,50\nb,100,61\n",
        "id,num_prompts,duration_s\n1,100,50\n2,100,61\n",
        "users,latency_ms\n8,900\n4,700\n1,500\n8,950\n4,750\n1,550\n",
        json.dumps({"total_time_s": 60, "successful": 20, "failed": 1}),
    ],
    ids=range(4),
)
def test_runs_are_not_requests(report, text):
    assert "holds a summary" in report(text)


@pytest.mark.parametrize(
    "text",
    [
        "percentile,latency_ms\n50,800\n99,2400\n",
        "quantile;latency_s\n0,5;0,8\n0,99;2,4\n",
        ",latency_ms\ncount,100\nmean,900\nstd,30\nmin,500\n50%,800\n99%,2400\nmax,3000\n",
        json.dumps([{"Percentiles": "50%", "Latency (s)": 0.8}, {"Percentiles": "99%", "Latency (s)": 2.4}]),
    ],
    ids=range(4),
)
def test_a_row_for_each_percentile_is_a_summary(report, text):
    figures = report(text)["latency_ms"]["e2e"]
    assert (figures["p50"], figures["p95"], figures["p99"]) == (800, None, 2400)


@pytest.mark.parametrize(("name", "cells"), [("error_rate", (1.0, 12.5)), ("success", (0.99, 0.875))])
def test_all_runs_tell_what_a_share_is(report, name, cells):
    found = report(csv(f"requests,{name},p99_latency_ms", ([200, cell, 900] for cell in cells)))
    assert [run["failed"] for run in found["runs"]] == [2, 25]


def test_a_latency_far_below_another_time_is_not_chosen(report):
    text = table("latency_ms,elapsed_ms", lambda n, ms: [50, ms])
    assert "may end at the first byte" in report(text)
    assert report(text, "--column", "e2e=elapsed_ms")["latency_ms"]["e2e"]["p50"] == 1145


@pytest.mark.parametrize("failure", ["timeout", {"latency_ms": 60_000}])
def test_failures_in_a_list_of_their_own_count(report, failure):
    found = report(json.dumps({"results": [{"latency_ms": ms} for ms in MS], "errors": [failure]}))
    assert (found["requests"], found["failed"]) == (30, 1)


@pytest.mark.parametrize(("tokens", "cause"), [("eval_count", "cold_start"), ("output_tokens", "unexplained")])
def test_a_load_time_is_a_cause_only_beside_ollamas_names(report, tokens, cause):
    text = table(f"total_ms,load_ms,{tokens}", lambda n, ms: [ms, 10, 40], [10_000, 9000, 40])
    assert report(text)["causes"][0]["cause"] == cause


@pytest.mark.parametrize(
    ("run", "engine"),
    [
        (vllm_run(backend="openai"), ""),
        (vllm_run(backend="vllm"), "vllm"),
        (sglang_run(backend="openai", server_info=None), ""),
        (sglang_run(backend="openai", server_info={"tp_size": 1}), "sglang"),
    ],
)
def test_a_benchmark_has_an_engine_only_if_its_file_shows_it(tmp_path, run, engine):
    assert {each.engine for each in read(saved(tmp_path, run)).requests} == {engine}


@pytest.mark.parametrize(("name", "step_s", "scale"), [("count", 1, 1), ("qps", 1, 1), ("rps", -60, 0.01)])
def test_an_average_for_each_interval_is_refused(report, name, step_s, scale):
    text = table(f"timestamp,{name},latency_ms", lambda n, ms: [T + n * step_s, (3 + ms % 17) * scale, ms])
    assert "they are averages" in report(text)
    assert report(text, "--column", "e2e=latency_ms")["requests"] == len(MS)


def test_evenly_spaced_latencies_alone_are_read_with_a_doubt(report):
    def notes(header, row):
        return " ".join(report(table(header, row))["files"][0]["notes"])

    assert "If each is an average" in notes("timestamp,latency_ms", lambda n, ms: [T + n, ms])
    assert "average" not in notes("timestamp,latency_ms", lambda n, ms: [T + n + ms / 7000, ms])
    assert "average" not in notes("timestamp,status,latency_ms", lambda n, ms: [T + n, 200, ms])


def test_a_histogram_is_refused_and_a_log_with_a_count_is_not(report):
    assert "histogram" in report(table("latency_ms,count", lambda n, ms: [100 * (n + 1), ms % 17]))
    assert report(table("latency_ms,count", lambda n, ms: [ms, ms % 17]))["requests"] == len(MS)
