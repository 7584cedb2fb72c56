"""Takes batches within a budget of memory, and answers only once they are on disk."""

import asyncio
import gc
import logging
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from laggard.collector.ingest.gathering import Gatherer
from laggard.collector.ingest.intake import Intake
from laggard.collector.judging.judges import Pressure
from laggard.collector.otlp.receiving import BODY_TIMEOUT_S, BUSY
from laggard.records.rows import TABLES, Drop
from laggard.records.wire import BATCH_MEDIA_TYPE
from laggard.runtime import codec

MAX_HELD_BYTES = 96 << 20  # Of bodies, and of the rows made from them.
BYTES_PER_CALL = 64 << 10
YOUNG_OBJECTS = 200_000  # Rows live until their insert and form no cycles, so looking for any sooner is a waste.
SWITCH_S = 0.0003  # An insert waits for the GIL a dozen times, by default 5 ms each while a batch is unpacked.
WRITERS = 8  # On a server, where an insert is mostly a wait.

log = logging.getLogger(__name__)


def tune_interpreter() -> None:
    gc.set_threshold(YOUNG_OBJECTS)
    sys.setswitchinterval(SWITCH_S)


class _Budget:
    """The oldest call may go over it, so that the largest batch gets its turn."""

    def __init__(self) -> None:
        self._held: dict[object, int] = {}
        self._lock = threading.Lock()

    def charge(self, call: object, size: int) -> None:
        with self._lock:
            if sum(self._held.values()) + size > MAX_HELD_BYTES and next(iter(self._held), call) is not call:
                raise web.HTTPServiceUnavailable(text=BUSY, headers={"Retry-After": "1"})
            self._held[call] = self._held.get(call, 0) + size

    def release(self, call: object) -> None:
        with self._lock:
            self._held.pop(call, None)


class Ingest:
    """Takes batches within a budget of memory, and answers only once they are on disk."""

    def __init__(
        self, intake: Intake, registry: CollectorRegistry, gathers: bool = False, pressure: Pressure | None = None
    ) -> None:
        """One that `gathers` writes the batches of several agents together."""
        self._intake, self._budget, self._pressure = intake, _Budget(), pressure or Pressure()
        self._unpacker, self._writers = ThreadPoolExecutor(1, "unpack"), ThreadPoolExecutor(WRITERS, "ingest")
        self._importer = ThreadPoolExecutor(1, "import")  # Each batch is compared with those before it.
        self._gatherer = Gatherer(intake.take_batches) if gathers else None
        self._rows = Counter("laggard_rows_received", "Valid rows taken in", ["table"], registry=registry)
        self._rejected = Counter("laggard_rows_rejected", "Rows left out as invalid", registry=registry)

    async def handle(self, request: web.Request) -> web.Response:
        # A web page cannot send this type without asking first, so it cannot write here.
        if request.content_type != BATCH_MEDIA_TYPE:
            raise web.HTTPUnsupportedMediaType(text=f"send batches as {BATCH_MEDIA_TYPE}")
        if (request.content_length or 0) > codec.MAX_BATCH_BYTES:
            raise web.HTTPRequestEntityTooLarge(codec.MAX_BATCH_BYTES, request.content_length or 0)
        call = object()
        try:
            batch, stored = await self._store(request, lambda size: self._budget.charge(call, size))
        except codec.NewerBatch as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from None
        finally:
            self._budget.release(call)
        if batch.rejected:
            log.warning("left out %d rows of a batch, the first for: %s", len(batch.rejected), batch.rejected[0])
        self._rejected.inc(len(batch.rejected))
        for table, rows in stored.items():
            self._rows.labels(table).inc(rows)
        return web.json_response({"stored": stored, "rejected": len(batch.rejected)})

    def close(self) -> None:
        for threads in (self._unpacker, self._writers, self._importer):
            threads.shutdown(cancel_futures=True)
        if self._gatherer:
            self._gatherer.close()

    async def _store(self, request: web.Request, charge: Callable[[int], None]) -> tuple[codec.Batch, dict[str, int]]:
        charge(BYTES_PER_CALL)
        data = await _body(request, charge)
        began_s = time.monotonic()
        batch = await asyncio.wrap_future(self._unpacker.submit(unpack_and_count, data, charge))
        if self._gatherer:
            stored = await asyncio.wrap_future(self._gatherer.submit(batch))
            # Here the store and the verdicts share their cores.
            self._pressure.answered(batch.sender, time.monotonic() - began_s)
            return batch, stored
        writer = self._importer if batch.imported else self._writers
        [stored] = await asyncio.wrap_future(writer.submit(self._intake.take_batches, [batch]))
        return batch, stored


def unpack_and_count(data: bytes, admit: Callable[[int], None] = lambda _bytes: None) -> codec.Batch:
    """The count of rows left out joins the batch. It takes its time from the batch, so a resend makes the same row."""
    batch = codec.unpack(data, admit)
    if batch.rejected:
        tables = [(name, rows) for name, rows in batch.records.tables() if rows]
        t_ns = getattr(tables[-1][1][-1], TABLES[tables[-1][0]].time) if tables and not batch.imported else None
        drop = Drop(t_ns or time.time_ns(), "collector", len(batch.rejected), requests=batch.rejected_requests)
        batch.records.drops.append(drop)
    return batch


async def _body(request: web.Request, charge: Callable[[int], None]) -> bytes:
    """Charged as it arrives, so a sender that stalls holds only what it sent."""
    chunks, size = [], 0
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.content.iter_any():
                if (size := size + len(chunk)) > codec.MAX_BATCH_BYTES:
                    raise web.HTTPRequestEntityTooLarge(codec.MAX_BATCH_BYTES, size)
                charge(len(chunk))
                chunks.append(chunk)
    except (TimeoutError, ConnectionError):
        raise web.HTTPRequestTimeout(text=f"the batch did not arrive within {BODY_TIMEOUT_S} s; try again") from None
    return b"".join(chunks)
