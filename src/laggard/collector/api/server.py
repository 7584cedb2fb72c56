"""The collector's HTTP server, and whether it is ready."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from laggard import __version__
from laggard.collector.otlp import BUSY, refusal
from laggard.errors import LaggardError
from laggard.records.wire import CLOCK_HEADER
from laggard.runtime import codec
from laggard.runtime.access import Denial, Keys, Role, answers_to, server_identity
from laggard.runtime.background import Background
from laggard.runtime.config.settings import Settings
from laggard.runtime.listening import IDLE_S, ConnectionLimiter
from laggard.store import notes
from laggard.store.database import Database, StoreError

_HEALTH = "/healthz"
_RETRY = {"Retry-After": "1"}
LOOK_EVERY_S = 2.0
MAX_LOOK_S = 15
ASK_EMBEDDED_EVERY_S = 10  # While it is well. Unlike a server, it cannot go away.
_NOTE = "writable"

log = logging.getLogger(__name__)
# aiohttp quotes the line of a request that it cannot parse, and that line may hold a token.
_http_log = log.getChild("http")
_http_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Server:
    def __init__(self, settings: Settings, obstacle: Callable[[], str | None]) -> None:
        """`obstacle` says at once why the collector cannot store, if it cannot."""
        self._settings, self._obstacle = settings, obstacle
        self._keys, self._identity = Keys(settings), server_identity(settings)
        self._keys.check()

    async def refuse_all(self, listener: socket.socket, stop: threading.Event) -> None:
        async def refuse(_request: web.Request) -> web.Response:
            return _error(503, self._obstacle() or BUSY, _RETRY)

        await self.serve([web.route("*", "/{path:.*}", refuse)], listener, stop)

    async def serve(self, routes: list[web.RouteDef], listener: socket.socket, stop: threading.Event) -> None:
        self._limiter = ConnectionLimiter(listener, self._identity)
        app = web.Application(middlewares=[self._guard], client_max_size=codec.MAX_BATCH_BYTES)
        app.on_response_prepare.append(_tell_the_time)
        app.router.add_get(_HEALTH, self._healthz)
        app.router.add_routes(routes)
        runner = web.AppRunner(
            app, access_log=None, logger=_http_log, shutdown_timeout=3, keepalive_timeout=IDLE_S, auto_decompress=False
        )
        await runner.setup()
        try:
            assert runner.server is not None
            async with self._limiter.open(runner.server):
                await _until_set(stop)
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not answers_to(self._settings, request.host):
            return _error(403, "this collector answers only to localhost; start it with --host")
        # Whatever is not a write is a read, so a new route is closed from the start.
        role: Role = "write" if request.method == "POST" else "read"
        if request.path != _HEALTH and (denial := self._keys.deny(role, request.headers.get("Authorization", ""))):
            return _denied(request, denial)
        try:
            with self._limiter.serving(request.get_extra_info("peername"), request.get_extra_info("sockname")):
                if request.match_info.http_exception and request.match_info.http_exception.status == 404:
                    return _error(404, "the collector has no such route; check the URL, and that it is no older")
                return await handler(request)
        except web.HTTPException as error:
            retry = {name: value for name, value in error.headers.items() if name == "Retry-After"}
            return _error(error.status, error.text or "", retry)
        except StoreError as error:
            log.warning("%s", error)
            return _error(503, str(error), _RETRY)
        except LaggardError as error:
            return _error(400, str(error))
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            return _error(503, "the body is cut off; send it again", _RETRY)

    async def _healthz(self, request: web.Request) -> web.Response:
        """With `?alive` it says only that the collector runs, which is all that a restart could mend."""
        if "alive" in request.query or not (obstacle := self._obstacle()):
            return web.json_response({"laggard": __version__, "status": "ok"})
        if self._keys.deny("read", request.headers.get("Authorization", "")):  # The reason names hosts and folders.
            obstacle = "the collector cannot store; ask with the read token, or see its log"
        answer = {"laggard": __version__, "status": "not ready", "laggard_error": obstacle}
        return web.json_response(answer, status=503, headers=_RETRY)


async def _until_set(event: threading.Event) -> None:
    while not await asyncio.to_thread(event.wait, 2):  # The limit frees the thread if the server fails.
        pass


async def _tell_the_time(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers[CLOCK_HEADER] = str(time.time_ns())


def _denied(request: web.Request, denial: Denial) -> web.Response:
    status = 403 if denial.known else 401
    is_otlp = request.path.startswith("/v1/")
    response = refusal(request, status, denial.reason) if is_otlp else _error(status, denial.reason)
    response.headers["WWW-Authenticate"] = 'Bearer realm="laggard"'
    return response


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"laggard_error": message}, status=status, headers=headers)


class Readiness(Background):
    """Finds out in the background whether the collector can store, so that a probe never waits for the store."""

    def __init__(self, database: Database) -> None:
        super().__init__("readiness")
        self._database = database
        self._found: str | None = None
        self._looking_since: float | None = None
        self._next_question_s = 0.0
        self.look()

    def obstacle(self) -> str | None:
        """Why it cannot store, if it cannot."""
        if (since := self._looking_since) is not None and time.monotonic() - since > MAX_LOOK_S:
            return f"{self._database.place} has not answered for {MAX_LOOK_S} s; check that it is up, and its load"
        return self._found

    def look(self) -> None:
        before, self._looking_since = self._found, time.monotonic()
        try:
            self._try_the_store()
            self._found = None
        except Exception as error:  # Or this thread would end, and its last answer stand for good.
            self._found = str(error) or repr(error)
        finally:
            self._looking_since = None
        if bool(self._found) != bool(before):
            log.warning("%s", f"cannot store: {self._found}" if self._found else "can store again")

    def _try_the_store(self) -> None:
        """Only a write shows that a server takes writes again. A store that is well gets none."""
        database = self._database
        if database.check_room:
            database.check_room("requests", 0)
        if self._found or time.monotonic() >= self._next_question_s:
            with database.confirmed():
                database.rows("SELECT max(number) FROM migrations")
            self._next_question_s = time.monotonic() + ASK_EMBEDDED_EVERY_S * database.is_embedded
        if database.last_insert_failed:
            notes.put(database, _NOTE, "")

    def _run(self) -> None:
        while not self._stop.wait(LOOK_EVERY_S):
            self.look()
