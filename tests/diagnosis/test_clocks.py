"""One engine on two hosts whose clocks differ."""

from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.diagnosis import diagnose, story
from laggard.diagnosis.clocks import on_one_clock
from laggard.diagnosis.columns import Tables
from laggard.records.hosts import MAX_SKEW_NS
from tests.diagnosis.test_causes import charges
from tests.support import two_hosts
from tests.support.engine_model import gpu_samples, ns
from tests.support.two_hosts import FAULTS, SPELL, changed, is_remote, moved, skewed

SECOND, MS = 10**9, 10**6
SKEWS = st.integers(20 * MS, MAX_SKEW_NS).flatmap(lambda size: st.sampled_from((size, -size)))


def pauses_of(records):
    return list(on_one_clock(Tables.of(records)).pauses)


@cache
def in_step(fault):
    records = two_hosts.engine(fault)
    return records, list(diagnose(records))


@settings(max_examples=30)
@given(st.sampled_from([None, *FAULTS]), SKEWS)
def test_verdicts_with_skew_are_those_without(fault, ahead_ns):
    records, verdicts = in_step(fault)
    assert list(diagnose(skewed(records, ahead_ns))) == verdicts


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_on_the_other_host_is_named(fault):
    _, charge = max(charges(skewed(in_step(fault)[0], -30 * SECOND), fault), key=lambda pair: pair[1]["ms"])
    assert charge["culprits"][0]["rank"] == 3
    assert charge["ms"] > 100
    assert fault != "rank_straggler" or charge["behind"]["cause"] == "gpu_throttling"


def test_skew_is_no_lag():
    verdicts = map(story.explain, diagnose(skewed(in_step(None)[0], 5 * MS)))
    assert not [charge for verdict in verdicts for charge in verdict["causes"] if charge["cause"] in FAULTS]


@pytest.mark.parametrize(
    "ahead_ns",
    [lambda t_ns: 7 * SECOND * (t_ns > ns(1500)), lambda t_ns: 3 * SECOND + (t_ns - ns(0)) // 100],
    ids=["is set", "drifts"],
)
def test_a_clock_that_moves_is_followed_to_within_a_step(ahead_ns):
    records = in_step("gc_pause")[0]
    [pause] = pauses_of(skewed(records, ahead_ns))
    assert pause.start_ns == pytest.approx(records.pauses[0].start_ns, abs=10 * MS)


def test_a_rank_that_begins_late_on_a_right_clock_is_not_moved():
    records = changed(in_step("gc_pause")[0], lambda row: moved(row, 5 * MS) if hasattr(row, "step_ns") else row)
    assert pauses_of(records) == records.pauses


def test_ranks_that_begin_long_after_their_step_are_lined_up_with_their_peers():
    def scheduled_ahead(row):
        return replace(row, start_ns=row.start_ns - 8 * MS) if hasattr(row, "full") else row

    records = changed(in_step("gc_pause")[0], scheduled_ahead)
    assert pauses_of(skewed(records, 9 * SECOND)) == records.pauses


def test_a_pid_of_the_engine_on_one_host_is_a_stranger_on_the_other():
    records = two_hosts.engine(slow=[(*SPELL, 2, None)])
    records.processes[1].pid = 99
    records.gpus = list(filter(is_remote, gpu_samples(4, SPELL, [2], pids=[7, 99])))
    _, charge = max(charges(skewed(records, 4 * SECOND), "noisy_neighbour"), key=lambda pair: pair[1]["ms"])
    assert (charge["culprits"][0]["process"], charge["culprits"][0]["gpu"]) == ("pid 99", "GPU-2")
