"""The same rows give the same store and the same report, in any order, with any delay, and however often they come."""

import random
from dataclasses import replace
from functools import cache, partial

import pytest

from laggard.collector.joining.joiner import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.records.rows import INSTANTS, TABLES, Pause, Records, Request, Trace
from laggard.records.summary import TimeRange
from laggard.reports.report import build_report
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.spans import Kind
from laggard.store import rolling
from laggard.store.queries.summary import summarize
from tests.support import spans
from tests.support.collecting import join_all, judge_all, rows, send, send_spans
from tests.support.engine_model import ORIGIN, Engine, Job, ns
from tests.support.stores import empty

SECOND = 10**9
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m"}


def at_the_proxy(row, rng):
    """Its clock is 6 minutes ahead. A gateway behind it holds some calls."""
    held_ns = rng.choice([0] * 8 + [2 * SECOND, 12 * SECOND])
    seen = Request(row.id, row.start_ns - 10**6, row.end_ns + 10**6 + held_ns, observer="client", sources=["proxy"])
    seen.first_chunk_ns, seen.request_bytes, seen.replica = row.first_chunk_ns + held_ns, row.request_bytes, "edge"
    for name in INSTANTS:
        if getattr(seen, name) is not None:
            setattr(seen, name, getattr(seen, name) + 360 * SECOND)
    return seen


def failed_by_the_gateway(row):
    """The proxy never learns its id."""
    seen = Request(f"proxy-{row.start_ns:016x}", row.start_ns - 10**6, row.end_ns + 12 * SECOND, "failed", "client")
    return replace(seen, sources=["proxy"], replica="edge", http_status=502, request_bytes=row.request_bytes)


def spans_of(row, number):
    start_ms, end_ms = ((t_ns - spans.T0) / 1e6 for t_ns in (row.start_ns, row.end_ns))
    root = spans.span("ask", start_ms - 50, end_ms + 80, kind=Kind.SERVER, service="app")
    failed = spans.span("chat", start_ms - 40, start_ms - 20, root, CHAT, kind=Kind.CLIENT, failed=True)
    call = spans.span("chat", start_ms - 5, end_ms + 5, root, CHAT | {"gen_ai.response.id": row.id}, kind=Kind.CLIENT)
    return [replace(each, trace_id=f"{number + 1:032x}") for each in (root, failed, call)]


@cache
def sendings():
    """What the sources send, in the order in which it happened."""
    rng = random.Random(0)
    long_prompt = Job("long", 9000, 30_000, 900, "dune")
    engine = Engine(
        seconds=24, rate=5, ranks=2, jobs=[long_prompt], slow=[(14_000, 19_000, 2.5, 1)], stops=[(5000, 900)]
    )
    records = engine.run()
    records.pauses.append(Pause("engine", "gc", ns(5000), ns(5900)))
    proxy, exports = Records(), [[] for _ in range(5)]
    for number, row in enumerate(records.requests):
        row.engine_ids, row.id = [row.id], f"cmpl-{number:016x}"
        row.observer, row.sources, row.request_bytes = "server", ["recorder"], 300
        if number % 9 == 0:
            records.traces.append(Trace(row.id, row.end_ns, chunk_ns=[row.first_chunk_ns, row.max_gap_end_ns]))
        if number % 10 == 3:
            proxy.requests.append(failed_by_the_gateway(row))
        elif number % 10 == 6:
            for place, span in enumerate(spans_of(row, number)):  # Each apart, and in another order for each trace.
                exports[(number // 10 + 2 * place) % len(exports)].append(span)
        else:
            proxy.requests.append(at_the_proxy(row, rng))
    found = [(export[-1].end_ns, partial(_spans, export)) for export in exports]
    for source, every_s in ((records, 4), (proxy, 5)):
        batches = {}
        for name, own in source.tables():
            for row in own:
                turn = (getattr(row, TABLES[name].time) - ORIGIN) // (every_s * SECOND)
                batches.setdefault((turn, name in ("ranks", "pauses")), {}).setdefault(name, []).append(row)
        found += [(ORIGIN + turn * every_s * SECOND, partial(_batch, tables)) for (turn, _), tables in batches.items()]
    return [sending for _, sending in sorted(found, key=lambda pair: pair[0])], len(records.requests)


def _spans(some, database):
    send_spans(database, *some)


def _batch(tables, database):
    send(database, *tables.get("requests", ()), **{name: own for name, own in tables.items() if name != "requests"})


def contents(database):
    found = {table: rows(database, table) for table in ("requests", "traces", "flows", "verdicts")}
    for table in ("rollup_minute", "rollup_hour"):
        source = rolling.unrolled(database, TimeRange()).current(table)
        found[table] = database.rows(
            f"SELECT period, metric, replica, outcome, observer, sumMap(bins) FROM {source} GROUP BY ALL ORDER BY ALL"
        )
    return found | {"report": build_report(summarize(database, TimeRange()))}


@pytest.fixture(scope="module")
def in_order(database):
    for sending in sendings()[0]:
        sending(database)
    join_all(database)
    judge_all(database)
    return contents(database)


def test_each_call_is_one_request_as_its_user_saw_it(in_order):
    report, calls = in_order["report"], sendings()[1]
    assert report["requests"] + report["failed"] == len(in_order["verdicts"]) == calls
    assert report["failed"] == len(range(3, calls, 10))
    assert all(len(row.sources) == 2 for row in in_order["requests"])
    assert report["latency_ms"]["e2e"]["p95"] > 12_000
    assert {"gc_pause", "rank_straggler", "prefill_stall"} <= {
        name for each in in_order["verdicts"] for name in each.causes
    }


@pytest.mark.parametrize("seed", range(3))
def test_any_order_and_any_delay_give_the_same_store_and_report(database, in_order, seed):
    rng, sent = random.Random(seed), sendings()[0]
    empty(database)
    order = rng.sample(sent, len(sent)) + rng.sample(sent, 5)
    joiner, evaluator = Joiner(database, FlowRules()), Evaluator(database)
    for sending in order:
        sending(database)
        if rng.random() < 0.25:
            joiner.settle(everything=rng.random() < 0.7)
        if rng.random() < 0.15:
            evaluator.evaluate(everything=rng.random() < 0.7)
        if rng.random() < 0.1:
            rolling.roll_up(database)
        if rng.random() < 0.03:  # The collector is killed.
            joiner, evaluator = Joiner(database, FlowRules()), Evaluator(database)
    join_all(database, joiner)
    judge_all(database, evaluator)
    found = contents(database)
    for name, expected in in_order.items():
        assert found[name] == expected, name
