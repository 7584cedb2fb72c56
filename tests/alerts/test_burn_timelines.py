import numpy as np

from laggard.records.rows import Gauge, GpuEvent, Request
from laggard.records.summary import TimeRange
from laggard.store.queries.alerts import Engine, RankLoss, ReplicaHistory, ReplicaState, Scrape, SpanMinute, Tail, Work
from laggard.store.queries.progress import Agent
from tests.alerts.world import DAY, HOUR, MINUTE, World, ns, once

SLO = "e2e p99.9 < 150ms over 30d"
ONCE = once("BudgetBurning")


def month(folder):
    return World(folder, SLO, step=5)


def test_an_outage_pages_once_however_many_windows_burn(tmp_path):
    world = month(tmp_path).traffic(2 * HOUR).traffic(HOUR, bad=0.5).traffic(4 * HOUR).run(every=MINUTE)
    assert world.story == ONCE
    assert world.sent[0].severity == "page"
    fired, resolved = world.times
    assert fired - 2 * HOUR <= 3 * MINUTE
    assert resolved - 3 * HOUR <= 32 * MINUTE


def test_a_blip_after_an_outage_does_not_open_it_again(tmp_path):
    world = month(tmp_path).traffic(HOUR, bad=0.5).traffic(HOUR).traffic(10, bad=1).traffic(HOUR).run(every=MINUTE)
    assert world.story == ONCE


def test_a_slow_burn_is_one_ticket(tmp_path):
    world = month(tmp_path).traffic(3 * DAY, bad=0.002).traffic(DAY / 2).run(every=10 * MINUTE)
    assert world.story == ONCE
    assert world.sent[0].severity == "ticket"
    assert 1.3 * DAY < world.times[0] < 1.7 * DAY  # Twice the rate spends 10% of the budget in a day and a half.


def test_a_slow_burn_that_turns_fast_pages_in_place_of_its_ticket(tmp_path):
    world = month(tmp_path).traffic(DAY, bad=0.004).traffic(HOUR, bad=0.5).run(every=10 * MINUTE)
    assert [(alert.severity, alert.ends_ns is None) for alert in world.sent] == [
        ("ticket", True),
        ("ticket", False),
        ("page", True),
    ]


def test_a_spike_in_a_young_store_is_not_a_whole_windows_burn(tmp_path):
    assert month(tmp_path).traffic(30).traffic(20, bad=1).traffic(10 * MINUTE).run(every=10).story == []


def test_one_bad_request_in_thin_traffic_burns_nothing(tmp_path):
    world = month(tmp_path).traffic(2 * HOUR, rate=0.01).traffic(5, rate=0.1, bad=1).traffic(HOUR, rate=0.01)
    assert world.run(every=MINUTE).story == []
    assert sum(count.bad for count in world.counts(None, TimeRange(ns(0), ns(DAY)), HOUR * 10**9)) == 1


def test_a_healthy_week_with_a_daily_cycle_pages_nobody(tmp_path):
    """Nights are nearly idle, peaks have a longer tail, and there is a spike of 5 s every few hours."""
    world = World(tmp_path, "e2e p99 < 2s for 5m", "e2e p95 < 1s for 20s", "e2e p99 < 2s over 30d", step=5, seed=7)
    rng, times = world.rng, np.arange(0, 7 * DAY, 5)

    def load(at):
        return (1 - np.cos(2 * np.pi * at / DAY)) / 2

    def rate(at):
        return 0.05 + 30 * load(at) ** 2

    spikes = rng.random(times.size) < 5 / (3 * HOUR)
    world.traffic(7 * DAY, rate(times), np.where(spikes, 0.8, 0.001 + 0.005 * load(times)))
    minutes = rng.poisson(60 * rate(np.arange(0, 7 * DAY, 60))).tolist()

    def tail(at, length):
        requests = sum(minutes[at // 60 : (at + length) // 60])
        return Tail(ns(at), "m", "e2e", requests, 400, 400 * (1.4 + 1.5 * load(at)) * rng.lognormal(0, 0.2))

    tails = {length: {at: tail(at, length) for at in range(0, 7 * DAY, length)} for length in (5 * MINUTE, HOUR)}
    world.tails = lambda time, size: [tails[size // 10**9][at] for at in world.buckets(time, size // 10**9)]

    def work(at):
        spell = [RankLoss(1, "", 20, 3000, 0, 200, ns(at), ns(at + 4))] * (rng.random() < 0.02)
        return Work(ns(at), "a", 10_000, spell)

    def state(*_):
        """A lone long prompt, some seconds into its prefill."""
        age = int(rng.integers(1, 25))
        call = Request("long", ns(world.now - age), ns(world.now), prompt_tokens=100_000, submitted_ns=1)
        history = ReplicaHistory(stepped_ns=ns(world.now - 60), last_step=10**6, prefill_ms_per_token=0.2)
        return ReplicaState(history, [call], [ns(world.now - n) for n in range(age, -1, -1)], [Gauge(ns(world.now))])

    world.work = lambda time, *_: list(map(work, world.buckets(time, 5)[-6:]))
    world.quiet_replicas, world.replica_state = lambda *_: ["a"] * (rng.random() < 0.05), state
    world.gpu_faults = lambda _: [GpuEvent(ns(world.now), "GPU-0", "xid", code=31)] * (rng.random() < 0.01)
    world.agents = lambda _: [Agent("a", "h", ns(world.now - 1), ns(world.now - 2), False, 3, HOUR, 1)]
    world.engines = lambda _: [Engine("a", "a", ns(world.now - 9), ns(0))]
    world.scrapes = lambda _: [Scrape("a", ns(world.now - 2), 10**9, 3)]
    world.span_minutes = lambda time: [
        SpanMinute(ns(at), "a", minutes[at // 60]) for at in world.buckets(time, 60) if minutes[at // 60]
    ]
    assert world.run(every=5 * MINUTE).story == []
