"""What the agent says of real processes that end, and of its own end."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from lab.process import LAGGARD, Laggard, clean_environment, eventually
from laggard.agent.endings import EVIDENCE_WAIT_NS, Endings
from laggard.agent.source import Origin, Source
from laggard.agent.spool import Spool
from laggard.records import wire
from laggard.records.rows import Process
from laggard.runtime import codec
from tests.support.fake_agent import FakeAgent
from tests.support.spools import oldest_alone
from tests.support.toy_engines import ToyEngine
from tests.support.upstream import Upstream, response


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with Laggard(tmp_path_factory.mktemp("up")) as laggard:
        laggard.wait_for_log("laggard: up.")
        yield laggard


def endings(up, engine):
    return [row["ended"] for row in up.rows("processes") if row["pid"] == engine.pid]


@pytest.mark.parametrize("run", [None, []], ids=["beside the agent", "under run"])
def test_the_last_row_of_a_process_says_how_it_ended(up, run):
    ways = {
        "end of input": (lambda engine: engine.process.stdin.close(), "stopped"),
        "SIGTERM": (lambda engine: engine.process.terminate(), "stopped"),
        "handled SIGTERM": (lambda engine: engine.do("handle_sigterm") or engine.process.terminate(), "stopped"),
        "Ctrl-C": (lambda engine: engine.process.send_signal(signal.SIGINT), "stopped"),
        "SIGKILL": (lambda engine: os.kill(engine.pid, signal.SIGKILL), "crashed"),
        "abort": (lambda engine: os.kill(engine.pid, signal.SIGABRT), "crashed"),
        "exception": (lambda engine: engine.tell("fail"), "crashed"),
    }
    with ExitStack() as cleanup:
        engines = {way: cleanup.enter_context(ToyEngine(up, "red", run=run)) for way in ways}
        for engine in engines.values():
            engine.do("serve")
        up.wait_until(lambda: all(endings(up, engine) for engine in engines.values()))
        for way, (end, _) in ways.items():
            end(engines[way])  # Nothing collects them yet, so even an old kernel tells their status.
        up.wait_until(lambda: all(endings(up, engine)[-1] for engine in engines.values()))
    found = {way: list(filter(None, endings(up, engine))) for way, engine in engines.items()}
    assert found == {way: [ended] for way, (_, ended) in ways.items()}


def test_a_process_that_closes_its_recorder_and_lives_on_has_not_ended(up):
    with ToyEngine(up, "red") as engine:
        engine.do("close")
        up.wait_until(lambda: endings(up, engine))
        heartbeats = len(up.rows("agents"))
        up.wait_until(lambda: len(up.rows("agents")) > heartbeats + 2)
        assert set(endings(up, engine)) == {""}


@pytest.mark.parametrize(
    ("script", "goodbye"),
    [
        ("pass", "stopped"),
        ("raise KeyboardInterrupt", "stopped"),
        ("raise ValueError", "crashed"),
        ("try: raise ValueError\nfinally: recorder.close()", "crashed"),
    ],
)
def test_a_recorder_says_goodbye(script, goodbye):
    agent = FakeAgent().listen()
    script = f"from laggard.sdk import Recorder\nrecorder = Recorder()\n{script}"
    subprocess.run([sys.executable, "-c", script], env=clean_environment(LAGGARD_SOCKET=str(agent.path)))
    said = eventually(lambda: agent.of(wire.Hello)[-1].facts.get("goodbye"))
    agent.close()
    assert said == goodbye


@pytest.mark.parametrize(
    ("goodbye", "run_exit", "ended"),
    [
        ("", None, "gone"),
        ("stopped", None, "stopped"),
        ("crashed", (0, False), "crashed"),
        ("stopped", (1, False), "crashed"),
        ("", (-signal.SIGTERM, False), "stopped"),
        ("", (1, True), "stopped"),
        ("", (128 + signal.SIGKILL, True), "crashed"),
        ("", (0, False), "gone"),
    ],
)
def test_without_the_kernels_word_it_goes_by_the_goodbye_and_by_run(goodbye, run_exit, ended):
    hidden, watch = Source(Process(0, "engine"), origin=Origin(run="run"), goodbye=goodbye), Endings()
    watch.connected(hidden)
    watch.closed(hidden, 0)
    assert watch.take_ended(0) == {}
    if run_exit:
        watch.run_exited(wire.Exited("run", 7, *run_exit))
    assert watch.take_ended(EVIDENCE_WAIT_NS) == {hidden: ended}
    assert watch.take_ended(2 * EVIDENCE_WAIT_NS) == {}


def test_a_hidden_process_that_connects_again_has_not_ended():
    before, after = (Source(Process(0, "engine"), origin=Origin(["own"])) for _ in range(2))
    watch = Endings()
    watch.closed(before, 0)
    watch.connected(after)
    assert watch.take_ended(0, last=True) == {}


def test_the_agents_goodbye_is_in_its_last_batch(tmp_path):
    with Upstream() as collector:
        collector.replies(response(b"{}", 503))
        command = [*LAGGARD, "agent", "--data", tmp_path, "--collector", collector.url, "--gpu-hz", "0"]
        with subprocess.Popen(command, env=clean_environment()) as agent:
            eventually(lambda: collector.requests)
            agent.terminate()
    spool, goodbyes = Spool(tmp_path / "spool", 10**8), []
    while oldest := oldest_alone(spool):
        goodbyes.append([status.stopping for status in codec.unpack(oldest[1]).records.agents])
        spool.shipped(oldest[0])
    assert goodbyes[-1] == [True]
    assert not any(map(any, goodbyes[:-1]))
