"""The live join: one row for a call, whoever tells of it, in whatever order and however often."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from lab.process import eventually
from laggard.codec import Batch
from laggard.collector import joiner, waiting
from laggard.collector.inbox import Inbox
from laggard.flow_rules import FlowRules
from laggard.records.rows import PROXY, Process, Records, Request
from laggard.records.summary import TimeRange
from laggard.sources.late import Stored
from laggard.sources.merge import Seen
from laggard.sources.pending import HOLD_NS, Pending
from laggard.store import read
from laggard.store.database import Database, StoreError
from laggard.store.migrate import migrate
from tests.support.rows import request
from tests.support.spans import at, span, vllm_span

ENGINE = request("cmpl-a", at(0), gaps=[100] * 9, sources=["recorder"], replica="pod")[0]
AT_PROXY = Request("cmpl-a", at(-3), at(1003), observer="client", sources=["proxy"], replica="pod")
PARTS = [Process(at(0), "api"), Process(at(0), PROXY)]


@pytest.fixture
def database(tmp_path):
    with closing(Database.embedded(tmp_path / "store")) as database:
        migrate(database)
        yield database


def stored(database):
    return [(row.id, row.sources) for row in read.page(database, "requests", TimeRange())[0]]


def send(inbox, number, *rows):
    inbox.take_batch(Batch("agent", number, Records(list(rows), processes=PARTS)))


def test_resends_latecomers_and_restarts_add_no_row(database):
    late = vllm_span()
    with Inbox(database, FlowRules()) as inbox:
        send(inbox, 1, AT_PROXY)
        send(inbox, 2, ENGINE)
        send(inbox, 2, ENGINE)
    assert stored(database) == [("cmpl-a", ["recorder", "proxy"])]
    alone = vllm_span("cmpl-b-0")
    for _ in range(2):
        with Inbox(database, FlowRules()) as inbox:
            inbox.take_spans([late, alone], 0)
            send(inbox, 1, AT_PROXY)
        assert sorted(stored(database)) == [("cmpl-a", ["recorder", "proxy"]), ("cmpl-b", ["spans"])]


def test_what_was_acknowledged_outlives_a_crash(database, monkeypatch):
    crashed = Inbox(database, FlowRules())
    crashed.take_spans([vllm_span()], 0)
    send(crashed, 1, AT_PROXY)
    monkeypatch.setattr(joiner, "MAX_LAG_S", -1)
    with pytest.raises(StoreError, match="try again"):
        crashed.take_spans([vllm_span("cmpl-c-0")], 0)
    assert stored(database) == []
    with Inbox(database, FlowRules()):
        pass
    assert stored(database) == [("cmpl-a", ["spans", "proxy"])]


def test_a_row_waits_only_for_sources_that_were_heard_lately():
    pending, now = Pending(FlowRules()), time.time_ns()
    pending.heard_from("spans", now)
    pending.add_rows([Seen(ENGINE)], now)
    assert len(pending.due(now)) == 1
    pending.heard_from("proxy", now)
    assert (pending.due(now + HOLD_NS - 1), len(pending.due(now + HOLD_NS))) == ([], 1)
    pending.add_rows([Seen(AT_PROXY)], now + 1)
    [call] = pending.due(now + 1)
    pending.done([call])
    assert (len(call), len(pending), pending.oldest_ns) == (2, 0, None)


def test_a_late_span_of_another_sequence_adds_no_row():
    joined = replace(ENGINE, sources=["recorder", "spans"], span_ids=["1"])
    late = replace(ENGINE, sources=["spans"], span_ids=["2"], engine_ids=["cmpl-a-1"], replica="by its service's name")
    assert Stored([joined]).new([[Seen(late)]]) == []


def test_a_late_decode_leg_is_kept_and_later_prefill_legs_wait_for_theirs():
    pending, now = Pending(FlowRules()), time.time_ns()
    prefill = replace(ENGINE, sources=["spans"], span_ids=["1"], output_tokens=1, replica="p")
    decode = replace(prefill, span_ids=["2"], output_tokens=9, replica="d", start_ns=prefill.end_ns, end_ns=at(9000))
    assert len(Stored([prefill]).new([[Seen(decode)]])) == 1
    pending.prefill_replicas.update(Stored([prefill]).prefill_replicas(decode))
    pending.add_rows([Seen(prefill), Seen(replace(prefill, id="guard", span_ids=["3"], replica="another"))], now)
    [one_token] = pending.due(now + HOLD_NS)
    pending.done([one_token])
    assert pending.due(now + 10 * HOLD_NS) == []
    pending.add_rows([Seen(decode)], now + 10 * HOLD_NS)
    [[both]] = pending.due(now + 11 * HOLD_NS)
    assert both.request.span_ids == ["1", "2"]


def test_a_call_whose_wrapper_comes_in_a_later_export_is_one_row():
    pending, chat = Pending(FlowRules()), {"gen_ai.operation.name": "chat"}
    wrapper = span("chat", 0, 510, None, chat)
    for now, made in enumerate((span("chat", 5, 500, wrapper, chat), wrapper)):
        pending.add_spans([made], now)
        assert pending.due(now) == []
    [[seen]] = pending.due(2 * HOLD_NS)
    assert seen.request.end_ns == at(510)


def test_an_engines_span_waits_for_a_caller_that_has_never_sent():
    pending, call = Pending(FlowRules()), span("chat", -5, 1005, None, {"gen_ai.operation.name": "chat"})
    pending.add_spans([vllm_span(parent=call)], 0)
    assert pending.due(5 * 10**9) == []
    pending.add_spans([call], 5 * 10**9)
    assert list(map(len, pending.due(5 * 10**9))) == [2]


def test_a_wall_clock_that_steps_back_holds_up_no_row(database, monkeypatch):
    with Inbox(database, FlowRules()) as inbox:
        send(inbox, 1, AT_PROXY)
        monkeypatch.setattr(time, "time_ns", lambda real=time.time_ns: real() - 3600 * 10**9)
        send(inbox, 2, ENGINE)
        eventually(lambda: stored(database), 20)


def test_the_recorder_goes_straight_to_its_table_again_once_it_is_alone(database, monkeypatch):
    inbox = Inbox(database, FlowRules())
    send(inbox, 1, ENGINE)
    database.command("TRUNCATE TABLE processes")
    monkeypatch.setattr(time, "monotonic_ns", lambda real=time.monotonic_ns: real() + 60 * 10**9)
    inbox.take_batch(Batch("agent", 2, Records([replace(ENGINE, id="cmpl-b")])))
    assert stored(database) == [("cmpl-b", ["recorder"])]


def test_a_store_whose_clock_is_set_back_loses_no_entry(database, monkeypatch):
    inbox = Inbox(database, FlowRules())
    with monkeypatch.context() as ahead:
        ahead.setattr(waiting, "now_s", lambda database, real=waiting.now_s: real(database) + 600)
        inbox._joiner._settle(last=False)
    with inbox:
        send(inbox, 1, AT_PROXY)
    assert stored(database) == [("cmpl-a", ["proxy"])]
