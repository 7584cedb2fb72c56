"""Timelines of a host, its clocks and a collector's answers. Times are seconds."""

import pytest

from laggard.agent.clock import Clock
from laggard.records.times import SECOND
from tests.support.rows import NOW


class Host:
    def __init__(self, ahead_s):
        self.awake_ns, self.slept_ns, self.ahead_s = 1000 * SECOND, 0, ahead_s
        self.clock = Clock(
            lambda: self.awake_ns, lambda: self.true_ns + round(self.ahead_s * SECOND), lambda: self.slept_ns
        )

    @property
    def true_ns(self):
        return NOW + self.awake_ns + self.slept_ns

    def error_s(self):
        self.clock.adjust()
        return (self.clock.now_ns() - self.true_ns) / SECOND

    def ask(self, there_s=0.001, back_s=0.001, collector_ahead_s=0):
        """Returns how far the agent's clock is then ahead of the true time."""
        asked_ns = self.awake_ns = self.awake_ns + SECOND
        self.awake_ns += round(there_s * SECOND)
        told_ns = self.true_ns + round(collector_ahead_s * SECOND)
        self.awake_ns += round(back_s * SECOND)
        self.clock.heard(asked_ns, told_ns)
        return self.error_s()


@pytest.mark.parametrize(("ahead_s", "error_s"), [(-70, 0), (360, 0), (1.1, 0), (0.9, 0.9), (-0.004, -0.004)])
def test_only_a_clock_that_is_over_a_second_off_is_replaced(ahead_s, error_s):
    host = Host(ahead_s)
    assert (host.error_s(), host.clock.checked()) == (ahead_s, None)
    assert host.ask() == error_s
    assert (host.clock.setting.is_checked, host.clock.host_offset_ns - host.clock.offset_ns) == (
        True,
        round((ahead_s - error_s) * SECOND),
    )


@pytest.mark.parametrize("ahead_s", [0, -20, 20])
def test_slow_answers_move_nothing(ahead_s):
    host = Host(ahead_s)
    host.ask()
    assert {host.ask(*way) for way in [(25, 0.001), (0.001, 25), (25, 25)] * 3} == {0}


def test_a_slow_first_answer_helps_as_far_as_it_can_and_a_quick_one_does_the_rest():
    host = Host(360)
    assert (host.ask(there_s=5), host.ask()) == (5, 0)


@pytest.mark.parametrize("ahead_s", [0, 1, -1.2, 70])
def test_collectors_that_disagree_do_not_make_it_flap(ahead_s):
    host = Host(ahead_s)
    assert len({host.ask(collector_ahead_s=each) for each in [-0.7, 0.7, 0.7, 0.1, 0.7] * 30}) == 1


def test_it_goes_back_to_a_hosts_clock_that_is_mended():
    host = Host(-70)
    assert host.ask(there_s=0.021) == 0.01
    host.ahead_s = 0.002
    assert (host.error_s(), host.clock.checked(), host.ask()) == (0.01, None, 0.002)


def test_a_step_of_the_hosts_clock_alone_changes_no_time():
    host = Host(0)
    host.ask()
    host.ahead_s = 3600
    assert (host.error_s(), host.ask()) == (0, 0)


def test_it_follows_a_clock_that_it_shares_with_the_collector_at_once_and_the_collectors_own_in_the_end():
    host = Host(0)
    host.ask()
    host.ahead_s = 3600
    assert (host.error_s(), host.ask(collector_ahead_s=3600)) == (0, 3600)
    errors_s = [host.ask() for _ in range(40)]
    assert (errors_s[20], errors_s[-1]) == (3600, 0)


def test_rows_from_before_a_sleep_and_a_step_are_moved_only_by_what_the_clock_was_off():
    host = Host(-70)
    before = host.clock.setting
    host.slept_ns, host.ahead_s = 8 * 3600 * SECOND, 0
    assert (host.error_s(), host.ask()) == (0, 0)
    assert before.shift_to(host.clock.checked()) == 70 * SECOND


def test_an_older_collector_leaves_it_on_the_hosts_clock():
    host = Host(-70)
    for host.ahead_s in (-70, 5):
        host.error_s()
        host.clock.heard(host.awake_ns, None)
        assert (host.error_s(), host.clock.setting.is_checked) == (host.ahead_s, True)
