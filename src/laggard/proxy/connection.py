"""A client's connection: one exchange after another."""

import asyncio
from http import HTTPStatus
from time import monotonic_ns
from typing import cast

from httptools import HttpRequestParser

from laggard.proxy.calls import Calls
from laggard.proxy.exchange import Exchange
from laggard.proxy.messages import MAX_HEAD_BYTES, BadMessage, HeadReader, RequestHead, error_response
from laggard.proxy.upstream import Pool

HEAD_S = 60
CLIENT_IDLE_S = 620  # A load balancer in front should close first, and some wait 600 s.
UPSTREAM_SILENT_S = 3600
LINGER_S = 5
DRAIN_IDLE_S = 1  # A request may be on its way to a connection that looks idle.


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, pool: Pool, calls: Calls, connections: set["Connection"], most_connections: int) -> None:
        self._pool, self._calls = pool, calls
        self._connections, self._most_connections = connections, most_connections
        self._reader = HeadReader(HttpRequestParser)
        self._exchange: Exchange | None = None
        self._backlog = b""
        self._backlog_ns = self._head_ns = self._active_ns = monotonic_ns()
        self.congested = self.draining = self._closing = self._held = self._advancing = False

    @property
    def busy(self) -> bool:
        return self._exchange is not None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # With no buffer, uvloop writes at once, and `resume_writing` tells when the last byte has left.
        self._transport.set_write_buffer_limits(0)
        self._connections.add(self)
        if len(self._connections) > self._most_connections:
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, f"over {self._most_connections:,} connections; try again")

    def data_received(self, data: bytes) -> None:
        if not self._closing:
            self._active_ns = monotonic_ns()
        if not self._backlog:
            self._backlog_ns = self._active_ns
        self._backlog += data
        self.advance()

    def eof_received(self) -> None:
        self._closing = True
        if self._exchange:
            self._exchange.client_gone()

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self.eof_received()

    def pause_writing(self) -> None:
        self._set_congested(True)

    def resume_writing(self) -> None:
        self._set_congested(False)

    def write(self, data: bytes) -> None:
        self._active_ns = monotonic_ns()
        if data and not self._closing and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        """Reads on for a while: closing on unread bytes would reset the connection, and lose the response."""
        if not self._closing and not self._transport.is_closing():
            self._closing, self._active_ns = True, monotonic_ns()
            self._transport.write_eof()
            self.advance()

    def exchange_over(self) -> None:
        self._exchange = None
        self.advance()

    def advance(self) -> None:
        """Hands on what has arrived, and stops reading while that cannot be done."""
        if self._advancing:
            return
        self._advancing = True
        try:
            while self._backlog and (self._exchange is None or self._exchange.uploading):
                data, self._backlog = self._backlog, b""
                self._backlog = self._exchange.from_client(data) if self._exchange else self._begin(data)
        finally:
            self._advancing = False
        # Otherwise it reads on during a response, which is how a hang-up is seen.
        held = len(self._backlog) > MAX_HEAD_BYTES or bool(self._exchange and self._exchange.upload_blocked)
        if held != self._held and not self._transport.is_closing():
            self._held = held
            self._transport.pause_reading() if held else self._transport.resume_reading()

    def check_time(self, now_ns: int) -> None:
        exchange, quiet_s = self._exchange, (now_ns - self._active_ns) / 1e9
        if self._closing and not self.congested:
            if quiet_s > LINGER_S:
                self._transport.close()
        elif exchange and not self.congested and (exchange.is_tunnel or self._held or not exchange.uploading):
            if quiet_s > UPSTREAM_SILENT_S:
                exchange.fail("timeout", HTTPStatus.GATEWAY_TIMEOUT, f"the upstream was silent for {quiet_s:.0f} s")
        elif self._reader.begun and not self._closing and now_ns - self._head_ns > HEAD_S * 1e9:
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, f"the request's headers took over {HEAD_S} s")
        elif quiet_s > CLIENT_IDLE_S:
            self._transport.abort()

    def drain(self, now_ns: int) -> None:
        """Each response from now on says that it is the last, so that the client sends its next call elsewhere."""
        if not self.draining or self.busy or self._reader.begun:
            self.draining, self._active_ns = True, now_ns
        elif now_ns - self._active_ns > DRAIN_IDLE_S * 1e9:
            self.stop()

    def stop(self) -> None:
        if self._exchange:
            self._exchange.fail("proxy exited", HTTPStatus.SERVICE_UNAVAILABLE, "it is stopping; try again")
        self.eof_received()
        self._transport.close()

    def _begin(self, data: bytes) -> bytes:
        if self._closing:
            return b""
        if not self._reader.begun:
            self._head_ns = self._backlog_ns
        try:
            raw, rest = self._reader.feed(data)
            if not raw:
                return b""
            self._reader = HeadReader(HttpRequestParser)
            self._exchange = Exchange(self, RequestHead(raw), self._head_ns, self._pool, self._calls)
        except BadMessage as error:
            self._refuse(error.status, f"the request is refused: {error}")
            return b""
        return self._exchange.from_client(rest)

    def _refuse(self, status: int, message: str) -> None:
        self.write(error_response(status, message))
        self.close()

    def _set_congested(self, congested: bool) -> None:
        self.congested, self._active_ns = congested, monotonic_ns()
        if self._exchange:
            self._exchange.client_congested(congested)
