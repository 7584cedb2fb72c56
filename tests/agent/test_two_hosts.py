"""Two real agents with clocks 20 s apart, one collector, and an engine with a rank behind each."""

import subprocess
import sys
import threading
import time
from contextlib import ExitStack

from laggard.agent.clock import Clock
from laggard.agent.service import Agent
from laggard.diagnosis import story
from laggard.records.rows import Verdict
from laggard.runtime.config.settings import Settings
from laggard.sdk import Recorder

BEHIND_NS = 20 * 10**9
WORKER = """
import gc, sys, time
from laggard.sdk import Recorder

class SlowToCollect:
    def __init__(self): self.cycle = self
    def __del__(self): time.sleep(0.5)

rank = Recorder(process="worker1", socket=sys.argv[1]).rank(1)
print(flush=True)
for line in sys.stdin:
    with rank.step(int(line.split()[0])):
        time.sleep(0.005)
        if "collect" in line:
            SlowToCollect()
            gc.collect()
    print(flush=True)
"""


class UncorrectedClock(Clock):
    """As that of an older agent."""

    def heard(self, asked_ns, _collector_ns):
        super().heard(asked_ns, None)


def start_agent(cleanup, monkeypatch, folder, url, behind_ns):
    monkeypatch.setattr("socket.gethostname", lambda: folder.name)
    folder.mkdir()
    settings = Settings(data=str(folder), collector=url, replica="spread", gpu_hz=0)
    stop, agent = threading.Event(), Agent(settings, UncorrectedClock(epoch_ns=lambda: time.time_ns() - behind_ns))
    (thread := threading.Thread(target=agent.run, args=(stop,))).start()
    cleanup.callback(thread.join)
    cleanup.callback(stop.set)
    return settings.socket_path


def test_a_collection_on_the_other_host_is_blamed_live_and_in_an_export(up, cli, tmp_path, monkeypatch):
    with ExitStack() as cleanup:
        head = start_agent(cleanup, monkeypatch, tmp_path / "head", up.url, 0)
        second = start_agent(cleanup, monkeypatch, tmp_path / "second", up.url, BEHIND_NS)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        worker = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", WORKER, second], **pipes))
        worker.stdout.readline()
        cleanup.callback((recorder := Recorder(socket=head)).close)
        rank = recorder.rank(0)
        up.wait_until(lambda: {row["host"] for row in up.rows("processes")} == {"head", "second"})
        for name in ("before", "hit", "after"):
            with recorder.request(name, prompt_tokens=1) as request:
                for token in range(20):
                    with recorder.step({name: 1}) as step, rank.step(step.number):
                        order = "collect" if (name, token) == ("hit", 10) else ""
                        print(step.number, order, file=worker.stdin, flush=True)
                        worker.stdout.readline()
                    request.chunk()
        up.wait_until(lambda: len(up.rows("verdicts")) == 3)

    began_ns = {(row["step"], row["rank"]): row["start_ns"] for row in up.rows("ranks")}
    assert round((began_ns[1, 0] - began_ns[1, 1]) / BEHIND_NS) == 1
    assert cli("export", tmp_path / "export", "--collector", up.url).code == 0
    exported = cli("explain", tmp_path / "export", "--id", "hit", "--json").json()
    [live] = (story.explain(Verdict(**row)) for row in up.rows("verdicts") if row["id"] == "hit")
    for verdict in (live, exported):
        charge = next(charge for charge in verdict["causes"] if charge["cause"] == "gc_pause")
        assert charge["culprits"][0]["process"] == "worker1"
        assert charge["ms"] > 450
