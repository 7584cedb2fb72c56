"""Takes batches, one at a time, and answers only once they are on disk."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from laggard import codec
from laggard.collector.inbox import Inbox
from laggard.records.rows import Drop
from laggard.records.wire import AGAIN_HEADER, BATCH_MEDIA_TYPE

MAX_WAITING = 16

log = logging.getLogger(__name__)


class Ingest:
    def __init__(self, inbox: Inbox, registry: CollectorRegistry) -> None:
        self._inbox = inbox
        self._thread = ThreadPoolExecutor(1, "ingest")
        self._waiting = 0
        self._rows = Counter("laggard_rows_received", "Valid rows taken in", ["table"], registry=registry)
        self._rejected = Counter("laggard_rows_rejected", "Rows left out as invalid", registry=registry)

    async def handle(self, request: web.Request) -> web.Response:
        # A web page cannot send this type without asking first, so it cannot write here.
        if request.content_type != BATCH_MEDIA_TYPE:
            raise web.HTTPUnsupportedMediaType(text=f"send batches as {BATCH_MEDIA_TYPE}")
        if (request.content_length or 0) > codec.MAX_BATCH_BYTES:
            raise web.HTTPRequestEntityTooLarge(codec.MAX_BATCH_BYTES, request.content_length or 0)
        if self._waiting >= MAX_WAITING:
            raise web.HTTPServiceUnavailable(text="the collector is busy; try again", headers={"Retry-After": "1"})
        self._waiting += 1
        try:
            data = await request.read()
            stored = self._thread.submit(self._store, data, AGAIN_HEADER in request.headers)
            return web.json_response(await asyncio.wrap_future(stored))
        finally:
            self._waiting -= 1

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _store(self, data: bytes, again: bool) -> dict[str, Any]:
        batch = codec.unpack(data)
        if batch.rejected:
            log.warning("left out %d rows of a batch, the first for: %s", len(batch.rejected), batch.rejected[0])
            batch.records.drops.append(Drop(time.time_ns(), "collector", len(batch.rejected)))
        stored = self._inbox.take_batch(batch, again)
        self._rejected.inc(len(batch.rejected))
        for table, rows in stored.items():
            self._rows.labels(table).inc(rows)
        return {"stored": stored, "rejected": len(batch.rejected)}
