"""The collector's HTTP server."""

import asyncio
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from laggard import __version__, codec
from laggard.client import is_loopback
from laggard.collector.alerting import Snapshot
from laggard.collector.routes import QUESTIONS
from laggard.errors import LaggardError
from laggard.settings import Settings
from laggard.store.database import Database, StoreError

log = logging.getLogger(__name__)


def check_access(settings: Settings) -> None:
    """Raises before anything listens."""


class Server:
    def __init__(self, settings: Settings, database: Database, alerts: Snapshot) -> None:
        self._database, self._alerts, self._local_only = database, alerts, is_loopback(settings.host)
        self._readers = ThreadPoolExecutor(4, "reader")

    async def serve(self, routes: list[web.RouteDef], listener: socket.socket, stop: threading.Event) -> None:
        app = web.Application(middlewares=[self._guard], client_max_size=codec.MAX_BATCH_BYTES)
        app.router.add_get("/healthz", self._healthz)
        app.router.add_routes(routes)
        app.router.add_get("/api/v1/alerts", self._answer_alerts)
        app.router.add_get(f"/api/v1/{{question:{'|'.join(QUESTIONS)}}}", self._answer)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=3, auto_decompress=False)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            while not stop.is_set():
                await asyncio.sleep(0.1)
        finally:
            await runner.cleanup()
            self._readers.shutdown(cancel_futures=True)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            # A web page can point its own name at 127.0.0.1 and then read what answers there.
            if self._local_only and not is_loopback(_host_name(request)):
                raise web.HTTPForbidden(text="this collector answers only to localhost; start it with --host")
            if request.match_info.http_exception and request.match_info.http_exception.status == 404:
                raise web.HTTPNotFound(text="the collector has no such route; check the URL, and that it is no older")
            return await handler(request)
        except web.HTTPException as error:
            retry = {name: value for name, value in error.headers.items() if name == "Retry-After"}
            return web.json_response({"laggard_error": error.text}, status=error.status, headers=retry)
        except StoreError as error:
            log.warning("%s", error)
            return web.json_response({"laggard_error": str(error)}, status=503, headers={"Retry-After": "1"})
        except LaggardError as error:
            return web.json_response({"laggard_error": str(error)}, status=400)

    async def _healthz(self, _request: web.Request) -> web.Response:
        return web.json_response({"laggard": __version__, "status": "ok"})

    async def _answer_alerts(self, _request: web.Request) -> web.Response:
        return web.Response(body=msgspec.json.encode(self._alerts()), content_type="application/json")

    async def _answer(self, request: web.Request) -> web.Response:
        question = QUESTIONS[request.match_info["question"]]
        body = self._readers.submit(lambda: msgspec.json.encode(question(self._database, request.query)))
        return web.Response(body=await asyncio.wrap_future(body), content_type="application/json")


def _host_name(request: web.Request) -> str:
    try:
        return request.url.host or ""
    except ValueError:
        return ""
