"""Takes in what senders bring. Requests that several sources may have seen wait in the store to be joined.

It holds nothing itself, so any collector can take any batch, and any thread may call it.
"""

import os
import time
from contextlib import ExitStack
from dataclasses import replace

import msgspec

from laggard.codec import Batch
from laggard.collector.heard import Heard
from laggard.collector.joiner import Joiner
from laggard.collector.waiting import Entry
from laggard.flow_rules import FlowRules
from laggard.records.rows import PROXY, Drop, Records
from laggard.sources.spans import Span
from laggard.store import inbox
from laggard.store.database import Database, StoreError
from laggard.store.resend import still_to_write
from laggard.store.write import write_batch


class Inbox:
    def __init__(self, database: Database, rules: FlowRules, joins: bool = True) -> None:
        """Of the collectors on one store, one `joins`."""
        self._database, self._heard = database, Heard(database)
        self._joiner = Joiner(database, rules, self._heard) if joins else None
        self._running = ExitStack()

    def __enter__(self) -> "Inbox":
        if self._joiner:
            self._running.enter_context(self._joiner)
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def take_spans(self, spans: list[Span], rejected: int) -> None:
        """Returns once they are on disk."""
        if spans:
            self._heard.note("spans")
            self._keep(os.urandom(12).hex(), Entry(spans=spans))
        if rejected:
            drops = Records(drops=[Drop(time.time_ns(), "otlp", rejected)])
            write_batch(self._database, Batch(f"otlp-{os.urandom(8).hex()}", 0, drops))

    def take_batch(self, batch: Batch, again: bool = False) -> dict[str, int]:
        with self._database.confirmed():  # Also that the rows which a resend finds stored are whole.
            return self._take_batch(batch, again)

    def _take_batch(self, batch: Batch, again: bool) -> dict[str, int]:
        """An agent's requests go straight to their table while the recorder is the only source."""
        if batch.imported:
            return write_batch(self._database, batch)
        name, taken = f"{batch.sender}/{batch.number}", {table: len(rows) for table, rows in batch.records.tables()}
        for process in batch.records.processes:
            self._heard.note("proxy" if process.process == PROXY else "recorder")
        # An earlier try may have gone the other way, and this one must follow it.
        kept = bool(again and batch.records.requests) and inbox.has(self._database, name)
        batch, begun = still_to_write(self._database, batch) if again else (batch, False)
        records = batch.records
        if not kept and (begun or not self._needs_joining(records)):
            write_batch(self._database, batch)
        else:
            write_batch(self._database, replace(batch, records=replace(records, requests=[], traces=[])))
            if not kept:
                self._keep(name, Entry(records.requests, records.traces))
        return {table: rows for table, rows in taken.items() if rows}

    def _needs_joining(self, records: Records) -> bool:
        if any("proxy" in row.sources for row in records.requests):
            self._heard.note("proxy")
        return bool(records.requests and self._heard.lately().keys() - {"recorder"})

    def _keep(self, name: str, entry: Entry) -> None:
        if self._joiner and self._joiner.is_behind:
            raise StoreError("the collector is behind with joining requests; try again")
        sources = ["spans"] if entry.spans else sorted({source for row in entry.requests for source in row.sources})
        inbox.keep(self._database, name, sources, msgspec.json.encode(entry))
