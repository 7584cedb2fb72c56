"""Answers on a real collector whose sources are behind, or have lost requests."""

import threading
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from lab.process import Laggard, free_port
from laggard.records.rows import AgentStatus, Drop, Process, Records
from laggard.runtime import codec
from tests.support.rows import request

SECOND = 10**9
SLO = "e2e p99 < 500ms"


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Laggard(tmp_path_factory.mktemp("incomplete")) as laggard:
        laggard.wait_for_log("laggard: up.")
        yield laggard


class Host:
    """An agent with one engine, both named after the test. It says goodbye when the test ends."""

    def __init__(self, collector, name):
        self.collector, self.name, self.now_ns = collector, name, time.time_ns()
        self.slo = f"{SLO} where replica={name}"

    def ago(self, seconds):
        return self.now_ns - round(seconds * SECOND)

    def iso(self, seconds):
        return datetime.fromtimestamp(self.ago(seconds) / 1e9, UTC).isoformat()

    def requests(self, count, from_s, queue_ms=5):
        starts = [self.ago(from_s - n / 100) for n in range(count)]
        return [request(f"{self.name}{start}", start, queue_ms, replica=self.name)[0] for start in starts]

    def send(self, t_ns, stopping=False, **tables):
        beat = AgentStatus(t_ns, self.name, host=self.name, stopping=stopping, spool=self.name, sent_until_ns=t_ns)
        records = Records(agents=[beat], processes=[Process(t_ns, "api", self.name, self.name)], **tables)
        self.collector.client.send(codec.pack(codec.Batch(self.name, t_ns, records)))

    def say_goodbye(self, **tables):
        self.send(time.time_ns(), stopping=True, **tables)


@pytest.fixture
def host(collector, request):
    host = Host(collector, request.node.name[5:25])
    yield host
    host.say_goodbye()


@pytest.fixture
def lagging(host):
    """Its calm requests are stored. What came after them is still in its spool."""
    host.send(host.ago(162), requests=host.requests(62, 170))
    return host


def test_the_gate_names_the_agent_that_is_behind_and_fails_once_it_has_caught_up(lagging, cli):
    url = lagging.collector.url
    early = cli("check", url, "--slo", lagging.slo, "--wait", "3s")
    assert early.code == 2
    assert early.out.startswith("## Laggard check: not decided")
    assert f"the agent {lagging.name} " in early.err
    found = cli("check", url, "--slo", lagging.slo, "--wait", "0", "--json").json()
    assert found["passed"] is False
    assert found["complete"] is False
    assert found["behind"][0]["name"] == lagging.name

    later = threading.Timer(1, lambda: lagging.say_goodbye(requests=lagging.requests(136, 100, queue_ms=900)))
    later.start()
    result = cli("check", url, "--slo", lagging.slo, "--json")
    later.join()
    assert result.code == 1
    assert result.json()["objectives"][0]["total"] == 198
    assert result.json()["complete"] is True


def test_the_gate_sees_the_first_load_of_an_agent_that_it_has_not_heard_yet(tmp_path, cli):
    nowhere = {"LAGGARD_COLLECTOR": f"http://127.0.0.1:{free_port()}"}  # So that its own agent is not heard.
    with Laggard(tmp_path, env=nowhere) as alone:
        alone.wait_for_log("laggard: up.")
        host = Host(alone, "new")
        first_batch = threading.Timer(1, lambda: host.say_goodbye(requests=host.requests(10, 2)))
        first_batch.start()
        result = cli("check", alone.url, "--slo", SLO, "--json")
        first_batch.join()
    assert result.json()["objectives"][0]["total"] == 10


def test_since_counts_back_from_the_collectors_time(host, cli, monkeypatch):
    host.say_goodbye(requests=host.requests(10, 2))
    ahead = SimpleNamespace(time_ns=lambda: time.time_ns() + 3600 * SECOND)
    monkeypatch.setattr("laggard.runtime.units.time", ahead)
    monkeypatch.setattr("laggard.runtime.client.time", ahead)
    found = cli("report", host.collector.url, "--since", "3m", "--only", f"replica={host.name}", "--json").json()
    assert found["requests"] == 10


def test_a_user_may_accept_what_is_stored(lagging, cli):
    result = cli("check", lagging.collector.url, "--slo", lagging.slo, "--wait", "0", "--allow-incomplete")
    assert result.code == 0
    assert result.out.splitlines()[0].endswith("on incomplete data")


def test_a_range_that_is_stored_whole_and_another_replica_are_not_held_up(lagging, collector, cli):
    assert cli("check", collector.url, "--slo", lagging.slo, "--end", lagging.iso(165)).code == 0
    other = Host(collector, "other")
    other.say_goodbye(requests=other.requests(50, 100))
    assert cli("check", collector.url, "--slo", other.slo).code == 0


def test_an_answer_on_one_replica_does_not_warn_of_another_that_is_behind(lagging, cli):
    def warns(command, replica):
        return "This is incomplete" in cli(*command, lagging.collector.url, "--only", f"replica={replica}").out

    other = Host(lagging.collector, "caught-up")
    other.say_goodbye(requests=other.requests(50, 100))
    for command in (("whatif", "--fan-out", "2"), ("tune", "--slo", SLO)):
        assert (warns(command, lagging.name), warns(command, other.name)) == (True, False)


def test_every_answer_says_first_who_is_behind(lagging, cli, tmp_path):
    url, said = lagging.collector.url, f"This is incomplete: the agent {lagging.name} "
    report = cli("report", url, "--html", tmp_path / "page.html")
    assert report.code == 0
    assert report.out.startswith(said)
    assert said in (tmp_path / "page.html").read_text().partition("<h1>")[0]
    assert cli("report", url, "--json").json()["behind"][0]["stored_until_ns"] == lagging.ago(162)
    assert cli("whatif", url, "--fan-out", "2").out.startswith(said)
    assert cli("explain", url, "--only", f"replica={lagging.name}").out.startswith(said)
    assert said in cli("slo", "suggest", url).err
    lagging.say_goodbye()
    assert said not in cli("report", url).out


def test_compare_pin_and_export_refuse_a_range_that_is_not_all_stored(lagging, cli, tmp_path):
    side, flags = f"{lagging.collector.url},replica={lagging.name}", ("--wait", "0")
    commands = [
        ("compare", side, side),
        ("compare", side, "--pin", tmp_path / "pinned.baseline"),
        ("export", tmp_path / "export", "--collector", lagging.collector.url),
    ]
    for command in commands:
        refused = cli(*command, *flags)
        assert refused.code == 2
        assert f"the agent {lagging.name} " in refused.err
    assert not any(tmp_path.iterdir())
    for command in commands:
        accepted = cli(*command, *flags, "--allow-incomplete")
        assert accepted.code == 0
        assert accepted.out.startswith("This is incomplete")


def test_a_pass_stands_only_if_the_dropped_requests_could_not_undo_it(host, cli, tmp_path):
    url, when = host.collector.url, ("--start", host.iso(4000), "--end", host.iso(3000))
    host.say_goodbye(requests=host.requests(1000, 3600), drops=[Drop(host.ago(3595), "spool", 90, requests=30)])
    assert cli("export", tmp_path / "export", "--collector", url, *when).code == 0
    for source in ((url, *when), (tmp_path / "export",)):
        assert cli("report", *source).out.startswith("30 requests are missing")
        doubtful = cli("check", *source, "--slo", host.slo)
        assert doubtful.code == 2
        assert "30 dropped requests could change" in doubtful.err
        assert cli("check", *source, "--slo", host.slo.replace("p99", "p95")).code == 0
        assert cli("check", *source, "--slo", host.slo.replace("500ms", "5ms")).code == 1
    compared = cli("compare", tmp_path / "export", f"{url},{host.iso(4000)}..{host.iso(3000)}")
    assert compared.code == 2
    assert compared.out.startswith("Before, 30 requests are missing")
