"""The gauges of /metrics. Each scrape reads them afresh, so what has stopped reporting is gone."""

from collections.abc import Iterator, Sequence
from typing import Any

from laggard.collector.metrics.counters import MAX_RANKS, Series
from laggard.records import metrics as families
from laggard.records.answers.objectives import Status
from laggard.records.throttle import throttle_reasons
from laggard.store.database import Database
from laggard.store.queries import metrics as store

MAX_GPUS = 1024
MAX_GPU_EVENTS = 256
MAX_AGENTS = 1024

Readings = Iterator[tuple[Series, float | None]]  # None was not measured.


def ranks(database: Database, now_s: int) -> Readings:
    rows = store.ranks(database, now_s, MAX_RANKS)
    yield from _left_out("ranks", rows)
    for _, replica, rank, gpu, steps_s, lag_s in rows:
        yield (families.RANK_LAG, (replica, rank)), lag_s
        for percentile, step_s in zip(store.STEP_LEVELS, steps_s, strict=True):
            yield (families.RANK_STEP, (replica, rank, gpu, percentile)), step_s


def gpus(database: Database, now_s: int) -> Readings:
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


def health(database: Database, now_s: int) -> Readings:
    rows = store.agents(database, now_s, MAX_AGENTS)
    yield from _left_out("agents", rows)
    yield from (((families.AGENT_AGE, (agent,)), age_s) for _, agent, age_s in rows)
    yield (families.BACKLOG, ()), store.verdict_backlog(database, now_s)


def objectives(statuses: Sequence[Status]) -> Readings:
    for status in statuses:
        names = (status["objective"], status["group"])
        yield (families.OBJECTIVE_MET, names), status["met"]
        yield (families.BUDGET_LEFT, names), status["budget_left"]
        yield from (((families.BURN_RATE, (*names, window)), rate) for window, rate in status["burn_rates"].items())


def _left_out(kind: str, rows: list[Any]) -> Readings:
    """Each row begins with how many there are in all."""
    in_all = max((count for count, *_ in rows), default=0)
    yield (families.LEFT_OUT, (kind,)), in_all - len(rows)
