"""The live join: one row for a call, whoever tells of it, in whatever order and however often."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from laggard.codec import Batch
from laggard.collector import inbox as inbox_module
from laggard.collector.inbox import Inbox
from laggard.flow_rules import FlowRules
from laggard.records.rows import PROXY, Process, Records, Request
from laggard.records.summary import TimeRange
from laggard.sources.merge import Seen
from laggard.sources.pending import HOLD_NS, Pending
from laggard.store import read
from laggard.store.database import Database, StoreError
from laggard.store.migrate import migrate
from tests.support.rows import request
from tests.support.spans import at, vllm_span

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
    span = vllm_span()
    with Inbox(database, FlowRules()) as inbox:
        send(inbox, 1, AT_PROXY)
        send(inbox, 2, ENGINE)
        send(inbox, 2, ENGINE)
    assert stored(database) == [("cmpl-a", ["recorder", "proxy"])]
    alone = vllm_span("cmpl-b-0")
    for _ in range(2):
        with Inbox(database, FlowRules()) as inbox:
            inbox.take_spans([span, alone], 0)
            send(inbox, 1, AT_PROXY)
        assert sorted(stored(database)) == [("cmpl-a", ["recorder", "proxy"]), ("cmpl-b", ["spans"])]


def test_what_was_acknowledged_outlives_a_crash(database, monkeypatch):
    crashed = Inbox(database, FlowRules())
    crashed.take_spans([vllm_span()], 0)
    send(crashed, 1, AT_PROXY)
    monkeypatch.setattr(inbox_module, "MAX_WAITING", 1)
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
    late = replace(ENGINE, sources=["spans"], span_ids=["2"], replica="the same engine, by its service's name")
    assert Pending(FlowRules()).not_among([joined], [[Seen(late)]]) == []


def test_a_late_decode_leg_is_kept_and_later_prefill_legs_wait_for_theirs():
    pending, now = Pending(FlowRules()), time.time_ns()
    prefill = replace(ENGINE, sources=["spans"], span_ids=["1"], output_tokens=1, replica="p")
    decode = replace(prefill, span_ids=["2"], output_tokens=9, replica="d", start_ns=prefill.end_ns, end_ns=at(9000))
    assert len(pending.not_among([prefill], [[Seen(decode)]])) == 1
    pending.add_rows([Seen(prefill)], now)
    assert pending.due(now + 10 * HOLD_NS) == []
    pending.add_rows([Seen(decode)], now + 10 * HOLD_NS)
    [[both]] = pending.due(now + 11 * HOLD_NS)
    assert both.request.span_ids == ["1", "2"]
