"""Several engines on one host, as real processes."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from lab.process import Laggard, clean_environment, eventually, free_port
from laggard.records.rows import Verdict
from laggard.records.verdicts import charges_of
from laggard.runtime.config.settings import Settings
from tests.support.toy_engines import ToyEngine
from tests.support.upstream import Upstream, response

HOST = socket.gethostname()
SECOND = f"{HOST}/2"
# Its processes are named as vLLM's are with two API servers and two data-parallel engines.
PLUGIN = """
import os, subprocess, sys, time
from laggard.engines.vllm import register
from laggard.engines.vllm.plugin import plugin
register()
if sys.argv[2:]:
    recorder = plugin.recorder(sys.argv[2])
    while not os.path.exists(sys.argv[0] + ".loaded"):
        time.sleep(0.05)
    recorder.request(sys.argv[1], tenant=sys.argv[1]).end()
else:
    for name in ("worker0", "worker1", "engine", "engine", "api", "api"):
        subprocess.Popen([sys.executable, sys.argv[0], sys.argv[1], name])
sys.stdin.read()
"""


def replicas_by_tenant(up, requests):
    rows = up.wait_until(lambda: len(rows := up.rows("requests")) >= requests and rows)
    return {row["tenant"]: {each["replica"] for each in rows if each["tenant"] == row["tenant"]} for row in rows}


def replicas_of(up, process):
    return [row["replica"] for row in up.rows("processes") if row["process"] == process]


def test_the_hung_one_of_two_engines_alerts_and_verdicts_do_not_cross(tmp_path):
    with Upstream() as receiver, Laggard(tmp_path, "up", "--webhook", receiver.url) as up:
        receiver.replies(response(b"{}"))
        up.wait_for_log("laggard: up.")
        with ToyEngine(up, "red", "--workers", 2) as red, ToyEngine(up, "blue", "--workers", 2) as blue:
            # A worker's engine is certain only once its siblings have connected, as they do while a model loads.
            up.wait_until(lambda: len({row["pid"] for row in up.rows("processes")}) == 6)
            for line in ("serve 6", "serve 8 0.02"):
                red.tell(line)
                blue.tell(line)
                red.wait()
                blue.wait()
            red.do("hang")
            eventually(lambda: blue.do("serve") or receiver.requests)
            names = replicas_by_tenant(up, 28)
            verdicts, ranks = up.rows("verdicts"), up.rows("ranks")
    assert sorted(map(tuple, names.values())) == [(HOST,), (SECOND,)]
    [alert] = json.loads(receiver.requests[0].body)["alerts"]
    assert alert["labels"]["alertname"] == "EngineHung"
    assert {alert["labels"]["replica"]} == names["red"]
    blamed = {
        (verdict["tenant"], culprit["tenant"])
        for verdict in verdicts
        for cause in charges_of(Verdict(**verdict))
        for culprit in cause.get("culprits", [])
        if "tenant" in culprit
    }
    assert blamed == {("red", "red"), ("blue", "blue")}
    assert sum({row["replica"]} == names["red"] for row in ranks) == 14 * 4 * 2


def test_the_processes_of_a_plugin_are_one_engine(up, tmp_path):
    (script := tmp_path / "plugin.py").write_text(PLUGIN)
    env = clean_environment(LAGGARD_SOCKET=str(Settings(data=str(up.data)).socket_path))
    with ExitStack() as engines:
        for tenant in ("red", "blue"):
            engines.enter_context(subprocess.Popen([sys.executable, script, tenant], stdin=subprocess.PIPE, env=env))
        up.wait_until(lambda: len({row["pid"] for row in up.rows("processes")}) == 12)
        (tmp_path / "plugin.py.loaded").touch()  # An engine serves only once its processes have loaded the model.
        names = replicas_by_tenant(up, 12)
    assert sorted(map(tuple, names.values())) == [(HOST,), (SECOND,)]


def test_names_last_through_restarts_of_the_engine_and_of_the_agent(up):
    with ToyEngine(up, "red", "--workers", 1) as crashed:
        assert crashed.replica() == HOST
        crashed.process.kill()
    with ToyEngine(up, "red", "--workers", 1) as first:
        assert first.replica() == HOST
        with ToyEngine(up, "blue") as second:
            assert second.replica() == SECOND
            first.process.kill()
            (agent := up.part("agent")).kill()
            agent.wait(60)  # What is sent to it while it dies would be dropped.
            assert second.replica() == SECOND
            with ToyEngine(up, "green") as third:
                assert third.replica() == HOST


def test_runs_on_one_data_folder_and_on_their_own_get_a_name_each(up, tmp_path):
    own_agent = ["--data", tmp_path / "own"]
    env = {"LAGGARD_COLLECTOR": f"http://localhost:{up.port}"}
    with ExitStack() as engines:
        names = [
            engines.enter_context(ToyEngine(up, "red", run=flags, env=env)).replica()
            for flags in ([], [], own_agent, ["--replica", "shared"], ["--replica", "shared"])
        ]
        assert names == [HOST, SECOND, f"{HOST}/3", "shared", "shared"]
        assert {row["agent"] for row in up.rows("agents")} == {HOST, SECOND}


def test_a_name_stays_taken_while_its_agent_is_away(up, tmp_path):
    with ToyEngine(up, "red") as first:
        assert first.replica() == HOST
        agent = up.part("agent")
        up.process.send_signal(signal.SIGSTOP)  # Or it would start the agent again.
        try:
            agent.kill()
            with ToyEngine(up, "blue", run=["--data", tmp_path / "own"], env={"LAGGARD_COLLECTOR": up.url}) as second:
                assert second.replica() == SECOND
        finally:
            up.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("scraped", [1, 2])
def test_scrapes_and_the_proxy_take_the_name_of_the_engine_on_that_port(tmp_path, scraped):
    ports = free_port(), free_port()
    flags = [flag for port in ports[-scraped:] for flag in ("--scrape", f"http://127.0.0.1:{port}/metrics")]
    with Laggard(
        tmp_path, "up", *flags, "--upstream", f"http://127.0.0.1:{ports[1]}", env={"LAGGARD_SCRAPE_HZ": "10"}
    ) as up:
        up.wait_for_log("laggard: up.")
        with ToyEngine(up, "red", "--port", ports[0]):
            up.wait_until(lambda: HOST in replicas_of(up, "engine"))
            with ToyEngine(up, "blue", "--port", ports[1]):
                expected = set([(ports[0], HOST), (ports[1], SECOND)][-scraped:])
                up.wait_until(lambda: expected <= {(row["waiting"], row["replica"]) for row in up.rows("gauges")})
                up.wait_until(lambda: replicas_of(up, "proxy")[-1] == SECOND)
