"""Serves /metrics. A scrape reads the store on a thread of its own, so ingest pays nothing for it and never waits."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from laggard.collector.metrics import gauges
from laggard.collector.metrics.counters import BANDS, Counts, Totals
from laggard.diagnosis.arrays import Array
from laggard.errors import LaggardError
from laggard.records import metrics as families
from laggard.records.answers.objectives import Status
from laggard.records.groups import grouped
from laggard.records.metrics import BAND_STRIDE, LAST_BUCKET, SHAPE_STRIDE, Family, edge_s
from laggard.records.objectives import Objective
from laggard.reports.objectives.stored import objective_status
from laggard.store.database import Database

OBJECTIVES_EVERY_S = 30  # A budget may take a month of requests to work out.

_EDGES = [*(str(edge_s(bucket)) for bucket in range(LAST_BUCKET + 1)), "+Inf"]
_BAND_EDGES: Totals = {(families.BAND_EDGE, (str(band),)): edge_s((band + 1) * BAND_STRIDE - 1) for band in BANDS}

log = logging.getLogger(__name__)


class Metrics(Collector):
    def __init__(self, database: Database, registry: CollectorRegistry, objectives: list[Objective]) -> None:
        self._database, self._registry, self._objectives = database, registry, objectives
        self._counts = Counts(database, database.now_s())
        self._statuses: list[Status] = []
        self._statuses_s = 0
        self._complained = False
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._page: Future[bytes] | None = None
        registry.register(self)

    def __enter__(self) -> "Metrics":
        return self

    def __exit__(self, *_: object) -> None:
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
                _add(metric, family, dict(zip(family.labels, each[1], strict=True)), totals[each])
            yield metric

    def _read(self) -> Totals:
        database, now = self._database, self._database.now_s()
        readings = dict([*gauges.ranks(database, now), *gauges.gpus(database, now), *gauges.health(database, now)])
        self._counts.read(now, [labels for family, labels in readings if family is families.RANK_LAG])
        if abs(now - self._statuses_s) >= OBJECTIVES_EVERY_S:
            self._statuses, self._statuses_s = objective_status(database, self._objectives, (now + 1) * 10**9), now
        readings |= gauges.objectives(self._statuses)
        return {series: value for series, value in readings.items() if value is not None}


def _add(metric: Metric, family: Family, labels: dict[str, str], value: Array | float) -> None:
    if not isinstance(value, np.ndarray):
        metric.add_sample(family.name, labels, float(value))
        return
    stride, below = SHAPE_STRIDE if "shape" in labels else 1, value[:-1].tolist()
    for bucket in (*range(0, LAST_BUCKET + 1, stride), LAST_BUCKET + 1):
        metric.add_sample(f"{family}_bucket", labels | {"le": _EDGES[bucket]}, below[bucket])
    metric.add_sample(f"{family}_count", labels, below[-1])
    metric.add_sample(f"{family}_sum", labels, float(value[-1]))
