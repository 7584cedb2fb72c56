"""Takes in requests that several sources may have seen, and stores each once they are joined."""

import logging
import os
import threading
import time
from collections import deque
from dataclasses import replace

import msgspec

from laggard.codec import BadRow, Batch, bounded
from laggard.flow_rules import FlowRules
from laggard.records.rows import PROXY, Drop, Records, Request, Trace
from laggard.sources.late import Stored, new_flows
from laggard.sources.match import MAX_SKEW_NS, Call
from laggard.sources.merge import Seen, merge
from laggard.sources.pending import Pending
from laggard.sources.spans import Span
from laggard.store import inbox
from laggard.store.database import Database, StoreError
from laggard.store.write import write_batch

EVERY_S = 0.5
MAX_PAUSE_S = 3.0
MAX_WAITING = 100_000  # Rows and unread spans. Past this, senders are told to come back.
AT_ONCE = 1000

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct, omit_defaults=True):
    requests: list[Request] = []
    traces: list[Trace] = []
    spans: list[Span] = []


class Inbox:
    def __init__(self, database: Database, rules: FlowRules) -> None:
        self._database, self._pending = database, Pending(rules)
        self._new: deque[tuple[int, _Entry]] = deque()
        self._lock = threading.Lock()  # Keeps entries in the order of their times.
        self._last_ns = self._settled_ns = 0
        self._offset_ns = time.time_ns() - time.monotonic_ns()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="inbox")

    def __enter__(self) -> "Inbox":
        for received_ns, payload in inbox.unsettled(self._database):
            self._last_ns = received_ns
            try:
                self._new.append((received_ns, msgspec.json.decode(payload, type=_Entry)))
            except msgspec.DecodeError as error:
                log.warning("left out what waited to be joined, as another version wrote it: %s", error)
                self._pending.lost += 1
        self._offset_ns = max(self._offset_ns, self._last_ns - time.monotonic_ns())
        self._settled_ns = self._new[0][0] if self._new else 0
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def take_spans(self, spans: list[Span], rejected: int) -> None:
        """Returns once they are on disk."""
        if spans:
            self._keep(_Entry(spans=spans))
        if rejected:
            drops = Records(drops=[Drop(time.time_ns(), "otlp", rejected)])
            write_batch(self._database, Batch("otlp", 0, drops, imported=True))

    def take_batch(self, batch: Batch, again: bool = False) -> dict[str, int]:
        """An agent's requests go straight to their table while the recorder is the only source."""
        records, now_ns = batch.records, self._now_ns()
        if batch.imported:
            return write_batch(self._database, batch)
        for process in records.processes:
            self._pending.heard_from("proxy" if process.process == PROXY else "recorder", now_ns)
        unread_spans = any(entry.spans for _, entry in list(self._new))
        alone = not unread_spans and self._pending.expected(now_ns) <= {"recorder"}
        if not records.requests or (alone and all("proxy" not in row.sources for row in records.requests)):
            return write_batch(self._database, batch)
        stored = write_batch(self._database, replace(batch, records=replace(records, requests=[], traces=[])))
        self._keep(_Entry(records.requests, records.traces))
        return stored | {"requests": len(records.requests), "traces": len(records.traces)}

    def _now_ns(self) -> int:
        """It does not step with the wall clock, nor go back over a restart."""
        return time.monotonic_ns() + self._offset_ns

    def _keep(self, entry: _Entry) -> None:
        with self._lock:
            if len(self._pending) + sum(len(e.requests) + len(e.spans) for _, e in list(self._new)) > MAX_WAITING:
                raise StoreError("the collector is behind with joining requests; try again")
            received_ns = max(self._last_ns + 1, self._now_ns())
            inbox.keep(self._database, received_ns, self._settled_ns, msgspec.json.encode(entry))
            self._new.append((received_ns, entry))
            self._last_ns = received_ns

    def _run(self) -> None:
        pause_s, complained = EVERY_S, False
        while True:
            last, began_s = self._stop.wait(pause_s), time.thread_time()
            try:
                self._settle(everything=last)
                complained = False
            except Exception as error:
                if not complained:
                    log.warning("joined requests must wait: %s", error)
                complained = True
            if last:
                return
            # A pass looks at all that is held, so under load fewer passes do the same work for less.
            pause_s = min(max(EVERY_S, 3 * (time.thread_time() - began_s)), MAX_PAUSE_S)

    def _settle(self, everything: bool) -> None:
        pending, read_ns = self._pending, self._last_ns
        while self._new:
            received_ns, entry = self._new[0]
            traces = {(trace.end_ns, trace.id): trace for trace in entry.traces}
            pending.add_rows((Seen(row, traces.get((row.end_ns, row.id))) for row in entry.requests), received_ns)
            pending.add_spans(entry.spans, received_ns)
            self._new.popleft()
        due = sorted(pending.due(self._now_ns(), everything), key=lambda call: call[0].request.end_ns)
        for first in range(0, len(due), AT_ONCE):
            self._store_what_can_be(due[first : first + AT_ONCE])
        while flows := [flow for _, flow in pending.flows[:AT_ONCE]]:
            self._write(Records(flows=list(new_flows(flows, inbox.related_flows(self._database, flows)))))
            del pending.flows[:AT_ONCE]
        if pending.lost:
            self._write(Records(drops=[Drop(time.time_ns(), "collector", pending.lost)]))
            pending.lost = 0
        self._settled_ns = pending.oldest_ns or read_ns + 1

    def _store_what_can_be(self, due: list[Call]) -> None:
        try:
            self._store(due)
        except StoreError:
            raise
        except Exception:
            if half := len(due) // 2:
                self._store_what_can_be(due[:half])
                self._store_what_can_be(due[half:])
            else:
                log.exception("could not store a request, so it counts as dropped")
                self._pending.lost += 1
        self._pending.done(due)

    def _store(self, due: list[Call]) -> None:
        rows = [each.request for call in due for each in call]
        stored = Stored(inbox.related(self._database, rows, MAX_SKEW_NS))
        self._pending.prefill_replicas.update(replica for row in rows for replica in stored.prefill_replicas(row))
        joined = list(stored.told_apart(list(map(merge, stored.new(due)))))
        self._write(Records([row for row, _ in joined], traces=[trace for _, trace in joined if trace]))

    def _write(self, records: Records) -> None:
        valid = Records()
        for table, rows in records.tables():
            for row in rows:
                try:
                    getattr(valid, table).append(bounded(row))
                except BadRow:
                    self._pending.lost += 1
        write_batch(self._database, Batch(f"inbox-{os.urandom(8).hex()}", 0, valid))
