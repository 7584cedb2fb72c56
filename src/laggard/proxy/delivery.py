"""Gets one request to the upstream, on a kept connection or a new one."""

import asyncio

from laggard.proxy.pool import LinkUser, Pool, Unreachable

MAX_COPY_BYTES = 256 << 10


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
