"""One store serves all, and each test has a stretch of time to itself."""

import itertools

import pytest

from laggard.diagnosis import diagnose
from laggard.diagnosis.blocks import ColumnRecords, RecordBlock
from laggard.records.objectives import MAX_GROUPS, OTHER_GROUPS
from laggard.records.rows import Flow, Records, Request
from laggard.records.summary import TimeRange
from laggard.reports.objectives.of_files import ObjectiveTally
from laggard.reports.objectives.stored import check, objective_status, trend
from laggard.reports.objectives.suggest import Baseline, suggest
from laggard.reports.of_files.columns import Scratch
from laggard.runtime.codec import Batch
from laggard.runtime.config.objectives import parse_objective
from laggard.store.conditions import within
from laggard.store.queries import rollups
from laggard.store.queries.fragments import judged_requests
from laggard.store.queries.objectives import ONE_BUCKET_NS, baseline, counts
from laggard.store.write import write_batch
from tests.diagnosis.test_causes import CASES
from tests.support.rows import MS, request, traffic
from tests.support.stores import WAYS, fresh_store, roll_up_now, storage

S, HOUR, DAY = 10**9, 3600 * 10**9, 86400 * 10**9
STRETCHES = itertools.count(15_000 * DAY, 40 * DAY)
NUMBERS = itertools.count()
OUTCOMES = ("completed", "failed", "cancelled")


@pytest.fixture(scope="module", params=WAYS)
def database(request):
    with fresh_store(request, request.param) as database:
        yield database


@pytest.fixture
def time():
    return TimeRange(start_ns := next(STRETCHES), start_ns + 30 * DAY)


def store(database, requests=(), **tables):
    write_batch(database, Batch("test", next(NUMBERS), Records(list(requests), **tables)))


def took(ms, end_ns, count=1, **fields):
    return [Request(f"r{next(NUMBERS)}", end_ns - ms * MS, end_ns, **fields) for _ in range(count)]


def totals(database, text, time):
    return {c.group: (c.total, c.bad, c.failed) for c in counts(database, parse_objective(text), time, ONE_BUCKET_NS)}


def on_files(text, records):
    with Scratch() as scratch:
        tally = ObjectiveTally(parse_objective(text), scratch)
        block = RecordBlock(ColumnRecords.of(records), lambda some: diagnose(records, some), records.processes)
        tally.add(block, records)
        return tally.entries()


def test_failures_are_bad_and_a_cancel_only_once_the_limit_had_passed(database, time):
    t = time.start_ns + HOUR
    rows = took(50, t, 5, first_chunk_ns=t - 40 * MS) + took(100, t)  # The second has no TTFT.
    rows += took(1, t, 2, outcome="failed", http_status=400)
    rows += took(30, t, outcome="cancelled") + took(500, t, outcome="cancelled")
    rows += took(500, t, outcome="cancelled", first_chunk_ns=t - 490 * MS)
    store(database, rows)
    assert totals(database, "ttft p99 < 100ms", time) == {"": (9, 3, 2)}
    assert totals(database, "e2e p99 < 100ms", time) == {"": (10, 5, 2)}
    assert totals(database, "e2e p99 <= 100ms", time) == {"": (10, 4, 2)}
    assert totals(database, "queue p50 < 1s", time) == {}


@pytest.mark.parametrize("metric", ["ttft", "e2e"])
def test_the_rule_is_the_same_in_python_in_the_counts_and_in_grafana(database, time, metric):
    """A request in each second, for every way to end before, at and after the limit."""
    rows, text = [], f"{metric} p99 < 100ms"
    for outcome, e2e_ms, ttft_ms, tokens in itertools.product(OUTCOMES, (50, 100, 500), (None, 10, 100), (None, 0, 3)):
        end_ns = time.start_ns + len(rows) * S + S
        if (ttft_ms or 0) <= e2e_ms:
            first_ns = ttft_ms and end_ns - (e2e_ms - ttft_ms) * MS
            rows += took(e2e_ms, end_ns, outcome=outcome, first_chunk_ns=first_ns, output_tokens=tokens)
    store(database, rows)
    judged = judged_requests(within("requests", time), str(metric == "ttft"), "100", "0.01")
    in_grafana = dict(database.rows(f"SELECT end_ns, bad FROM {judged}"))
    assert in_grafana == {each.t_ns: each.bad for each in counts(database, parse_objective(text), time, S)}
    for outcome in OUTCOMES:
        # With a completed request that has the metric, as without one files count nothing.
        some = [rows[3], *(row for row in rows if row.outcome == outcome and row is not rows[3])]
        [in_python] = on_files(text, Records(some))
        bad = [in_grafana[row.end_ns] for row in some if row.end_ns in in_grafana]
        assert (in_python["total"], in_python["bad"]) == (len(bad), sum(bad)), outcome


def test_grafana_too_counts_nothing_where_only_a_few_failures_have_the_metric(database, time):
    t = time.start_ns + HOUR
    store(database, took(50, t, 99) + took(1, t + 1, outcome="failed") + took(1, t + 2, outcome="failed"))
    for span, counted in ((time._replace(end_ns=t + 2), 0), (time, 2)):
        judged = judged_requests(within("requests", span), "true", "100", "0.01")
        assert database.rows(f"SELECT count() FROM {judged}") == [(counted,)]
        assert sum(each.total for each in counts(database, parse_objective("ttft p99 < 100ms"), span, DAY)) == counted


def test_buckets_are_aligned_and_groups_are_bounded_with_the_largest_first(database, time):
    t = time.start_ns
    rows = took(5, t + 61 * S, 2, tenant="big") + took(5, t + 120 * S, tenant="big")
    store(database, rows + [row for n in range(MAX_GROUPS + 1) for row in took(5, t + 70 * S, tenant=f"t{n}")])
    found = counts(database, parse_objective("e2e p99 < 1s by tenant"), time._replace(start_ns=t + 7), 60 * S)
    assert [each[:3] for each in found[:3]] == [
        (t + 60 * S, "big", 2),
        (t + 120 * S, "big", 1),
        (t + 60 * S, OTHER_GROUPS, 2),
    ]
    assert len({each.group for each in found}) == MAX_GROUPS + 1


def test_a_failed_request_weighs_as_many_gaps_as_one_that_completed(database, time):
    rows = [request(f"r{n}", time.start_ns + S, gaps=[10] * 199 + [90])[0] for n in range(9)]
    store(database, rows + took(1, time.start_ns + S, outcome="failed"))
    assert totals(database, "itl p99 < 50ms", time) == {"": (2000, 209, 200)}


def test_a_ratio_goes_by_each_groups_own_median(database, time):
    t = time.start_ns + HOUR
    store(database, took(10, t, 9, model="a") + took(60, t, model="a") + took(100, t, 10, model="it's"))
    assert totals(database, "e2e p99/p50 < 5 by model", time) == {"a": (10, 1, 0), "it's": (10, 0, 0)}


def test_files_and_the_store_judge_alike(database, time):
    records = traffic(400, start_ns=time.start_ns)
    for n, row in enumerate(records.requests):
        row.outcome = {3: "failed", 5: "cancelled"}.get(n % 97, "completed")
        row.tenant, row.labels = f"t{n % 2}", {"version": str(n % 3)}
    phases = [(["context"], [n * 1.0]) if n % 2 else ([], []) for n in range(60)]
    records.traces, t = [], time.start_ns
    records.flows = [Flow(f"f{n}", t, t + n * MS, "completed", "", f"/{n % 3}", *each) for n, each in enumerate(phases)]
    store(database, records.requests, flows=records.flows)
    for text in (
        "ttft p95 < 260ms over 7d by shape",
        "itl p99 < 25ms where tenant=t1",
        "itl p99/p50 < 2 by label.version",
        "decode p90/p50 < 8 where label.version=1 shape=0x0",
        "flow p90 < 50ms by route",
        "flow.context p50 < 40ms where route=/1",
    ):
        for stored, read in zip(check(database, parse_objective(text), time), on_files(text, records), strict=True):
            assert read["total"]
            of_verdicts = {"why": None, "judged_share": None}  # Nothing has judged the stored requests.
            assert {key: stored[key] for key in read} | of_verdicts == pytest.approx(read | of_verdicts), text


def test_a_miss_comes_with_its_cause_culprit_and_advice(database):
    records, objective = CASES["queueing"][0](), "ttft p99 < 300ms"
    [read] = on_files(objective, records)
    store(database, records.requests, verdicts=list(diagnose(records)), processes=records.processes)
    span = TimeRange(records.requests[0].start_ns - 60 * S, records.requests[-1].end_ns + 1)
    for why in (read["why"], check(database, parse_objective(objective), span)[0]["why"]):
        assert (why["cause"], why["culprit"]) == ("queueing", "tenant dune")
        assert "--max-num-seqs (now 16)" in why["advice"]


@pytest.mark.parametrize("why", ["expired", "too many"])
def test_rollups_stand_in_for_old_raw_rows(database, time, monkeypatch, why):
    old, new = time.start_ns + HOUR, time.start_ns + 20 * DAY
    rows = took(98, old, 50) + took(102, old, 3) + took(1, old, outcome="failed") + took(100, new, 6)
    for row in rows:
        row.model, row.tenant = "m", "t"
    store(database, rows)
    roll_up_now(database)
    if why == "expired":
        database.command(f"DELETE FROM {storage(database, 'requests')} WHERE end_ns = {old}")
    else:
        monkeypatch.setattr(rollups, "QUICK_EXACT_BELOW_ROWS", 10)
    assert totals(database, "e2e p99 < 100ms where model=m by shape", time) == {"unknownxunknown": (60, 10, 1)}
    objectives = [parse_objective(f"e2e p50 < 1s over 30d {where}") for where in ("", "where tenant=t")]
    everyone, tenant = objective_status(database, objectives, time.end_ns)
    assert everyone["measured"] == pytest.approx(98, rel=0.01)
    assert everyone["covered_s"] * S == time.end_ns - old
    assert tenant["covered_s"] * S == time.end_ns - (new if why == "expired" else old)


def test_the_status_has_the_budget_its_burn_and_when_it_runs_out(database, time):
    now = time.end_ns
    store(database, took(10, time.start_ns, 900) + took(10, now - 600 * S, 95) + took(900, now - 600 * S, 5))
    objective = parse_objective("e2e p99 < 100ms over 30d")
    [status] = objective_status(database, [objective], now)
    assert (status["met"], status["total"], status["bad"], status["budget_left"]) == (True, 1000, 5, 0.5)
    assert status["burn_rates"] == {"5m": None, "30m": 5, "1h": 5, "6h": 5, "3d": 5}
    assert status["runs_out_ns"] == now + 3 * DAY
    points = trend(database, objective, time, "")["points"]
    assert [(point["burn_rate"], point["budget_left"]) for point in points] == [(0, 1), (5, 0.5)]


def test_few_requests_give_a_state_that_says_how_sure_it_is(database, time):
    now = time.end_ns
    store(database, took(10, now - S, 20) + took(200, now - S, 8) + took(900, now - S))
    texts = ["e2e p99 < 1s", "e2e p99 < 500ms", "e2e p99 < 100ms", "e2e p99 < 1s where model=none"]
    found = objective_status(database, list(map(parse_objective, texts)), now)
    assert [each["met"] for each in found] == [True, None, False, None]
    assert [each["label"] for each in found] == ["Met so far", "At risk", "Missed", "No requests"]
    assert "`over 30d` in place of `for 5m`" in found[0]["note"]
    assert [each["budget_left"] for each in found] == [None] * 4


def test_the_store_suggests_what_files_do(database, time):
    rows, from_files = traffic(700, start_ns=time.start_ns, every_ms=800_000).requests, Baseline()
    store(database, rows)
    from_files.add(rows)
    found = suggest(*baseline(database, time))
    assert (found["enough"], len(found["objectives"])) == (True, 3)
    assert found == suggest(*from_files.result())
