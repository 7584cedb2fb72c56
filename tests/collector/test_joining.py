"""The live join: one request for a call, whoever tells of it, however late and however often."""

from dataclasses import replace

import pytest

from laggard.collector.ingest import Intake
from laggard.collector.joining.joiner import SKIPPED_PASSES, Joiner
from laggard.records.rows import Process, Records, Request
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.runtime.codec import Batch
from laggard.runtime.config.flow_rules import FlowRules
from laggard.store.database import StoreError
from laggard.store.queries import progress
from tests.support.collecting import join_all, judge_all, rows, send, send_spans
from tests.support.rows import request
from tests.support.spans import at, span, vllm_span
from tests.support.stores import empty, roll_up_now, sizes

SECOND = 10**9
ENGINE, ENGINES_TRACE = request("cmpl-a", at(0), gaps=[100] * 9, sources=["recorder"], replica="pod")
AT_PROXY = Request("cmpl-a", at(-3), at(1003), observer="client", sources=["proxy"], replica="pod")
CHAT = {"gen_ai.operation.name": "chat"}


@pytest.fixture(autouse=True)
def emptied(database):
    empty(database)


def calls(database):
    return sorted((row.id, row.sources) for row in rows(database))


def later(row, ns):
    return replace(row, start_ns=row.start_ns + ns, end_ns=row.end_ns + ns)


def test_resends_latecomers_and_restarts_add_no_request(database):
    late, alone = vllm_span(), vllm_span("cmpl-b-0")
    for _ in range(2):
        send(database, AT_PROXY)
        send(database, ENGINE)
        join_all(database)
    assert calls(database) == [("cmpl-a", ["recorder", "proxy"])]
    for _ in range(2):
        send_spans(database, late, alone)
        send(database, ENGINE, AT_PROXY)
        join_all(database)
        assert calls(database) == [("cmpl-a", ["recorder", "spans", "proxy"]), ("cmpl-b", ["spans"])]


def test_a_gateway_that_holds_or_fails_calls_revises_their_rows_rollups_and_verdicts(database):
    served = [
        request(f"cmpl-{n:016x}", at(200 * n), gaps=[10] * 7, sources=["recorder"], request_bytes=90, http_status=200)[
            0
        ]
        for n in range(15)
    ]
    send(database, *served)
    judge_all(database)
    roll_up_now(database)
    for row, held_s in zip(served, [2] * 5 + [12] * 10, strict=True):
        seen = Request(row.id, row.start_ns - 1, row.end_ns + held_s * SECOND, observer="client", sources=["proxy"])
        seen.request_bytes, seen.http_status = 90, 200
        if row in served[10:]:
            seen.id, seen.outcome, seen.http_status = f"proxy-{row.start_ns:016x}", "failed", 502
        send(database, seen)
    join_all(database)
    judge_all(database)
    report = stored.report(database, TimeRange())
    assert (report["requests"], report["failed"], report["failures"]) == (10, 5, {"HTTP 502": 5})
    assert report["latency_ms"]["e2e"]["p99"] == pytest.approx(12_100, abs=10)
    assert max(verdict.own_ms for verdict in rows(database, "verdicts")) < 300
    assert sizes(database, "requests", "verdicts", "rollup_minute", "rollup_hour") == [15] * 4
    roll_up_now(database)
    sql = "SELECT outcome, sum(samples), round(max(max_ms)) FROM rollup_hour WHERE metric = 'e2e' GROUP BY 1 ORDER BY 1"
    assert database.rows(sql) == [("completed", 10, 12_099), ("failed", 5, 12_099)]


def test_an_engines_rows_that_come_from_a_spool_give_their_phases_to_the_proxys(database):
    send(database, AT_PROXY)
    join_all(database)
    judge_all(database)
    send(database, ENGINE, traces=[ENGINES_TRACE])
    join_all(database)
    judge_all(database)
    [row], [trace], [verdict] = (rows(database, table) for table in ("requests", "traces", "verdicts"))
    assert (row.end_ns, row.first_token_ns) == (AT_PROXY.end_ns, ENGINE.first_token_ns)
    assert (trace.end_ns, trace.chunk_ns) == (row.end_ns, ENGINES_TRACE.chunk_ns)
    assert (verdict.end_ns, verdict.output_tokens) == (row.end_ns, ENGINE.output_tokens)


@pytest.mark.parametrize(
    ("name", "skew_s", "requests"),
    [("cmpl-a", 360, 1), ("cmpl-0123456789abcdef", -360, 1), ("cmpl-0123456789abcdef", 86_400, 1), ("7", 86_400, 2)],
)
def test_hosts_whose_clocks_differ_tell_of_one_request(database, name, skew_s, requests):
    for row in (replace(ENGINE, id=name), later(replace(AT_PROXY, id=name), skew_s * SECOND)):
        send(database, row)
        join_all(database)
    assert len(rows(database)) == requests


def test_a_view_with_the_same_end_as_the_engines_hides_neither(database):
    send(database, replace(AT_PROXY, end_ns=ENGINE.end_ns))
    join_all(database)
    send(database, ENGINE)
    database.command("OPTIMIZE TABLE requests_rows FINAL") if database.is_embedded else None
    join_all(database)
    assert calls(database) == [("cmpl-a", ["recorder", "proxy"])]


def test_a_load_tools_file_that_is_imported_joins_the_run_that_was_recorded(database):
    send(database, ENGINE)
    of_tool = replace(AT_PROXY, id="0", sources=["client"], replica="", output_tokens=ENGINE.output_tokens)
    assert send(database, of_tool, imported=True) == {"requests": 1}
    join_all(database)
    assert send(database, of_tool, imported=True) == {}
    assert calls(database) == [("cmpl-a", ["recorder", "client"])]


def test_while_one_source_sends_an_import_waits_a_few_passes_and_a_view_for_none(database):
    joiner = Joiner(database, FlowRules())
    send(database, ENGINE)
    joiner.settle()
    send(database, AT_PROXY)
    joiner.settle()
    assert calls(database) == [("cmpl-a", ["recorder", "proxy"])]

    empty(database)
    send(database, ENGINE)
    joiner.settle()
    send(database, replace(AT_PROXY, sources=["client"]), imported=True)
    for _ in range(SKIPPED_PASSES + 1):
        joiner.settle()
    assert calls(database) == [("cmpl-a", ["recorder", "client"])]


def test_a_request_whose_views_have_expired_is_not_made_again_from_a_part_of_them(database):
    send(database, ENGINE, AT_PROXY)
    join_all(database)
    before = rows(database)
    empty(database, "inbox")
    send(database, AT_PROXY)
    join_all(database)
    assert rows(database) == before


@pytest.mark.parametrize("table", ["inbox", "traces", "verdicts", "requests"])
def test_a_crash_at_any_write_is_made_up_for(database, monkeypatch, table):
    def failing(name, rows, insert=database.insert):
        if name == table:
            raise StoreError("killed")
        insert(name, rows)

    send(database, ENGINE, AT_PROXY, traces=[ENGINES_TRACE])
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(database, "insert", failing)
        join_all(database)
    join_all(database)
    assert calls(database) == [("cmpl-a", ["recorder", "proxy"])]
    assert [trace.end_ns for trace in rows(database, "traces")] == [AT_PROXY.end_ns]


def test_a_proxys_call_waits_for_an_engine_that_is_heard_and_the_wait_is_known(database):
    joiner = Joiner(database, FlowRules())
    send(database, replace(AT_PROXY, id="alone"))
    joiner.settle()
    assert calls(database) == [("alone", ["proxy"])]
    send(database, later(AT_PROXY, 1), processes=[Process(at(0), "api")])
    joiner.settle()
    assert len(rows(database)) == 1
    assert progress.of_sources(database, at(0))[-1].until_ns <= AT_PROXY.end_ns + 1
    send(database, ENGINE)
    joiner.settle()
    assert calls(database) == [("alone", ["proxy"]), ("cmpl-a", ["recorder", "proxy"])]


def test_senders_of_views_are_told_to_come_back_while_the_join_is_behind(database):
    intake = Intake(database, join_is_behind=lambda: True)
    with pytest.raises(StoreError, match="try again"):
        intake.take_spans([vllm_span()], 0)
    with pytest.raises(StoreError, match="try again"):
        intake.take_batches([Batch("agent", 1, Records([AT_PROXY])).in_columns()])
    assert intake.take_batches([Batch("agent", 1, Records([ENGINE])).in_columns()]) == [{"requests": 1}]


def test_a_late_span_of_another_sequence_adds_its_tokens_and_no_request(database):
    for made in (vllm_span("cmpl-a-0"), vllm_span("cmpl-a-1")):
        send_spans(database, made)
        join_all(database)
    assert [(row.id, row.output_tokens) for row in rows(database)] == [("cmpl-a", 16)]


def test_a_late_decode_leg_joins_its_prefill_leg_and_later_prefill_legs_wait_for_theirs(database):
    def leg(name, replica, output, after_ms):
        return later(replace(vllm_span(f"cmpl-{name}-0", output=output), replica=replica), after_ms * 10**6)

    joiner = Joiner(database, FlowRules())
    for made, requests in ((leg("a", "p", 1, 0), 1), (leg("a", "d", 9, 1001), 1), (leg("b", "p", 1, 90_000), 1)):
        send_spans(database, made)
        joiner.settle()
        assert len(rows(database)) == requests
    send_spans(database, leg("b", "d", 9, 91_001))
    joiner.settle()
    assert [(row.replica, len(row.span_ids)) for row in rows(database)] == [("d", 2)] * 2


def test_a_call_whose_wrapper_comes_in_a_later_export_is_one_request(database):
    wrapper = span("chat", 0, 510, None, CHAT)
    for made in (span("chat", 5, 500, wrapper, CHAT), wrapper):
        send_spans(database, made)
        join_all(database)
    assert [row.end_ns for row in rows(database)] == [at(510)]


def test_a_failed_call_is_no_failed_request_while_a_retry_may_follow(database):
    root, joiner = span("ask", 0, 900), Joiner(database, FlowRules())
    send_spans(database, span("chat", 5, 100, root, CHAT, failed=True))
    joiner.settle()
    assert rows(database) == []
    send_spans(database, span("chat", 200, 800, root, CHAT), root)
    join_all(database, joiner)
    assert [(row.outcome, row.attempts) for row in rows(database)] == [("completed", 2)]


def test_a_store_whose_clock_is_set_back_loses_no_view(database, monkeypatch):
    joiner = Joiner(database, FlowRules())
    with monkeypatch.context() as ahead:
        ahead.setattr(database, "settled_s", lambda real=database.settled_s: real() + 600)
        join_all(database, joiner)
    send(database, AT_PROXY)
    join_all(database, joiner)
    assert calls(database) == [("cmpl-a", ["proxy"])]
