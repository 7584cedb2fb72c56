"""Slow ranks, GPU faults, a tail that pulls away, and silent sources."""

import pytest

from laggard.records.rows import GpuEvent
from laggard.store.queries.alerts import Engine, Failures, RankLoss, Scrape, SpanMinute, Tail, Work
from laggard.store.queries.progress import Agent, Progress
from tests.alerts.world import HOUR, MINUTE, World, ns, once, seconds


def slowed(folder, start, end, lost_ms=200, throttled=False, latency=1):
    """Ten requests of 500 ms of own work end in each 5 s. Those that overlap the spell lose time to rank 1."""
    world = World(folder, lag=5)

    def work(at):
        total_ms = 10 * lost_ms
        loss = RankLoss(1, "GPU-b", 10, total_ms, total_ms * throttled, lost_ms, ns(at), ns(at + 5 - latency))
        return Work(ns(at), "a", 5000, [loss] if start <= at < end + latency - 1 else [])

    world.work = lambda time, *_: list(map(work, world.buckets(time, 5)))
    return world.run(200)


@pytest.mark.parametrize(("throttled", "cause"), [(False, "rank_straggler"), (True, "gpu_throttling")])
def test_a_slow_rank_is_named_within_30_s_and_resolves(tmp_path, throttled, cause):
    world = slowed(tmp_path, 30, 120, throttled=throttled)
    assert world.story == once("SlowRank")
    assert world.times[0] - 30 <= 30
    fired = world.sent[0]
    assert (fired.cause, fired.culprit, fired.labels) == (cause, "rank 1 (GPU-b)", {"replica": "a", "rank": "1"})


def test_a_short_spell_a_small_loss_and_a_spell_that_lingers_in_long_requests_are_silent(tmp_path):
    assert slowed(tmp_path, 30, 35).story == []
    assert slowed(tmp_path, 30, 200, lost_ms=25).story == []
    assert slowed(tmp_path, 30, 35, latency=40).story == []


def gpu_with(folder, *events, read_from=0):
    world = World(folder)
    world.gpu_faults = lambda time: [e for e in events if time.holds(e.t_ns) and seconds(e.t_ns) <= world.now]
    world.gpus_read = lambda _: {"GPU-a"} if world.now >= read_from else set()
    return world


def test_errors_of_one_gpu_are_one_incident_that_ends_when_it_is_calm(tmp_path):
    errors = [GpuEvent(ns(at), "GPU-a", "xid", "h", code) for at, code in ((10, 48), (100, 63))]
    world = gpu_with(tmp_path, *errors).run(15 * MINUTE, every=5)
    assert world.story == once("GpuFault")
    assert world.sent[0].summary == "GPU-a on h had Xid 48."
    assert world.times == [10, 705]


def test_a_lost_gpu_fires_until_it_answers(tmp_path):
    world = gpu_with(tmp_path, GpuEvent(ns(10), "GPU-a", "lost"), read_from=HOUR).run(2 * HOUR, every=MINUTE)
    assert world.times == [MINUTE, HOUR]


def test_an_applications_xid_is_silent(tmp_path):
    assert gpu_with(tmp_path, GpuEvent(ns(10), "GPU-a", "xid", code=31)).run(60).story == []


def tail_of(folder, *objectives, start=6 * HOUR, length=HOUR, p90=100, p99=900, requests=3000):
    world = World(folder, *objectives, step=5, lag=0)

    def tail(at):
        return Tail(ns(at), "m", "e2e", requests, *((p90, p99) if start <= at < start + length else (100, 200)))

    world.tails = lambda time, size: list(map(tail, world.buckets(time, size // 10**9)))
    return world


def test_p99_pulling_away_from_p90_is_a_ticket(tmp_path):
    world = tail_of(tmp_path, length=3 * HOUR).run(10 * HOUR, every=5 * MINUTE)
    assert world.story == once("TailPullingAway")
    assert world.times == [6 * HOUR + 15 * MINUTE, 9 * HOUR + 15 * MINUTE]
    assert (world.sent[0].severity, world.sent[0].cause) == ("ticket", "queueing")


@pytest.mark.parametrize("case", [{"p90": 450}, {"length": 10 * MINUTE}, {"requests": 200}, {"start": HOUR}], ids=str)
def test_the_warning_needs_a_wider_gap_and_time_and_requests_and_history(tmp_path, case):
    assert tail_of(tmp_path, **case).run(8 * HOUR, every=5 * MINUTE).story == []


def test_a_breach_raises_its_own_alert_and_no_warning_even_before_its_time_is_up(tmp_path):
    world = tail_of(tmp_path, "e2e p99 < 500ms for 30m").traffic(6 * HOUR).traffic(HOUR, bad=0.03).traffic(2 * HOUR)
    assert world.run(every=5 * MINUTE).story == once("ObjectiveBreached")


def sources(folder, *silent, back=10**6, busy=3, goodbye=False, ending="", failed=0, lived=HOUR, lag=lambda now: 0):
    """An agent with an engine and a scrape. Those named are silent from the first minute on."""
    world = World(folder)

    def last(kind):
        reached = world.now - lag(world.now)
        return MINUTE if kind in silent and MINUTE < reached < back else reached

    def agents(_):
        silent_s = (world.now - MINUTE) * (last("agent") == MINUTE and "agent" in silent)
        at_ns = ns(last("agent"))
        return [Agent("a", "h", at_ns, at_ns, goodbye and silent_s > 0, busy, HOUR, silent_s)]

    def engines(since_ns):
        ended = (ending, ns(MINUTE + 1)) if ending and world.now > MINUTE and since_ns < ns(MINUTE) else ()
        return (
            [Engine("a", "a", ns(last("engine")), ns(MINUTE - lived), *ended)] if ns(last("engine")) > since_ns else []
        )

    world.agents, world.engines, world.failures = agents, engines, lambda *_: Failures(failed, failed)
    world.scrapes = lambda time: [Scrape("a", ns(last("scrape")), 10**9, busy)] * time.holds(ns(last("scrape")))
    world.of_sources = lambda *_: [Progress("agent", each.t_ns, "a", "h", each.silent_s) for each in agents(0)]
    return world


def told(world):
    return [(alert.labels["source"], alert.severity) for alert in world.run(3 * MINUTE).sent]


ALL = ("agent", "engine", "scrape")


def test_what_went_silent_is_told_once_and_pages_only_if_requests_were_under_way(tmp_path):
    assert told(sources(tmp_path / "1", *ALL)) == [("agent", "page")]
    assert told(sources(tmp_path / "2", *ALL, busy=0)) == [("agent", "ticket")]
    assert told(sources(tmp_path / "3", "engine", "scrape", failed=2)) == [("engine", "page")]
    assert told(sources(tmp_path / "4", "engine", "scrape")) == [("engine", "ticket")]
    assert told(sources(tmp_path / "5", "scrape")) == [("scrape", "page")]


def asleep(world):
    """No table ever gets a row that wakes a rule."""
    world.watch._write_mark = lambda *_: 0
    return world


@pytest.mark.parametrize("silent", [ALL, ("engine",), ("scrape",)])
def test_a_sleeping_rule_wakes_in_time_for_a_silence(tmp_path, silent):
    world = asleep(sources(tmp_path, *silent))
    asked, engines = [], world.engines
    world.engines = lambda since_ns: asked.append(world.now) or engines(since_ns)
    world.run(2 * MINUTE)
    assert sum(at < MINUTE for at in asked) <= 3
    assert 25 <= world.times[0] - MINUTE <= 25 + 4


def test_a_store_that_fails_while_the_rules_sleep_is_told_as_soon(tmp_path):
    world = asleep(sources(tmp_path)).run(32)
    world.store_is_down = True
    assert world.run(32 + 3 + 15).story == ["StoreUnreadable fires"]


def test_an_agent_that_stops_in_good_order_and_a_brief_job_are_silent(tmp_path):
    assert told(sources(tmp_path, *ALL, goodbye=True)) == []
    assert told(sources(tmp_path, "engine", lived=30)) == []


@pytest.mark.parametrize(
    ("ending", "failed", "said"),
    [
        ("stopped", 0, []),
        ("stopped", 2, [("ticket", "engine_stopped", False)]),
        ("crashed", 0, [("ticket", "engine_crashed", True)]),
        ("crashed", 2, [("page", "engine_crashed", True)]),
        ("gone", 2, [("page", "source_silent", False)]),
    ],
)
@pytest.mark.parametrize("with_its_agent", [False, True])
def test_only_a_crash_is_called_one(tmp_path, ending, failed, said, with_its_agent):
    silent = ALL if with_its_agent else ("engine", "scrape")
    world = sources(tmp_path, *silent, goodbye=True, ending=ending, failed=failed).run(20 * MINUTE, every=4)
    assert [(alert.severity, alert.cause, "out-of-memory" in alert.advice) for alert in world.sent] == said


def test_a_crash_is_told_once_though_the_engine_is_back_at_once(tmp_path):
    world = sources(tmp_path, "engine", back=MINUTE + 2, ending="crashed").run(20 * MINUTE, every=4)
    assert world.story == once("SourceSilent")


@pytest.mark.parametrize(("failed", "severity"), [(8, "page"), (0, "ticket")])
def test_the_ticket_for_a_stop_does_not_hide_a_later_crash(tmp_path, failed, severity):
    world = sources(tmp_path, "engine", ending="stopped", failed=1).run(70)
    world.engines = lambda _: [Engine("a", "a", ns(74), ns(70), "crashed", ns(75))]
    world.failures = lambda *_: Failures(failed, failed)
    firing = [(alert.cause, alert.severity) for alert in world.run(5 * MINUTE).sent if alert.ends_ns is None]
    assert firing == [("engine_stopped", "ticket"), ("engine_crashed", severity)]


def test_ingest_lag_is_a_ticket_of_its_own_and_blames_no_engine(tmp_path):
    world = sources(tmp_path, lag=lambda now: now // 2 * (now < 10 * MINUTE)).run(15 * MINUTE, every=2)
    assert world.story == once("IngestBehind")
    assert world.sent[0].severity == "ticket"
    assert "the agent a on h is 6" in world.sent[0].summary


def test_a_source_that_comes_back_resolves_and_one_that_does_not_is_forgotten(tmp_path):
    back = sources(tmp_path / "back", *ALL, back=2 * MINUTE).run(4 * MINUTE)
    assert back.story == once("SourceSilent")
    gone = sources(tmp_path / "gone", *ALL).run(3 * HOUR, every=30)
    assert gone.story == once("SourceSilent")
    assert gone.times[1] - gone.times[0] == HOUR


@pytest.mark.parametrize("downtime", [World.restart, lambda world: world.watch.interrupted()])
def test_the_collectors_own_downtime_blames_no_source(tmp_path, downtime):
    world = sources(tmp_path, *ALL).run(MINUTE)
    world.now += MINUTE
    downtime(world)
    assert world.run(5 * MINUTE).story == []


@pytest.mark.parametrize(("a_minute", "story"), [(100, once("SourceSilent")), (5, [])])
def test_spans_that_stop_are_a_ticket_if_they_were_steady(tmp_path, a_minute, story):
    world = World(tmp_path)
    world.span_minutes = lambda time: [
        SpanMinute(ns(at), "a", a_minute) for at in world.buckets(time, MINUTE) if not 20 * MINUTE <= at < 40 * MINUTE
    ]
    assert world.run(HOUR, every=30).story == story
