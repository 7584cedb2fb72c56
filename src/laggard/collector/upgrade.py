"""The collector's part in an upgrade of the store."""

import asyncio
import logging
import shutil
import socket
import threading
import time
from collections.abc import Callable
from math import inf
from pathlib import Path

import msgspec

from laggard.collector.api.server import Server
from laggard.collector.ingest import Intake
from laggard.errors import LaggardError
from laggard.records.rows import Records, Request, Trace
from laggard.runtime import codec
from laggard.runtime.config.settings import Settings
from laggard.sources.spans import Span
from laggard.store.database import Database
from laggard.store.schema import from_version_7

SAY_EVERY_S = 10

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct):
    requests: list[Request] = []
    traces: list[Trace] = []
    spans: list[Span] = []


class _Group(msgspec.Struct):
    batches: list[bytes] = []


def take_unfinished(database: Database, data_dir: Path | None, tell: from_version_7.Tell = lambda _news: None) -> None:
    """Takes in what a collector of schema 7 had accepted and not finished with.

    `data_dir` is that of an embedded store, whose journal held the batches that were being written.
    """
    intake = Intake(database)
    for payload in from_version_7.waiting_entries(database, tell):
        entry = msgspec.json.decode(payload, type=_Entry)
        intake.take_spans(entry.spans, 0)
        intake.take_batches([codec.Batch("upgrade", 0, Records(entry.requests, traces=entry.traces)).in_columns()])
    if data_dir and (journal := data_dir / "groups" / "unfinished").exists():
        try:
            group = msgspec.msgpack.decode(journal.read_bytes(), type=_Group)
            batches = list(map(codec.unpack_columns, group.batches))
        except (ValueError, LaggardError) as error:
            log.warning(
                "%s is damaged (%s); its batches were not acknowledged, so their agents resend them", journal, error
            )
        else:
            intake.take_batches(batches)
    if data_dir:
        shutil.rmtree(data_dir / "groups", ignore_errors=True)


class Upgrading:
    """Says how far an upgrade is: in the log, and to all who call the collector meanwhile.

    It does nothing until it is told of an upgrade. At a usual start, callers wait the moment that it takes.
    """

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
