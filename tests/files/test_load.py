"""From SOURCE arguments to a report."""

import gzip
import io
import json
import os
import subprocess
import sys
import tempfile
import threading
from datetime import UTC, datetime, timedelta

import pytest

from laggard.cli.demo.player import RECORDING
from laggard.cli.files.opening import parse_zone
from laggard.files import inputs
from laggard.files.file import Reader
from laggard.records.rows import Request, Trace

START_S = 1_770_000_000
UNDATED = "latency_ms,ttft_ms\n100,10\n200,20\n300,30\n"
SUMMARY = {"completed": 3, "request_throughput": 1.0, "median_ttft_ms": 10.0, "tokenizer_id": "m"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"r{n},{'fast' if n < 10 else 'slow'},{START_S + n},{100 if n < 10 else 900}" for n in range(20)]
    (tmp_path / "log.csv").write_text("\n".join(["request_id,run,start_time,latency_ms", *rows]))
    (tmp_path / "undated.csv").write_text(UNDATED)
    return tmp_path


def write_gpu_log(path, hours_ahead=0):
    """The clock is 1500 MHz during the fast run, 900 during the slow one, and 200 outside both."""
    lines = ["timestamp, index, clocks.current.sm [MHz]"]
    for second in range(-30, 50):
        when = datetime.fromtimestamp(START_S + second, UTC) + timedelta(hours=hours_ahead)
        mhz = 1500 if 0 <= second < 10 else 900 if 10 <= second < 20 else 200
        lines.append(f"{when:%Y/%m/%d %H:%M:%S}.000, 0, {mhz} MHz")
    path.write_text("\n".join(lines) + "\n")


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_standard_input_and_pipes_are_read_and_leave_nothing_behind(cli, here, monkeypatch):
    (scratch := here / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    pipe_in(monkeypatch, gzip.compress(UNDATED.encode()))
    report = cli("report", "-", "--json").json()
    assert (report["requests"], report["first_ns"], report["files"][0]["name"]) == (3, None, "standard input")
    os.mkfifo(here / "pipe")
    threading.Thread(target=(here / "pipe").write_text, args=(UNDATED,), daemon=True).start()
    assert cli("report", "pipe", "--json").json()["requests"] == 3
    assert not any(scratch.iterdir())


def test_standard_input_leaves_nothing_behind_when_the_process_is_killed(here):
    (scratch := here / "scratch").mkdir()
    command, env = [sys.executable, "-m", "laggard", "report", "-"], os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as process:
        process.stdin.write(b"5\n" * 2**20)  # More than a pipe holds, so the copying has begun.
        process.stdin.flush()
        process.terminate()
        process.wait()
    assert not any(scratch.iterdir())


@pytest.mark.parametrize(
    ("content", "median_ms", "skipped"),
    [
        ("latency_ms,tenant\n1500,a\0b\n", 1500, 0),
        ("id;latency_s\na;1,500\n", 1500, 0),
        ("id,latency_ms\na,100.5\nb,1500.0\nc,1500.0\nd,9000", 1500, 0),
        ("start,end,ttft_ms\n0.25,1.75,80\n", 1500, 0),
        ("total_ms\n1500\n", 1500, 0),
        ('{"timestamp":"/Date(1770000000123)/","latency_ms":1500}\n', 1500, 0),
        ('Starting\n[INFO] up\n{"latency_ms":1500}\n{"latency_ms":1\n{"latency_ms":1500}\n', 1500, 3),
    ],
)
def test_a_clear_log_needs_no_flag(cli, here, content, median_ms, skipped):
    (here / "clear").write_text(content)
    report = cli("report", "clear", "--json").json()
    assert (report["latency_ms"]["e2e"]["p50"], report["skipped"]) == (median_ms, skipped)


def test_a_log_of_first_tokens_gives_those_and_no_end(cli, here):
    (here / "first.csv").write_text("ttft_ms,whole\n80,900\n")
    report = cli("report", "first.csv", "--json").json()
    assert list(report["latency_ms"]) == ["ttft"]
    assert "TTFT P99 is 80.0 ms" in report["summary"]
    assert "--column e2e=" in report["files"][0]["notes"][-1]


def test_files_and_standard_input_have_a_size_limit(cli, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_FILE_BYTES", 10)
    pipe_in(monkeypatch, UNDATED.encode())
    assert "standard input: over" in cli("report", "-").err
    assert "log.csv: over" in cli("report", "log.csv").err


def test_the_same_file_twice_counts_once(cli, here):
    (here / "copy.gz").write_bytes(gzip.compress(UNDATED.encode()))
    report = cli("report", "undated.csv", "undated.csv", "copy.gz", "--json").json()
    assert (report["requests"], len(report["files"])) == (3, 1)
    assert "copy.gz is the same, and counts once." in report["files"][0]["notes"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \r\n", "empty"),
        (b"[" * 5000, "nested too deeply"),
        (b"latency_ms\x00\x01\n5\n", "line 1: binary data"),
        (gzip.compress(b"latency_ms\n") + gzip.compress(b"5\n" * 2**19) * 40, "decompression bomb"),
        (b"a\nPK\x03\x04\x00", "line 2: binary data"),
        (b"\n\nOnce upon a time\n", "line 3: not a kind of file that is known; Laggard reads these"),
        (b'{"latency_ms":5}\n{"latency_ms":1', "line 2: cut off"),
        (b"start,end,ttft_ms\n250,1750,80\n", "is ambiguous"),
        (b"id,latency_s\na,\n", "`latency_s` is empty"),
        (b'// run 1\n{\n"itls": [\n0.1,\n0.2\n]\n}', "not a kind of file"),
        (b"# TYPE up gauge\nup 1\n", "--scrape"),
        (b"latency_ms,ttft_ms\n-5,1\n-7,1\n", "skipped"),
        (b'{"completed": 5, "request_throughput": 1}', "--save-detailed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_refused_by_name(cli, here, content, cause):
    (here / "bad").write_bytes(content)
    done = cli("report", "bad", "--json")
    [line] = done.err.splitlines()
    assert (done.code, done.out) == (2, "")
    assert line.startswith("laggard: bad")
    assert cause in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("log.csv --column e2e", "[FILE:]FIELD=COLUMN"),
        ("log.csv --column other.csv:e2e=3", "not a source"),
        ("log.csv --column e2e=3 --column e2e=4", "twice"),
        ("log.csv --time-zone Mars/Olympus", "not a time zone"),
        ("log.csv --run medium", "'fast', 'slow'"),
        ("undated.csv --run 0", "no runs"),
        ("undated.csv --since 1h", "no dates"),
        ("--run 0", "are for files"),
        ("- --watch", "only once"),
        (".", "name its files"),
        (f"{RECORDING}/meta.json", "give its folder"),
    ],
)
def test_flags_that_cannot_apply_are_refused(cli, flags, cause):
    done = cli("report", *flags.split())
    assert done.code == 2
    assert cause in done.err


def test_a_summary_beside_requests_is_only_a_note(cli, here):
    (here / "summary.json").write_text(json.dumps(SUMMARY))
    report = cli("report", "summary.json", "undated.csv", "--json").json()
    assert report["requests"] == 3
    assert "only a summary" in report["files"][0]["notes"][-1]


def test_rows_out_of_bounds_are_skipped_counted_and_shown(cli, monkeypatch):
    rows = [Request("good", 5, 9), Request("back", 9, 5), Trace("back", 5), Request("x", 5, 9, output_tokens=-1)]
    monkeypatch.setattr(inputs, "READERS", [Reader("made up", lambda _: True, lambda _: iter(rows))])
    report = cli("report", "log.csv", "--json").json()
    assert (report["requests"], report["skipped"], report["files"][0]["rows"]) == (1, 2, 1)
    assert [each["first"] for each in report["files"][0]["skipped"]["reasons"]] == ["row 2", "row 3"]
    assert "2 rows skipped" in cli("report", "log.csv").out
    explained = cli("explain", "log.csv", "--json")
    assert explained.json()["id"] == "good"
    assert "it ends before it starts" in explained.err


def test_a_column_flag_for_one_file_outranks_one_for_all(cli, here):
    (here / "a.csv").write_text("x,y\n1,7\n")
    (here / "b.csv").write_text("x,y\n2,9\n")
    report = cli("report", "a.csv", here / "b.csv", "--json", "--column", "b.csv:e2e=y:s", "--column", "e2e=x:ms")
    assert [each["latency_ms"]["e2e"] for each in report.json()["slowest"]] == [9000, 1]


def test_runs_are_kept_apart(cli):
    report = cli("report", "log.csv", "--json").json()
    assert report["summary"].startswith("This pools 2 runs.")
    assert [(run["name"], run["latency_ms"]["e2e"]["p50"]) for run in report["runs"]] == [("fast", 100), ("slow", 900)]
    for choice in ("slow", "1"):
        picked = cli("report", "log.csv", "--json", "--run", choice).json()
        assert (picked["run"], picked["latency_ms"]) == ("slow", report["runs"][1]["latency_ms"])
    assert "1 slow" in cli("report", "log.csv").out
    assert len(cli("explain", "log.csv", "--all", "--json", "--run", "fast").out.splitlines()) == 10


def test_a_run_for_each_request_is_no_run_at_all(cli, here):
    (here / "many.csv").write_text("run,latency_ms\n" + "".join(f"u{n},5\n" for n in range(120)))
    report = cli("report", "many.csv", "--json").json()
    assert (report["requests"], report["runs"], len(report["notes"])) == (120, [], 1)


def test_a_gpu_log_is_cut_to_the_requests_and_to_each_run(cli, here):
    write_gpu_log(here / "gpu.csv", hours_ahead=-8)
    report = cli("report", "gpu.csv", "log.csv", "--time-zone", "-08:00", "--json").json()
    assert report["gpus"][0]["sm_clock_mhz"] == {"min": 900, "p50": 1200, "max": 1500}
    assert [run["gpus"][0]["sm_clock_mhz"]["p50"] for run in report["runs"]] == [1500, 900]


def test_a_gpu_log_that_does_not_line_up_is_summarised_whole(cli, here):
    write_gpu_log(here / "gpu.csv", hours_ahead=9)
    for requests, said in (("log.csv", "9 h 0 min after"), ("undated.csv", "could not be lined up")):
        report = cli("report", requests, "gpu.csv", "--time-zone", "gpu.csv=UTC", "--json").json()
        assert report["gpus"][0]["samples"] == 80
        assert said in report["files"][1]["notes"][-1]


def test_a_gpu_log_alone_shows_only_the_columns_that_it_has(cli, here):
    write_gpu_log(here / "gpu.csv")
    assert cli("report", "gpu.csv", "--json").json()["requests"] == 0
    out = cli("report", "gpu.csv").out
    assert "median MHz" in out
    assert "°C" not in out
    assert "--since" not in out


@pytest.mark.parametrize(
    ("name", "hours"), [("utc", 0), ("+09:00", 9), ("-0330", -3.5), ("Asia/Tokyo", 9), ("local", 2)]
)
def test_zones(name, hours, monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Berlin")
    assert datetime(2026, 7, 1, tzinfo=parse_zone(name)).utcoffset() == timedelta(hours=hours)


def test_a_request_in_two_exports_counts_once_and_a_reused_id_twice(cli, here):
    (here / "later.csv").write_text(f"request_id,start_time,latency_ms\nr19,{START_S + 19},900\nr0,{START_S + 99},5\n")
    report = cli("report", "log.csv", "later.csv", "--json").json()
    assert (report["requests"], report["skipped"]) == (21, 1)


def test_the_first_gpus_of_two_logs_are_two_gpus(cli, here):
    write_gpu_log(here / "one.csv")
    write_gpu_log(here / "two.csv", hours_ahead=1)
    assert [gpu["samples"] for gpu in cli("report", "one.csv", "two.csv", "--json").json()["gpus"]] == [80, 80]


def test_runs_of_one_name_in_two_files_stay_apart(cli, here):
    (here / "again.csv").write_text(f"run,start_time,latency_ms\nfast,{START_S + 99},5\n")
    runs = cli("report", "log.csv", "again.csv", "--json").json()["runs"]
    assert [(run["name"], run["requests"]) for run in runs] == [("fast", 10), ("slow", 10), ("file 2: fast", 1)]
