"""An export gives the answers that its collector gave, and so does another collector that imports it."""

import gzip
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lab.process import Laggard, eventually
from laggard.diagnosis import diagnose
from laggard.files.recording.read import read_recordings
from laggard.files.recording.write import write_recording
from laggard.records.rows import TABLES, Drop, Flow, GpuEvent, Records, Trace
from laggard.records.summary import TimeRange
from laggard.runtime import codec
from tests.support.compare import assert_same_report
from tests.support.engine_model import Engine, Job, ns
from tests.support.rows import MS, request

ONLY_OF_FILES = ("files", "skipped", "notes", "run", "runs")
OBJECTIVES = ("ttft p90 < 50ms", "e2e p90 < 500ms by tenant", "itl p99 < 20ms", "e2e p90/p50 < 1.2 over 30d")


def iso(t_ns):
    return f"{np.datetime64(t_ns // 10**6, 'ms')}Z"


def answers(cli, source, time=None):
    flags = ("--start", iso(time.start_ns), "--end", iso(time.end_ns)) if time else ()
    side = f"{source},{iso(time.start_ns)}..{iso(time.end_ns)}" if time else source

    def asked(command, *more):
        done = cli(command, source, *flags, *more, "--json")
        assert done.code in (0, 1), done.err
        lines = [json.loads(line) for line in done.out.splitlines()]
        return [{key: value for key, value in line.items() if key not in ONLY_OF_FILES} for line in lines]

    [report] = asked("report")
    tenant = report["slowest"][0]["tenant"]
    return {
        "report": report,
        "one tenant": asked("report", "--only", f"tenant={tenant}"),
        "no such replica": asked("report", "--only", "replica=none"),
        "every verdict": asked("explain", "--all"),
        "the slowest": asked("explain", "--slowest", 5),
        "check": asked("check", *(word for objective in OBJECTIVES for word in ("--slo", objective))),
        "whatif": asked("whatif"),
        "compare": cli("compare", f"{side},tenant={tenant}", side, "--json").json(),
    }


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """Real vLLM's traffic through a real agent and collector, and a range that cuts requests at both of its ends."""
    with Laggard(tmp_path_factory.mktemp("live"), "demo") as demo:
        demo.wait_for_log("Ctrl-C stops it")
        ends_ns = [row["end_ns"] for row in demo.rows("requests")]
        start_ns, end_ns = (ends_ns[len(ends_ns) * eighths // 8] // 10**6 * 10**6 for eighths in (2, 7))
        others = Records()
        for t_ns in (start_ns - 1, start_ns, end_ns):
            others.drops.append(Drop(t_ns, "recorder", 7, requests=1))
            others.gpu_events.append(GpuEvent(t_ns, demo.rows("gpus")[0]["uuid"], "xid", code=79))
            others.flows.append(Flow(str(t_ns), t_ns - MS, t_ns, route="/ask"))
        demo.client.send(codec.pack(codec.Batch("test", 0, others, imported=True)))
        yield SimpleNamespace(url=demo.url, rows=demo.rows, time=TimeRange(start_ns, end_ns))


def test_an_export_of_a_range_answers_as_its_collector_did(live, up, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.cli.export.ROWS_AT_ONCE", 500)
    flags = ("--start", iso(live.time.start_ns), "--end", iso(live.time.end_ns))

    def export_and_ask():
        """Nothing, if a verdict was revised meanwhile."""
        before = live.rows("verdicts")
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        assert cli("export", tmp_path / "out", "--collector", live.url, *flags).code == 0
        asked = answers(cli, live.url, live.time)
        return live.rows("verdicts") == before and asked

    expected = eventually(export_and_ask)
    assert expected["report"]["dropped"]["recorder"] == 7
    assert expected["report"]["causes"]
    assert_same_report(expected, answers(cli, tmp_path / "out"), itl_error=0)

    stored = cli("import", tmp_path / "out", "--collector", up.url, "--json").json()["stored"]
    assert stored["requests"] == len(expected["every verdict"])
    assert_same_report(expected, answers(cli, up.url, live.time), itl_error=0)


def export(folder, records, time):
    def rows(table, within):
        return [row for row in getattr(records, table) if within.holds(getattr(row, TABLES[table].time))]

    write_recording(folder, rows, time)
    return folder


def test_stored_verdicts_of_any_version_stand_and_the_others_are_made_from_the_context(cli, tmp_path):
    """The long prompt ends before the range, and the request that it stalled ends inside."""
    jobs = [Job("long", 4000, 20_000, 1, "dune"), Job("victim", 3900, 50, 200)]
    records = Engine(seconds=8, jobs=jobs).run()
    ends_ns = {each.id: each.end_ns for each in records.requests}
    records.verdicts = [replace(each, version=1) for each in diagnose(records) if each.id != "victim"]
    stale = next(each for each in records.verdicts if each.end_ns > ends_ns["long"])
    stale.latency_ms += 1
    folder = export(tmp_path / "out", records, TimeRange(ends_ns["long"] + 1, ends_ns["victim"] + 1))

    verdicts = {
        each["id"]: each for each in map(json.loads, cli("explain", folder, "--all", "--json").out.splitlines())
    }
    assert verdicts.keys() == {
        name for name, end_ns in ends_ns.items() if ends_ns["long"] < end_ns <= ends_ns["victim"]
    }
    assert {name for name, verdict in verdicts.items() if verdict["version"] != 1} == {stale.id, "victim"}
    stall = verdicts["victim"]["causes"][0]
    assert (stall["cause"], stall["culprits"][0]["request"], stall["culprits"][0]["tenant"]) == (
        "prefill_stall",
        "long",
        "dune",
    )


def test_what_is_context_in_one_export_counts_if_the_next_holds_it(cli, tmp_path):
    records = Engine(seconds=4, ranks=2).run()
    halves = [
        export(tmp_path / str(n), records, time) for n, time in enumerate([TimeRange(0, ns(2000)), TimeRange(ns(2000))])
    ]
    report = cli("report", *halves, "--json").json()
    assert (report["requests"], report["ranks"][0]["steps"]) == (len(records.requests), len(records.steps))
    assert cli("report", halves[1], "--json").json()["ranks"][0]["steps"] < len(records.steps)
    with gzip.open(halves[1] / "ranks.jsonl.gz") as lines:
        assert len(list(lines)) == len(records.ranks)


def test_requests_come_back_from_an_export_as_they_were_stored(cli, tmp_path):
    records = Engine(seconds=1).run()
    records.processes[0].model = "of the process"
    late_arrival, _ = request("late", ns(2000), arrival_ns=ns(2000.5), submitted_ns=None)
    no_arrival, _ = request("none", ns(3000), arrival_ns=None, client_wait_ns=MS)
    cut_short, trace = request("cut", ns(4000), outcome="cancelled")
    cut_short.end_ns = trace.end_ns = trace.chunk_ns[1]  # The engine's chunks go on after the client left.
    records.requests += [late_arrival, no_arrival, cut_short]
    records.traces = [trace]
    assert read_recordings([export(tmp_path / "out", records, TimeRange())]).requests == records.requests

    # A join empties a trace that contradicts its row. The gaps are then only in the sketch.
    joined = Records([no_arrival], traces=[Trace(no_arrival.id, no_arrival.end_ns)])
    report = cli("report", export(tmp_path / "joined", joined, TimeRange()), "--json").json()
    assert (report["itl_percentiles"], report["latency_ms"]["itl"]["count"]) == ("sketch", 2)
