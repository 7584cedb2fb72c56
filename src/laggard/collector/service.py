"""Starts and stops the parts of a collector."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from laggard.alerts.alerter import alerting, shared_alerts
from laggard.collector import memory
from laggard.collector.api.routes import Questions
from laggard.collector.api.server import Readiness, Server
from laggard.collector.ingest import Ingest, Intake, tune_interpreter
from laggard.collector.joining.joiner import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.collector.judging.judges import Pressure
from laggard.collector.marks import Marker
from laggard.collector.metrics import Metrics
from laggard.collector.otlp import Receiver, grpc_server
from laggard.collector.upgrade import Upgrading, take_unfinished
from laggard.runtime.access import check_part
from laggard.runtime.config.flow_rules import parse_flow_rules
from laggard.runtime.config.objectives import parse_objective
from laggard.runtime.config.settings import Settings
from laggard.runtime.folders import locked
from laggard.runtime.listening import listen
from laggard.store.opening import opened
from laggard.store.rolling import RollupUpdater

log = logging.getLogger(__name__)


def run_collector(
    settings: Settings, stop: threading.Event, ready: Callable[[], None], busy: Callable[[str], None]
) -> None:
    """Before it is `ready`, it may say what keeps it `busy`."""
    check_part("collector", settings)  # Before anything listens.
    tune_interpreter()
    memory.limit_heaps()
    rules, registry, pressure = parse_flow_rules(settings.flow), CollectorRegistry(), Pressure()
    ProcessCollector(registry=registry)
    # They stop in reverse, so that what came last is joined, then judged, and then rolled up.
    with ExitStack() as stack:
        start = stack.enter_context
        if not settings.clickhouse:
            start(locked(settings.data_dir, "collector"))
        listener = start(listen(settings.host, settings.port, "--port"))
        with closing(Upgrading(settings, listener, stop, busy)) as upgrading:
            database = start(opened(settings, tell=upgrading.tell))
            take_unfinished(database, settings.data_dir if database.is_embedded else None, upgrading.tell)
        readiness = start(Readiness(database))

        if settings.evaluates:
            objectives = list(dict.fromkeys(map(parse_objective, settings.slo)))
            metrics: Handler = start(closing(Metrics(database, registry, objectives, settings.histograms))).handle
            alerts = start(alerting(database, objectives, settings))
            start(RollupUpdater(database))
            start(Marker(database))
        start(Evaluator(database, settings.judges, pressure, f"{socket.gethostname()}:{settings.port}"))
        if settings.evaluates:
            joiner = start(Joiner(database, rules))
            intake = Intake(database, lambda: joiner.is_behind)
        else:
            if settings.slo or settings.webhook:
                log.warning("objectives and webhooks do nothing here; give them to the collector that has --evaluate")
            log.info("joined sources, rollups and alerts come from the one collector that has --evaluate")
            metrics, alerts = partial(_own_metrics, registry), partial(shared_alerts, database)
            intake = Intake(database)

        receiver = start(closing(Receiver(intake.take_spans)))
        ingest = start(closing(Ingest(intake, registry, database.is_embedded, pressure)))
        questions = start(closing(Questions(settings, database, alerts)))
        start(grpc_server(receiver, settings.host, settings.grpc_port, settings))
        log.info("listening on %s, with %s", settings.local_url(settings.port), database.place)
        ready()
        routes = [*receiver.routes(), web.post("/api/v1/batches", ingest.handle), web.get("/metrics", metrics)]
        asyncio.run(Server(settings, readiness.obstacle).serve(routes + questions.routes(), listener, stop))


async def _own_metrics(registry: CollectorRegistry, _request: web.Request) -> web.Response:
    """The fleet's figures come from the evaluating collector alone, or Prometheus would add them up."""
    return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})
