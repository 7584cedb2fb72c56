"""The diagnosis, the dashboard, /metrics and Grafana agree on a rank's peers and on its lag."""

import time
from itertools import product

import numpy as np
import pytest

from laggard.diagnosis.model.ranks import median_peer
from laggard.records.engines import EngineSettings
from laggard.records.ranks import peer_groups
from laggard.records.rows import Process, RankStep, Records
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.fleet.stragglers import describe_fleet
from laggard.runtime.codec import Batch
from laggard.store.queries import metrics
from laggard.store.write import write_batch
from tests.grafana import expand

MS, STEPS, STEP_MS = 10**6, 10, 30
LAYOUTS = list(product((1, 2), (1, 2), (1, 2, 3)))  # Data-parallel engines, pipeline stages, ranks in a stage.


def engine(replica, layout, start_ns, slow_ranks=(), lost_ranks=(), pid=1):
    """Numbered as the vLLM plugin does. Each later stage and each later engine has more work, by design."""
    engines, stages, width = layout
    settings = {"--data-parallel-size": engines, "--pipeline-parallel-size": stages, "--tensor-parallel-size": width}
    described = Process(start_ns, "engine", replica, pid=pid, settings={k: str(v) for k, v in settings.items()})
    records = Records(processes=[described])
    for rank, (index, stage, _) in enumerate(product(*map(range, layout))):
        work_ms = 10 + 4 * stage + 2 * index + (3 if rank in slow_ranks else 0)
        times = {"step_ns": STEP_MS * MS, "collective_ns": (STEP_MS - work_ms) * MS}
        for step in range(STEPS) if rank not in lost_ranks else ():
            t_ns = start_ns + step * STEP_MS * MS
            records.ranks.append(RankStep(step, rank, t_ns, t_ns + 1, replica, f"{pid}-{index}", **times))
    return records


def by_the_diagnosis(records):
    lags_ms = {}
    for scheduler in {row.scheduler for row in records.ranks}:
        rows = [row for row in records.ranks if row.scheduler == scheduler and row.step == 0]
        working = np.array([[(row.step_ns - row.collective_ns) / MS for row in rows]])
        for group in peer_groups([row.rank for row in rows], EngineSettings.of(records.processes[:1])):
            if len(group) > 1:
                [own] = working[:, group] - median_peer(working[:, group])
                lags_ms |= {rows[place].rank: ms for place, ms in zip(group, own, strict=True)}
    return lags_ms


def by_each_reader(database, replica, start_ns):
    span = TimeRange(start_ns, start_ns + 10 * 10**9)
    devices = describe_fleet(database, span, Selection(replica=replica), ())["devices"]
    [target] = expand.panel("clickhouse", "ranks", "Lag")["targets"]
    values = expand.defaults(expand.dashboards("clickhouse")["ranks"]) | {"replica": replica}
    points = database.rows(expand.sql(target["rawSql"], values, *(t_ns // MS for t_ns in span)))
    gauges = metrics.ranks(database, start_ns // 10**9, 1000)
    return {
        "dashboard": {each["rank"]: each["lag_percent"] / 100 * STEP_MS for each in devices if each["has_peers"]},
        "grafana": {int(series.split()[-1]): lag_s * 1000 for _, series, lag_s in points},
        "metrics": {int(row[2]): row[-1] * 1000 for row in gauges if row[1] == replica and row[-1] is not None},
    }


def assert_all_say(database, records, expected_ms):
    replica, start_ns = records.ranks[0].replica, records.ranks[0].start_ns
    write_batch(database, Batch(replica, 1, records))
    assert by_the_diagnosis(records) == expected_ms
    for reader, lags_ms in by_each_reader(database, replica, start_ns).items():
        if reader == "grafana" and len(expected_ms) > len(lags_ms) == 10:  # It draws the worst ten.
            lags_ms = expected_ms | lags_ms
        assert lags_ms == pytest.approx(expected_ms, abs=1e-6), reader


@pytest.fixture
def now_ns():
    return int(time.time()) * 10**9


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_only_a_slow_rank_lags_and_only_behind_its_own_stage(database, now_ns, layout):
    count, width = int(np.prod(layout)), layout[-1]
    peers_ms = dict.fromkeys(range(count - width, count), -3 if width == 2 else -1.5)
    expected_ms = dict.fromkeys(range(count), 0) | peers_ms | {count - 1: 3}
    assert_all_say(database, engine(str(layout), layout, now_ns, [count - 1]), expected_ms if width > 1 else {})


@pytest.mark.parametrize(("width", "sound_ms"), [(3, -3), (4, -3), (8, 0)])
def test_two_equally_slow_ranks_both_lag(database, now_ns, width, sound_ms):
    expected_ms = dict.fromkeys(range(width), sound_ms) | dict.fromkeys((0, 2), 1.5 if width == 3 else 3)
    assert_all_say(database, engine(f"two of {width}", (1, 1, width), now_ns, [0, 2]), expected_ms)


def test_ranks_that_did_not_report_do_not_move_the_edges_of_a_stage(database, now_ns):
    records = engine("partial", (1, 2, 4), now_ns, lost_ranks=(0, 1))
    assert_all_say(database, records, dict.fromkeys(range(2, 8), 0))


def test_without_its_width_a_stage_is_a_part_of_its_own_scheduler(database, now_ns):
    records = engine("no width", (2, 2, 2), now_ns)
    del records.processes[0].settings["--tensor-parallel-size"]
    assert_all_say(database, records, dict.fromkeys(range(8), 0))


def test_a_restart_with_another_layout_leaves_the_earlier_steps_their_own(database, now_ns):
    write_batch(database, Batch("later", 1, engine("restarted", (1, 1, 4), now_ns + 5 * 10**9, pid=2)))
    assert_all_say(database, engine("restarted", (1, 2, 2), now_ns), dict.fromkeys(range(4), 0))
