import pytest

from laggard.diagnosis import VERSION, diagnose
from laggard.records.rows import TABLES, Records
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.reports.of_files import summary
from laggard.reports.report import build_report
from laggard.runtime.codec import Batch
from laggard.store import read
from laggard.store.queries import verdicts
from laggard.store.write import write_batch
from tests.diagnosis.test_causes import CASES
from tests.support.collecting import judge_all
from tests.support.engine_model import ns

ALL = TimeRange()


def test_live_verdicts_are_the_files_once_each_and_sql_can_group_them(database):
    records = CASES["gc_pause"][0]()
    for second in range(15):
        span = TimeRange(ns(second * 1000), ns(second * 1000 + 1000))
        part = {
            name: [row for row in rows if span.holds(getattr(row, TABLES[name].time))]
            for name, rows in records.tables()
        }
        write_batch(database, Batch("agent", second, Records(**part)))
        if second % 3 == 2:
            judge_all(database)  # A new one each time, as after a restart.

    live = read.page(database, "verdicts", ALL)[0]
    assert [verdict.id for verdict in live] == [request.id for request in records.requests]
    for verdict, of_files in zip(live, diagnose(records), strict=True):
        assert (verdict.version, verdict.own_ms) == (VERSION, pytest.approx(of_files.own_ms, rel=0.05))
    grouped = database.rows(
        "SELECT cause, culprit FROM verdicts ARRAY JOIN causes AS cause, culprits AS culprit, cause_ms AS ms "
        "GROUP BY cause, culprit ORDER BY sum(ms) DESC LIMIT 1"
    )
    assert grouped == [("gc_pause", "engine")]


def test_a_large_range_is_read_from_a_sample_with_much_the_same_result(database, monkeypatch):
    records = CASES["gc_pause"][0]()
    records.verdicts = list(diagnose(records))
    write_batch(database, Batch("agent", 1, records))
    monkeypatch.setattr(verdicts, "SAMPLE_ROWS", 150)
    assert stored.report(database, ALL)["causes"] == build_report(summary.summarize(records, ALL))["causes"]
    monkeypatch.setattr(verdicts, "ALL_UP_TO", 0)
    sampled, exact = stored.report(database, ALL), build_report(summary.summarize(records, ALL))
    assert (sampled["tail"]["sampled"], sampled["slowest"]) == (True, exact["slowest"])
    for key in ("share", "p99_without_ms"):
        assert sampled["causes"][0][key] == pytest.approx(exact["causes"][0][key], rel=0.15)
    assert not [line for line in sampled["not_visible"] if "no verdict" in line]
