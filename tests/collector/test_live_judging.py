"""Judging as rows come, with the rows kept from slot to slot, against judging them all at once."""

import gc
import time
from collections import Counter
from concurrent.futures import BrokenExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import traffic
from laggard.collector.judging import agenda, evaluator, pieces, sharing
from laggard.collector.judging.agenda import READY_NS
from laggard.collector.judging.evaluator import Evaluator
from laggard.collector.judging.worker import Worker
from laggard.diagnosis import diagnose
from laggard.diagnosis.model.ledger import Ledger
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.evidence import SLOT_NS, slot_of
from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.reports import stored
from laggard.runtime.codec import Batch
from laggard.store.queries import evidence
from laggard.store.queries.slots import Slot
from laggard.store.write import write_batches
from tests.support.collecting import judge_all, rows
from tests.support.stores import empty, store_on

SECONDS = 18
ORIGIN_NS = slot_of(time.time_ns() - 60 * SECOND) + READY_NS


@cache
def seconds(replicas=2):
    """For each second, each replica's rows."""
    made = (traffic.Replica(seed, SECONDS, ORIGIN_NS, rate=60) for seed in range(replicas))
    return list(zip(*(replica.batches() for replica in made), strict=True))


def store(database, *some):
    write_batches(database, [Batch("test", 0, records).in_columns() for second in some for records in second])


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(ns=ORIGIN_NS)
    monkeypatch.setattr(agenda, "time", SimpleNamespace(time_ns=lambda: now.ns, monotonic=lambda: now.ns / SECOND))
    return now


@pytest.fixture(scope="module")
def at_once(database):
    store(database, *seconds())
    judge_all(database)
    return rows(database, "verdicts")


def play(database, clock, sent):
    empty(database)
    judge = Evaluator(database)
    for first in range(0, len(sent), 3):
        store(database, *sent[first : first + 3])
        clock.ns += 3 * SECOND
        judge.evaluate()
    return judge


def test_each_row_is_read_once_and_each_request_judged_once(database, at_once, clock, monkeypatch):
    def counted(database, kind, owners, time, real=evidence.rows):
        found = real(database, kind, owners, time)
        read[kind] += len(found) * (owners is not None)
        return found

    read, written, insert = Counter(), Counter(), database.insert
    monkeypatch.setattr(evidence, "rows", counted)
    monkeypatch.setattr(
        database, "insert", lambda name, table: (written.update({name: len(table)}), insert(name, table))
    )
    judge_all(database, play(database, clock, seconds()))
    assert rows(database, "verdicts") == at_once
    for table in ("requests", "steps", "ranks", "host", "gpus"):
        assert read[table] == written[table] > 0, table
    assert written["verdicts"] == written["requests"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_replicas_catch_up_side_by_side_with_a_job_read_ahead(database, at_once, clock, monkeypatch, is_killed):
    def begin(worker, runs, tail_only, real=Worker.begin):
        store_it = real(worker, runs, tail_only)
        begun.append(runs[0][0])
        in_flight.append(in_flight[-1] + 1)
        if is_killed and len(begun) == 2:
            for process in worker._judge._pool._processes.values():
                process.kill()
        return lambda: (in_flight.append(in_flight[-1] - 1), store_it())[1]

    empty(database)
    store(database, *seconds())
    begun, in_flight, clock.ns = [], [0], ORIGIN_NS + 30 * SECOND
    monkeypatch.setattr(Worker, "begin", begin)
    monkeypatch.setattr(agenda, "MAX_REQUESTS", 400)
    monkeypatch.setattr(evaluator, "PASS_S", 600)
    with closing(Evaluator(database, judges=1)) as judge:
        with pytest.raises(BrokenExecutor) if is_killed else nullcontext():
            judge.evaluate()
        assert max(in_flight) == 2
        assert [slot.start_ns for slot in begun] == sorted(slot.start_ns for slot in begun)
        judge_all(database, judge)
    assert rows(database, "verdicts") == at_once


def test_rows_that_come_late_replace_those_that_were_kept(database, at_once, clock):
    sent = list(seconds())
    late, sent[7] = sent[7], [replace(each, ranks=[], requests=each.requests[::2]) for each in sent[7]]
    judge = play(database, clock, sent)
    assert rows(database, "verdicts") != at_once[: len(rows(database, "verdicts"))]
    store(database, late)
    judge_all(database, judge)
    assert rows(database, "verdicts") == at_once


def test_with_little_room_for_rows_the_verdicts_are_the_same(database, at_once, clock, monkeypatch):
    monkeypatch.setattr(pieces, "MAX_KEPT_BYTES", 2 * 10**6)
    judge_all(database, play(database, clock, seconds()))
    assert rows(database, "verdicts") == at_once


def as_a_file():
    whole = Records()
    for name, own in (pair for second in seconds() for records in second for pair in records.tables()):
        getattr(whole, name).extend(own)
    return whole


def test_a_slots_arrays_are_freed_without_the_garbage_collector():
    records, ledgers = as_a_file(), lambda: sum(isinstance(each, (Ledger, Timeline)) for each in gc.get_objects())
    gc.collect()
    gc.disable()
    try:
        before = ledgers()
        assert list(diagnose(records))
        assert ledgers() == before
    finally:
        gc.enable()


def test_they_name_the_main_causes_that_a_file_of_the_same_rows_gets(at_once):
    of_file = {verdict.id: verdict.causes[0] for verdict in diagnose(as_a_file())}
    assert np.mean([verdict.causes[0] == of_file[verdict.id] for verdict in at_once]) > 0.95


def test_a_judge_that_is_behind_takes_the_whole_tail_first_and_the_rest_later(database, at_once, clock, monkeypatch):
    empty(database)
    store(database, *seconds())
    judge = Evaluator(database)
    judge._look_for_rows()
    clock.ns += 40 * SECOND
    assert not judge.evaluate()
    first = {verdict.id for verdict in rows(database, "verdicts") if verdict.from_steps}
    assert len(first) < len(at_once) / 4
    for total in ("latency_ms", "ttft_ms", "max_gap_ms"):
        slowest = sorted(at_once, key=lambda verdict: -getattr(verdict, total))[: len(at_once) // 100]
        assert first >= {verdict.id for verdict in slowest}, total
    report = stored.report(database, TimeRange())
    assert report["causes"]
    assert (report["tail"]["follows"], report["tail"]["sets_apart"]) == (None, [])
    judge_all(database, judge)
    assert rows(database, "verdicts") == at_once


def test_a_small_delay_hurries_only_the_oldest_slots(clock):
    due = agenda.Agenda()
    for number in range(8):
        clock.ns = slot_number(number).start_ns
        due.add([(slot_number(number), 0)])
    turns = [(run.turn.name, len(run.due)) for run in due.runs(everything=False)]
    assert turns == [("FRESH_TAIL", 3), ("FRESH", 3)]


def test_two_collectors_share_out_the_replicas_and_one_takes_over(server_url, monkeypatch):
    def judged():
        return Counter(verdict.replica for verdict in rows(database, "verdicts"))

    sent = seconds(4)[:3]
    monkeypatch.setattr(sharing, "blake2b", lambda text: SimpleNamespace(digest=lambda: hash_of[text]))
    names = [each.requests[0].replica for each in sent[0]]
    hash_of = {f"judge/{it} {name}".encode(): (it == "ab"[n % 2]) for it in "ab" for n, name in enumerate(names)}
    with store_on(server_url) as database, closing(Evaluator(database, name="a")) as one:
        other = Evaluator(database, name="b")
        store(database, *sent[:2])
        judge_all(database, one)
        assert judged().keys() == set(names[::2])
        judge_all(database, other)
        assert judged().keys() == set(names)

        store(database, sent[2])
        monkeypatch.setattr(database, "settled_s", lambda: int(time.time()) + 5)  # So it has read past all of it.
        judge_all(database, one)
        judge_all(database, one)
        assert judged().total() < len(rows(database))
        monkeypatch.setattr(sharing, "GONE_AFTER_S", -1)  # The other was killed.
        judge_all(database, one)
        assert judged().total() == len(rows(database))


def test_a_slot_that_came_during_a_long_pass_is_as_late_as_it_is(clock):
    due = agenda.Agenda()
    due.runs(everything=False)
    clock.ns += 25 * SECOND
    due.settle([])
    due.add([(slot_number(2), 0)])
    assert [run.turn.name for run in due.runs(everything=False)] == ["FRESH_TAIL"]


def slot_number(number, requests=10, unjudged=10):
    start_ns = ORIGIN_NS - READY_NS + number * SLOT_NS
    return Slot("a", start_ns, requests, start_ns, 1, unjudged, unjudged < requests, start_ns - SLOT_NS)


def slots_judged(due, clock, numbers):
    """One slot comes for each number, and all that is ready is judged. The turns that each pass had."""
    passes = []
    for number in numbers:
        clock.ns = slot_number(number).start_ns
        due.add([(slot_number(number), 0)])
        passes.append(runs := due.runs(everything=False))
        due.settle([run for run in runs if run.turn <= agenda.Turn.FRESH])  # There is never time for more.
    return [{run.turn.name for run in runs} for runs in passes]


def test_after_a_delay_older_work_waits_and_the_slots_to_judge_again_are_bounded(clock):
    due = agenda.Agenda()
    slots_judged(due, clock, [0])
    turns = slots_judged(due, clock, range(8, 30))
    assert turns[0] == {"FRESH_TAIL"}
    assert set().union(*turns[1:10]) == {"FRESH"}
    assert turns[-1] == {"FRESH", "BACKLOG", "REVISION"}
    slots_judged(due, clock, range(30, agenda.REACH_SLOTS + 50))
    assert len(due) == 1 + agenda.REACH_SLOTS + 2  # The last two are not ready.


def test_a_late_request_does_not_prolong_an_overload(clock):
    due = agenda.Agenda()
    slots_judged(due, clock, [0, *range(8, 15)])
    due.add([(slot_number(9, requests=11, unjudged=1), 0)])
    assert "FRESH_TAIL" not in set().union(*slots_judged(due, clock, [15]))


def test_a_slot_that_failed_is_judged_alone_and_a_job_has_few_slots(clock, monkeypatch):
    monkeypatch.setattr(agenda, "MAX_SLOTS", 10)
    due = agenda.Agenda()
    due.add((slot_number(number)._replace(replica=name), 0) for name in "abc" for number in range(5))
    runs = due.runs(everything=True)
    assert list(map(len, agenda.in_jobs(runs))) == [2, 1]
    runs[0].due[2].has_failed = True
    assert [len(run.due) for run in due.runs(everything=True) if run.replica == "a"] == [2, 2, 1]
