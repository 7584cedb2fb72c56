"""Stores what senders bring. It holds nothing itself, so any collector can take any batch, on any thread."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from laggard.records.rows import Drop, Records, Request
from laggard.runtime.codec import Batch
from laggard.sources.join.merge import sources_of
from laggard.sources.spans import Span
from laggard.store import inbox, spans
from laggard.store.database import Database, StoreError
from laggard.store.inbox import View
from laggard.store.write import write_batch, write_batches

Stored = dict[str, int]  # Rows, by table.
_encode = msgspec.json.Encoder().encode


class Intake:
    """Stores what senders bring. It holds nothing itself, so any collector can take any batch, on any thread."""

    def __init__(self, database: Database, join_is_behind: Callable[[], bool] = lambda: False) -> None:
        self._database, self._join_is_behind = database, join_is_behind

    def take_spans(self, taken: list[Span], rejected: int) -> None:
        """Returns once they are on disk."""
        if taken:
            self._refuse_while_behind()
            rows = [
                spans.StoredSpan(each.end_ns, each.trace_id, each.span_id, _encode(each).decode()) for each in taken
            ]
            spans.keep(self._database, rows)
        if rejected:
            write_batch(self._database, Batch("otlp", 0, Records(drops=[Drop(time.time_ns(), "otlp", rejected)])))

    def take_batches(self, batches: Sequence[Batch]) -> list[Stored]:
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


def _split(batch: Batch) -> tuple[Batch, list[View]]:
    """What goes straight to its table, and the views that must be joined first."""
    records = batch.records
    if batch.imported or all(map(_is_from_an_engine, records.requests)):
        return batch, []
    traces = {(trace.end_ns, trace.id): trace for trace in records.traces}
    views = [
        View(row, traces.pop((row.end_ns, row.id), None)) for row in records.requests if not _is_from_an_engine(row)
    ]
    rest = replace(records, requests=list(filter(_is_from_an_engine, records.requests)), traces=list(traces.values()))
    return replace(batch, records=rest), views


def _is_from_an_engine(request: Request) -> bool:
    return "recorder" in sources_of(request)
