import asyncio
import itertools
import threading
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from laggard.collector import metrics
from laggard.collector.joining.joiner import Joiner
from laggard.collector.metrics import counts, gauges
from laggard.diagnosis.causes import BY_NAME
from laggard.records.metrics import HISTOGRAMS, LATENCY, WINDOW_S, edge_s
from laggard.records.rows import AgentStatus, Drop, GpuSample, RankStep, Records, Request, Verdict
from laggard.runtime.codec import Batch
from laggard.runtime.config.flow_rules import FlowRules
from laggard.runtime.config.objectives import parse_objective
from laggard.store import notes
from laggard.store.database import StoreError
from laggard.store.queries.metrics import LATE_S, verdict_backlog
from laggard.store.write import revise, write_batch
from tests.sources.test_join_legs import legs
from tests.support import rows as made
from tests.support.collecting import join_all, send
from tests.support.rows import traffic
from tests.support.stores import empty

S = 10**9
NUMBERS = itertools.count()


class Rig:
    """A /metrics whose clock can be put ahead of the store's."""

    def __init__(self, database, monkeypatch, histograms):
        self.database, self.ahead_s, self.registry, self.objectives = database, 0, CollectorRegistry(), []
        for clock in ("now_s", "settled_s"):
            monkeypatch.setattr(database, clock, lambda: int(time.time()) + self.ahead_s)
        self.metrics = metrics.Metrics(database, self.registry, self.objectives, histograms)

    def store(self, number=None, **tables):
        write_batch(self.database, Batch("test", next(NUMBERS) if number is None else number, Records(**tables)))

    def scrape(self):
        self.samples = [sample for family in self.registry.collect() for sample in family.samples]

    def __call__(self, name, by="", **labels):
        found = [s for s in self.samples if s.name == f"laggard_{name}" and labels.items() <= s.labels.items()]
        return {s.labels[by]: s.value for s in found} if by else [s.value for s in found]


@pytest.fixture
def rig(database, monkeypatch, request):
    empty(database)
    rig = Rig(database, monkeypatch, getattr(request, "param", ()))
    with closing(rig.metrics):
        yield rig


with_all_histograms = pytest.mark.parametrize("rig", [HISTOGRAMS], indirect=True, ids=["all"])


def requests(count=1, ago_s=1, **fields):
    return [made.request(f"r{next(NUMBERS)}", time.time_ns() - ago_s * S, **fields)[0] for _ in range(count)]


def test_a_request_counts_once_through_resends_and_scrapes(rig):
    rows, number = requests(3) + requests(outcome="failed"), next(NUMBERS)
    for rig.ahead_s in (0, 0, 100, LATE_S + 100, LATE_S + 200, 2 * counts.CATCH_UP_S):
        rig.store(number, requests=rows)
        rig.scrape()
        assert rig("requests_total", "outcome") == {"completed": 3, "failed": 1, "cancelled": 0}
        assert (rig("e2e_seconds_count"), rig("itl_seconds_count")) == ([3], [6])
        assert rig("e2e_seconds_sum") == [pytest.approx(3 * 0.049)]


def test_the_two_legs_of_a_call_count_as_one_request(rig):
    joiner = Joiner(rig.database, FlowRules())
    for leg in legs(start_ns=time.time_ns() - S):
        send(rig.database, leg)
        joiner.settle()
        rig.scrape()
    assert rig("requests_total", "outcome") == {"completed": 1, "failed": 0, "cancelled": 0}
    assert rig("e2e_seconds_sum") == [pytest.approx(0.58)]


def at_a_proxy(row, held_s, **fields):
    seen = Request(row.id, row.start_ns - 1000, row.end_ns + held_s * S, observer="client", sources=["proxy"])
    return replace(seen, **fields)


def test_a_request_that_a_late_view_revises_counts_once_and_nothing_falls(rig):
    def scrape():
        rig.scrape()
        kinds = ("_total", "_bucket", "_count", "_sum")
        now = {(s.name, *sorted(s.labels.items())): s.value for s in rig.samples if s.name.endswith(kinds)}
        assert [series for series, value in before.items() if now[series] < value] == []
        before.update(now)

    rows, before = requests(4, ago_s=60, sources=["recorder"]), {}
    send(rig.database, *rows)
    scrape()
    send(rig.database, at_a_proxy(rows[0], 25), at_a_proxy(rows[1], 25, outcome="failed"))
    join_all(rig.database)
    scrape()
    assert rig("e2e_seconds_sum") == [pytest.approx(25 + 3 * 0.049, abs=0.001)]
    send(rig.database, *requests(3))  # They make up for what was counted too soon.
    for rig.ahead_s in (0, LATE_S + 100, LATE_S + 200):
        scrape()
        assert rig("requests_total", "outcome") == {"completed": 6, "failed": 1, "cancelled": 0}
        assert {count for edge, count in rig("e2e_seconds_bucket", "le").items() if 0.06 < float(edge) < 25} == {5}
        assert (rig("e2e_seconds_count"), rig("late_requests_total")) == ([6], [0])


def test_an_engines_row_waits_while_its_call_may_be_open_at_a_proxy(rig):
    [earlier], [row] = (requests(ago_s=ago_s, sources=["recorder"]) for ago_s in (90, 60))
    send(rig.database, earlier, row, agents=[AgentStatus(time.time_ns(), "edge", proxy_open_ns=row.start_ns - 1000)])
    rig.scrape()
    assert rig("requests_total", "outcome") == {"completed": 1, "failed": 0, "cancelled": 0}
    send(rig.database, at_a_proxy(row, 25, outcome="failed"), agents=[AgentStatus(time.time_ns(), "edge")])
    join_all(rig.database)
    rig.scrape()
    assert rig("requests_total", "outcome") == {"completed": 1, "failed": 1, "cancelled": 0}


def test_a_verdict_that_is_made_again_counts_once(rig):
    [row] = requests()
    rig.store(requests=[row])
    for queued_ms in (10, 10, 30):
        verdict = Verdict(row.id, row.end_ns, 1, 50, 10, ["queueing"], [queued_ms], [0], [0])
        revise(rig.database, "verdicts", [verdict])
        rig.scrape()
        assert rig("cause_seconds_total", cause="queueing") == [queued_ms / 1000]


def test_a_clock_that_is_set_back_counts_nothing_twice(rig):
    rig.store(requests=requests(2))
    for rig.ahead_s in (0, LATE_S + 100, LATE_S + 200, 0, 0):
        rig.scrape()
        assert rig("requests_total", outcome="completed") == [2]


def test_counts_outlast_a_long_pause_between_scrapes(rig):
    rig.store(requests=requests(2))
    for rig.ahead_s in (0, 2 * counts.CATCH_UP_S):
        rig.scrape()
    assert rig("requests_total", outcome="completed") == [2]


def test_history_is_not_current_traffic(rig):
    rig.store(requests=requests(5, ago_s=3600) + requests(2))
    rig.scrape()
    assert (rig("requests_total", outcome="completed"), rig("late_requests_total")) == ([2], [5])


@with_all_histograms
def test_each_value_lies_in_the_bucket_that_its_label_says(rig):
    rows = traffic(500, start_ns=time.time_ns() - 60 * S).requests + requests(ago_s=7200, queue=7_200_000)
    rig.store(requests=rows)
    rig.scrape()
    seconds = np.array([row.end_ns - row.start_ns for row in rows]) / S
    for edge, count in rig("e2e_seconds_bucket", "le").items():
        assert (seconds <= float(edge) * 0.9999).sum() <= count <= (seconds <= float(edge) * 1.0001).sum()
    assert sum(rig("shape_e2e_seconds_bucket", le="+Inf")) == 501


@pytest.mark.parametrize(("metric", "usual_s"), [("ttft", (0.01, 60)), ("itl", (0.004, 3.9)), ("e2e", (0.1, 390))])
def test_edges_run_from_a_millisecond_to_an_hour_and_are_close_where_a_latency_usually_lies(metric, usual_s):
    edges = np.array([edge_s(bucket) for bucket in LATENCY[metric].buckets])
    assert {0.001, 0.01, 0.1, 1, 10, 100, 1000} <= set(edges)
    assert edges[-1] >= 3600
    ratios, is_usual = edges[1:] / edges[:-1], (edges[1:] > usual_s[0]) & (edges[:-1] < usual_s[1])
    assert (ratios.min() > 1, ratios[is_usual].max() < 1.1, ratios.max() < 1.6) == (True, True, True)


def judged(row, cause, latency_ms):
    return Verdict(row.id, row.end_ns, 1, latency_ms, latency_ms / 2, [cause], [latency_ms / 2], [0], [0])


def test_one_model_with_six_shapes_and_every_cause_in_every_band_makes_under_800_series(rig):
    shapes = [{"prompt_tokens": tokens} for tokens in (1, 128, 512, 2048, 8192, 32768)]
    rows = [row for shape in shapes for row in requests(150, **shape)]
    pairs = itertools.product(BY_NAME, np.geomspace(50, 60_000, len(rows) // len(BY_NAME)))
    rig.store(requests=rows, verdicts=[judged(row, *pair) for row, pair in zip(rows, pairs, strict=False)])
    rig.scrape()
    print(f"{len(rig.samples)} series")
    assert len(rig("shape_requests_total")) == 6
    assert len(rig.samples) < 800
    assert max(rig("band_edge_seconds")) >= 60  # The slowest bands are those that stay.


def test_a_new_band_begins_at_zero_so_that_its_first_rise_is_seen_and_goes_when_it_is_long_idle(rig):
    [row] = requests()
    rig.store(requests=[row], verdicts=[judged(row, "gc_pause", 8000)])
    seen = []
    for rig.ahead_s in (0, 0, 0, LATE_S + 100, LATE_S + 200, 1800, LATE_S + 200 + counts.LINGER_S):
        rig.scrape()
        seen.append(rig("band_cause_seconds_total", cause="gc_pause"))
    assert seen == [[0], [0], [4], [4], [4], [4], []]
    assert (rig("band_edge_seconds"), rig("cause_seconds_total", cause="gc_pause")) == ([], [4])


@with_all_histograms
def test_latency_is_split_by_replica_under_a_label_that_thanos_keeps(rig):
    now = time.time_ns()
    rows = requests(3, replica="a") + requests(2, replica="b", queue=2000)
    rig.store(requests=rows, ranks=[RankStep(1, 0, now, now, "a", step_ns=S)])
    for _ in range(metrics.SCRAPES_AT_ZERO + 1):
        rig.scrape()
    assert rig("replica_e2e_seconds_count", "engine_replica") == {"a": 3, "b": 2}
    assert rig("replica_e2e_seconds_bucket", "engine_replica", le="1.0") == {"a": 3, "b": 0}
    p99_s = rig("replica_percentile_seconds", "engine_replica", metric="e2e", percentile="p99")
    assert p99_s == pytest.approx({row.replica: (row.end_ns - row.start_ns) / S for row in rows})
    assert not [sample for sample in rig.samples if "replica" in sample.labels]


def test_of_too_many_replicas_the_slowest_are_shown_and_the_rest_counted(rig, monkeypatch):
    monkeypatch.setattr(gauges, "MAX_REPLICAS", 2)
    rig.store(requests=[row for n in range(5) for row in requests(replica=f"r{n}", queue=100 * n)])
    rig.scrape()
    assert rig("replica_percentile_seconds", "engine_replica").keys() == {"r3", "r4"}
    assert rig("left_out", kind="replicas") == [3]


def test_names_are_bounded_and_refused_ones_take_no_histogram(rig):
    rig.store(requests=[row for n in range(100) for row in requests(model=f"typo{n}", outcome="failed")])
    rig.scrape()
    rig.store(requests=[row for n in range(12) for row in requests(model=f"m{n}")])
    rig.scrape()
    served, failed = rig("e2e_seconds_count", "model"), rig("requests_total", outcome="failed")
    assert (len(served), served["other"], sum(served.values())) == (counts.MAX_MODELS + 1, 4, 12)
    assert (len(failed), sum(failed)) == (counts.MAX_COUNTED_MODELS + 1, 100)


def test_a_name_stays_text(rig):
    name = "a\"} 1\nlaggard_store_up 7\\'{x:String}\t模型"
    rig.store(requests=requests(model=name))
    page = text_string_to_metric_families(generate_latest(rig.registry).decode())
    rig.samples = [sample for family in page for sample in family.samples]
    assert (rig("e2e_seconds_count", "model"), rig("store_up")) == ({name: 1}, [1])


@with_all_histograms
def test_what_was_not_measured_is_absent(rig):
    now = time.time_ns()
    bare = replace(requests()[0], first_chunk_ns=None, first_token_ns=None, gap_bins=[], gap_counts=[])
    ranks = [RankStep(1, 0, now, now, step_ns=S), RankStep(1, 1, now, now)]
    rig.store(requests=[bare], ranks=ranks, gpus=[GpuSample(now, "GPU-0", temperature_c=60)])
    rig.scrape()
    assert (rig("e2e_seconds_count"), rig("gpu_temperature_celsius")) == ([1], [60])
    assert rig("rank_step_seconds", "rank") == {"0": 1}
    for name in ("ttft_seconds_count", "itl_seconds_count", "rank_lag_seconds", "gpu_power_watts", "gpu_throttled"):
        assert rig(name) == [], name
    assert rig("phase_seconds_count", "phase").keys() == {"frontend", "queue", "network"}
    assert rig("phase_percentile_seconds", "phase").keys() == {"frontend", "queue", "network"}


def test_a_silent_rank_or_gpu_disappears_and_its_agent_ages(rig):
    now = time.time_ns()
    ranks = [RankStep(1, rank, now, now, step_ns=S, collective_ns=waited) for rank, waited in enumerate((S // 2, 0))]
    gpus = [GpuSample(now, "GPU-0", throttle_mask=0x20), GpuSample(now, "GPU-1", throttle_mask=0x1)]
    rig.store(ranks=ranks, gpus=gpus, agents=[AgentStatus(now, "node")])
    rig.scrape()
    assert rig("rank_lag_seconds", "rank") == {"0": -0.5, "1": 0.5}
    assert rig("gpu_throttled", "gpu") == {"GPU-0": 1, "GPU-1": 0}
    assert (rig("gpu_throttle_reason", "reason"), rig("straggler_seconds_total")) == ({"sw_thermal": 1}, [0, 0])
    rig.ahead_s = WINDOW_S + 5
    rig.scrape()
    assert not [sample for sample in rig.samples if sample.labels.keys() & {"rank", "gpu"}]
    assert rig("agent_age_seconds", "agent")["node"] > WINDOW_S


def test_gpus_beyond_the_limit_are_counted(rig, monkeypatch):
    monkeypatch.setattr(gauges, "MAX_GPUS", 2)
    rig.store(gpus=[GpuSample(time.time_ns(), f"GPU-{n}", power_w=70) for n in range(5)])
    rig.scrape()
    assert (rig("gpu_power_watts"), rig("left_out", kind="gpus")) == ([70, 70], [3])


def test_drops_and_requests_that_await_a_verdict(rig):
    rows, earlier = requests(3), time.time_ns() - 1800 * S
    verdict = Verdict(rows[0].id, rows[0].end_ns, 1, 50, 10, ["from_a_newer_version"], [40], [0], [0])
    rig.store(requests=rows, verdicts=[verdict], drops=[Drop(earlier, "spool", 7), Drop(earlier, "novel", 2)])
    rig.scrape()
    assert {stage: n for stage, n in rig("dropped_total", "stage").items() if n} == {"spool": 7, "other": 2}
    assert {cause: s for cause, s in rig("cause_seconds_total", "cause").items() if s} == {
        "own": 0.01,
        "unexplained": 0.04,
    }
    assert rig("verdict_backlog") == [2]


def test_the_backlog_is_counted_from_where_the_judges_have_got(database):
    empty(database)
    send(database, *requests(3))
    now_s = database.now_s()
    for judged_until_s, backlog in ((now_s - 100, 3), (now_s + 100, 0)):
        notes.put(database, notes.JUDGED, judged_until_s)
        assert verdict_backlog(database, now_s) == backlog


def test_an_objectives_budget_and_burn(rig):
    rig.objectives.append(parse_objective("e2e p90 < 100ms over 30d"))
    rig.store(requests=requests(95) + requests(5, queue=200))
    rig.scrape()
    assert (rig("objective_met"), rig("objective_budget_left_ratio")) == ([1], [pytest.approx(0.5)])
    assert rig("objective_burn_rate", window="1h") == [pytest.approx(0.5)]


def test_counters_hold_while_the_store_is_away_and_then_catch_up(rig, monkeypatch):
    rig.store(requests=requests(2), gpus=[GpuSample(time.time_ns(), "GPU-0", power_w=70)])
    rig.scrape()
    rig.store(requests=requests(3))

    def away(*_, **__):
        raise StoreError("away")

    with monkeypatch.context() as patch:
        patch.setattr(counts.store, "drops", away)
        rig.ahead_s = 100
        rig.scrape()
    assert (rig("store_up"), rig("e2e_seconds_count"), rig("gpu_power_watts")) == ([0], [2], [])
    rig.scrape()
    assert (rig("store_up"), rig("e2e_seconds_count")) == ([1], [5])


def test_scrapes_leave_the_event_loop_free_and_share_a_page(rig, monkeypatch):
    release, pages = threading.Event(), itertools.count()
    monkeypatch.setattr(metrics, "generate_latest", lambda _: b"%d %d" % (release.wait(30), next(pages)))

    async def scrape_twice():
        scrapes = asyncio.gather(rig.metrics.handle(None), rig.metrics.handle(None))
        await asyncio.sleep(0)
        release.set()
        return [response.body for response in await scrapes]

    assert asyncio.run(scrape_twice()) == [b"1 0", b"1 0"]
