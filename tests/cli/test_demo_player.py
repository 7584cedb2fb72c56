import time

from laggard.cli.demo import player
from laggard.records import wire
from laggard.records.rows import Process, Records, Step, Wait
from laggard.records.times import SECOND
from tests.support.fake_agent import FakeAgent


def test_a_wait_is_played_where_it_was_among_the_steps(monkeypatch):
    t_ns = time.time_ns() - 60 * SECOND
    records = Records(
        processes=[Process(t_ns, "engine")],
        steps=[Step(1, t_ns + 700, t_ns + 900)],
        waits=[Wait("a-0", "adapter", t_ns, t_ns + 600, subject="north")],
    )
    monkeypatch.setattr(player, "read_recordings", lambda _: records)
    agent = FakeAgent().listen()
    try:
        player.play(agent.path)
    finally:
        agent.close()
    [step] = agent.of(wire.Stepped)
    assert agent.of(wire.Waited) == [wire.Waited("a-0", "adapter", step.start_ns - 700, step.start_ns - 100, "north")]
