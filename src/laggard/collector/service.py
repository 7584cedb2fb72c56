"""Starts and stops the parts of a collector."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector

from laggard.collector.alerting import alerting
from laggard.collector.evaluator import Evaluator
from laggard.collector.inbox import Inbox
from laggard.collector.ingest import Ingest
from laggard.collector.metrics import Metrics
from laggard.collector.otlp import Receiver, grpc_server
from laggard.collector.server import Server, check_access
from laggard.flow_rules import parse_flow_rules
from laggard.folders import locked
from laggard.objectives import parse_objective
from laggard.ports import listen
from laggard.settings import Settings
from laggard.store.opening import opened

log = logging.getLogger(__name__)


def run_collector(settings: Settings, stop: threading.Event, ready: Callable[[], None]) -> None:
    check_access(settings)
    url, rules = settings.clickhouse, parse_flow_rules(settings.flow)
    objectives, registry = list(dict.fromkeys(map(parse_objective, settings.slo))), CollectorRegistry()
    ProcessCollector(registry=registry)
    with (
        nullcontext() if url else locked(settings.data_dir, "collector"),
        listen(settings.host, settings.port, "--port") as listener,
        opened(settings) as database,
    ):
        # They stop in reverse, so that what the inbox still holds gets its verdicts.
        with (
            Metrics(database, registry, objectives) as metrics,
            alerting(database, objectives, settings) as alerts,
            Evaluator(database),
            Inbox(database, rules) as inbox,
            closing(Receiver(inbox.take_spans, rules)) as receiver,
            closing(Ingest(inbox, registry)) as ingest,
            grpc_server(receiver, settings.host, settings.grpc_port),
        ):
            log.info("listening on %s, with %s", settings.local_url(settings.port), database.place)
            ready()
            routes = [
                *receiver.routes(),
                web.post("/api/v1/batches", ingest.handle),
                web.get("/metrics", metrics.handle),
            ]
            asyncio.run(Server(settings, database, alerts).serve(routes, listener, stop))
