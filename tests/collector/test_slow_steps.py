"""What an engine has shown that it can do outlasts the window, the history of steps and the collector."""

import json
from dataclasses import replace

import pytest

from laggard.collector.judging import lessons
from laggard.collector.judging.evaluator import Evaluator
from laggard.diagnosis import story, survey
from laggard.files.recording import index, windows
from laggard.records.rows import INSTANTS, Records
from laggard.records.times import DAY, SECOND
from tests.diagnosis.test_cost_causes import assert_agrees, between, lost_ms, sampled, slowed_down
from tests.support.collecting import judge_all, rows, send
from tests.support.engine_model import ns
from tests.support.recordings import write_lines
from tests.support.stores import empty


@pytest.fixture(autouse=True)
def emptied(database):
    empty(database)


def store(database, records, evaluator=None):
    send(database, *records.requests, steps=records.steps, processes=records.processes)
    judge_all(database, evaluator)


def stored(database):
    return [story.explain(verdict) for verdict in rows(database, "verdicts")]


def later(records, by_ns):
    def moved(row, names):
        return replace(row, **{name: getattr(row, name) + by_ns for name in names if getattr(row, name)})

    steps = [moved(step, ("start_ns", "end_ns")) for step in records.steps]
    return Records([moved(request, INSTANTS) for request in records.requests], steps=steps)


def test_a_slowdown_is_remembered_across_restarts_and_ends(database, monkeypatch):
    monkeypatch.setattr(lessons, "HISTORY_SLOTS", 2)  # So the quick steps are soon forgotten.
    monkeypatch.setattr("laggard.collector.judging.agenda.MAX_SPAN_NS", 15 * SECOND)
    records = slowed_down(until=42_500, seconds=54, rate=3)
    for start_ms in range(0, 60_000, 15_000):
        store(database, between(records, start_ms, start_ms + 15_000))  # Each time with a new evaluator.
    assert_agrees(stored(database), records, "slow_steps", from_ms=14_000)
    ended = {request.id for request in records.requests if request.start_ns > ns(43_000)}
    assert ended
    assert not ended & lost_ms(stored(database), "slow_steps").keys()


def test_it_is_remembered_over_two_idle_days(database):
    records = slowed_down(rate=3)
    store(database, between(records, 0, 6000))
    store(database, later(between(records, 8000, 99_000), 2 * DAY))
    assert len(lost_ms(stored(database), "slow_steps")) > 20


def test_quick_steps_that_come_late_reach_verdicts_far_beyond_them(database, monkeypatch):
    monkeypatch.setattr("laggard.store.queries.slots.HISTORY_REQUESTS", 1)
    monkeypatch.setattr("laggard.store.queries.slots._REACH_NS", 3 * SECOND)
    records, evaluator = slowed_down(seconds=40, rate=3), Evaluator(database)
    store(database, between(records, 6000, 99_000), evaluator)
    assert not lost_ms(stored(database), "slow_steps")
    store(database, between(records, 0, 6000), evaluator)
    assert_agrees(stored(database), records, "slow_steps", from_ms=14_000)


def test_a_costly_request_is_priced_in_the_slot_that_first_has_it(database):
    store(database, records := sampled())
    assert_agrees(stored(database), records, "sampling_cost")


def test_a_file_of_many_windows_agrees(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 10_000)
    monkeypatch.setattr(windows, "MIN_WINDOW_NS", 3 * SECOND)
    monkeypatch.setattr(windows, "CONTEXT_NS", SECOND)
    monkeypatch.setattr(survey, "KEPT_STEPS", 40)  # As thin a sample as of a very long file.
    for cause, records in (("slow_steps", slowed_down()), ("sampling_cost", sampled())):
        lines = cli("explain", write_lines(tmp_path / cause, [records]), "--all", "--json").out.splitlines()
        assert_agrees(map(json.loads, lines), records, cause)
