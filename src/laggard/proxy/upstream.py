"""The one place that requests go to, and the connections to it."""

import asyncio
import fcntl
import logging
import re
import ssl
import termios
import time
from typing import Protocol, cast
from urllib.parse import quote, urlsplit

from laggard.errors import LaggardError

CONNECT_S = 10
KEEP_IDLE_S = 4.0  # uvicorn and llama.cpp close an idle connection after 5 s.
MAX_IDLE = 256
MAX_COPY_BYTES = 256 << 10
FLUSH_S = 5
RESET_WITHIN_S = 0.25
WARN_EVERY_S = 60

log = logging.getLogger(__name__)


class Address:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise LaggardError("--upstream has a password or a query; leave those to the client, which sends its own")
        try:
            self.host = (parts.hostname or "").encode("idna").decode()
        except UnicodeError:
            raise LaggardError("--upstream has no valid host name; write it as http://host:port") from None
        self.tls = parts.scheme == "https"
        self.port = parts.port or (443 if self.tls else 80)
        bracketed = f"[{self.host}]" if ":" in self.host else self.host
        self.name = f"{bracketed}:{self.port}"
        self.host_line = f"Host: {self.name if parts.port else bracketed}".encode()
        self._base = quote(parts.path.rstrip("/"), safe="/%:@!$&'()*+,;=").encode()

    def target(self, asked: bytes) -> bytes:
        """Puts the base path in front, less any end of it that the client has given too, such as `/v1`."""
        if asked == b"*":
            return asked
        for slash in re.finditer(b"/", self._base):
            end = self._base[slash.start() :]
            if asked.startswith(end) and asked[len(end) : len(end) + 1] in (b"", b"/", b"?"):
                return self._base[: slash.start()] + asked
        return self._base + asked


class LinkUser(Protocol):
    def from_upstream(self, data: bytes) -> None: ...
    def upstream_flow_changed(self) -> None: ...
    def upstream_unreachable(self, message: str) -> None: ...
    def upstream_closed(self, cleanly: bool, unread: bool) -> None:
        """`unread`: it closed without reading all that was sent to it."""


class Link(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.user: LinkUser | None = None
        self.congested = False
        self.taken_at = self.idle_until = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(1)  # Up to this limit, uvloop would put a write off.

    def data_received(self, data: bytes) -> None:
        if self.user:
            self.user.from_upstream(data)
        else:
            self.close()

    def pause_writing(self) -> None:
        self._set_congested(True)

    def resume_writing(self) -> None:
        self._set_congested(False)

    def eof_received(self) -> None:
        if user := self.user:
            unread = self._has_unacknowledged_bytes()
            self.close()
            user.upstream_closed(True, unread)

    def connection_lost(self, error: Exception | None) -> None:
        user, self.user = self.user, None
        if user:
            # Closing a socket with unread bytes resets it. A late reset may as well be a crash or a firewall.
            unread = isinstance(error, ConnectionError) and time.monotonic() - self.taken_at < RESET_WITHIN_S
            user.upstream_closed(error is None, unread)

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def hold(self, held: bool) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading() if held else self.transport.resume_reading()

    def close(self, flush: bool = False) -> None:
        self.user = None
        if flush:
            self.transport.close()
            asyncio.get_running_loop().call_later(FLUSH_S, self.transport.abort)
        else:
            self.transport.abort()

    def _set_congested(self, congested: bool) -> None:
        self.congested = congested
        if self.user:
            self.user.upstream_flow_changed()

    def _has_unacknowledged_bytes(self) -> bool:
        """A peer's close acknowledges all that reached it before."""
        try:
            return any(fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4)))
        except (OSError, ValueError, AttributeError):
            return False


class Unreachable(Exception):
    """Says why, and what to do."""


class Pool:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._tls = ssl.create_default_context() if address.tls else None
        self._idle: list[Link] = []
        self._warn_at = 0.0

    def take(self) -> Link | None:
        now = time.monotonic()
        while self._idle:
            link = self._idle.pop()
            if now < link.idle_until and not link.transport.is_closing():
                link.taken_at = now
                return link
            link.close()
        return None

    def give_back(self, link: Link, keep_alive_header: str) -> None:
        if len(self._idle) >= MAX_IDLE or link.congested:
            link.close()
            return
        hint = re.search(r"timeout=(\d{1,6})", keep_alive_header)
        link.user, link.idle_until = None, time.monotonic() + (int(hint[1]) * 0.8 if hint else KEEP_IDLE_S)
        link.hold(False)
        self._idle.append(link)

    def close_idle(self, before: float) -> None:
        for link in self._idle:
            if link.idle_until < before:
                link.close()
        self._idle = [link for link in self._idle if not link.transport.is_closing()]

    async def connect(self) -> Link:
        address, loop = self.address, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_S):
                _, link = await loop.create_connection(Link, address.host, address.port, ssl=self._tls)
            if link.transport.is_closing():
                raise ConnectionResetError("it closed the connection at once")
        except OSError as error:
            message = f"cannot reach {address.name} {_cause_and_fix(error)}"
            if time.monotonic() >= self._warn_at:
                self._warn_at = time.monotonic() + WARN_EVERY_S
                log.warning("%s", message)
            raise Unreachable(message) from None
        return link


def _cause_and_fix(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"(its certificate: {error.verify_message}); for a private CA, set SSL_CERT_FILE"
    cause = error.strerror or str(error) or ("timed out" if isinstance(error, TimeoutError) else "it hung up")
    return f"({cause}); check that it runs, and --upstream"


class UpstreamWriter:
    """Gets one request to the upstream, on a kept connection or a new one.

    A kept connection may be closed just as it is used, so what goes over one is copied until an answer begins.
    """

    def __init__(self, pool: Pool, user: LinkUser, body_bytes: int) -> None:
        self._pool = pool
        self._copy: bytearray | None = bytearray()
        self._connecting: asyncio.Task[None] | None = None
        self._link = pool.take() if body_bytes < MAX_COPY_BYTES / 2 else None
        if self._link:
            self._link.user = user
        else:
            self.reconnect(user)

    @property
    def congested(self) -> bool:
        return self._link.congested if self._link else len(self._copy or b"") > MAX_COPY_BYTES

    @property
    def can_resend(self) -> bool:
        return self._copy is not None

    def send(self, data: bytes) -> None:
        if self._copy is not None:
            self._copy += data
        if self._link:
            self._link.write(data)
            if len(self._copy or b"") > MAX_COPY_BYTES:
                self._copy = None

    def answered(self) -> None:
        self._copy = None

    def hold(self, held: bool) -> None:
        if self._link:
            self._link.hold(held)

    def reconnect(self, user: LinkUser) -> None:
        self._link = None
        self._connecting = asyncio.create_task(self._connect(user))

    def keep(self, keep_alive_header: str) -> None:
        link, self._link = self._link, None
        if link:
            self._pool.give_back(link, keep_alive_header)

    def close(self, flush: bool = False) -> None:
        if self._connecting:
            self._connecting.cancel()
        if self._link:
            self._link.close(flush)
        self._link = self._connecting = self._copy = None

    async def _connect(self, user: LinkUser) -> None:
        try:
            link = await self._pool.connect()
        except Unreachable as error:
            self._connecting = None
            user.upstream_unreachable(str(error))
            return
        waiting, link.user = bytes(self._copy or b""), user
        self._link, self._connecting, self._copy = link, None, None
        link.write(waiting)
        user.upstream_flow_changed()
