"""`report`, `check` and `compare` on results that hold only a tool's own figures."""

import json

import pytest

from laggard.files.tables.statistics import parsed
from tests.support.tool_files import SUMMARIES, VLLM_SUMMARY, csv, lines


@pytest.fixture
def save(tmp_path):
    def write(name, text=None, **changes):
        (tmp_path / name).write_text(text or json.dumps(VLLM_SUMMARY | changes))
        return str(tmp_path / name)

    return write


def sweep(*p99s_ms):
    return lines(VLLM_SUMMARY | {"request_rate": 2**n, "p99_e2el_ms": ms} for n, ms in enumerate(p99s_ms))


@pytest.mark.parametrize(
    ("name", "metric", "percentile", "unit"),
    [
        ("p99.9_ttft_ms", "ttft", 99.9, "ms"),
        ("ttftP999Ms", "ttft", 99.9, "ms"),
        ("Median E2E Latency (ms)", "e2e", 50, "ms"),
        ("results_end_to_end_latency_s_quantiles_p95", "e2e", 95, "s"),
        ("itl_99th_percentile", "itl", 99, ""),
        ("p99_output_tokens", "", 99, ""),
        ("Latency (ms/token) p50", "", 50, "ms"),
        ("top_p", "", None, ""),
    ],
)
def test_a_statistics_name(name, metric, percentile, unit):
    assert (parsed(name).metric[0], parsed(name).percentile, parsed(name).unit) == (metric, percentile, unit)


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_report_has_the_files_figures_and_no_others(cli, save, name):
    found = json.loads(cli("report", save("f", SUMMARIES[name]), "--json").out)
    [(metric, figures)] = found["latency_ms"].items()
    assert (metric, figures["p50"], figures["p95"], figures["p99"]) == ("e2e", 812.5, None, 2450)
    assert (found["requests"], found["cancelled"], found["causes"], found["runs"]) == (995, None, [], [])
    assert found["failed"] == (None if name in ("printed", "GenAI-Perf", "AIPerf") else 5)
    assert "the tool's own figures" in found["summary"]


def test_perf_analyzers_table_is_in_microseconds_and_has_no_count(cli, save):
    text = "Concurrency,Inferences/Second,Client Send,p50 latency,p99 latency\n4,80.5,200,47500,61250\n"
    found = json.loads(cli("report", save("f", text), "--json").out)
    assert (found["requests"], found["latency_ms"]["e2e"]["p99"]) == (None, 61.25)


def test_the_text_tells_how_to_get_causes(cli, save):
    said = " ".join(cli("report", save("f")).out.split())
    assert said.startswith("End to end: P99 is 2.45 s and P50 is 812 ms. These are the tool's own figures")
    assert "For causes, run `vllm bench serve` with --save-result --save-detailed" in said


def test_runs_are_not_pooled_and_one_can_be_chosen(cli, save):
    files = save("sweep", sweep(2000, 9000)), save("one")
    found = json.loads(cli("report", *files, "--json").out)
    assert (found["requests"], found["latency_ms"]) == (3 * 995, {})
    assert [run["latency_ms"]["e2e"]["p99"] for run in found["runs"]] == [2000, 9000, 2450]
    assert "the slowest is `1 2/s`" in cli("report", files[0]).out
    assert json.loads(cli("report", *files, "--run", "1", "--json").out)["latency_ms"]["e2e"]["p99"] == 9000
    assert "no run is called" in cli("report", *files, "--run", "7").err


@pytest.mark.parametrize("command", ["explain", "report --since 1h", "report --only model=m", "report --html x.html"])
def test_what_needs_single_requests_is_refused(cli, save, command):
    done = cli(*command.split(), save("f"))
    assert (done.code, done.out, "--save-detailed" in done.err) == (2, "", True)


@pytest.mark.parametrize(
    ("objective", "changes", "state"),
    [
        ("e2e p99 < 3s", {}, "met"),
        ("e2e p99 < 2450ms", {}, "missed"),
        ("e2e p99 <= 2450ms", {}, "met"),
        ("e2e p99/p50 < 3", {}, "missed"),
        ("e2e p99 < 3s", {"completed": 900}, "missed"),
        ("e2e p95 < 3s", {}, "not_measured"),
        ("ttft p99 < 3s", {"p99_ttft_ms": 0.0}, "not_measured"),
        ("e2e p99 < 3s by model", {}, "not_measured"),
    ],
)
def test_check(cli, save, objective, changes, state):
    done = cli("check", save("f", **changes), "--slo", objective, "--json")
    assert (json.loads(done.out)["objectives"][0]["state"], done.code) == (state, int(state != "met"))


def test_check_judges_each_run(cli, save):
    done = cli("check", save("f", sweep(2000, 9000)), "--slo", "e2e p99 < 3s")
    assert done.out.startswith("## Laggard check: failed (1 of 2 missed)")
    assert "`1 2/s`" in next(line for line in done.out.splitlines() if "**missed**" in line)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "inconclusive"),
        ({"p99_e2el_ms": 3000}, "inconclusive"),
        ({"p99_e2el_ms": 6000}, "worse"),
        ({"p99_e2el_ms": 6000, "num_prompts": 100, "completed": 100}, "inconclusive"),
        ({"p99_e2el_ms": 1000}, "better"),
        ({"p99_e2el_ms": 1000, "completed": 700}, "worse"),
        ({"p99_e2el_ms": 6000, "median_e2el_ms": 300}, "mixed"),
    ],
)
def test_compare_gives_no_interval_and_a_verdict_only_on_a_large_change(cli, save, changes, verdict):
    done = cli("compare", save("before"), save("after", **changes), "--json")
    found = json.loads(done.out)
    assert (found["verdict"], done.code) == (verdict, int(verdict in ("worse", "mixed")))
    rows = [(row["percentile"], row["before_ms"], row["change_interval_ms"]) for row in found["metrics"]]
    assert rows == [("p50", 812.5, None), ("p99", 2450, None)]


def test_compare_takes_sweeps_run_by_run_and_requests_on_one_side(cli, save):
    before, after = save("before", sweep(2000, 3000)), save("after", sweep(2000, 9000))
    assert "from 3.00 s to 9.00 s in run 1 2/s" in " ".join(cli("compare", before, after).out.split())
    log = save("log", csv("latency_ms", ([ms] for ms in range(5000, 5101))))
    assert ",run=N" in cli("compare", before, log).err
    found = json.loads(cli("compare", f"{before},run=0", log, "--json").out)
    assert (found["verdict"], [row["after_ms"] for row in found["metrics"]]) == ("worse", [5050, 5099])
