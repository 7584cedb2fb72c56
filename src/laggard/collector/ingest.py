"""Takes in batches and spans, and stores them."""

import asyncio
import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, Counter

from laggard.collector.judging.agenda import READY_NS
from laggard.collector.judging.judges import Pressure
from laggard.collector.otlp import BODY_TIMEOUT_S, BUSY
from laggard.records.rows import TABLES, Drop, Leg, Records, Source, Trace
from laggard.records.times import SECOND
from laggard.records.wire import BATCH_MEDIA_TYPE
from laggard.runtime import codec
from laggard.runtime.codec import Batch, ColumnBatch
from laggard.runtime.columns import ColumnSet
from laggard.sources.spans import Span
from laggard.store import inbox
from laggard.store.database import Database, StoreError
from laggard.store.inbox import View
from laggard.store.write import write_batch, write_batches

Stored = dict[str, int]  # Rows, by table.
_encode = msgspec.json.Encoder().encode
WRITE_EVERY_S = 0.95  # An agent sends a batch a second and one at a time.
WRITE_AT_NS = READY_NS - SECOND // 3  # Within each second, for several agents: just before a slot's verdicts are made.
LIVE_WITHIN_NS = 2 * SECOND
MAX_GATHER_S, LULL_S = 0.3, 0.06
MAX_REQUESTS = 6000  # So many fit the store's least memory.
MAX_HELD_BYTES = 96 << 20  # Of bodies, and of the rows made from them.
BYTES_PER_CALL = 64 << 10
YOUNG_OBJECTS = 20_000  # About those of one write, which form no cycles. With many more, garbage piles up for minutes.
SWITCH_S = 0.0003  # An insert waits for the GIL a dozen times, by default 5 ms each while a batch is unpacked.
WRITERS = 8  # On a server, where an insert is mostly a wait.

log = logging.getLogger(__name__)


class Intake:
    """Stores what senders bring. It holds nothing itself, so any collector can take any batch, on any thread."""

    def __init__(self, database: Database, join_is_behind: Callable[[], bool] = lambda: False) -> None:
        self._database, self._join_is_behind = database, join_is_behind

    def take_spans(self, taken: list[Span], rejected: int) -> None:
        """Returns once they are on disk."""
        if taken:
            self._refuse_while_behind()
            rows = [
                inbox.StoredSpan(each.end_ns, each.trace_id, each.span_id, _encode(each).decode()) for each in taken
            ]
            inbox.keep_spans(self._database, rows)
        if rejected:
            write_batch(self._database, Batch("otlp", 0, Records(drops=[Drop(time.time_ns(), "otlp", rejected)])))

    def take_batches(self, batches: Sequence[ColumnBatch]) -> list[Stored]:
        split = list(map(_split, batches))
        with self._database.confirmed():
            if views := [view for _, own in split for view in own]:
                self._refuse_while_behind()
                inbox.keep(self._database, views)  # Before the heartbeat that says that they are stored.
            stored = write_batches(self._database, [batch for batch, _ in split])
        for counts, (_, own) in zip(stored, split, strict=True):
            for table, rows in (("requests", len(own)), ("traces", sum(view.trace is not None for view in own))):
                if rows:
                    counts[table] = counts.get(table, 0) + rows
        return stored

    def _refuse_while_behind(self) -> None:
        if self._join_is_behind():
            raise StoreError("the collector is behind with joining requests; try again")


def _split(batch: ColumnBatch) -> tuple[ColumnBatch, list[View]]:
    """What goes straight to its table, and the views that must be joined first."""
    requests = batch.records.get("requests")
    if batch.imported or not requests or all(alone := list(map(_stands_alone, requests["sources"], requests["leg"]))):
        return batch, []
    own_traces = batch.records["traces"].rows() if "traces" in batch.records else []
    traces = {(trace.end_ns, trace.id): trace for trace in own_traces}
    to_join = requests.only([not each for each in alone]).rows()
    views = [View(row, traces.pop((row.end_ns, row.id), None)) for row in to_join]
    rest = {"requests": requests.only(alone), "traces": ColumnSet.of(Trace, list(traces.values()))}
    return replace(batch, records={name: rows for name, rows in (batch.records | rest).items() if rows}), views


def _stands_alone(sources: list[Source], leg: Leg) -> bool:
    """A row that names no source is a recorder's."""
    return (not sources or "recorder" in sources) and not leg


def _is_live(batch: ColumnBatch) -> bool:
    """Otherwise its sender has a spool or a file to get through, and sends more as soon as it is answered."""
    heartbeats = batch.records.get("agents")
    return heartbeats is not None and time.time_ns() - max(heartbeats["t_ns"]) < LIVE_WITHIN_NS


class _Waiting(NamedTuple):
    batch: ColumnBatch
    is_live: bool
    stored: Future[Stored]


class Gatherer:
    """Writes the batches that several agents send at about the same time together, for the embedded store.

    An insert costs about the same for 20 rows as for 2,000, so this is several times cheaper.
    """

    def __init__(self, take: Callable[[Sequence[ColumnBatch]], list[Stored]]) -> None:
        self._take = take
        self._waiting: list[_Waiting] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="gatherer")
        self._thread.start()

    def submit(self, batch: ColumnBatch) -> Future[Stored]:
        waiting = _Waiting(batch, _is_live(batch), Future())
        waiting.stored.set_running_or_notify_cancel()
        with self._changed:
            self._waiting.append(waiting)
            self._changed.notify()
        return waiting.stored

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        next_s, overran, left_over = 0.0, False, False

        def is_hurried() -> bool:
            return self._closed or left_over or not all(each.is_live for each in self._waiting)

        while True:
            with self._changed:
                self._changed.wait_for(is_hurried, next_s - time.monotonic())
                self._changed.wait_for(lambda: self._closed or self._waiting)
                # After a long write, those just answered come straight back. Without them groups stay half full.
                until_s = time.monotonic() + MAX_GATHER_S * overran
                while time.monotonic() < until_s and self._changed.wait(LULL_S):
                    pass
                if self._closed:
                    return
                sizes = accumulate(len(each.batch.records.get("requests", ())) for each in self._waiting)
                count = max(1, sum(size <= MAX_REQUESTS for size in sizes))
                waiting, self._waiting = self._waiting[:count], self._waiting[count:]
                left_over = bool(self._waiting)
            began_s, are_several = time.monotonic(), len(waiting) > 1
            next_s = began_s + ((WRITE_AT_NS - time.time_ns()) % SECOND / SECOND if are_several else WRITE_EVERY_S)
            self._answer(waiting)
            overran = are_several and time.monotonic() - began_s > MAX_GATHER_S
            del waiting

    def _answer(self, waiting: list[_Waiting]) -> None:
        """An import is compared with what is stored, so each is written by itself."""
        together = [each for each in waiting if not each.batch.imported]
        for group in filter(None, [together, *([each] for each in waiting if each.batch.imported)]):
            try:
                stored = self._take([each.batch for each in group])
            except Exception as error:
                for each in group:
                    each.stored.set_exception(error)
            else:
                for each, counts in zip(group, stored, strict=True):
                    each.stored.set_result(counts)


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

    async def _store(self, request: web.Request, charge: Callable[[int], None]) -> tuple[ColumnBatch, Stored]:
        charge(BYTES_PER_CALL)
        data = await _body(request, charge)
        began_s = time.monotonic()
        batch = await asyncio.wrap_future(self._unpacker.submit(unpack_and_count, data, charge))
        if self._gatherer:
            is_behind = not _is_live(batch)
            stored = await asyncio.wrap_future(self._gatherer.submit(batch))
            # Here the store and the verdicts share their cores.
            self._pressure.answered(batch.sender, time.monotonic() - began_s if is_behind else 0)
            return batch, stored
        writer = self._importer if batch.imported else self._writers
        [stored] = await asyncio.wrap_future(writer.submit(self._intake.take_batches, [batch]))
        return batch, stored


def unpack_and_count(data: bytes, admit: Callable[[int], None] = lambda _bytes: None) -> ColumnBatch:
    """The count of rows left out joins the batch. It takes its time from the batch, so a resend makes the same row."""
    batch = codec.unpack_columns(data, admit)
    if batch.rejected:
        times = [batch.records[name][table.time][-1] for name, table in TABLES.items() if name in batch.records]
        t_ns = times[-1] if times and not batch.imported else None
        drop = Drop(t_ns or time.time_ns(), "collector", len(batch.rejected), requests=batch.rejected_requests)
        own = batch.records["drops"].rows() if "drops" in batch.records else []
        batch.records["drops"] = ColumnSet.of(Drop, [*own, drop])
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
