"""A real collector, and an agent on a host whose clock is wrong."""

import threading
import time
from contextlib import ExitStack, contextmanager

import psutil

from lab.process import Laggard, eventually, free_port
from laggard.agent.clock import Clock
from laggard.agent.service import Agent
from laggard.records.rows import TABLES
from laggard.records.times import MINUTE, SECOND
from laggard.runtime.config.settings import Settings
from laggard.sdk import Recorder
from tests.agent.test_live import serve


@contextmanager
def skewed_agent(monkeypatch, folder, url, ahead_ns):
    """Yields a recorder. The kernel tells a process's start by the host's clock."""
    create_time = psutil.Process.create_time
    folder.mkdir(exist_ok=True)
    settings = Settings(data=str(folder), collector=url, replica="skewed", gpu_hz=0, trace_sample=1)
    with ExitStack() as cleanup:
        patch = cleanup.enter_context(monkeypatch.context())
        patch.setattr("psutil.Process.create_time", lambda process: create_time(process) + ahead_ns / SECOND)
        patch.setattr("laggard.agent.service.STOP_WAIT_S", 0)
        stop, agent = threading.Event(), Agent(settings, Clock(epoch_ns=lambda: time.time_ns() + ahead_ns))
        (thread := threading.Thread(target=agent.run, args=(stop,))).start()
        cleanup.callback(agent._shipper.stop, 60)
        cleanup.callback(thread.join)
        cleanup.callback(stop.set)
        cleanup.callback((recorder := Recorder(socket=settings.socket_path)).close)
        yield recorder


def test_rows_land_at_the_true_time_also_those_from_before_the_collector_was_up(tmp_path, monkeypatch, cli):
    began_ns, folder, ahead_ns = time.time_ns(), tmp_path / "agent", 60 * MINUTE
    free = free_port()
    with skewed_agent(monkeypatch, folder, f"http://127.0.0.1:{free}", ahead_ns) as recorder:
        serve(recorder, recorder.rank(0), "earlier agent")
    with skewed_agent(monkeypatch, folder, f"http://127.0.0.1:{free}", ahead_ns) as recorder:
        rank, spooled = recorder.rank(0), len(list(folder.glob("spool/0*")))
        serve(recorder, rank, "spooled")
        across = recorder.request("across")
        eventually(lambda: len(list(folder.glob("spool/0*"))) > spooled + 2)
        monkeypatch.setattr("lab.process.free_port", iter([free, free_port(), free_port(), free_port()]).__next__)
        with Laggard(tmp_path / "up") as up:
            up.wait_for_log("laggard: up.")
            up.wait_until(lambda: len(up.rows("requests")) == 2)
            across.end()
            serve(recorder, rank, "live")
            up.wait_until(lambda: len(up.rows("requests")) == 4 and "live" in str(up.rows("traces")))
            stored = {table: up.rows(table) for table in TABLES}
            doctor = cli("doctor", "--data", up.data, "--port", up.port).out
    assert all(stored[table] for table in ("running", "steps", "ranks", "host", "processes", "agents"))
    times_ns = [row[TABLES[table].time] for table, rows in stored.items() for row in rows]
    times_ns += [row["start_ns"] for row in stored["requests"]] + [row["sent_until_ns"] for row in stored["agents"]]
    times_ns += [t_ns for row in stored["traces"] for t_ns in row["chunk_ns"]]
    assert {round((t_ns - began_ns) / ahead_ns) for t_ns in times_ns} == {0}
    started_ns = psutil.Process().create_time() * SECOND
    assert {round((row["started_ns"] - started_ns) / MINUTE) for row in stored["processes"]} == {0}
    [line] = (line for line in doctor.splitlines() if line.startswith("NO clock"))
    assert "agent skewed on" in line
    assert "is 60 min ahead of the collector's" in line


def test_a_breach_on_a_host_that_is_70_s_behind_raises_its_alert(tmp_path, monkeypatch):
    with Laggard(tmp_path / "up", "up", "--slo", "e2e p99 < 1ms for 3s") as up:
        up.wait_for_log("laggard: up.")
        with skewed_agent(monkeypatch, tmp_path / "agent", up.url, -70 * SECOND) as recorder:
            rank = recorder.rank(0)

            def is_firing():
                for _ in range(3):
                    serve(recorder, rank, f"r{time.monotonic_ns()}")
                return "ObjectiveBreached" in str(up.client.get("alerts")["firing"])

            up.wait_until(is_firing, 50)
