"""The proxy's loop."""

import asyncio
import contextlib
import gc
import logging
import resource
import socket
import threading
import time
from functools import partial

import uvloop

from laggard.errors import LaggardError
from laggard.proxy.calls import Calls
from laggard.proxy.connection import Connection
from laggard.proxy.upstream import MAX_IDLE, Address, Pool
from laggard.records.rows import PROXY
from laggard.runtime.config.settings import Settings
from laggard.runtime.listening import listen
from laggard.sdk.channel import Channel

MAX_CONNECTIONS = 4096
TICK_S = 0.05
SWEEP_S = 1
_SPARE_FILES = MAX_IDLE + 64
_THIS_HOST = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")

log = logging.getLogger(__name__)


class Proxy:
    """It has its port from the moment that it is made."""

    def __init__(self, settings: Settings) -> None:
        if not settings.upstream:
            raise LaggardError("the proxy has no upstream; give --upstream http://host:port")
        address = Address(settings.upstream)
        if address.port == settings.proxy_port and address.host in (*_THIS_HOST, settings.host):
            raise LaggardError("--upstream is the proxy's own port; give the engine's, or another --proxy-port")
        self._listener: socket.socket = listen(settings.host, settings.proxy_port, "--proxy-port")
        self._listener.listen(MAX_CONNECTIONS)
        self._pool, self._channel = Pool(address), Channel(str(settings.socket_path))
        self._channel.describe(process=PROXY, replica=settings.replica, upstream=address.name, labels=settings.labels)
        self._calls = Calls(self._channel, address.name, settings.route_header, settings.tenant_header)
        self._connections: set[Connection] = set()
        self._drain_s = settings.drain_s
        log.info("listening on %s, forwarding to %s", settings.local_url(settings.proxy_port), address.name)

    def run(self, stop: threading.Event) -> None:
        gc.freeze()  # Or each full collection would walk every imported module, with all streams waiting.
        self._channel.start()
        try:
            uvloop.run(self._serve(stop))
        finally:
            self._channel.close()

    async def _serve(self, stop: threading.Event) -> None:
        loop = asyncio.get_running_loop()
        connection = partial(Connection, self._pool, self._calls, self._connections, _make_room_for_connections())
        server = await loop.create_server(connection, sock=self._listener, backlog=MAX_CONNECTIONS)
        sweep_at = 0.0
        while not stop.is_set():
            await asyncio.sleep(TICK_S)
            if time.monotonic() >= sweep_at:
                sweep_at = time.monotonic() + SWEEP_S
                self._sweep()
        queued = _accept_queued(self._listener)
        server.close()
        await asyncio.gather(*(loop.connect_accepted_socket(connection, s) for s in queued), return_exceptions=True)
        await self._drain()

    def _sweep(self) -> None:
        now_ns = time.monotonic_ns()
        for connection in list(self._connections):
            connection.check_time(now_ns)
        self._pool.close_idle(before=time.monotonic())
        self._calls.tell_unread()

    async def _drain(self) -> None:
        deadline = time.monotonic() + self._drain_s
        while self._connections and time.monotonic() < deadline:
            for connection in list(self._connections):
                connection.drain(time.monotonic_ns())
            await asyncio.sleep(TICK_S)
        if cut := sum(connection.busy for connection in self._connections):
            log.warning("calls cut off after %g s: %d; for more time, raise --drain-s", self._drain_s, cut)
        for connection in list(self._connections):
            connection.stop()
        await asyncio.sleep(TICK_S)
        self._pool.close_idle(before=float("inf"))
        self._calls.tell_unread()


def _accept_queued(listener: socket.socket) -> list[socket.socket]:
    """The kernel has told these clients that they are connected, and closing the listener would reset them."""
    queued: list[socket.socket] = []
    with contextlib.suppress(OSError):
        while len(queued) < MAX_CONNECTIONS:
            queued.append(listener.accept()[0])
    return queued


def _make_room_for_connections() -> int:
    """How many clients the limit on open files allows, at two files each."""
    wanted = 2 * MAX_CONNECTIONS + _SPARE_FILES
    soft, hard = (wanted if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), hard))
            soft = min(wanted, hard)
    return min(MAX_CONNECTIONS, max(soft - _SPARE_FILES, soft // 2) // 2)
