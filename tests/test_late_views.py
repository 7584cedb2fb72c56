"""A proxy's and an engine's views of a call make one request, however late one comes and whatever the clocks say.

Every part is a real process. The cases share a collector and run side by side, each under a tenant of its own.
"""

import http.client
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from lab.process import LAGGARD, Laggard, clean_environment, eventually, free_port
from laggard.runtime.config.settings import Settings
from tests.support.upstream import Upstream, response

pytestmark = pytest.mark.timeout(300)

BRIEF_S, LONG_S = 2, 12  # The long wait outlasts any wait of the collector for a call's other views.
SKEW_S = 360
SKEWED = (
    *(sys.executable, "-c"),
    "import runpy, time; now_ns = time.time_ns;"
    f"time.time_ns = lambda: now_ns() - {SKEW_S} * 10**9; time.time = lambda: time.time_ns() / 1e9;"
    "runpy.run_module('laggard', run_name='__main__')",
)
CALLS = {"gateway": 15, "reader": 1, "spooled": 20, "skewed": 20, "uncorrected": 20}


def post(url, path, body, headers=None, read_after_s=0):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)  # Or the kernel reads for the client.
        connection.sock.connect((connection.host, connection.port))
        connection.request("POST", path, body, headers or {})
        answer = connection.getresponse()
        time.sleep(read_after_s)
        return answer.status, answer.read()


def chat(proxy, tenant, read_after_s=0, **more):
    body = json.dumps({"model": "m", "user": tenant, **more})
    return post(proxy, "/v1/chat/completions", body, read_after_s=read_after_s)[0]


def at_once(action, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(action, arguments))


def socket_in(data):
    return str(Settings(data=str(data)).socket_path)


def listens(family, address):
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0


class Site(ExitStack):
    """Proxies report to the agent of `up`. An engine may have an agent of its own, as on another host."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.up, self.agents = folder, self.enter_context(Laggard(folder / "up")), []

    def start(self, *command, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=clean_environment(**env), cwd=Path(__file__).parents[1], **pipes)
        self.callback(self.enter_context(process).kill)
        return process

    def agent(self, name, collector, program):
        """Returns its data folder."""
        data = self.folder / name
        self.agents.append(self.start(*program, "agent", "--data", data, "--collector", collector, "--replica", name))
        eventually(lambda: listens(socket.AF_UNIX, socket_in(data)))
        return data

    def engine(self, name, data):
        command = sys.executable, "-m", "tests.support.recorded_server", name
        return self.start(*command, LAGGARD_SOCKET=socket_in(data), LAGGARD_REPLICA=name).stdout.readline().strip()

    def proxy(self, upstream):
        port = free_port()
        self.start(*LAGGARD, "proxy", "--data", self.up.data, "--upstream", upstream, "--proxy-port", str(port))
        eventually(lambda: listens(socket.AF_INET, ("127.0.0.1", port)))
        return f"http://127.0.0.1:{port}"

    def server(self, handler):
        server = self.enter_context(Upstream())
        server.handler = handler
        return server.url

    def way_to_the_collector(self, is_open):
        """It passes batches on while it is open, and no headers back, so an agent cannot set its clock by them."""

        def relay(asked):
            path, body = asked.head.split()[1].decode(), asked.read()
            headers = dict(line.split(": ", 1) for line in asked.head.decode().splitlines()[1:-1])
            status, answer = post(self.up.url, path, body, headers) if is_open() else (503, b"{}")
            asked.send(response(answer, status))

        return self.server(relay)

    def rows(self, table, tenant):
        return [row for row in self.up.rows(table) if row["tenant"] == tenant]

    def is_settled(self, tenant):
        requests, verdicts = self.rows("requests", tenant), self.rows("verdicts", tenant)
        return (
            [row["sources"] for row in requests] == [["recorder", "proxy"]] * CALLS[tenant]
            and [(row["id"], row["end_ns"]) for row in verdicts] == [(row["id"], row["end_ns"]) for row in requests]
            and all(row["from_steps"] for row in verdicts)
        )


def gateway(site):
    engine = site.engine("gateway", site.up.data)

    def hold(asked):
        _, answer = post(engine, "/v1/chat/completions", asked.read())
        told = json.loads(asked.body)
        time.sleep(told["hold_s"])
        asked.send(response(answer if told["status"] == 200 else {"error": "bad gateway"}, told["status"]))

    proxy = site.proxy(site.server(hold))
    calls = [(BRIEF_S, 200), (LONG_S, 200), (LONG_S, 502)] * 5
    at_once(lambda call: chat(proxy, "gateway", hold_s=call[0], status=call[1]), calls)


def reader(site):
    chat(site.proxy(site.engine("reader", site.up.data)), "reader", LONG_S, answer_bytes=5_000_000)


def on_two_hosts(site, tenant, collector, program=LAGGARD):
    proxy = site.proxy(site.engine(tenant, site.agent(tenant, collector, program)))
    at_once(lambda _: chat(proxy, tenant), range(CALLS[tenant]))


def spooled(site):
    reachable = threading.Event()
    on_two_hosts(site, "spooled", site.way_to_the_collector(reachable.is_set))
    site.up.wait_until(lambda: len(site.rows("verdicts", "spooled")) == CALLS["spooled"])
    reachable.set()


def skewed(site):
    on_two_hosts(site, "skewed", site.up.url, SKEWED)


def uncorrected(site):
    on_two_hosts(site, "uncorrected", site.way_to_the_collector(lambda: True), SKEWED)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("late")) as site:
        site.up.wait_for_log("laggard: up.")
        at_once(lambda case: case(site), [gateway, reader, spooled, skewed, uncorrected])
        with suppress(TimeoutError):  # The tests then say what is missing.
            eventually(lambda: time.sleep(0.5) or all(map(site.is_settled, CALLS)))
        at_once(lambda agent: agent.terminate() or agent.wait(), site.agents)  # `check` waits for those that run.
        yield site


@pytest.fixture
def ask(site, cli):
    return lambda command, tenant, *flags: cli(command, site.up.url, "--only", f"tenant={tenant}", *flags, "--json")


def verdicts_of(ask, tenant):
    return [json.loads(line) for line in ask("explain", tenant, "--all").out.splitlines()]


def test_what_a_gateway_holds_or_fails_counts_in_full_and_is_blamed_on_nobody(site, ask, cli):
    report = ask("report", "gateway").json()
    assert (report["requests"], report["failed"]) == (10, 5)
    assert report["latency_ms"]["e2e"]["p99"] >= LONG_S * 1000
    assert cli("check", site.up.url, "--slo", "e2e p99 < 10s where tenant=gateway").code == 1
    verdicts = verdicts_of(ask, "gateway")
    assert len(verdicts) == 15
    for verdict in verdicts:
        ms = {charge["cause"]: charge["ms"] for charge in verdict["causes"]}
        assert "slow_client" not in ms
        assert ms["unexplained"] > BRIEF_S * 1000 / 2


def test_a_client_that_reads_late_counts_in_full_and_is_named(ask):
    report = ask("report", "reader").json()
    assert (report["requests"], report["latency_ms"]["e2e"]["p99"] >= LONG_S * 1000) == (1, True)
    [verdict] = verdicts_of(ask, "reader")
    assert (verdict["causes"][0]["cause"], verdict["causes"][0]["basis"]) == ("slow_client", "measured")


@pytest.mark.parametrize("tenant", ["spooled", "skewed", "uncorrected"])
def test_an_engine_on_another_host_gives_the_proxys_calls_their_phases_and_causes(ask, tenant):
    report = ask("report", tenant).json()
    counts = {name: report["latency_ms"].get(name, {}).get("count") for name in ("e2e", "queue", "prefill", "decode")}
    assert (report["requests"], counts) == (20, dict.fromkeys(counts, 20))
    # They came together to an engine with one slot.
    charges = [charge for verdict in verdicts_of(ask, tenant) for charge in verdict["causes"]]
    assert "measured" in {charge["basis"] for charge in charges if charge["cause"] == "queueing"}
