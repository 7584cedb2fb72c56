"""A tail that the judge has not reached: 1,000 calm requests, then 600 that queue for about 5 s."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laggard.cli import explain
from laggard.cli.check import render_check
from laggard.cli.report import render_report
from laggard.cli.whatif import render_whatif
from laggard.collector.api.routes import QUESTIONS, Call
from laggard.records.latency import measure
from laggard.records.rows import Records, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.verdicts import set_charges
from laggard.reports import stored
from laggard.reports.objectives.stored import check
from laggard.reports.of_files import summary
from laggard.reports.page import Findings, render_page
from laggard.reports.report import build_report
from laggard.reports.tail.timeline import tail_timeline
from laggard.runtime.codec import Batch
from laggard.runtime.config.objectives import parse_objective
from laggard.store.queries import rollups, verdicts
from laggard.store.write import write_batch
from tests.grafana import expand
from tests.support.rows import MS, NOW, request

HOUR_NS = 3600 * 10**9
JUDGED = {  # Which of the 600 have a verdict. The last is the slowest.
    "none": slice(0),
    "a few": slice(-3, None),
    "most of the tail": slice(-12, None),
    "the tail": slice(-20, None),
    "all": slice(None),
}


def verdict_on(row):
    ms = measure(row)
    charges = [{"cause": "queueing", "ms": ms["queue"], "basis": "measured", "culprits": []}]
    parts = ["queueing"], [ms["queue"]], [ms["queue"]], [0.0]
    verdict = Verdict(row.id, row.end_ns, 1, ms["e2e"], ms["e2e"] - ms["queue"], *parts, ttft_ms=ms["ttft"])
    return set_charges(verdict, charges)


def span(name):
    start_ns = (NOW // HOUR_NS - 1 - list(JUDGED).index(name)) * HOUR_NS
    return TimeRange(start_ns, start_ns + HOUR_NS)


def traffic(name):
    queues_ms = [3 + n / 1000 for n in range(1000)] + [5000 + n for n in range(600)]
    rows = [request(f"r{n}", span(name).start_ns + n * 50 * MS, ms, 96, ())[0] for n, ms in enumerate(queues_ms)]
    return Records(requests=rows, verdicts=list(map(verdict_on, rows[:1000] + rows[1000:][JUDGED[name]])))


@pytest.fixture(scope="module")
def store(database):
    for number, name in enumerate(JUDGED):
        write_batch(database, Batch("test", number, traffic(name)))
    return database


def asked(store, route, **query):
    return QUESTIONS[route](Call(store, {name: str(value) for name, value in query.items()}))


@pytest.mark.parametrize(("name", "unjudged"), [("none", 16), ("a few", 13)])
def test_no_cause_is_named_from_too_little_of_the_tail(store, name, unjudged):
    report = stored.report(store, span(name))
    assert report["summary"].startswith(f"{unjudged} of the 16 slowest requests have no verdict, so no cause is named")
    assert report["tail"]["judged"]["ttft"]["unjudged"] == unjudged
    assert report["causes"] == []
    assert report["tail"]["own_shares"] == {}
    assert stored.overview(store, span(name), Selection())["summary"] == report["summary"]
    assert "own work  " not in render_report(report)
    assert "<h2>Causes" not in render_page(Findings(report, [], {"points": []}, {"points": []}))


def test_a_growing_queue_has_its_cause_though_its_slowest_requests_are_always_too_new(store, monkeypatch):
    start_ns = NOW - 20 * HOUR_NS
    rows = [request(f"g{n}", start_ns + n * 100 * MS, 50 * n, 96, ())[0] for n in range(200)]
    write_batch(store, Batch("growing", 0, Records(rows, list(map(verdict_on, rows[:-20])))))
    monkeypatch.setattr(stored, "time_ns", lambda: rows[-1].end_ns)
    report = stored.report(store, TimeRange(start_ns, start_ns + HOUR_NS))
    assert report["summary"].startswith("The newest requests have no verdict yet")
    assert (report["requests"], report["headline"]["cause"]) == (200, "queueing")
    assert report["tail"]["until_ns"] == rows[-20].end_ns


def test_shares_come_from_the_judged_part_of_the_tail_which_is_said_first(store):
    report = stored.report(store, span("most of the tail"))
    assert report["summary"].startswith("4 of the 16 slowest requests have no verdict, so their causes are left out.")
    assert report["causes"][0]["share"] == pytest.approx(0.98, abs=0.005)


def test_no_p99_without_a_cause_leaves_the_unjudged_out(store):
    partly, wholly = (stored.report(store, span(name)) for name in ("the tail", "all"))
    assert partly["summary"].startswith("TTFT P99 is 5.68 s")
    assert partly["causes"][0]["shares"] == wholly["causes"][0]["shares"]
    assert partly["causes"][0]["p99_without_ms"] == {}
    assert wholly["causes"][0]["p99_without_ms"]["e2e"] == pytest.approx(100, abs=5)


def test_a_few_quick_requests_without_a_verdict_change_nothing():
    records = traffic("all")
    whole = build_report(summary.summarize(records, TimeRange()))
    del records.verdicts[:1000:50]
    report = build_report(summary.summarize(records, TimeRange()))
    assert "no verdict" not in report["summary"]
    assert report["causes"][0]["shares"] == whole["causes"][0]["shares"]
    assert report["causes"][0]["p99_without_ms"] == pytest.approx(whole["causes"][0]["p99_without_ms"], rel=0.1)


def test_one_unjudged_request_that_outweighs_the_rest_of_the_tail_is_not_hidden_by_ties():
    rows = [request(f"r{n}", NOW + n * MS, 600_000 if n == 999 else 3)[0] for n in range(1000)]
    report = build_report(summary.summarize(Records(rows, list(map(verdict_on, rows[:-1]))), TimeRange()))
    assert "no verdict, so no cause is named" in report["summary"]


@given(st.lists(st.tuples(st.integers(1, 10**6), st.booleans()), min_size=1, max_size=300, unique_by=lambda x: x[0]))
def test_the_count_of_unjudged_requests_above_p99_is_exact(drawn):
    rows = [request(f"r{n}", NOW, ms, gaps=())[0] for n, (ms, _) in enumerate([*drawn, (0, True)])]
    judged = [row for row, (_, is_judged) in zip(rows, [*drawn, (0, True)], strict=True) if is_judged]
    p99_ns = np.quantile([row.end_ns - NOW for row in rows], 0.99)
    tail = [row for row in rows if row.end_ns - NOW >= p99_ns]
    found = build_report(summary.summarize(Records(rows, list(map(verdict_on, judged))), TimeRange()))["tail"]
    assert found["requests"] == len(tail)
    assert found["judged"]["e2e"]["unjudged"] == sum(row not in judged for row in tail)


@pytest.mark.parametrize("from_stored_sample", [False, True])
def test_sketches_and_samples_neither_hide_a_gap_nor_make_one_up(store, monkeypatch, from_stored_sample):
    monkeypatch.setattr(rollups, "QUICK_EXACT_BELOW_ROWS", 1)
    monkeypatch.setattr(verdicts, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(verdicts, "ALL_UP_TO", 0)
    if from_stored_sample:
        monkeypatch.setattr(verdicts, "THINNED_FROM_ROWS", 1)
        monkeypatch.setattr(verdicts, "MIN_STORED_ROWS", 1)
    for sample in (verdicts.quick_sample, verdicts.weighted_sample):
        assert sum(weight for _, weight in sample(store, span("all"), Selection())) == 1600
    whole, none = (stored.overview(store, span(name), Selection()) for name in ("all", "none"))
    assert whole["tail"]["judged"]["e2e"]["share"] == 1
    assert none["causes"] == []
    assert "own work" not in none["summary"]


@pytest.fixture
def explained(store, cli, monkeypatch):
    monkeypatch.setattr(explain, "VERDICT_WAIT_S", 0)
    monkeypatch.setattr(explain, "collector_of", lambda _: SimpleNamespace(get=partial(asked, store)))

    def run(name, *flags):
        monkeypatch.setattr(explain, "time_range", lambda *_, **__: span(name))
        return cli("explain", *flags)

    return run


def test_explain_gives_the_slowest_request_and_says_that_it_has_no_verdict(explained):
    text, as_json = explained("none", "--slowest", 1), explained("none", "--slowest", 1, "--json")
    assert text.code == as_json.code == 2
    assert text.out.startswith("No verdict yet on 1 of the 1 slowest")
    assert as_json.json().items() >= {"id": "r1599", "latency_ms": 5699, "own_ms": None, "causes": []}.items()
    assert explained("a few", "--slowest", 3).code == 0


def test_explain_all_says_how_many_have_no_verdict(explained):
    done = explained("a few", "--all", "--json")
    assert done.code == 2
    assert "No verdict yet on 597 requests in this range" in done.err
    assert len(done.out.splitlines()) == 1003


def test_explain_waits_for_verdicts_that_are_on_their_way(store, cli, monkeypatch):
    row = request("late", NOW + HOUR_NS, 10**6)[0]
    write_batch(store, Batch("late", 1, Records([row])))
    client = SimpleNamespace(get=partial(asked, store), now_ns=lambda: NOW)
    monkeypatch.setattr(explain, "collector_of", lambda _: client)
    judge = partial(write_batch, store, Batch("late", 2, Records(verdicts=[verdict_on(row)])))
    monkeypatch.setattr(explain, "time", SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: judge()))
    done = cli("explain", "--slowest", 1, "--json")
    assert done.code == 0
    assert done.json()["causes"][0]["cause"] == "queueing"


def test_whatif_measures_all_requests_and_gives_no_estimate_without_their_verdicts(store):
    found = asked(store, "whatif", without="queueing", **span("none")._asdict())
    e2e = found["without"][0]["p99_ms"]["e2e"]
    assert e2e["measured"] == pytest.approx(5683, abs=1)
    assert e2e["without"] is None
    assert render_whatif(found).startswith("600 requests have no verdict")


def test_check_names_no_cause_from_a_few_of_the_slow_requests(store):
    objective = parse_objective("e2e p99 < 1s")
    [few], [every] = (check(store, objective, span(name)) for name in ("the tail", "all"))
    assert few["why"] is None
    found = {"objectives": [few | {"run": None}], "complete": True, "behind": [], "dropped_requests": 0}
    assert "that broke the limit have no verdict" in render_check(found)
    assert every["why"]["cause"] == "queueing"


def test_the_timeline_draws_the_time_that_has_no_verdict(store):
    none, every = (tail_timeline(store, span(name), Selection(), "e2e")["slowest"] for name in ("none", "all"))
    assert len(none) == len(every)
    assert none[-1]["unjudged_ms"] == pytest.approx(5690, rel=0.02)
    assert {each["unjudged_ms"] for each in every} == {0}


def grafana(store, name, page, title):
    [target] = expand.panel("clickhouse", page, title)["targets"]
    values = expand.defaults(expand.dashboards("clickhouse")[page])
    return store.rows(expand.sql(target["rawSql"], values, *(t_ns // MS for t_ns in span(name))))


def test_grafana_cuts_the_tail_at_the_p99_of_all_requests(store):
    title = "Where the tail's time went"
    assert dict(grafana(store, "none", "overview", title)) == {"no verdict": 1}
    assert dict(grafana(store, "most of the tail", "overview", title))["no verdict"] == pytest.approx(0.25, abs=0.01)
    assert "no verdict" not in dict(grafana(store, "all", "overview", title))
    assert {series for _, series, _ in grafana(store, "none", "overview", "Tail time by cause")} == {"no verdict"}
    listed = [(row[0], row[7]) for row in grafana(store, "a few", "slow", "Slowest")]
    assert listed[2:4] == [("r1597", "queueing"), ("r1596", "no verdict")]
