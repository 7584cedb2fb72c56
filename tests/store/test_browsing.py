from dataclasses import replace

import pytest

from laggard.records.rows import Gauge, Records, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports import health, stored
from laggard.reports.of_files import summary
from laggard.reports.report import build_report
from laggard.reports.tail.timeline import tail_timeline
from laggard.runtime.codec import Batch
from laggard.store.queries import rollups, verdicts
from laggard.store.write import write_batch
from tests.support.rows import MS, request, traffic
from tests.support.stores import empty, roll_up_now

ALL, HOUR_NS = TimeRange(), 3600 * 10**9
START_NS = 400_000 * HOUR_NS


def verdict(row):
    total_ms, queue_ms = (row.end_ns - row.start_ns) / MS, (row.first_scheduled_ns - row.submitted_ns) / MS
    labels = {name: getattr(row, name) for name in ("replica", "tenant", "prompt_tokens", "output_tokens")}
    return Verdict(row.id, row.end_ns, 1, total_ms, total_ms - queue_ms, ["queueing"], [queue_ms], [0], [0], **labels)


@pytest.fixture
def records(database):
    """Four hours of requests."""
    rows = traffic(2400, start_ns=START_NS, every_ms=6000).requests
    rows = [
        replace(row, replica="ab"[n % 2], tenant="xyz"[n % 3], labels={"run": str(n % 4)}, sources=["proxy"])
        for n, row in enumerate(rows)
    ]
    records = Records(rows, list(map(verdict, rows)))
    write_batch(database, Batch("test", 1, records))
    return records


def expected(records, time, selection):
    rows = list(filter(selection.holds, records.requests))
    return build_report(summary.summarize(Records(rows, list(map(verdict, rows))), time))


def test_a_selection_narrows_the_report_from_rows_and_from_rollups(database, records, monkeypatch):
    assert stored.context(database, ALL)["filters"] == {
        "replica": ["a", "b"],
        "tenant": ["x", "y", "z"],
        "label.run": ["0", "1", "2", "3"],
        "shape": ["0x0", "0x32", "128x0", "128x32", "2048x0", "2048x32"],
    }
    for selection in (Selection(replica="a", shape=(128, 0)), Selection(tenant="x", labels=(("run", "1"),))):
        report, true = stored.report(database, ALL, selection), expected(records, ALL, selection)
        assert 0 < report["requests"] < 400
        for key in ("requests", "latency_ms", "causes", "slowest"):
            assert report[key] == true[key]

    monkeypatch.setattr(rollups, "QUICK_EXACT_BELOW_ROWS", 1)
    across_hours = TimeRange(START_NS + HOUR_NS // 3, START_NS + 7 * HOUR_NS // 2)
    for selection, kind in ((Selection(replica="b"), "sketch"), (Selection(tenant="y"), "exact")):
        report, true = stored.overview(database, across_hours, selection), expected(records, across_hours, selection)
        assert (report["percentiles"], report["requests"]) == (kind, true["requests"])
        assert report["latency_ms"]["e2e"]["p99"] == pytest.approx(true["latency_ms"]["e2e"]["p99"], rel=0.01)
    last_hour = TimeRange(START_NS + 3 * HOUR_NS, START_NS + 4 * HOUR_NS)
    before = stored.previous(database, last_hour, Selection(), ["e2e"], now_ns=last_hour.end_ns - HOUR_NS // 2)
    assert before["requests"] == pytest.approx(300, abs=2)


def test_the_timeline_counts_every_request_also_once_the_rows_expired(database, records, monkeypatch):
    found = tail_timeline(database, ALL, Selection(), "e2e")
    assert sum(sum(point["counts"]) for point in found["points"]) == 2400
    for point, slowest in zip(found["points"], found["slowest"], strict=True):
        assert slowest["own_ms"] + slowest["cause_ms"]["queueing"] == pytest.approx(point["max"])
        top = max(band for band, count in enumerate(point["counts"]) if count)
        assert found["edges_ms"][top] < point["max"] <= found["edges_ms"][top + 1]

    monkeypatch.setattr(verdicts, "THINNED_FROM_ROWS", 1)
    monkeypatch.setattr(verdicts, "MIN_STORED_ROWS", 1)
    sampled = tail_timeline(database, ALL, Selection(), "e2e")
    assert sampled["sampled_one_in"] == 16
    assert sum(point["count"] for point in sampled["points"]) == pytest.approx(2400, rel=0.25)
    sample = verdicts.quick_sample(database, ALL, Selection())
    assert (len(sample), sum(weight for _, weight in sample)) == pytest.approx((150, 2400), rel=0.25)

    roll_up_now(database)
    empty(database, "requests")
    assert tail_timeline(database, ALL, Selection(), "e2e")["points"] == found["points"]


def test_health_tells_a_source_never_heard_from_one_gone_quiet(database):
    row, _ = request(start_ns=START_NS, sources=["proxy"])
    write_batch(database, Batch("test", 1, Records([row], gauges=[Gauge(row.end_ns + 5 * 10**9)])))
    sources = health.health(database, ALL, row.end_ns + 7 * 10**9)["sources"]
    assert {name: each["age_s"] for name, each in sources.items() if each["age_s"]} == {"proxy": 7, "scrapes": 2}
