"""The ClickHouse dashboards' own SQL, on the embedded ClickHouse."""

import datetime
from dataclasses import replace

import pytest

from laggard.collector.marks import note_marks
from laggard.records.latency import TITLES
from laggard.records.metrics import HEADLINE_METRICS, MAX_LINES, MIN_SHAPE_REQUESTS
from laggard.records.rows import GpuSample, Records
from laggard.records.shapes import SHAPES_BY_NAME, shape_bounds
from laggard.reports import stored
from laggard.reports.objectives.stored import objective_status
from laggard.runtime.codec import Batch
from laggard.runtime.config.objectives import parse_objective
from laggard.store.write import write_batch
from tests.grafana import expand
from tests.grafana.scene import AWKWARD, RESTART, scene

DASHBOARDS = expand.dashboards("clickhouse")
PANELS = [(page, panel["title"]) for page, dashboard in DASHBOARDS.items() for panel in dashboard["panels"]]


class Store:
    def __init__(self, database):
        self.database, (self.records, self.time) = database, scene(30, ago_s=200, seed=1, restarts=True)
        write_batch(database, Batch("test", 1, self.records))
        self.report = stored.report(database, self.time)

    def run(self, page, raw, time=None, **chosen):
        from_ms, to_ms = (t_ns // 10**6 for t_ns in time or self.time)
        return self.database.rows(expand.sql(raw, expand.defaults(DASHBOARDS[page]) | chosen, from_ms, to_ms))

    def __call__(self, page, title, time=None, **chosen):
        [target] = expand.panel("clickhouse", page, title)["targets"]
        return self.run(page, target["rawSql"], time, **chosen)


@pytest.fixture(scope="module")
def store(database):
    return Store(database)


@pytest.mark.parametrize(("page", "title"), PANELS)
def test_a_panel_has_data_in_the_form_that_it_draws_and_none_in_an_empty_range(store, page, title):
    rows, panel = store(page, title, replica="blue"), expand.panel("clickhouse", page, title)
    kind, number = panel["type"], (int, float)
    form = (datetime.datetime, str, number) if kind == "timeseries" else None
    if reduced := panel["options"].get("reduceOptions"):
        form = (str, number) if reduced["values"] else (number,)
    assert rows
    assert not form or all(isinstance(cell, of) for row in rows for cell, of in zip(row, form, strict=True))
    assert kind != "timeseries" or rows == sorted(rows, key=lambda row: row[0])
    assert store(page, title, time=(10**15, 2 * 10**15)) == ([(0,)] if title in ("Completed", "Failed") else [])


def test_variables_list_their_choices(store):
    choices = {"model": ["chat", AWKWARD], "replica": ["blue"], "tenant": ["acme", "birch", "dune"]}
    for page, dashboard in DASHBOARDS.items():
        for variable in (each for each in dashboard["templating"]["list"] if each["type"] == "query"):
            assert [name for (name,) in store.run(page, variable["query"])] == choices[variable["name"]]


def test_a_restart_is_marked_once_on_each_dashboard_that_shows_its_replica_and_its_time(store):
    for start_ns in (store.time.start_ns - 1, store.time.start_ns, store.time.end_ns):
        note_marks(store.database, store.time._replace(start_ns=start_ns))
    for page, dashboard in DASHBOARDS.items():
        [raw] = [each["target"]["rawSql"] for each in dashboard["annotations"]["list"]]
        for chosen in ({}, {"replica": "blue", "model": AWKWARD}):
            [(at, until, text)] = store.run(page, raw, **chosen)
            assert (at.timestamp(), until, text) == (store.time.start_ns / 1e9, at, RESTART)
        assert store.run(page, raw, replica="green") == store.run(page, raw, (10**15, 2 * 10**15)) == []


def test_the_read_only_user_is_valid_sql(store):
    *statements, _ = (expand.FOLDER / "clickhouse/reader.sql").read_text().split(";")
    parsed = [store.database.rows("SELECT formatQuery({text:String})", text=text)[0][0] for text in statements]
    assert [text.split()[0] for text in parsed] == ["CREATE", "GRANT"]


def test_a_chosen_name_stays_text(store):
    expected = sum(row.model == AWKWARD for row in store.records.requests)
    assert store("overview", "Completed", model=AWKWARD) == [(expected,)]
    assert store("overview", "Completed", model="\\") == [(0,)]


def test_counts_and_percentiles_are_the_reports(store):
    report = store.report
    assert store("overview", "Completed") + store("overview", "Failed") == [(report["requests"],), (report["failed"],)]
    for metric in HEADLINE_METRICS:
        [(p99_s,)] = store("overview", f"P99: {TITLES[metric]}")
        assert p99_s * 1000 == pytest.approx(report["latency_ms"][metric]["p99"], abs=1e-6)


def test_shapes_are_the_reports(store):
    def reported(name):
        [shape] = [s for s in store.report["shapes"] if shape_bounds(SHAPES_BY_NAME[name]).items() <= s.items()]
        return shape

    counts = dict(store("shapes", "Requests"))
    assert counts == {name: reported(name)["requests"] for name in counts}
    assert min(counts.values()) < MIN_SHAPE_REQUESTS < max(counts.values())
    for metric in HEADLINE_METRICS:
        ranked = [name for name, count in counts.items() if count >= MIN_SHAPE_REQUESTS]
        expected = {name: reported(name)["latency_ms"][metric]["p99"] / 1000 for name in ranked}
        assert dict(store("shapes", f"P99: {TITLES[metric]}")) == pytest.approx(expected)


def test_causes_and_stragglers_are_the_reports(store):
    shares = dict(store("overview", "Where the tail's time went"))
    expected = {cause["cause"]: cause["share"] for cause in store.report["causes"]}
    expected["own"] = store.report["tail"]["own_shares"]["e2e"]
    assert sum(share > 0.05 for share in expected.values()) > 2
    assert {name: shares.get(name, 0) for name in expected} == pytest.approx(expected, abs=1e-4)
    [straggler] = store.report["stragglers"]
    assert store("ranks", "Stragglers") == [("blue rank 1", pytest.approx(straggler["lost_ms"] / 1000))]
    assert max(store("ranks", "Lag"), key=lambda point: point[2])[1] == "blue rank 1"


def test_the_slow_list_has_what_its_link_needs_and_filters(store):
    rows = [row for row in store("slow", "Slowest") if row[2] == "completed"]
    assert stored.one_request(store.database, rows[0][0], int(rows[0][-1]))["id"] == store.report["slowest"][0]["id"]
    narrowed = store("slow", "Slowest", cause="gc_pause", tenant="birch")
    assert {(row[7], row[10]) for row in narrowed} == {("gc_pause", "birch")}


@pytest.mark.parametrize("metric", ["e2e", "ttft"])
def test_the_budget_is_the_collectors(store, metric):
    objective = parse_objective(f"{metric} p90 < 600ms over 30d")
    [status] = objective_status(store.database, [objective], store.time.end_ns)
    chosen, left = {"metric": metric, "percent": "90", "limit_ms": "600"}, status["budget_left"]
    assert store("objectives", "Budget left", **chosen)[0][1] == pytest.approx(left, abs=1e-6)
    assert store("objectives", "Budget", **chosen)[-1][2] == pytest.approx(left, abs=1e-6)


def test_of_512_gpus_the_slowest_are_drawn_and_an_idle_one_is_not_slow(store):
    gpus = [GpuSample(10**16, f"GPU-{n}", sm_clock_mhz=1000 + n, throttle_mask=0) for n in range(512)]
    gpus[-1] = replace(gpus[-1], sm_clock_mhz=200, throttle_mask=0x1)
    write_batch(store.database, Batch("test", 2, Records(gpus=gpus)))
    drawn = store("ranks", "SM clock", time=(10**16, 2 * 10**16))
    assert sorted(hertz for _, _, hertz in drawn) == [(1000 + n) * 1e6 for n in range(MAX_LINES)]
