import gzip
import json

import numpy as np
import pytest

from lab.process import Laggard
from laggard.cli.demo.player import RECORDING
from laggard.files.recording.read import read_recordings
from laggard.records.summary import LEVELS, TimeRange
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report
from tests.support.compare import assert_same_report
from tests.support.rows import TOKEN_PHASES


def lines(folder, table):
    with gzip.open(folder / f"{table}.jsonl.gz") as file:
        return [json.loads(line) for line in file]


def window(folder):
    def iso(t_ns):
        return f"{np.datetime64(t_ns // 1000, 'us')}Z"

    meta = json.loads((folder / "meta.json").read_text())
    return "--start", iso(meta["start"] - 10**8), "--end", iso(meta["end"] + 10**8)


def assert_numpys(report, requests, itl_error):
    expected = {
        "ttft": [r["client_chunks"][0] - r["client_send"] for r in requests],
        "e2e": [r["client_done"] - r["client_send"] for r in requests],
        "itl": np.concatenate([np.diff(r["client_chunks"]) for r in requests]),
        "max_gap": [np.diff(r["client_chunks"]).max() for r in requests if len(r["client_chunks"]) > 1],
        "prefill": [r["first_token"] - r["first_scheduled"] for r in requests],
        "decode": [r["last_token"] - r["first_token"] for r in requests],
    }
    for metric, ns in expected.items():
        figures, error = report["latency_ms"][metric], itl_error if metric == "itl" else 0
        true = np.quantile(np.array(ns) / 1e6, list(LEVELS.values()))
        assert [figures[level] for level in LEVELS] == pytest.approx(true, rel=error, abs=1e-6), metric
        assert figures["count"] == len(ns)
    assert sum(report["mean_ms"][phase] for phase in TOKEN_PHASES) == pytest.approx(report["mean_ms"]["e2e"], abs=0.01)


def test_each_outside_recording_gives_numpys_percentiles(shared):
    folders = [meta.parent for meta in sorted(shared.glob("recordings/*/meta.json"))]
    assert folders
    for folder in folders:
        report = build_report(summarize(read_recordings([folder]), TimeRange()))
        assert_numpys(report, lines(folder, "requests"), itl_error=0)


def test_outside_recordings_come_back_from_a_store_as_they_were(shared, up, cli, tmp_path):
    """One for each way in which rows can be laid out: steps that overlap, a batch that loses members, two ranks."""
    for folder in (shared / "recordings" / name for name in ("mixed_async", "preemption", "straggler")):
        requests, of_files = lines(folder, "requests"), cli("report", folder, "--json").json()
        assert_numpys(of_files, requests, itl_error=0)
        assert cli("import", folder, "--collector", up.url, "--json").json()["stored"]["requests"] == len(requests)
        assert_numpys(cli("report", up.url, *window(folder), "--json").json(), requests, itl_error=0.01)

        out = tmp_path / folder.name
        assert cli("export", out, "--collector", up.url, *window(folder)).code == 0
        again = cli("report", out, "--json").json()
        assert [again[key] for key in ("latency_ms", "shapes", "mean_ms")] == [
            of_files[key] for key in ("latency_ms", "shapes", "mean_ms")
        ]
        assert again["causes"][0]["share"] == pytest.approx(of_files["causes"][0]["share"], abs=0.02)
        batches = [
            {step["step"]: sorted(map(str, step["batch"])) for step in lines(each, "steps") if step["batch"]}
            for each in (folder, out)
        ]
        assert batches[0].items() <= batches[1].items()


def test_export_then_import_gives_the_same_report(up, cli, tmp_path):
    everything = ("--start", "2020-01-01T00:00:00Z")
    first = cli("import", RECORDING, "--collector", up.url, "--json").json()
    assert cli("export", tmp_path / "out", "--collector", up.url, *everything).code == 0
    report = cli("report", up.url, *everything, "--json").json()
    assert report["requests"] + report["failed"] + report["cancelled"] == first["stored"]["requests"]

    for folder in (RECORDING, tmp_path / "out"):
        assert cli("import", folder, "--collector", up.url, "--json").json()["stored"] == {}
    of_files = cli("report", tmp_path / "out", "--json").json()
    assert of_files.keys() - report.keys() == {"files", "skipped", "notes", "run", "runs"}
    assert_same_report(report, {key: of_files[key] for key in report})
    with Laggard(tmp_path / "second") as second:
        second.wait_for_log("laggard: up.")
        cli("import", tmp_path / "out", "--collector", second.url)
        assert cli("report", second.url, *everything, "--json").json() == report

    refused = cli("export", tmp_path / "out", "--collector", up.url)
    assert refused.code == 2
    assert "is not empty" in refused.err
