import time
from contextlib import closing
from dataclasses import replace

import pyarrow as pa
import pytest

from laggard.collector.judging import agenda, evaluator
from laggard.collector.judging.evaluator import Evaluator
from laggard.collector.judging.judges import Pressure
from laggard.diagnosis import diagnose
from laggard.diagnosis.causes import gc_pause
from laggard.records.rows import Records, Request
from laggard.store import notes
from laggard.store.database import StoreError
from laggard.store.write import arrow_table
from tests.diagnosis.test_causes import CASES
from tests.diagnosis.test_waits_causes import adapters
from tests.support.collecting import judge_all, rows, send
from tests.support.engine_model import Engine, ns
from tests.support.rows import NOW
from tests.support.stores import empty


@pytest.fixture(autouse=True)
def emptied(database):
    empty(database)


def stored_ago(database, name, age_s, takes_ms=1):
    end_ns = time.time_ns() - age_s * 10**9
    row = Request(name, end_ns - takes_ms * 10**6, end_ns)
    stamp = pa.array([int(time.time()) - age_s], pa.uint32())
    database.insert("requests", arrow_table("requests", [row]).append_column("stored", stamp))


def judged(database):
    return sorted(verdict.id for verdict in rows(database, "verdicts"))


def send_all(database, records, *without):
    send(
        database,
        *records.requests,
        **{name: own for name, own in records.tables() if name not in ("requests", *without)},
    )


def causes(database):
    return {name for verdict in rows(database, "verdicts") for name in verdict.causes}


def test_new_requests_go_before_a_backlog_and_the_slowest_go_first(database, monkeypatch):
    monkeypatch.setattr(evaluator, "PASS_S", 0)  # One run of a backlog in each pass.
    monkeypatch.setattr(agenda, "MAX_REQUESTS", 1)
    for name, age_s, takes_ms in (("d", 9000, 1), ("c", 90_000, 7000), ("b", 20, 100), ("a", 40, 5000)):
        stored_ago(database, name, age_s, takes_ms)
    judge = Evaluator(database)
    for so_far in ("ab", "abc", "abcd"):
        judge.evaluate()
        assert judged(database) == list(so_far)


def test_a_restart_goes_on_from_the_oldest_that_was_left(database, monkeypatch):
    monkeypatch.setattr(evaluator, "PASS_S", 0)
    stored_ago(database, "a", 9000)
    stored_ago(database, "b", 900, takes_ms=2)
    assert not Evaluator(database).evaluate(everything=True)
    assert notes.second(database, notes.JUDGED) == pytest.approx(time.time() - 9000, abs=200)
    stored_ago(database, "before the note", 90_000)
    judge_all(database)
    assert judged(database) == ["a", "b"]


def test_a_write_that_lands_after_it_was_given_up_is_not_repeated(database, monkeypatch):
    def times_out(*arguments):
        late.append(arguments)
        raise StoreError("no answer")

    stored_ago(database, "once", 10)
    judge, late = Evaluator(database), []
    with monkeypatch.context() as patched, pytest.raises(StoreError):
        patched.setattr(database, "insert", times_out)
        judge.evaluate()
    assert judge.evaluate()
    database.insert(*late[0])
    assert judged(database) == ["once"]


def test_more_than_a_run_holds_in_one_slot_and_the_last_nanoseconds_are_judged(database, monkeypatch):
    monkeypatch.setattr(agenda, "MAX_REQUESTS", 2)
    sent = [Request(f"r{n}", NOW, NOW + 1) for n in range(5)] + [Request("z", 2**63 - 9, 2**63 - 2)]
    send(database, *sent)
    judge_all(database)
    assert judged(database) == [row.id for row in sent]


def test_evidence_that_comes_late_revises_the_verdicts_and_they_outlive_it(database):
    records = CASES["gc_pause"][0]()
    send_all(database, records, "pauses")
    judge_all(database)
    assert "gc_pause" not in causes(database)
    send(database, pauses=records.pauses)
    judge_all(database)
    revised = rows(database, "verdicts")
    assert "gc_pause" in causes(database)
    empty(database, "steps", "notes")
    judge_all(database)
    assert rows(database, "verdicts") == revised


def test_waits_that_come_late_revise_the_verdicts(database):
    send_all(database, records := adapters(), "waits")
    judge_all(database)
    assert "lora_load" not in causes(database)
    send(database, waits=records.waits)
    judge_all(database)
    assert "lora_load" in causes(database)


def test_a_verdict_that_was_imported_stands(database):
    records = Engine(seconds=2).run()
    records.verdicts = [replace(verdict, version=1) for verdict in diagnose(records)][1:]
    send_all(database, records)
    judge_all(database)
    assert rows(database, "verdicts")[1:] == records.verdicts


@pytest.mark.usefixtures("causes_may_fail")
def test_verdicts_that_lack_a_failing_cause_are_made_again_at_the_next_start(database, monkeypatch):
    send_all(database, CASES["gc_pause"][0]())
    with monkeypatch.context() as patch:
        patch.setitem(vars(gc_pause.CAUSE), "holds", lambda _: 1 / 0)
        judge_all(database)
    assert {tuple(verdict.failed_causes) for verdict in rows(database, "verdicts")} == {("gc_pause",)}
    assert "batch_size" in causes(database)
    notes.put(database, notes.JUDGED, int(time.time()) + 5)
    monkeypatch.setattr(database, "settled_s", lambda: int(time.time()) + 5)
    judge_all(database)
    assert not any(verdict.failed_causes for verdict in rows(database, "verdicts"))
    assert "gc_pause" in causes(database)


def test_a_judges_process_gives_the_same_verdicts(database, monkeypatch):
    monkeypatch.setattr(evaluator, "MOST_IN_THREAD", 0)
    send_all(database, Engine(seconds=2).run())
    judge_all(database)
    here = rows(database, "verdicts")
    empty(database, "verdicts", "notes")
    monkeypatch.setattr("laggard.collector.judging.job.diagnose", None)  # Only another process can succeed now.
    judge = Evaluator(database, judges=1)
    with closing(judge):
        judge_all(database, judge)
    assert rows(database, "verdicts") == here
    assert all(verdict.from_steps for verdict in here)


@pytest.mark.parametrize(("answered_after_s", "times", "gives_way"), [(0.5, 9, False), (5, 2, False), (5, 4, True)])
def test_verdicts_give_way_only_to_slow_ingest(answered_after_s, times, gives_way):
    pressure = Pressure()
    for _ in range(times):
        pressure.answered("agent", answered_after_s)
    assert pressure.is_high == gives_way


def of_replica(name, records):
    for request in records.requests:
        request.engine_ids, request.id, request.model = [request.id], name + request.id, "m"
    for row in (row for _, own in records.tables() for row in own):
        row.replica = name
    return records


def verdicts_after(database, *groups):
    """Each group of records is sent and judged before the next."""
    empty(database)
    judge = Evaluator(database)
    for group in groups:
        for records in group:
            send_all(database, records)
        judge_all(database, judge)
    return [verdict for verdict in rows(database, "verdicts") if verdict.replica == "a"]


def test_a_cause_from_a_part_of_the_fleet_goes_when_the_rest_is_too_much_to_read(database, monkeypatch):
    monkeypatch.setattr("laggard.store.queries.slots.MAX_OTHERS", 200)
    full = of_replica("a", Engine(seconds=5, rate=12, slots=3).run())
    idle = of_replica("b", Engine(seconds=9, rate=2, seed=3).run())
    many = Records([Request(f"c{n}", ns(n * 10), ns(n * 10 + 50), replica="c", model="x") for n in range(1500)])
    assert any("replica_imbalance" in verdict.causes for verdict in verdicts_after(database, [full, idle]))
    assert verdicts_after(database, [full, idle], [many]) == verdicts_after(database, [full, idle, many])


def test_a_slot_that_is_not_due_between_two_that_are_still_teaches_the_later(database):
    own = of_replica("a", Engine(seconds=48, rate=3).run())
    for t_ms in (2500, 43_000):  # These waited, so the peer's rows make only their slots due.
        min(own.requests, key=lambda request: abs(request.end_ns - ns(t_ms))).start_ns -= 300 * 10**6
    peer = Records(
        [Request(f"b{n}", ns(100 + n * 2600), ns(500 + n * 2600), replica="b", model="m") for n in range(18)]
    )
    assert verdicts_after(database, [own], [peer]) == verdicts_after(database, [own, peer])


def test_a_replica_whose_judging_fails_holds_up_no_other(database, monkeypatch):
    def fails_on_one(evidence, requests, *rest):
        if requests[0].replica == "bad":
            raise MemoryError
        return diagnose(evidence, requests, *rest)

    send(database, Request("x", ns(0), ns(9000), replica="bad"), Request("y", ns(8999), ns(9000), replica="a"))
    monkeypatch.setattr("laggard.collector.judging.job.diagnose", fails_on_one)
    judge = Evaluator(database)
    for _ in range(2):
        with pytest.raises(MemoryError):
            judge.evaluate()
    assert judged(database) == ["y"]


def test_a_verdict_on_the_tail_alone_gives_way_to_that_on_its_slot(database, monkeypatch):
    records = of_replica("a", Engine(seconds=3, rate=5).run())
    records.requests.append(Request("c", ns(30_000), ns(34_000), "cancelled", replica="a", queued_ns=ns(30_001)))
    at_once = verdicts_after(database, [records])
    empty(database, "verdicts", "learned", "notes")
    monkeypatch.setattr(agenda, "OVERDUE_S", -60)
    judge, behind = Evaluator(database), Evaluator(database)
    judge.evaluate()
    assert rows(database, "verdicts")[-1] != at_once[-1]
    judge_all(database, judge)
    behind._look_for_rows()
    runs = behind._agenda.runs(everything=True)
    behind._workers[0].begin([runs[0].slots], tail_only=True)()  # As another collector's that lands late.
    assert rows(database, "verdicts") == at_once
