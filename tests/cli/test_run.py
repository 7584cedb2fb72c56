"""`laggard run`, with small scripts as engines."""

import os
import pty
import signal
import socket
import subprocess
import sys
import venv

import psutil
import pytest

from lab.process import LAGGARD, Laggard, eventually

RECORD_ONE = """
from importlib.metadata import entry_points
from importlib.util import find_spec
from laggard.sdk import Recorder
Recorder().request("r").end()
print("plugins", [each.name for each in entry_points(group="vllm.general_plugins")], "numpy", find_spec("numpy"))
raise SystemExit(7)
"""
COUNT_SIGNALS = """
import signal, time
seen = []
for number in (signal.SIGINT, signal.SIGHUP):
    signal.signal(number, lambda number, _: seen.append(number))
print("serving", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
raise SystemExit(10 * len(seen) + seen[0])
"""


def run(folder, script, *flags, python=sys.executable):
    return Laggard(folder, "run", *flags, engine=[str(python), "-c", script])


def test_an_engine_in_another_environment_gets_the_recorder_and_nothing_else(tmp_path):
    venv.create(tmp_path / "engine")
    installed = sorted((tmp_path / "engine").rglob("*"))
    with run(tmp_path, RECORD_ONE, python=tmp_path / "engine/bin/python") as laggard:
        assert laggard.process.wait(90) == 7
    assert "plugins ['laggard'] numpy None" in laggard.log
    assert sorted((tmp_path / "engine").rglob("*")) == installed
    with Laggard(tmp_path) as again:
        again.wait_for_log("laggard: up.")
        assert [row["id"] for row in again.rows("requests")] == ["r"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 12), (signal.SIGHUP, 11), (signal.SIGTERM, 143)])
def test_signals_and_the_exit_status_pass_through(tmp_path, number, status):
    with run(tmp_path, COUNT_SIGNALS) as laggard:
        laggard.wait_for_log("serving")
        children = psutil.Process(laggard.process.pid).children()
        laggard.process.send_signal(number)
        assert laggard.process.wait(60) == status
        assert not any(child.is_running() for child in children)


def test_ctrl_c_reaches_the_engine_once(tmp_path):
    (tmp_path / "bad.toml").write_text("prot = 1")
    pid, terminal = pty.fork()
    if pid == 0:
        os.execv(
            sys.executable,
            [*LAGGARD, "run", "--config", tmp_path / "bad.toml", "--", sys.executable, "-c", COUNT_SIGNALS],
        )
    said = b""
    while b"serving" not in said:
        said += os.read(terminal, 1000)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 12
    os.close(terminal)
    assert b"warning: the engine runs without Laggard" in said


def test_the_engine_starts_although_no_part_can(tmp_path):
    (tmp_path / "data").write_text("a file, not a folder")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [*LAGGARD, "run", "--data", tmp_path / "data", "--dashboard-port", port, "--", "echo", "served"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "served\n")
    assert sorted(line.split()[3] for line in done.stderr.splitlines()) == ["agent", "collector", "dashboard"]


def test_killing_laggard_leaves_the_engine_and_no_part(tmp_path):
    with run(tmp_path, COUNT_SIGNALS) as laggard:
        laggard.wait_for_log("serving")
        laggard.wait_until(laggard.client.is_up)
        parts = [laggard.part("agent"), laggard.part("collector")]
        [engine] = set(psutil.Process(laggard.process.pid).children()) - set(parts)
        laggard.process.kill()
        try:
            eventually(lambda: all(not part.is_running() or part.status() == "zombie" for part in parts))
            assert engine.status() != "zombie"
        finally:
            engine.kill()


def test_a_missing_engine_exits_as_a_shell_would(cli):
    done = cli("run", "--", "no-such-engine")
    assert done.code == 127
    assert "no such command" in done.err


def test_a_second_run_borrows_the_first_ones_agent_and_takes_over_when_it_goes(tmp_path):
    with Laggard(tmp_path) as first:
        first.wait_for_log("laggard: up.")
        second = run(tmp_path / "second", COUNT_SIGNALS, "--data", str(first.data), "--port", str(first.port))
        second.wait_for_log("through the agent that already runs")
    with second:
        second.wait_for_log("takes over")
        second.wait_until(first.client.is_up)
        assert "warning" not in second.log


def test_of_two_runs_that_start_together_one_gets_all_the_parts(tmp_path):
    first = run(tmp_path / "first", COUNT_SIGNALS)
    with first, run(tmp_path / "second", COUNT_SIGNALS, "--data", str(first.data), "--port", str(first.port)) as second:
        for each in (first, second):
            each.wait_for_log("serving")
        first.wait_until(first.client.is_up)
        parts = [[name for name in ("agent", "collector") if each.part(name)] for each in (first, second)]
        assert sorted(parts) == [[], ["agent", "collector"]]
