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

from laggard.collector.alerting import Snapshot, alerting, shared_alerts
from laggard.collector.api.questions import Questions
from laggard.collector.api.readiness import Readiness
from laggard.collector.api.server import Server
from laggard.collector.ingest.batches import Ingest, tune_interpreter
from laggard.collector.ingest.intake import Intake
from laggard.collector.joining import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.collector.judging.pressure import Pressure
from laggard.collector.metrics.endpoint import Metrics
from laggard.collector.otlp.over_grpc import grpc_server
from laggard.collector.otlp.over_http import Receiver
from laggard.collector.upgrade import take_unfinished
from laggard.collector.upgrading import Upgrading
from laggard.runtime.access.exposure import check_part
from laggard.runtime.config.flow_rules import FlowRules, parse_flow_rules
from laggard.runtime.config.objectives import parse_objective
from laggard.runtime.config.settings import Settings
from laggard.runtime.folders import locked
from laggard.runtime.ports import listen
from laggard.store.database import Database
from laggard.store.digests import RollupUpdater
from laggard.store.opening import opened

log = logging.getLogger(__name__)


def run_collector(
    settings: Settings, stop: threading.Event, ready: Callable[[], None], busy: Callable[[str], None]
) -> None:
    """Before it is `ready`, it may say what keeps it `busy`."""
    check_part("collector", settings)  # Before anything listens.
    tune_interpreter()
    url, rules, registry = settings.clickhouse, parse_flow_rules(settings.flow), CollectorRegistry()
    pressure = Pressure()
    duties = partial(_evaluating, pressure) if settings.evaluates else _only_taking_in
    ProcessCollector(registry=registry)
    # They stop in reverse, so that what came last is joined, then judged, and then rolled up.
    with (
        nullcontext() if url else locked(settings.data_dir, "collector"),
        listen(settings.host, settings.port, "--port") as listener,
        _upgraded(settings, Upgrading(settings, listener, stop, busy)) as database,
        Readiness(database) as readiness,
        duties(settings, database, registry) as (alerts, metrics),
        _taking_in(settings, database, rules) as intake,
        closing(Receiver(intake.take_spans, rules)) as receiver,
        closing(Ingest(intake, registry, database.is_embedded, pressure)) as ingest,
        closing(Questions(settings, database, alerts)) as questions,
        grpc_server(receiver, settings.host, settings.grpc_port, settings),
    ):
        log.info("listening on %s, with %s", settings.local_url(settings.port), database.place)
        ready()
        routes = [*receiver.routes(), web.post("/api/v1/batches", ingest.handle), web.get("/metrics", metrics)]
        asyncio.run(Server(settings, readiness.obstacle).serve(routes + questions.routes(), listener, stop))


@contextmanager
def _upgraded(settings: Settings, upgrading: Upgrading) -> Iterator[Database]:
    with closing(upgrading), opened(settings, tell=upgrading.tell) as database:
        take_unfinished(database, settings.data_dir if database.is_embedded else None, upgrading.tell)
        upgrading.close()
        yield database


@contextmanager
def _taking_in(settings: Settings, database: Database, rules: FlowRules) -> Iterator[Intake]:
    if not settings.evaluates:
        yield Intake(database)
        return
    with Joiner(database, rules) as joiner:
        yield Intake(database, lambda: joiner.is_behind)


@contextmanager
def _evaluating(
    pressure: Pressure, settings: Settings, database: Database, registry: CollectorRegistry
) -> Iterator[tuple[Snapshot, Handler]]:
    objectives = list(dict.fromkeys(map(parse_objective, settings.slo)))
    with (
        Metrics(database, registry, objectives) as metrics,
        alerting(database, objectives, settings) as alerts,
        RollupUpdater(database),
        Evaluator(database, settings.judges, pressure),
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
