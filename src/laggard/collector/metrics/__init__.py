"""The /metrics page."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from laggard.collector.metrics import gauges
from laggard.collector.metrics.counts import PASSING, Counts, Series, Totals
from laggard.diagnosis.arrays import Array
from laggard.errors import LaggardError
from laggard.records import metrics as families
from laggard.records.groups import grouped
from laggard.records.metrics import BAND_STRIDE, LAST_BUCKET, Family, edge_s
from laggard.records.objectives import Objective
from laggard.records.times import SECOND
from laggard.reports.objectives.stored import objective_status
from laggard.store.database import Database

# A budget may take a month of requests to work out. Such gauges are kept for 20 times what they took, up to this.
COSTLY_EVERY_S = 30
SCRAPES_AT_ZERO = 2  # One for each of a pair of Prometheus servers.

_EDGES = [*(str(edge_s(bucket)) for bucket in range(LAST_BUCKET + 1)), "+Inf"]

log = logging.getLogger(__name__)


class Metrics(Collector):
    """A scrape reads the store on a thread of its own, so ingest pays nothing for it and never waits."""

    def __init__(
        self,
        database: Database,
        registry: CollectorRegistry,
        objectives: list[Objective],
        histograms: Collection[str] = (),
    ) -> None:
        self._database, self._registry, self._objectives = database, registry, objectives
        self._counts = Counts(database, database.now_s(), histograms)
        self._costly: dict[Series, float | None] = {}
        self._costly_s, self._costly_took_s = 0, 0.0
        self._scrapes: dict[Series, int] = {}  # Of each series that passes.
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
        totals = self._counters() | readings
        for family, series in grouped(totals, lambda each: each[0]).items():
            metric = Metric(family.name.removesuffix("_total"), family.about, family.kind)
            for each in series:
                _add_samples(metric, family, dict(zip(family.labels, each[1], strict=True)), totals[each])
            yield metric

    def _counters(self) -> Totals:
        """Prometheus misses what a series holds when it first appears, and a new band or replica is often the news.

        Showing all that could appear takes thousands of series, so a new one shows 0 for its first scrapes.
        """
        totals = dict(self._counts.totals)
        passing = [series for series in totals if series[0] in PASSING and series[0] is not families.STRAGGLER_TIME]
        self._scrapes = {series: self._scrapes.get(series, 0) + 1 for series in passing}
        totals |= {series: totals[series] * 0 for series in passing if self._scrapes[series] <= SCRAPES_AT_ZERO}
        for band in {labels[1] for family, labels in passing if family is families.TAIL_TIME}:
            totals[families.BAND_EDGE, (band,)] = edge_s((int(band) + 1) * BAND_STRIDE - 1)
        return totals

    def _read(self) -> Totals:
        database, now = self._database, self._database.now_s()
        readers = gauges.rank_gauges, gauges.gpu_gauges, gauges.health_gauges, gauges.change_gauges
        readings = dict(reading for read in readers for reading in read(database, now))
        self._counts.read(now, [labels for family, labels in readings if family is families.RANK_LAG])
        readings |= gauges.latency_gauges(database, now, self._counts.models)
        if abs(now - self._costly_s) >= min(COSTLY_EVERY_S, 20 * self._costly_took_s):
            began_s = time.monotonic()
            statuses = objective_status(database, self._objectives, (now + 1) * SECOND)
            self._costly = dict([*gauges.objective_gauges(statuses), *gauges.hourly_shape_gauges(database, now)])
            self._costly_s, self._costly_took_s = now, time.monotonic() - began_s
        return {series: value for series, value in (readings | self._costly).items() if value is not None}


def _add_samples(metric: Metric, family: Family, labels: dict[str, str], value: Array | float) -> None:
    if not isinstance(value, np.ndarray):
        metric.add_sample(family.name, labels, float(value))
        return
    below = value[:-1].tolist()
    for bucket in (*family.buckets, LAST_BUCKET + 1):
        metric.add_sample(f"{family}_bucket", labels | {"le": _EDGES[bucket]}, below[bucket])
    metric.add_sample(f"{family}_count", labels, below[-1])
    metric.add_sample(f"{family}_sum", labels, float(value[-1]))
