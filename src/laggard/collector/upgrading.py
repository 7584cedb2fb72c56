"""Says how far an upgrade of the store is: in the log, and to all who call the collector meanwhile."""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from math import inf

from laggard.collector.api.server import Server
from laggard.errors import LaggardError
from laggard.runtime.config.settings import Settings

SAY_EVERY_S = 10


class Upgrading:
    """It does nothing until it is told of an upgrade. At a usual start, callers wait the moment that it takes."""

    def __init__(
        self, settings: Settings, listener: socket.socket, stop: threading.Event, say: Callable[[str], None]
    ) -> None:
        self._server = Server(settings, lambda: self._news)
        self._listener, self._stop, self._say = listener, stop, say
        self._news, self._said_at = "", -inf
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._refuse_all, name="upgrading")

    def tell(self, news: str) -> None:
        if self._stop.is_set():
            raise LaggardError("stopped while the store was being upgraded; the next start goes on from here")
        is_first, self._news = not self._news, f"upgrading the store, while agents keep their batches: {news}"
        if is_first:
            self._thread.start()
        if time.monotonic() - self._said_at >= SAY_EVERY_S:
            self._say(self._news)
            self._said_at = time.monotonic()

    def close(self) -> None:
        self._done.set()
        if self._news:
            self._thread.join()

    def _refuse_all(self) -> None:
        asyncio.run(self._server.refuse_all(self._listener.dup(), self._done))
