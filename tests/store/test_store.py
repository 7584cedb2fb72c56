import dataclasses

import pytest

from laggard.cli.demo.player import RECORDING
from laggard.collector.api.routes import QUESTIONS, Call
from laggard.errors import LaggardError
from laggard.files.recording.read import read_recordings
from laggard.records.cleaning import clean_id
from laggard.records.rows import TABLES, GpuSample, Pause, Records
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.reports.of_files import summary
from laggard.reports.report import build_report
from laggard.runtime.codec import Batch
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.schema.ddl import everywhere, local
from laggard.store.schema.migrate import migrate
from laggard.store.write import write_batch
from tests.support.compare import assert_same_report
from tests.support.rows import NOW, request, traffic
from tests.support.stores import empty, roll_up_now, storage

ALL = TimeRange()


def store(database, records, number=1, imported=False):
    return write_batch(database, Batch("test", number, records, imported))


def rolled_up(database):
    roll_up_now(database)
    sql = "SELECT sum(samples) FROM {} WHERE metric = 'e2e'"
    return [database.rows(sql.format(table))[0][0] for table in ("rollup_minute", "rollup_hour")]


def test_every_field_has_its_column_and_migrations_can_run_twice(database):
    database.command(f"TRUNCATE TABLE {everywhere(database, local(database, 'migrations'))}")
    sent, command = [], database.command
    database.command = lambda sql, **parameters: sent.append(sql) or command(sql, **parameters)
    migrate(database)
    assert len(sent) > 30
    for name, table in TABLES.items():
        columns = {row[0] for row in database.rows(f"DESCRIBE {name}")}
        assert {field.name for field in dataclasses.fields(table.row)} <= columns


def test_a_newer_schema_is_refused_before_anything_changes(database):
    database.command(f"TRUNCATE TABLE {everywhere(database, local(database, 'migrations'))}")
    database.command("INSERT INTO migrations (number) SELECT 999")
    with pytest.raises(LaggardError, match=r"schema 999.*upgrade Laggard"):
        migrate(database)
    assert database.rows("SELECT number FROM migrations") == [(999,)]


def test_rows_come_back_as_they_went_in_and_report_as_files_do(database):
    records = read_recordings([RECORDING])
    totals = (5 * 10**6, None, 9 * 10**6)
    records.gpus = [GpuSample(NOW + n, "GPU-a", power_w=1.5 * n, power_cap_ns_total=ns) for n, ns in enumerate(totals)]
    store(database, records)
    for name, rows in records.tables():
        assert read.page(database, name, ALL) == (rows, None), name
    report = stored.report(database, ALL)
    assert_same_report(report, build_report(summary.summarize(records, ALL)))
    assert (report["gpus"][0]["throttled_ms"]["power_cap"], report["gpus"][0]["temperature_c"]) == (4, None)


def test_a_resent_batch_counts_once_in_rows_and_rollups(database):
    for number in (1, 1, 2):
        store(database, traffic(50, seed=number, start_ns=NOW - number * 10**10), number)
    assert [stored.report(database, ALL)["requests"], *rolled_up(database)] == [100] * 3


def test_an_import_adds_only_what_is_missing_however_old(database):
    records = traffic(50, start_ns=10**18)
    assert store(database, Records(records.requests[:20]), imported=True) == {"requests": 20}
    assert store(database, Records(records.requests), imported=True) == {"requests": 30}
    assert store(database, Records(records.requests), imported=True) == {}
    for table in ("requests", "rollup_minute", "rollup_hour"):
        database.command(f"OPTIMIZE TABLE {storage(database, table)} FINAL")
    assert [stored.report(database, ALL)["requests"], *rolled_up(database)] == [50] * 3


@pytest.mark.parametrize("why", ["too many rows", "rows expired", "minutes expired"])
def test_rollups_answer_within_one_percent(database, monkeypatch, why):
    records = traffic(3000)
    records.requests += [request("bad", records.requests[0].start_ns, outcome="failed")[0]]
    store(database, records)
    exact = build_report(summary.summarize(records, ALL))
    assert stored.report(database, ALL)["percentiles"] == "exact"
    if why == "too many rows":
        monkeypatch.setattr(estimators, "EXACT_BELOW_ROWS", 3001)
    else:
        roll_up_now(database)
        empty(database, "requests", *(["rollup_minute"] if why == "minutes expired" else []))

    report = stored.report(database, ALL)
    assert (report["percentiles"], report["requests"], report["failed"]) == ("sketch", 3000, 1)
    for sketched, true in zip([report, *report["shapes"]], [exact, *exact["shapes"]], strict=True):
        assert sketched["latency_ms"].keys() == true["latency_ms"].keys()
        for metric, figures in true["latency_ms"].items():
            for name in ("count", "p50", "p99", "p99.9", "max"):
                assert sketched["latency_ms"][metric][name] == pytest.approx(figures[name], rel=0.01)


def test_large_ranges_are_read_a_metric_at_a_time_with_the_same_result(database, monkeypatch):
    store(database, traffic(300))
    at_once = stored.report(database, ALL)
    monkeypatch.setattr("laggard.store.queries.summary.ONE_PASS_BELOW_ROWS", 1)
    assert stored.report(database, ALL) == at_once


def test_the_rows_of_more_requests_than_fit_in_a_servers_parameter_are_found(database):
    store(database, records := traffic(2))
    others = [dataclasses.replace(records.requests[0], end_ns=NOW + n) for n in range(10_000)]
    assert len(read.attached(database, "traces", [records.requests[0], *others, records.requests[1]])) == 2


@pytest.mark.parametrize("database", ["embedded"], indirect=True)
def test_a_large_range_is_measured_without_its_view_and_still_counted_exactly(database, monkeypatch):
    database.command(f"SYSTEM STOP MERGES {storage(database, 'requests')}")
    for _ in range(2):
        store(database, Records(traffic(20).requests))
    assert (read.size(database, "requests", ALL), read.extent(database, "requests", ALL).rows) == (20, 20)
    exact = stored.report(database, ALL)
    monkeypatch.setattr(read, "ROUGH_FROM_ROWS", 40)
    assert (read.size(database, "requests", ALL), read.extent(database, "requests", ALL).rows) == (40, 40)
    assert stored.report(database, ALL) == exact
    ends_ns = [request.end_ns for request in traffic(20).requests]
    assert read.extent(database, "requests", TimeRange(1)) == (40, min(ends_ns), max(ends_ns))  # From the index.


def test_a_users_text_stays_text(database):
    name = 'x\'); DROP TABLE requests; --\\\t{id:String} %s "é"'
    store(database, Records([request(name, tenant=name, labels={name: name})[0]]))
    found = stored.one_request(database, name, None)
    assert (found["id"], found["tenant"], found["labels"]) == (name, name, {name: name})


def test_a_request_is_found_by_the_id_that_it_had_before_it_was_cleaned(database):
    given = "https://example.com/ask?key=secret"
    store(database, Records([request(clean_id(given))[0]]))
    assert QUESTIONS["request"](Call(database, {"id": given}))["id"] == clean_id(given)
    assert QUESTIONS["batch"](Call(database, {"id": given}))["request"]["id"] == clean_id(given)


def test_pages_do_not_split_rows_of_one_time(database, monkeypatch):
    monkeypatch.setattr(read, "PAGE_ROWS", 2)
    store(database, Records(pauses=[Pause(f"p{n}", "gc", t_ns, t_ns) for n, t_ns in enumerate((1, 2, 2, 2, 3))]))
    rows, next_ns = read.page(database, "pauses", ALL)
    assert (len(rows), len(read.page(database, "pauses", TimeRange(next_ns))[0])) == (4, 1)


def test_a_timeline_has_a_point_for_each_bucket_with_rows(database):
    store(database, Records([request(str(n), 10**18 + n * 10**9, queue=100 * n)[0] for n in (0, 1, 5)]))
    points = stored.timeline(database, ALL, "requests")["points"]
    assert [((p["t_ns"] - 10**18) / 1e9, p["ttft_p50_ms"]) for p in points] == [(0, 22), (1, 122), (5, 522)]


def test_a_wrong_password_is_an_error_that_does_not_repeat_it(server_url):
    with pytest.raises(LaggardError, match=r"^(?!.*hunter2)ClickHouse at .* failed"):
        migrate(Database.server(f"http://laggard:hunter2@{server_url.rpartition('@')[2]}"))
