"""Starts and stops the parts of a collector."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from laggard.access.exposure import check_part
from laggard.collector.alerting import Snapshot, alerting, shared_alerts
from laggard.collector.evaluator import Evaluator
from laggard.collector.inbox import Inbox
from laggard.collector.ingest import Ingest, tune_interpreter
from laggard.collector.metrics import Metrics
from laggard.collector.otlp import Receiver
from laggard.collector.otlp_grpc import grpc_server
from laggard.collector.pressure import Pressure
from laggard.collector.server import Server
from laggard.flow_rules import parse_flow_rules
from laggard.folders import locked
from laggard.objectives import parse_objective
from laggard.ports import listen
from laggard.settings import Settings
from laggard.store.database import Database
from laggard.store.digests import Digester
from laggard.store.opening import opened

log = logging.getLogger(__name__)


def run_collector(settings: Settings, stop: threading.Event, ready: Callable[[], None]) -> None:
    check_part("collector", settings)  # Before anything listens.
    tune_interpreter()
    url, rules, registry = settings.clickhouse, parse_flow_rules(settings.flow), CollectorRegistry()
    pressure = Pressure()
    duties = partial(_evaluating, pressure) if settings.evaluates else _only_taking_in
    ProcessCollector(registry=registry)
    # They stop in reverse, so that what the inbox still holds gets its verdicts.
    with (
        nullcontext() if url else locked(settings.data_dir, "collector"),
        listen(settings.host, settings.port, "--port") as listener,
        opened(settings) as database,
        duties(settings, database, registry) as (alerts, metrics),
        Inbox(database, rules, joins=settings.evaluates) as inbox,
        closing(Receiver(inbox.take_spans, rules)) as receiver,
        closing(Ingest(inbox, registry, None if url else settings.data_dir / "groups", pressure)) as ingest,
        grpc_server(receiver, settings.host, settings.grpc_port, settings),
    ):
        log.info("listening on %s, with %s", settings.local_url(settings.port), database.place)
        ready()
        routes = [*receiver.routes(), web.post("/api/v1/batches", ingest.handle), web.get("/metrics", metrics)]
        asyncio.run(Server(settings, database, alerts).serve(routes, listener, stop))


@contextmanager
def _evaluating(
    pressure: Pressure, settings: Settings, database: Database, registry: CollectorRegistry
) -> Iterator[tuple[Snapshot, Handler]]:
    objectives = list(dict.fromkeys(map(parse_objective, settings.slo)))
    with (
        Metrics(database, registry, objectives) as metrics,
        alerting(database, objectives, settings) as alerts,
        Evaluator(database, settings.judges, pressure),
        Digester(database),
    ):
        yield alerts, metrics.handle


@contextmanager
def _only_taking_in(
    settings: Settings, database: Database, registry: CollectorRegistry
) -> Iterator[tuple[Snapshot, Handler]]:
    async def own_metrics(_request: web.Request) -> web.Response:
        """The fleet's figures come from the evaluating collector alone, or Prometheus would add them up."""
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    if settings.slo or settings.webhook:
        log.warning("objectives and webhooks do nothing here; give them to the collector that has --evaluate")
    log.info("verdicts, joined sources and alerts come from the one collector that has --evaluate")
    yield partial(shared_alerts, database), own_metrics
