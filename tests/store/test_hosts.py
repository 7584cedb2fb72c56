"""One engine on two hosts whose clocks differ, in the store."""

import time
from dataclasses import replace
from itertools import count

import pytest

from laggard.collector.judging.evaluator import Evaluator
from laggard.diagnosis import diagnose
from laggard.files.recording.read import read_recordings
from laggard.files.recording.write import write_recording
from laggard.records.hosts import MAX_SKEW_NS, clock_ahead
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.verdicts import charges_of
from laggard.reports import stored
from laggard.reports.fleet import stragglers
from laggard.runtime.codec import Batch
from laggard.store import read
from laggard.store.conditions import within
from laggard.store.queries.fragments import rank_lags
from laggard.store.write import write_batch
from tests.support import two_hosts
from tests.support.collecting import judge_all
from tests.support.engine_model import ns
from tests.support.two_hosts import changed, is_remote, moved, skewed

SECOND, HOUR, ALL = 10**9, 3600 * 10**9, TimeRange()
SKEWS = (0, -30 * SECOND, 30 * SECOND)  # An hour each.
_numbers = count()


def write(database, records):
    write_batch(database, Batch("agent", next(_numbers), records))


def named(records, replica, later_ns):
    def change(row):
        row = moved(row, later_ns)
        return replace(row, replica=replica) if hasattr(row, "replica") else row

    return changed(records, change)


def verdicts(database, time=ALL):
    return {verdict.id: charges_of(verdict) for verdict in read.page(database, "verdicts", time)[0]}


def cells(page):
    """Each rank's lag and GPU clock, by the second of the hour."""
    lines = {("lag", row["name"]): row["cells"] for row in page["maps"][0]["rows"]}
    lines |= {("clock", name): line for name, line in page["panels"]["sm_clock_mhz"]["lines"].items()}
    first_s = page["start_ns"] % HOUR // SECOND
    return {(*key, s): cell for key, line in lines.items() for s, cell in enumerate(line, first_s) if cell is not None}


def test_verdicts_reports_and_exports_are_the_same_whatever_the_skew(database, tmp_path, monkeypatch):
    records, found = two_hosts.engine("rank_straggler", seconds=4), []
    for n, ahead_ns in enumerate(SKEWS):
        write(database, named(skewed(records, ahead_ns), f"r{n}", n * HOUR))
    judge_all(database)
    monkeypatch.setattr(stragglers, "MAX_RANK_ROWS", len(records.ranks) // 2)  # So that only slices of time are read.
    for n in range(len(SKEWS)):
        time = TimeRange(ns(-60_000) + n * HOUR, ns(60_000) + n * HOUR)
        report, page = stored.report(database, time), stragglers.describe_fleet(database, time, Selection(), ())
        write_recording(tmp_path / str(n), lambda table, span: read.page(database, table, span)[0], time)
        lags = f"SELECT rank, began_ns - {n * HOUR}, lag_s FROM {rank_lags(within('ranks', time))} ORDER BY ALL"
        found.append(
            {
                "live": verdicts(database, time),
                "exported": {each.id: charges_of(each) for each in diagnose(read_recordings([tmp_path / str(n)]))},
                "report": [each | {"replica": ""} for each in report["ranks"] + report["stragglers"]],
                "page": (cells(page), page["devices"][0]["clock_below_percent"]),
                "grafana": database.rows(lags),
            }
        )
    assert found[0] == found[1] == found[2]
    assert page["devices"][0]["rank"] == 3
    assert report["stragglers"][0]["rank"] == 3
    assert page["share_of_steps"] < 1
    assert all("gpu_throttling" in str(found[1][way]) for way in ("live", "exported"))


@pytest.mark.parametrize("ahead_ns", [-20 * SECOND, 20 * SECOND])
def test_a_host_whose_batches_come_late_revises_the_verdicts(database, ahead_ns):
    later_ns = int(time.time()) * SECOND - ns(60_000)
    records = named(skewed(two_hosts.engine("gc_pause", seconds=4), ahead_ns), "r", later_ns)

    def is_late(row):
        return is_remote(row) and getattr(row, "start_ns", 0) > ns(2000) + ahead_ns + later_ns

    evaluator = Evaluator(database)
    write(database, changed(records, lambda row: None if is_late(row) else row))
    judge_all(database, evaluator)
    assert len(verdicts(database)) == len(records.requests)
    assert "gc_pause" not in str(verdicts(database))
    time.sleep(1)  # So that the rows before are not read again with them.
    write(database, changed(records, lambda row: row if is_late(row) else None))
    judge_all(database, evaluator)
    assert "gc_pause" in str(verdicts(database))


def test_a_step_bounds_how_far_a_ranks_clock_is_ahead():
    assert clock_ahead(105, 100, 110).may_be_zero
    assert clock_ahead(130, 100, 110) == (20, 30)
    assert not clock_ahead(130, 100, 110).may_be_zero
    assert not clock_ahead(90, 100, 110).may_be_zero
    assert clock_ahead(101 + MAX_SKEW_NS, 100, 110) is None
