from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.alerts.rules.objectives import at_least, at_most
from laggard.store.queries.progress import Agent, Progress
from tests.alerts.world import HOUR, MINUTE, World, ns, once

SLO = "e2e p99 < 500ms for 10s"
ONCE = once("ObjectiveBreached")


@pytest.mark.parametrize("lag", [1, 8])
@pytest.mark.parametrize(
    ("level", "for_s", "rate", "bad"),
    [
        ("p99", 5, 3, 1.0),
        ("p95", 5, 10, 0.5),
        ("p99", 10, 20, 0.1),
        ("p99", 10, 100, 0.03),
        ("p95", 20, 2, 1.0),
        ("p99.9", 300, 20, 0.01),
        ("p99", 2 * HOUR, 1, 0.03),
    ],
)
def test_a_sustained_breach_fires_once_and_resolves_once_within_the_bounds(tmp_path, level, for_s, rate, bad, lag):
    every, length = max(1, for_s // 100), 4 * for_s + 30
    world = World(tmp_path, f"e2e {level} < 500ms for {for_s}s", lag=lag, step=every / 4)
    world.traffic(length, rate).traffic(length, rate, bad).traffic(length, rate).run(every=every)
    assert world.story == ONCE
    fired, resolved = world.times
    assert for_s <= fired - length <= 2 * for_s + 15
    assert for_s <= resolved - 2 * length <= 3 * for_s + 15


@pytest.mark.parametrize("length", [0.25, 3, 9.5])
def test_a_spike_is_silent_though_it_lingers_in_the_window(tmp_path, length):
    world = World(tmp_path, SLO).traffic(30, 50, 0.002).traffic(length, 50, 1).traffic(60, 50, 0.002).run()
    assert world.story == []


def test_a_backlog_that_ends_all_at_once_is_silent(tmp_path):
    world = World(tmp_path, SLO).traffic(30).traffic(14, rate=0).traffic(1, 300, bad=1).traffic(60).run()
    assert world.story == []


@pytest.mark.parametrize("rate", [4, 20])
@pytest.mark.parametrize("apart", [7, 10, 20])
def test_two_spikes_with_calm_between_are_silent(tmp_path, apart, rate):
    world = World(tmp_path, SLO).traffic(3, rate, bad=1).traffic(apart, rate).traffic(2, rate, bad=1)
    assert world.traffic(30, rate).run().story == []


def test_thin_traffic_is_no_breach_even_if_all_is_slow(tmp_path):
    assert World(tmp_path, SLO).traffic(300, rate=0.25, bad=1).run().story == []


def test_a_breach_that_comes_and_goes_is_one_incident(tmp_path):
    world = World(tmp_path, SLO).traffic(20)
    for _ in range(6):
        world.traffic(15, bad=0.5).traffic(15)
    assert world.traffic(60).run().story == ONCE


def test_a_share_that_hovers_above_the_limit_is_one_incident(tmp_path):
    assert World(tmp_path, SLO).traffic(600, 100, bad=0.025).traffic(60, 100).run().story == ONCE


def test_a_second_breach_is_a_second_incident(tmp_path):
    world = World(tmp_path, SLO).traffic(30, bad=1).traffic(60).traffic(30, bad=1).traffic(60).run()
    assert world.story == ONCE * 2


@pytest.mark.parametrize("lag", [18, -5], ids=["late", "from a clock ahead"])
def test_rows_that_are_late_or_early_give_the_same_incident(tmp_path, lag):
    assert World(tmp_path, SLO, lag=lag).traffic(20).traffic(40, bad=1).traffic(80).run().story == ONCE


def test_a_breach_that_was_over_when_its_rows_came_fires_once_and_says_when_it_was(tmp_path):
    world = World(tmp_path, SLO, lag=10_000).traffic(60).traffic(7 * MINUTE, bad=1).traffic(10 * MINUTE)
    assert world.run(until=12 * MINUTE, every=5).story == []
    world.lag = 1
    fired, resolved = world.run().sent
    assert "That was from 2024-10-04 00:01:00 to 00:08:0" in fired.summary
    assert "learned of it 11 min late" in fired.summary
    assert abs(fired.starts_ns - ns(60)) <= 10**9
    assert resolved.ends_ns


def stored_until(world, until):
    """Gives it one agent, which is always heard."""
    world.agents = lambda _: [Agent("a", "a", ns(until()), ns(until()), False, 0, 3600, 0)]
    world.of_sources = lambda *_: [Progress("agent", ns(until()), "a")]


def test_a_breach_in_rows_that_stay_minutes_late_is_one_incident_that_ends_with_their_recovery(tmp_path):
    world = World(tmp_path, SLO, lag=160).traffic(60).traffic(7 * MINUTE, bad=1).traffic(10 * MINUTE)
    stored_until(world, lambda: world.now - world.lag)
    assert world.run(until=8 * MINUTE + 160, every=2).story == ["IngestBehind fires", ONCE[0]]
    _, fired, resolved = world.run(every=2).sent
    assert "learned of it 3 min late" in fired.summary
    assert " lasted 7 min. Now 0 of " in resolved.summary


def test_a_late_breach_resolves_by_the_calm_rows_that_came_with_it_though_no_more_come(tmp_path):
    world = World(tmp_path, SLO, lag=10_000).traffic(40, bad=1).traffic(30).run(until=5 * MINUTE, every=5)
    world.lag = 1
    assert world.run(until=6 * MINUTE + 5).story == ONCE
    assert " lasted 40 s. " in world.sent[1].summary


def test_calm_rows_that_come_late_raise_nothing(tmp_path):
    world = World(tmp_path, SLO, lag=10_000).traffic(60).traffic(5, bad=1).traffic(120).run(until=150)
    world.lag = 1
    assert world.run().story == []


def test_a_source_that_is_behind_holds_up_the_recovery_that_the_others_show(tmp_path):
    world = World(tmp_path, SLO).traffic(40, bad=1).traffic(5 * MINUTE)
    stored_until(world, lambda: 35 if world.now < 3 * MINUTE else world.now)
    assert world.run(until=3 * MINUTE - 1).story == [ONCE[0], "IngestBehind fires"]
    assert world.run().story[2] == ONCE[1]


def test_traffic_that_stops_is_no_recovery_and_is_forgotten_in_ten_minutes(tmp_path):
    world = World(tmp_path, SLO).traffic(40, 100, bad=0.05).run(until=10 * MINUTE)
    assert world.story == ONCE[:1]
    assert world.run(until=12 * MINUTE).story == ONCE
    assert world.sent[1].description.startswith("Not known to have recovered")
    assert (world.sent[1].ending, "too little traffic" in world.sent[1].summary) == ("no_data", True)


def test_each_group_is_an_incident_of_its_own(tmp_path):
    world = World(tmp_path, "e2e p99 < 500ms for 10s by model")
    [alert] = world.traffic(40, group="small").traffic(40, bad=1, group="large").run().sent
    assert alert.labels == {"objective": "e2e p99 < 500ms for 10s by model", "model": "large"}
    assert "model=large" in alert.range_url


@given(st.integers(1, 40), st.integers(0, 41), st.floats(0.001, 0.999))
def test_the_binomial_tails_are_exact(total, bad, share):
    exact = sum(comb(total, n) * share**n * (1 - share) ** (total - n) for n in range(bad, total + 1))
    assert at_least(bad, total, share) == pytest.approx(exact, rel=1e-6, abs=1e-9)
    assert at_most(bad - 1, total, share) == pytest.approx(1 - exact, abs=1e-6)
