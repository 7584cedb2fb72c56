"""The hang and silence rules, for one engine on two hosts whose clocks differ."""

from types import SimpleNamespace

import pytest

from laggard.alerts.judgements import Moment, Recovery, Trouble
from laggard.alerts.rules import silence
from laggard.records.rows import HostSample, RankStep, Step
from laggard.records.times import HOUR
from tests.alerts.test_alerts_on_a_store import Store
from tests.support.rows import decoding


@pytest.fixture
def store(database):
    store = Store(database)
    yield store
    store.asker.close()


@pytest.mark.parametrize("ahead_s", [-30, 0, 28])
def test_a_stopped_worker_is_named_until_steps_resume(store, tmp_path, ahead_s):
    store.database.command("TRUNCATE TABLE host_rows")
    # The other worker was stopped too, and its host has been unheard since before the engine went on.
    for name, stepped_at, sampled_from in (("stopped", 20, 0), ("resumed", 1, 5)):
        replica, began_at = f"{name}{ahead_s}", stepped_at + 0.02
        store.write(
            steps=[Step(99, store.ago(began_at), store.ago(stepped_at), replica, **decoding("e"))],
            ranks=[RankStep(99, 1, store.ago(began_at - ahead_s), store.ago(stepped_at - ahead_s), replica)],
            host=[
                HostSample(store.ago(at - ahead_s), "worker1", replica, 1, "T" if at < 20 + sampled_from else "S")
                for at in range(sampled_from, 29)
            ],
        )
    alerts = store.alerts(tmp_path, "EngineHung")
    assert {replica: alert.culprit for replica, alert in alerts.items()} == {f"stopped{ahead_s}": "worker1"}


def judged(store, open_=(), **hosts):
    """Each host's agent is heard each second, from and until so many seconds ago, by a clock that is ahead."""
    store.database.command("TRUNCATE TABLE agents_rows")
    values = [
        f"({store.ago(at - ahead_s)}, 'r', '{host}', now() - {at})"
        for host, (from_s, until_s, ahead_s) in hosts.items()
        for at in range(until_s, from_s)
    ]
    store.database.command(f"INSERT INTO agents_rows (t_ns, agent, host, stored) VALUES {', '.join(values)}")
    return list(silence.RULE.judge(Moment(store.now_ns, HOUR, store.ask, list(open_), [], [])))


def test_each_hosts_agent_is_heard_on_its_own(store):
    assert judged(store, head=(90, 0, 0), second=(90, 0, -30)) == []
    [alone] = judged(store, head=(90, 0, 0), second=(90, 40, 25))
    assert (type(alone), alone.labels["host"]) == (Trouble, "second")
    assert "agent r on second" in alone.summary
    both = judged(store, head=(90, 40, 0), second=(90, 40, 0.4))
    assert sorted(each.labels["host"] for each in both) == ["head", "second"]


def test_a_host_that_takes_anothers_place_ends_its_silence(store):
    assert judged(store, old=(90, 40, 0), new=(30, 0, 0)) == []
    incident = SimpleNamespace(labels={"source": "agent", "replica": "r", "host": "old"})
    [said] = judged(store, [incident], head=(90, 0, 0), old=(90, 40, 0), new=(30, 0, 0))
    assert (type(said), said.labels) == (Recovery, incident.labels)
