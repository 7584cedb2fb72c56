"""Known tools' files and scripts' own. Each is read rightly, or refused with advice that works."""

import json
import re

import pytest

from laggard.errors import LaggardError
from tests.support.load_tools import LAYOUTS, read
from tests.support.logs import figures, read_log
from tests.support.tool_files import DMON, GOOD, REQUESTS, T, csv, lines, logged, ollama


@pytest.fixture
def report(cli, tmp_path):
    def run(text, *flags):
        (tmp_path / "f").write_bytes(text if isinstance(text, bytes) else text.encode())
        done = cli("report", tmp_path / "f", "--json", *flags)
        return done.err if done.code else json.loads(done.out)

    return run


@pytest.mark.parametrize("name", REQUESTS)
def test_each_tools_file_gives_the_same_requests_without_a_flag(tmp_path, name):
    kind, text = REQUESTS[name]
    (tmp_path / "f").write_text(text)
    found = read(tmp_path / "f")
    good = sorted((each for each in found.requests if each.outcome == "completed"), key=lambda r: r.end_ns - r.start_ns)
    expected = sorted(GOOD, key=lambda call: call.e2e_ms)
    assert figures(good) == pytest.approx([call.e2e_ms for call in expected])
    ttfts = [None] * 4 if kind in ("vegeta", "Ollama") else pytest.approx([call.ttft_ms for call in expected])
    assert figures(good, "ttft") == ttfts
    assert (len(found.requests), found.file.skipped.total(), found.file.tool or kind) == (5, 0, kind)
    assert {each.engine for each in good} == {"ollama" if kind == "Ollama" else ""}
    if good[0].clock == "epoch" and name != "k6 CSV":
        assert [each.start_ns for each in good] == [call.at_ns() for call in expected]
    assert "secret" not in repr(found.rows)


def test_a_models_load_time_is_a_cold_start(report):
    found = report(
        lines([*ollama(GOOD[0], load_ms=20_000), *(each for call in GOOD * 3 for each in ollama(call, 150))])
    )
    assert (found["files"][0]["kind"], found["causes"][0]["cause"]) == ("Ollama", "cold_start")
    assert found["causes"][0]["share"] == pytest.approx(20_000 / 22_146, abs=0.001)
    assert "keep_alive" in found["causes"][0]["advice"]
    warm = report(lines(each for call in GOOD for each in ollama(call, 150)))
    assert {each["cause"] for each in warm["causes"]} <= {"unexplained"}


def test_ollamas_names_do_not_make_seconds_nanoseconds(tmp_path):
    rows, _ = read_log(tmp_path, "total_duration,load_duration,eval_duration,eval_count\n2.5,0.1,2.25,90\n")
    assert (figures(rows), figures(rows, "decode")) == ([2500], [2250])


def test_a_request_without_a_ttft_still_counts(tmp_path):
    for text in ('{"e2e_ms": 9, "ttft_ms": 2}\n{"e2e_ms": 60, "ttft_ms": NaN}\n', "e2e_ms,ttft_ms\n9,2\n60,nan\n"):
        rows, _ = read_log(tmp_path, text)
        assert (figures(rows), figures(rows, "ttft")) == ([9, 60], [2, None])


def test_two_requests_in_a_record_are_two_runs(report):
    found = report(lines({"id": n, "cold": {"latency_s": 2 + n}, "warm": {"latency_s": 0.5}} for n in range(3)))
    assert [(run["name"], run["latency_ms"]["e2e"]["p50"]) for run in found["runs"]] == [("cold", 3000), ("warm", 500)]
    assert found["requests"] == 6


@pytest.mark.parametrize("stamp", ["20260430_022314", "20260430T022314Z", "2026-04-30_02-23-14"])
def test_a_stamp_without_colons_is_a_date(tmp_path, stamp):
    (row,), _ = read_log(tmp_path, f"timestamp,ttft_ms\n{stamp},80\n")
    assert row.start_ns == T * 10**9


@pytest.mark.parametrize("text", [DMON, re.sub(" +", ",", DMON), DMON * 2], ids=["spaces", "commas", "twice"])
def test_dmon(tmp_path, text):
    (_, hot, *_), file = read_log(tmp_path, text)
    assert (hot.t_ns, hot.uuid, hot.power_w, hot.temperature_c, hot.sm_clock_mhz) == (T * 10**9, "gpu1", 302, 83, 1155)
    assert (hot.memory_temperature_c, hot.utilization_percent, hot.memory_used_bytes) == (None, 99, 7000 << 20)
    assert not file.skipped


def test_a_gpu_log_may_have_its_date_and_time_apart(tmp_path):
    (row,), _ = read_log(tmp_path, "Time;Date;Temp;Power Usage\n2:23:14 AM;30.04.2026;61;250,5\n")
    assert (row.t_ns, row.power_w) == (T * 10**9, 250.5)


TWO_LISTS = json.dumps({"before": [*map(logged, GOOD)], "after": [logged(GOOD[0])]})


@pytest.mark.parametrize(
    ("text", "advice", "filled_in", "slowest_ms"),
    [
        (TWO_LISTS, "before (4), after (1); choose one with --run NAME", {"NAME": "after"}, 2150),
        ("latency,output_tokens\n0.9,2\n", "--column e2e=latency:UNIT", {"UNIT": "s"}, 900),
        ("latency_ms,ttft\n9000,2.5\n", "--column ttft=ttft:UNIT", {"UNIT": "s"}, 9000),
        ("timestamp,latency_ms\nshift 2,5\n", "--column start=none", {}, 5),
        ('{"calls": [{"dt": 5}]}', "are dt; if one is", {"COLUMN": "dt", "UNIT": "ms"}, 5),
        (
            lines([{"client": {"latency_ms": 9}, "server": {"latency_ms": 7}}]),
            "a request's latency or a part of it",
            {"COLUMN": "client.latency_ms"},
            9,
        ),
        ("p50_latency,p99_latency\n1,2\n", "a summary, and nothing in it shows the unit", {"UNIT": "s"}, 2000),
        ('{"latency": {"p50": 1, "p99": 2}}', "--column e2e=latency.p50:UNIT", {"UNIT": "s"}, 2000),
    ],
    ids=range(8),
)
def test_following_a_refusals_flag_gives_the_right_answer(report, text, advice, filled_in, slowest_ms):
    refusal = report(text)
    assert advice in refusal
    flag, value = re.search(r"(--column|--run) ([\w=.:]+)", refusal).groups()
    found = report(text, flag, re.sub("[A-Z]{4,}", lambda word: filled_in[word[0]], value))
    assert found["latency_ms"]["e2e"]["p99"] == slowest_ms


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"PAR1\x15\x04\x00", "Parquet"),
        (b"\xff\x9a\x7f\x03\x01\x01\x06Result\x01\xff\x80\x00\x01\x0c\x01\x06Attack\x01\x0c\x00\x01\x03Seq", "vegeta"),
        ('<?xml version="1.0"?>\n<testResults version="1.2">\n<httpSample t="9"/>', "JMeter's XML"),
        ("Label,# Samples,Average,Min,Max,Error %\nchat,100,900,5,3000,0%\n", "give the .jtl"),
        (json.dumps({"Total": {"sampleCount": 100, "pct1ResTime": 1500}}), "give the .jtl"),
        (json.dumps([{"traceId": "a", "id": "b", "parentId": "a", "duration": 5}]), "Zipkin"),
        (json.dumps({"data": [{"traceID": "a", "spans": [{"operationName": "x", "duration": 5}]}]}), "Jaeger"),
        ("span_id,parent_id,duration_ms\na,,90\nb,a,5\n", "spans within other spans"),
        ("timestamp,metric,value\n1777515794,wait,5\n", "one value of a metric"),
        ("prompt eval time =  90.00 ms /  7 tokens (1.2 ms per token, 80.1 tokens per second)\n" * 3, "llama.cpp"),
        ("2026-04-30 02:23:14,625 INFO Engine 000: Avg prompt throughput: 1.0 tokens/s, Running: 2\n" * 3, "engine's"),
        ('10.0.0.1 - - [30/Apr/2026:02:23:14 +0000] "POST /v1 HTTP/1.1" 200 9\n' * 3, "access log"),
        ("Summary:\n  Total:\t1.5 secs\n\nLatency distribution:\n  10% in 0.1 secs\n", "-o csv"),
        ("requests:\n  - latency: 3.4\n    ttft: 0.1\n  - latency: 2.5\n", "YAML"),
        ("Timestamp,User Count,Name,50%,99%\n1777515794,4,Aggregated,800,2400\n", "NAME_stats.csv"),
        ("model,avg_latency_s,total_time_s\na,1.5,60\n", "holds a summary"),
        ("concurrency,p50_ms,p99_ms,duration_s\n1,800,2400,60\n", "holds a summary"),
        ("p50_ttft_ms,p99_ttft_ms\n812.5,2.450\n", "without thousands separators"),
        (json.dumps({"start_time": T, "end_time": T + 60, "total_requests": 50}), "holds a summary"),
        (json.dumps({"duration_s": 60, "slowest": [logged(GOOD[0])]}), "or only some of them: slowest (1)"),
        ("num_requests,elapsed_s\n50,61.5\n50,40.25\n", "holds a summary"),
        (csv("batch_size,latency_s", ([2**n, 70 + n] for n in range(5))), "holds a summary"),
        ("model,total_duration,eval_count\na,2.5,90.75\n", "its rows are averages"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_what_is_not_requests_is_refused_by_name_and_no_column_is_suggested(report, text, named):
    refusal = report(text)
    assert named in refusal
    assert "--column" not in refusal


def test_failures_in_a_list_of_their_own_are_pointed_out(report):
    found = report(json.dumps({"results": [*map(logged, GOOD)], "errors": ["timeout"]}))
    assert any("`errors` was not read" in note for note in found["files"][0]["notes"])


def test_a_broken_line_is_never_passed_over_in_silence(report):
    assert report(REQUESTS["runs that hold requests"][1] + "{oops}\n")["skipped"] == 1
    assert "not JSON were left out" in report(lines([{"p99_ttft_ms": 9}]) + "{oops}\n")["notes"][0]
    assert "line 1: cut off or not JSON" in report("# AIPerf\n" + lines(LAYOUTS["aiperf"][1]))


def test_a_flag_says_that_rows_are_requests(tmp_path):
    text = "latency_ms,p99_latency_ms\n5,9\n6,9\n"
    with pytest.raises(LaggardError, match="holds a summary"):
        read_log(tmp_path, text)
    assert figures(read_log(tmp_path, text, e2e="latency_ms")[0]) == [5, 6]


@pytest.mark.parametrize(
    "text",
    [
        "latency_ms,avg_latency_ms\n5,5\n6,5.5\n",
        "request_id,latency_ms,p99_latency_ms\na,5,9\nb,6,9\n",
        "concurrency,num_requests,latency_ms\n4,2,5\n4,2,6\n",
        "INFO 04-30 02:23:14 [a.py:1] Avg prompt throughput: 1\n" + lines([{"latency_ms": 5}, {"latency_ms": 6}]),
    ],
    ids=["moving average", "ids", "settings", "among an engine's lines"],
)
def test_requests_are_not_taken_for_something_else(report, text):
    assert report(text)["latency_ms"]["e2e"]["p50"] == 5.5


REFUSED = {"guidellm.yaml": "benchmarks.json", "llama-server.log": "--upstream", "zipkin.json": "OTLP"}


def _figures(found):
    """Under the names of `expected.json`."""
    flat = {"count": found["requests"], "runs": len(found["runs"]), **{k: found[k] for k in ("failed", "cancelled")}}
    for level in ("p50", "p99"):
        flat |= {f"{metric}_{level}_ms": each[level] for metric, each in found["latency_ms"].items()}
        flat[f"e2e_{level}_ms_by_run"] = [run["latency_ms"]["e2e"][level] for run in found["runs"]]
    for gpu in found["gpus"]:
        readings = [name for name in ("power_w", "temperature_c", "sm_clock_mhz") if gpu[name]]
        flat |= {"samples": gpu["samples"]} | {f"{n}_{end}": gpu[n][end] for n in readings for end in ("min", "max")}
    return flat


def test_the_shared_inputs(report, shared):
    for name, about in json.loads((shared / "inputs/expected.json").read_text()).items():
        found = report((shared / "inputs" / name).read_bytes())
        if name in REFUSED:
            assert REFUSED[name] in found
            continue
        for key, expected in about["expected"].items():
            if not isinstance(expected, str):
                assert _figures(found)[key] == pytest.approx(expected, abs=0.011), (name, key)
