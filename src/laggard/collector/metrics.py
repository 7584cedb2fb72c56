"""The /metrics page."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.causes import BY_NAME
from laggard.errors import LaggardError
from laggard.records import metrics as families
from laggard.records.answers.objectives import Status
from laggard.records.groups import grouped
from laggard.records.metrics import BAND_STRIDE, LAST_BUCKET, OTHER, SHAPE_STRIDE, Family, edge_s
from laggard.records.objectives import Objective
from laggard.records.rows import OUTCOMES
from laggard.records.shapes import shape_name
from laggard.records.summary import TimeRange
from laggard.records.throttle import throttle_reasons
from laggard.records.times import SECOND
from laggard.records.verdicts import OWN, UNEXPLAINED
from laggard.reports.objectives.stored import objective_status
from laggard.reports.visibility import DROP_STAGES
from laggard.store.database import Database
from laggard.store.queries import metrics as store
from laggard.store.queries import progress

MAX_MODELS = 8  # With histograms. Only a completed request earns a place, since a refused one may name anything.
MAX_COUNTED_MODELS = 64
MAX_RANKS = 1024
MAX_GPUS = 1024
MAX_GPU_EVENTS = 256
MAX_AGENTS = 1024
MAX_HELD_S = 240  # For so long an engine's row is left out while a proxy's call that began before it is open.
CATCH_UP_S = 3600  # After a longer pause between scrapes, the rest is not counted.
OBJECTIVES_EVERY_S = 30  # A budget may take a month of requests to work out.
BANDS = range((LAST_BUCKET + 1) // BAND_STRIDE + 1)

Series = tuple[Family, tuple[str, ...]]
# A counter's value, or a histogram's count up to each bucket and then its sum.
Totals = dict[Series, Array | float]
_Counted = Iterator[tuple[int, Series, Array | float]]
# Each scrape reads the gauges afresh, so what has stopped reporting is gone. None was not measured.
Readings = Iterator[tuple[Series, float | None]]

_CAUSES = (UNEXPLAINED, OWN, *BY_NAME)
_EDGES = [*(str(edge_s(bucket)) for bucket in range(LAST_BUCKET + 1)), "+Inf"]
_BAND_EDGES: Totals = {(families.BAND_EDGE, (str(band),)): edge_s((band + 1) * BAND_STRIDE - 1) for band in BANDS}

log = logging.getLogger(__name__)


class Counts:
    """The counters and histograms, counted from the rows that were stored since the collector began.

    The latest periods are counted again whenever their rows change, so a resent or revised request counts once.
    """

    def __init__(self, database: Database, start_s: int) -> None:
        self._database = database
        self._start_s = self._settled_s = start_s
        self._again_from_ns = TimeRange().end_ns
        self._models, self._counted_models = store.Models(MAX_MODELS), store.Models(MAX_COUNTED_MODELS)
        self._closed: Totals = {}
        self._open_from_ns = 0  # It never goes back, though the store's clock may.
        self._periods: dict[int, Totals] = {}
        self._late = 0
        self.totals: Totals = {}

    def read(self, now_s: int, ranks: Iterable[tuple[str, ...]]) -> None:
        """`ranks` are those that report now. If it raises, the next call makes up for it."""
        database, settled_s = self._database, self._database.settled_s()
        from_s = max(min(self._settled_s, settled_s), now_s - CATCH_UP_S)
        self._close_periods_before((from_s - store.LATE_S) * SECOND)
        held_from_ns = self._held_from(now_s)
        changed_ns = store.first_changed_ns(database, from_s)
        from_ns = max(min(self._again_from_ns, changed_ns or self._again_from_ns), self._open_from_ns)
        from_ns -= from_ns % store.PERIOD_NS
        periods: defaultdict[int, Totals] = defaultdict(dict)
        if from_ns + store.PERIOD_NS <= TimeRange().end_ns:
            stretch = store.Stretch(from_ns, self._start_s, held_from_ns)
            self._models = store.admit_models(database, stretch, self._models, only_completed=True)
            self._counted_models = store.admit_models(database, stretch, self._counted_models, only_completed=False)
            for period_ns, series, value in (*self._requests(stretch), *self._causes(stretch)):
                _add(periods[period_ns], {series: value})
        late, late_since = store.late_requests(database, from_s, settled_s)
        drops = store.drops(database, self._start_s, list(DROP_STAGES))

        self._periods = {start_ns: own for start_ns, own in self._periods.items() if start_ns < from_ns} | periods
        self._settled_s, self._again_from_ns, self._late = settled_s, held_from_ns, self._late + late
        # Prometheus sees a rise only from a value that it has scraped, so counters start at 0 where they can.
        current: Totals = dict.fromkeys(self._expected(ranks), 0.0)
        for totals in self._periods.values():
            _add(current, totals)
        self._forget_ranks(current)
        _add(current, self._closed)
        _add(current, {(families.DROPPED, (stage,)): count for stage, count in drops})
        _add(current, {(families.LATE, ()): self._late + late_since})
        for series, value in current.items():
            # Prometheus takes any fall for a restart. What a revision takes away, later requests make up for.
            self.totals[series] = np.maximum(self.totals.get(series, 0), value)

    def _close_periods_before(self, t_ns: int) -> None:
        self._open_from_ns = max(self._open_from_ns, t_ns)
        for start_ns in [each for each in self._periods if each + store.PERIOD_NS <= t_ns]:
            _add(self._closed, self._periods.pop(start_ns))

    def _held_from(self, now_s: int) -> int:
        if (open_ns := progress.first_open_at_a_proxy_ns(self._database, now_s * SECOND)) is None:
            return TimeRange().end_ns
        unjoined = (
            each.until_ns for each in progress.of_sources(self._database, now_s * SECOND) if each.kind == "join"
        )
        return max(min([open_ns, *unjoined]), (now_s - MAX_HELD_S) * SECOND)

    def _requests(self, stretch: store.Stretch) -> _Counted:
        for period, model, outcome, count in store.outcomes(self._database, stretch, self._counted_models):
            yield period, (families.REQUESTS, (model, outcome)), count
        for period, model, shape, metric, buckets, total_s in store.latencies(self._database, stretch, self._models):
            histogram = np.append(np.cumsum(np.bincount(buckets[0], buckets[1], LAST_BUCKET + 2)), total_s)
            if metric in families.LATENCY:
                yield period, (families.LATENCY[metric], (model,)), histogram
                yield period, (families.SHAPE_LATENCY[metric], (shape_name(shape),)), histogram
            else:
                yield period, (families.PHASE, (model, metric)), histogram

    def _causes(self, stretch: store.Stretch) -> _Counted:
        for period, model, cause, band, seconds in store.cause_times(self._database, stretch, self._models, _CAUSES):
            yield period, (families.CAUSE_TIME, (model, cause)), seconds
            yield period, (families.TAIL_TIME, (cause, str(band))), seconds
        for period, replica, rank, lost_s in store.straggler_times(self._database, stretch):
            yield period, (families.STRAGGLER_TIME, (replica, rank)), lost_s

    def _expected(self, ranks: Iterable[tuple[str, ...]]) -> Iterator[Series]:
        yield families.LATE, ()
        yield from ((families.DROPPED, (stage,)) for stage in (*DROP_STAGES, OTHER))
        yield from ((families.STRAGGLER_TIME, rank) for rank in ranks)
        for model in self._counted_models.names:
            yield from ((families.REQUESTS, (model, outcome)) for outcome in OUTCOMES if outcome != "running")
        if not self._models.names:
            return
        for cause in _CAUSES:
            yield from ((families.CAUSE_TIME, (model, cause)) for model in self._models.names)
            yield from ((families.TAIL_TIME, (cause, str(band))) for band in BANDS)

    def _forget_ranks(self, fresh: Totals) -> None:
        """Replicas come and go. A rank stays while it reports or is blamed."""
        kept = set([series for series in fresh if series[0] is families.STRAGGLER_TIME][:MAX_RANKS])
        for totals in (fresh, self._closed, self.totals):
            for series in [each for each in totals if each[0] is families.STRAGGLER_TIME and each not in kept]:
                del totals[series]


def _add(totals: Totals, more: Totals) -> None:
    for series, value in more.items():
        totals[series] = totals.get(series, 0) + value


def _rank_gauges(database: Database, now_s: int) -> Readings:
    rows = store.ranks(database, now_s, MAX_RANKS)
    yield from _left_out("ranks", rows)
    for _, replica, rank, gpu, steps_s, lag_s in rows:
        yield (families.RANK_LAG, (replica, rank)), lag_s
        for percentile, step_s in zip(store.STEP_LEVELS, steps_s, strict=True):
            yield (families.RANK_STEP, (replica, rank, gpu, percentile)), step_s


def _gpu_gauges(database: Database, now_s: int) -> Readings:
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


def _health_gauges(database: Database, now_s: int) -> Readings:
    rows = store.agents(database, now_s, MAX_AGENTS)
    yield from _left_out("agents", rows)
    yield from (((families.AGENT_AGE, (agent,)), age_s) for _, agent, age_s in rows)
    yield (families.BACKLOG, ()), store.verdict_backlog(database, now_s)


def _objective_gauges(statuses: Sequence[Status]) -> Readings:
    for status in statuses:
        names = (status["objective"], status["group"])
        yield (families.OBJECTIVE_MET, names), status["met"]
        yield (families.BUDGET_LEFT, names), status["budget_left"]
        yield from (((families.BURN_RATE, (*names, window)), rate) for window, rate in status["burn_rates"].items())


def _left_out(kind: str, rows: list[Any]) -> Readings:
    """Each row begins with how many there are in all."""
    in_all = max((count for count, *_ in rows), default=0)
    yield (families.LEFT_OUT, (kind,)), in_all - len(rows)


class Metrics(Collector):
    """A scrape reads the store on a thread of its own, so ingest pays nothing for it and never waits."""

    def __init__(self, database: Database, registry: CollectorRegistry, objectives: list[Objective]) -> None:
        self._database, self._registry, self._objectives = database, registry, objectives
        self._counts = Counts(database, database.now_s())
        self._statuses: list[Status] = []
        self._statuses_s = 0
        self._complained = False
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._page: Future[bytes] | None = None
        registry.register(self)

    def close(self) -> None:
        self._thread.shutdown()

    async def handle(self, _request: web.Request) -> web.Response:
        """Scrapes that overlap share one page, so none queue up."""
        if self._page is None or self._page.done():
            self._page = self._thread.submit(generate_latest, self._registry)
        page = await asyncio.shield(asyncio.wrap_future(self._page))
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def collect(self) -> Iterator[Metric]:
        """If the store cannot be read, counters keep their values and gauges are left out."""
        try:
            readings, self._complained = self._read() | {(families.STORE_UP, ()): 1}, False
        except LaggardError as error:
            if not self._complained:
                log.warning("/metrics must wait: %s", error)
            readings, self._complained = {(families.STORE_UP, ()): 0}, True
        totals = self._counts.totals | _BAND_EDGES | readings
        for family, series in grouped(totals, lambda each: each[0]).items():
            metric = Metric(family.name.removesuffix("_total"), family.about, family.kind)
            for each in series:
                _add_samples(metric, family, dict(zip(family.labels, each[1], strict=True)), totals[each])
            yield metric

    def _read(self) -> Totals:
        database, now = self._database, self._database.now_s()
        readings = dict([*_rank_gauges(database, now), *_gpu_gauges(database, now), *_health_gauges(database, now)])
        self._counts.read(now, [labels for family, labels in readings if family is families.RANK_LAG])
        if abs(now - self._statuses_s) >= OBJECTIVES_EVERY_S:
            self._statuses, self._statuses_s = objective_status(database, self._objectives, (now + 1) * 10**9), now
        readings |= _objective_gauges(self._statuses)
        return {series: value for series, value in readings.items() if value is not None}


def _add_samples(metric: Metric, family: Family, labels: dict[str, str], value: Array | float) -> None:
    if not isinstance(value, np.ndarray):
        metric.add_sample(family.name, labels, float(value))
        return
    stride, below = SHAPE_STRIDE if "shape" in labels else 1, value[:-1].tolist()
    for bucket in (*range(0, LAST_BUCKET + 1, stride), LAST_BUCKET + 1):
        metric.add_sample(f"{family}_bucket", labels | {"le": _EDGES[bucket]}, below[bucket])
    metric.add_sample(f"{family}_count", labels, below[-1])
    metric.add_sample(f"{family}_sum", labels, float(value[-1]))
