"""Opens a server's port, accepts its connections, and sees that slow and idle ones do not pile up.

Neither aiohttp nor uvicorn limits how many are open, nor how long one may take over its first request's head.
"""

import asyncio
import contextlib
import errno
import json
import resource
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass

from laggard.errors import LaggardError
from laggard.runtime.access import Identity, Watched

MAX_CONNECTIONS = 1024
FIRST_REQUEST_S = 10.0
IDLE_S = 75.0  # Longer than load balancers keep theirs, so that they close first.
SWEEP_S = 1.0
_TLS_HANDSHAKE = b"\x16"
_USE_TLS = json.dumps({"laggard_error": "this port speaks TLS; write its URL with https://"})
# Not 400, on which an agent gives its batch up.
_UPGRADE_REQUIRED = (
    "HTTP/1.1 426 Upgrade Required\r\nUpgrade: TLS/1.2, HTTP/1.1\r\nConnection: Upgrade, close\r\n"
    f"Content-Type: application/json\r\nContent-Length: {len(_USE_TLS)}\r\n\r\n{_USE_TLS}"
).encode()
Address = Sequence[object] | None


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaggardError(f"port {port} is taken; stop what listens there, or give another {flag}") from None
        raise LaggardError(f"cannot listen on {host}:{port} ({error.strerror}); check --host and {flag}") from None


@dataclass
class _Connection:
    socket: socket.socket
    since: float
    patience_s: float
    calls: int = 0


class ConnectionLimiter:
    def __init__(self, listener: socket.socket, identity: Watched[Identity] | None) -> None:
        self._listener, self._identity = listener, identity
        self._open: dict[tuple[object, ...], _Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most = MAX_CONNECTIONS if files == resource.RLIM_INFINITY else min(MAX_CONNECTIONS, files // 2)

    @contextlib.asynccontextmanager
    async def open(self, protocol: Callable[[], asyncio.Protocol]) -> AsyncIterator[None]:
        """Needs asyncio's own loop, which closes the very socket that it was given."""
        self._listener.setblocking(False)
        self._listener.listen(MAX_CONNECTIONS)
        self._tasks |= {asyncio.create_task(self._accept(protocol)), asyncio.create_task(self._sweep())}
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            self._listener.close()

    @contextlib.contextmanager
    def serving(self, peer: Address, local: Address) -> Iterator[None]:
        """Around a call that was let in. Its connection is safe meanwhile, and may then idle for longer."""
        connection = self._open.get(_key(peer, local))
        if connection:
            connection.calls += 1
        try:
            yield
        finally:
            if connection:
                connection.calls -= 1
                connection.since, connection.patience_s = time.monotonic(), IDLE_S

    async def _accept(self, protocol: Callable[[], asyncio.Protocol]) -> None:
        while True:
            await asyncio.sleep(0)  # A flood of connections must leave time for the calls.
            try:
                client, peer = self._listener.accept()
            except BlockingIOError:
                await _readable(self._listener)
                continue
            except OSError:  # Such as no file left to open.
                await asyncio.sleep(0.05)
                continue
            if not self._make_room():
                client.close()
                continue
            client.setblocking(False)
            with contextlib.suppress(OSError):  # asyncio does this only for sockets made with IPPROTO_TCP.
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open[_key(peer, client.getsockname())] = _Connection(client, time.monotonic(), FIRST_REQUEST_S)
            self._tasks.add(task := asyncio.create_task(self._admit(client, protocol)))
            task.add_done_callback(self._tasks.discard)

    async def _admit(self, client: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as own, contextlib.suppress(OSError):
            own.enter_context(client)
            await _readable(client)
            if not (first := client.recv(1, socket.MSG_PEEK)):
                return
            if self._identity and first != _TLS_HANDSHAKE:
                await loop.sock_sendall(client, _UPGRADE_REQUIRED)
                client.shutdown(socket.SHUT_WR)
                while await loop.sock_recv(client, 1 << 16):  # Closing on unread bytes would lose the answer.
                    await asyncio.sleep(0)
                return
            context = self._identity.get().context if self._identity else None
            own.pop_all()
            await loop.connect_accepted_socket(protocol, client, ssl=context)

    def _make_room(self) -> bool:
        """The longest idle gives way, so that holding connections open keeps nobody out."""
        if len(self._open) >= self._most:
            self._forget_closed()
        if len(self._open) >= self._most:
            idle = [key for key, connection in self._open.items() if not connection.calls]
            if not idle:
                return False
            _hang_up(self._open.pop(min(idle, key=lambda key: self._open[key].since)))
        return True

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            self._forget_closed()
            now = time.monotonic()
            for connection in self._open.values():
                if not connection.calls and now - connection.since > connection.patience_s:
                    _hang_up(connection)

    def _forget_closed(self) -> None:
        self._open = {key: connection for key, connection in self._open.items() if connection.socket.fileno() >= 0}


def _key(peer: Address, local: Address) -> tuple[object, ...]:
    return (*(peer or ())[:2], *(local or ())[:2])


def _hang_up(connection: _Connection) -> None:
    """Whoever reads the socket sees its end, and closes it."""
    with contextlib.suppress(OSError):
        connection.socket.shutdown(socket.SHUT_RDWR)


async def _readable(source: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(source)
