from contextlib import closing

import pytest

from laggard.diagnosis import diagnose
from laggard.records.rows import Gauge, GpuEvent, GpuSample, Process, RankStep, Records
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.reports.fleet import devices, stragglers
from laggard.runtime.codec import Batch
from laggard.store.database import Database
from laggard.store.schema.migrate import migrate
from laggard.store.write import write_batch
from tests.support.engine_model import Engine, ns

MS, HOUR_MS = 10**6, 3_600_000
SCENES = ("engine", "sampled", "staged", "cuda", "logs", "large")  # An hour each.


def ranks(scene, work_ms, replica="", timed="collective_ns", steps=40):
    """Each rank waits in collectives for the slowest."""
    start_ms, step_ms = SCENES.index(scene) * HOUR_MS, max(work_ms)
    return [
        RankStep(step, rank, t_ns, t_ns + 1, replica, gpu=f"{replica}/{rank}", step_ns=step_ms * MS, **waited)
        for step, t_ns in enumerate(ns(start_ms + 100 * n) for n in range(steps))
        for rank, waited in enumerate({timed: (step_ms - ms) * MS} if timed else {} for ms in work_ms)
    ]


def readings(scene, index, **fields):
    times = (ns(SCENES.index(scene) * HOUR_MS + 500 * n) for n in range(8))
    return [GpuSample(t_ns, f"/{index}", index=index, **{"throttle_mask": 0, **fields}) for t_ns in times]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    records = Engine(seconds=4, rate=8, ranks=4, slow=[(2000, 9000, 2, 2)]).run()
    records.verdicts = list(diagnose(records))
    more = Records(ranks=ranks("sampled", [8, 10], timed="sampled_collective_ns") + ranks("staged", [5, 5, 10, 10]))
    more.processes = [Process(ns(2 * HOUR_MS), "engine", settings={"--pipeline-parallel-size": "2"})]
    more.ranks += ranks("cuda", [10, 10], timed="")
    more.gpus = readings("cuda", 0, sm_clock_mhz=2000) + readings("cuda", 1, sm_clock_mhz=1500, throttle_mask=0x40)
    more.gpus += readings("logs", 0, sm_clock_mhz=2000) + readings("logs", 1, sm_clock_mhz=200, throttle_mask=0x1)
    more.gpus += readings("logs", 2, power_w=70.0, throttle_mask=None)
    more.gpu_events = [GpuEvent(ns(4 * HOUR_MS), "/2", "xid", code=79)]
    more.gauges = [Gauge(ns(4 * HOUR_MS), waiting=7, kv_usage=0.5)]
    for replica in range(64):
        more.ranks += ranks("large", [10] * 7 + [20 if replica == 40 else 10], f"pod{replica}", steps=10)
    more.gpus += [GpuSample(row.start_ns, row.gpu, temperature_c=70) for row in more.ranks[-5120:] if not row.step]
    with closing(Database.embedded(tmp_path_factory.mktemp("store"))) as database:
        migrate(database)
        for number, rows in enumerate((records, more)):
            write_batch(database, Batch("test", number, rows))
        yield database


def hour(scene):
    return TimeRange(*(ns((SCENES.index(scene) + n) * HOUR_MS) for n in (0, 1)))


def described(database, scene, lines=(), **filters):
    return stragglers.describe_fleet(database, hour(scene), Selection(**filters), lines)


def lags(answer):
    return {each["name"]: (each["lag_percent"], each["lag_basis"]) for each in answer["devices"]}


def test_a_straggler_lags_from_when_it_slowed_and_costs_what_the_report_says(database):
    answer = described(database, "engine")
    worst = answer["maps"][0]["rows"][0]
    assert (worst["name"], worst["cells"][1], worst["cells"][3]) == (
        "rank 2",
        *(pytest.approx(n, abs=2) for n in (0, 50)),
    )
    [reported] = stored.report(database, hour("engine"))["stragglers"]
    assert answer["stragglers"] == [reported | {"estimated": False}]


def test_a_model_that_no_replica_serves_has_no_ranks(database):
    assert described(database, "engine", model="unknown") == {"devices": []}
    assert described(database, "large", model="unknown", replica="pod1") == {"devices": []}


def test_a_sampled_collective_shows_who_came_last(database):
    assert lags(described(database, "sampled")) == {"rank 1": (20, "sampled"), "rank 0": (-20, "sampled")}


def test_a_heavier_pipeline_stage_does_not_lag(database):
    assert set(lags(described(database, "staged")).values()) == {(0, "measured")}


def test_unmeasured_lag_is_null_and_clocks_stand_in(database):
    answer = described(database, "cuda")
    assert set(lags(answer).values()) == {(None, None)}
    [clocks] = answer["maps"]
    assert (clocks["figure"], clocks["rows"][0]) == ("clock_below_percent", {"name": "rank 1", "cells": [25] * 4})
    assert answer["throttled"] == {"hw_thermal": [1] * 4}


def test_gpu_logs_need_no_ranks_and_an_idle_gpu_is_no_fault(database):
    answer = described(database, "logs")
    assert (answer["maps"], answer["throttled"]) == ([], {})
    assert [(each["name"], each["throttle_reasons"], each["events"]) for each in answer["devices"]] == [
        ("GPU 2", None, ["xid 79"]),
        ("GPU 0", [], []),
        ("GPU 1", [], []),
    ]
    assert answer["panels"]["waiting"]["band"]["high"] == [7, None, None, None]


def test_a_large_fleet_gives_its_worst_rows_a_band_and_the_chosen_lines(database):
    answer = described(database, "large", lines=["pod9 rank 3"])
    [lag] = answer["maps"]
    assert (lag["rows"][0]["name"], len(lag["rows"]) + lag["rest"]["count"]) == ("pod40 rank 7", 512)
    assert len(lag["rows"]) == devices.MAX_MAP_ROWS
    band = {"count": 512, "low": [10], "median": [10], "high": [20]}
    assert answer["panels"]["step_ms"] == {"lines": {"pod9 rank 3": [10]}, "band": band}
    assert len(described(database, "large", replica="pod9")["devices"]) == 8


def test_too_many_rows_are_read_in_part_and_it_says_so(database, monkeypatch):
    monkeypatch.setattr(stragglers, "MAX_GPU_ROWS", 8)
    cut, narrowed = described(database, "logs"), described(database, "large")
    monkeypatch.setattr(stragglers, "MAX_RANK_ROWS", 20)
    sampled = described(database, "sampled")
    assert (sampled["share_of_steps"], lags(sampled)["rank 1"]) == (0.25, (20, "sampled"))
    assert cut["cut_short"] is True
    assert cut["buckets"] == 2
    assert (narrowed["unread_gpus"], narrowed["devices"][0]["temperature_c"]) == (504, 70)
