"""Legs come from two agents, in any order."""

from dataclasses import replace

import pytest

from laggard.collector.joining import joiner
from laggard.collector.joining.joiner import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.records.rows import NO_DECODE_LEG
from laggard.records.verdicts import UNEXPLAINED, charges_of
from laggard.runtime.config.flow_rules import FlowRules
from laggard.store import rolling
from tests.diagnosis.test_legs import LONG_PROMPT
from tests.sources.test_join import outside
from tests.sources.test_join_legs import legs
from tests.support.collecting import join_all, judge_all, rows, send
from tests.support.pools import apart, together
from tests.support.rows import MS, NOW
from tests.support.stores import empty, roll_up_now


@pytest.fixture(autouse=True)
def emptied(database):
    empty(database)


def send_replica(database, records, replica, tables=("requests", "steps", "ranks", "processes")):
    own = {name: [row for row in getattr(records, name) if row.replica == replica] for name in tables}
    send(database, *own.pop("requests", ()), **own)


def main_charge(database, name):
    return charges_of(next(each for each in rows(database, "verdicts") if each.id == name))[0]


@pytest.mark.parametrize("order", [("prefill", "decode"), ("decode", "prefill")])
def test_a_late_engine_leaves_one_request_one_verdict_and_one_count_for_each_call(database, order):
    records, evaluator = apart(jobs=LONG_PROMPT), Evaluator(database)
    for replica in order:
        send_replica(database, records, replica)
        join_all(database)
        judge_all(database, evaluator)
        rolling.roll_up(database)
    roll_up_now(database)
    expected = together(records)
    assert (rows(database), rows(database, "legs")) == (expected.requests, expected.legs)
    assert [(each.id, each.leg) for each in rows(database, "verdicts")] == [(each.id, "") for each in expected.requests]
    assert main_charge(database, "r3100")["culprits"][0]["request"] == "p-long"
    counted = "SELECT replica, outcome, sum(samples) FROM rollup_hour WHERE metric = 'e2e' GROUP BY ALL"
    assert list(map(tuple, database.rows(counted))) == [("decode", "completed", 81)]


def test_late_steps_of_the_prefill_engine_revise_the_verdict_on_the_call(database):
    records, evaluator = apart(prefill={"held_back": (3000, 3800)}), Evaluator(database)
    send_replica(database, records, "decode")
    send_replica(database, records, "prefill", ["requests"])
    join_all(database)
    judge_all(database, evaluator)
    assert not any(each.from_steps for each in rows(database, "verdicts"))
    send_replica(database, records, "prefill", ["steps"])
    judge_all(database, evaluator)
    judge_all(database, evaluator)  # The first has only judged the legs.
    assert all(each.from_steps for each in rows(database, "verdicts"))
    assert main_charge(database, "r3100")["cause"] == UNEXPLAINED


@pytest.mark.parametrize("first", [0, 1])
def test_a_leg_is_no_request_while_the_other_may_yet_come(database, first):
    pair, live = legs(decode_id="cmpl-another"), Joiner(database, FlowRules())
    send(database, pair[first])
    live.settle()
    assert (rows(database), len(rows(database, "legs"))) == ([], 1 - first)
    send(database, pair[1 - first])
    live.settle()
    send(database, outside(replace(pair[1], start_ns=pair[0].start_ns)))
    live.settle()
    assert [(each.id, each.prefill_id, each.observer) for each in rows(database)] == [
        (pair[1].id, pair[0].id, "client")
    ]


def test_a_prefill_leg_is_given_up_only_if_no_decode_engine_is_at_work_on_its_call(database, monkeypatch):
    monkeypatch.setattr(joiner, "WAIT_FOR_DECODE_LEG_S", 0)
    (served, decode), (dropped, _) = legs(), legs("cmpl-dropped", NOW + MS)
    send(database, served, dropped, running=[replace(decode, outcome="running")])
    Joiner(database, FlowRules()).settle()
    assert [(each.id, each.finish_reason) for each in rows(database)] == [(dropped.id, NO_DECODE_LEG)]
