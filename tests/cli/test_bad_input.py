"""Each gets one line with the cause and the fix, exit 2, and no traceback."""

import os
import subprocess

import pytest

from lab.process import LAGGARD, Laggard, free_port
from laggard.cli.report import render_report
from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report
from tests.support.rows import request


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    with Laggard(tmp_path_factory.mktemp("other")) as laggard:
        laggard.wait_for_log("laggard: up.")
        yield laggard


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("report nowhere", "no such file"),
        ("report .", "no meta.json"),
        ("report --port {free}", "no collector answers"),
        ("report {url}/elsewhere", "check the URL"),
        ("report {url} --since yesterday", "not a length of time"),
        ("report {url} --start yesterday", "write it like 03:57"),
        ("report {url} .", "cannot be joined"),
        ("import nowhere --collector {url}", "no such file"),
        ("export out --port {free}", "no collector answers"),
        ("recording off", "no agent answers"),
        ("up --no-dashboard --port {taken}", "is taken"),
        ("up --port {free} --dashboard-port {taken}", "another --dashboard-port"),
        ("up --no-dashboard --port {free} --data {data}", "is locked"),
        ("agent --data {data}", "is locked"),
        ("collector --port {free} --clickhouse http://127.0.0.1:{closed}", "ClickHouse at 127.0.0.1"),
        ("up --config nowhere.toml", "cannot be read"),
        ("up --colour", "unrecognized arguments"),
        ("run", "no engine to run"),
    ],
)
def test_bad_input(other, tmp_path, command, cause):
    values = {"free": free_port(), "closed": free_port(), "taken": other.port, "url": other.url, "data": other.data}
    done = subprocess.run([*LAGGARD, *command.format(**values).split()], cwd=tmp_path, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in line
    assert "; " in line
    assert not (tmp_path / "out").exists()


def test_a_label_cannot_drive_the_terminal():
    row, _ = request("a\x1b[2Jb", tenant="x\ny")
    text = render_report(build_report(summarize(Records([row]), TimeRange())), everything=True)
    assert "a\\x1b[2Jb" in text
    assert "x\\ny" in text
    assert "\x1b" not in text


def test_a_file_without_dates_is_stored_once_whenever_it_was_saved(other, cli, tmp_path):
    (log := tmp_path / "log.csv").write_text("latency_ms,ttft_ms\n100,10\n200,20\n")
    assert "Stored 2 requests" in cli("import", log, "--collector", other.url).out
    os.utime(log, (1.7e9, 1.7e9))
    assert cli("import", log, "--collector", other.url, "--json").json()["stored"] == {}
    assert cli("report", other.url, "--html", tmp_path / "a.html").code == 0
    assert "2 completed" in (tmp_path / "a.html").read_text()
