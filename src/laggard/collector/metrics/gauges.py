"""The gauges. Each scrape reads them afresh, so what has stopped reporting is gone."""

import html
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from laggard.collector.marks import noted_marks
from laggard.collector.metrics.counts import MAX_RANKS, MAX_REPLICAS, Series
from laggard.records import metrics as families
from laggard.records.answers.objectives import Status
from laggard.records.groups import grouped
from laggard.records.latency import PHASES
from laggard.records.metrics import HEADLINE_METRICS, PERCENTILES
from laggard.records.selection import Selection
from laggard.records.shapes import shape_name
from laggard.records.summary import Summary, TimeRange
from laggard.records.throttle import throttle_reasons
from laggard.records.times import SECOND
from laggard.store.database import Database
from laggard.store.queries import metrics as store
from laggard.store.queries.fragments import SHAPE_NAME
from laggard.store.queries.summary import add_percentiles

MAX_GPUS = 1024
MAX_GPU_EVENTS = 256
MAX_AGENTS = 1024
MAX_CHANGES = 20
CHANGES_KEPT_S = 3600

Readings = Iterator[tuple[Series, float | None]]  # None was not measured.


def latency_gauges(database: Database, now_s: int, models: store.Models) -> Readings:
    def read(metrics: Sequence[str], *by: str) -> Iterator[tuple[tuple[str, ...], float]]:
        for *names, levels in store.percentiles(database, now_s, models, metrics, by):
            yield from (((*names, percentile), ms / 1000) for percentile, ms in zip(PERCENTILES, levels, strict=True))

    for names, seconds in read(PHASES, models.label):
        yield (families.PHASE_PERCENTILE, names), seconds
    for names, seconds in read(HEADLINE_METRICS, SHAPE_NAME):
        yield (families.SHAPE_PERCENTILE, (*names, families.MINUTE)), seconds
    by_replica = grouped(read(HEADLINE_METRICS, models.label, "replica"), lambda each: each[0][:2])
    yield (families.LEFT_OUT, ("replicas",)), max(0, len(by_replica) - MAX_REPLICAS)
    for own in list(by_replica.values())[:MAX_REPLICAS]:
        yield from (((families.REPLICA_PERCENTILE, names), seconds) for names, seconds in own)


def hourly_shape_gauges(database: Database, now_s: int) -> Readings:
    """A minute holds too few requests to rank shapes by."""
    summary, hour = Summary(), TimeRange((now_s - 3600) * SECOND, (now_s + 1) * SECOND)
    add_percentiles(database, hour, Selection(), summary, HEADLINE_METRICS, quick=True)
    for shape, latency in summary.shapes.items():
        for (metric, found), percentile in product(latency.items(), PERCENTILES):
            names = shape_name(shape), metric, percentile, families.HOUR
            yield (families.SHAPE_PERCENTILE, names), found.at(percentile) / 1000


def rank_gauges(database: Database, now_s: int) -> Readings:
    rows = store.ranks(database, now_s, MAX_RANKS)
    yield from _left_out("ranks", rows)
    for _, replica, rank, gpu, steps_s, lag_s in rows:
        yield (families.RANK_LAG, (replica, rank)), lag_s
        for percentile, step_s in zip(PERCENTILES, steps_s, strict=True):
            yield (families.RANK_STEP, (replica, rank, gpu, percentile)), step_s


def gpu_gauges(database: Database, now_s: int) -> Readings:
    rows = store.gpus(database, now_s, MAX_GPUS)
    yield from _left_out("gpus", rows)
    for _, names, values, mask in rows:
        for reading, value in zip(families.GPU_READINGS.values(), values, strict=True):
            yield (reading.family, names), value
        reasons = throttle_reasons(mask)
        yield (families.GPU_THROTTLED, names), None if mask is None else bool(reasons)
        yield from (((families.GPU_REASON, (*names, reason)), 1) for reason in reasons)
    for uuid, kind, code, count in store.gpu_events(database, now_s, MAX_GPU_EVENTS):
        yield (families.GPU_EVENTS, (uuid, kind, code)), count


def health_gauges(database: Database, now_s: int) -> Readings:
    rows = store.agents(database, now_s, MAX_AGENTS)
    yield from _left_out("agents", rows)
    yield from (((families.AGENT_AGE, (agent,)), age_s) for _, agent, age_s in rows)
    yield (families.BACKLOG, ()), store.verdict_backlog(database, now_s)


def change_gauges(database: Database, now_s: int) -> Readings:
    recent = [mark for mark in noted_marks(database) if mark.until_ns >= (now_s - CHANGES_KEPT_S) * SECOND]
    for mark in recent[-MAX_CHANGES:]:
        # Grafana shows an annotation's text as HTML.
        names = f"{mark.t_ns // SECOND} {mark.replicas[0]}", mark.model, html.escape(mark.sentence, quote=False)
        yield (families.CHANGE_TIME, names), mark.t_ns / SECOND
        yield (families.CHANGE_AGE, names), max(0, now_s - mark.t_ns / SECOND)


def objective_gauges(statuses: Sequence[Status]) -> Readings:
    for status in statuses:
        names = (status["objective"], status["group"])
        yield (families.OBJECTIVE_MET, names), status["met"]
        yield (families.BUDGET_LEFT, names), status["budget_left"]
        yield from (((families.BURN_RATE, (*names, window)), rate) for window, rate in status["burn_rates"].items())


def _left_out(kind: str, rows: list[Any]) -> Readings:
    """Each row begins with how many there are in all."""
    in_all = max((count for count, *_ in rows), default=0)
    yield (families.LEFT_OUT, (kind,)), in_all - len(rows)
