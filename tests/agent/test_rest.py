import pytest

from laggard.agent.rest import REST_AFTER, SEND_EVERY, SEND_HOST_EVERY
from laggard.agent.service import Agent
from laggard.records.rows import Gauge, GpuEvent, GpuSample, HostSample, Request
from laggard.runtime.config.settings import Settings


@pytest.fixture
def agent(tmp_path, monkeypatch):
    """Its heartbeats are called by hand, and its batches are kept in `sent`."""
    monkeypatch.setattr("laggard.agent.shipper.Shipper._run", lambda _: None)
    agent = Agent(Settings(data=str(tmp_path), replica="resting", gpu_hz=0))
    agent.sent = []
    monkeypatch.setattr(agent._spool, "add", lambda records, *_, **__: agent.sent.append(records))
    yield agent
    agent._listener.close()


def beat(agent, times):
    """The batches that it sends."""
    before = len(agent.sent)
    for _ in range(times):
        agent._join.records.host.append(HostSample(1, "engine", state="S"))
        agent._heartbeat()
    return agent.sent[before:]


def test_an_idle_agent_sends_every_row_in_fewer_batches(agent):
    assert len(beat(agent, REST_AFTER)) == REST_AFTER
    resting = beat(agent, SEND_HOST_EVERY)
    assert (len(resting), sum(bool(each.host) for each in resting)) == (SEND_HOST_EVERY // SEND_EVERY, 1)
    agent._heartbeat(last=True)
    assert sum(len(each.host) for each in agent.sent) == REST_AFTER + SEND_HOST_EVERY
    assert sum(len(each.agents) for each in agent.sent) == REST_AFTER + SEND_HOST_EVERY + 1


@pytest.mark.parametrize(
    ("table", "row"),
    [
        ("requests", Request("r", 1, 2)),
        ("host", HostSample(1, "engine", state="T")),
        ("gpus", GpuSample(1, "GPU-0", utilization_percent=40)),
        ("gpu_events", GpuEvent(1, "GPU-0", "xid", code=79)),
        ("gauges", Gauge(1, waiting=1)),
    ],
)
def test_news_ends_the_rest_at_once(agent, table, row):
    beat(agent, REST_AFTER + 1)
    assert not beat(agent, 2)
    getattr(agent._join.records, table).append(row)
    [batch] = beat(agent, 1)
    assert row in getattr(batch, table)
    assert sum(sample.state == "S" for each in agent.sent for sample in each.host) == REST_AFTER + 4
    assert len(beat(agent, REST_AFTER)) == REST_AFTER


def test_a_scrape_that_begins_to_fail_ends_the_rest(agent, monkeypatch):
    beat(agent, REST_AFTER + 1)
    monkeypatch.setattr(agent._scraper, "not_visible", lambda _: ["The page is not read."])
    assert len(beat(agent, REST_AFTER)) == REST_AFTER
