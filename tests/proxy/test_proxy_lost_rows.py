from laggard.proxy.calls import Calls, Timer
from laggard.proxy.messages import RequestHead
from laggard.records import wire
from laggard.sdk.channel import Channel
from tests.support.fake_agent import FakeAgent


def test_a_call_whose_row_cannot_be_made_counts_as_a_lost_request(monkeypatch):
    monkeypatch.setattr(Timer, "_ended", lambda *_: 1 / 0)
    agent = FakeAgent().listen()
    channel = Channel(str(agent.path))
    try:
        head = RequestHead(b"POST /v1/completions HTTP/1.1\r\n\r\n")
        Calls(channel, "upstream").begin(head, head.target, 0).end("whole", 1)
        channel.start()
        assert agent.of(wire.Dropped) == [wire.Dropped(1, with_ends=True)]
        assert agent.of(wire.Tally)[0].requests == 1
    finally:
        channel.close()
        agent.close()
