"""Joins what several sources said of a request, and stores it once. One collector on a store runs it."""

import base64
import logging
import os
import time

from laggard import codec
from laggard.background import Background
from laggard.codec import BadRow, Batch, bounded
from laggard.collector.heard import Heard
from laggard.collector.waiting import Waiting
from laggard.flow_rules import FlowRules
from laggard.records.rows import Drop, Records
from laggard.sources.late import Stored, new_flows
from laggard.sources.match import MAX_SKEW_NS, Call
from laggard.sources.merge import Seen, merge
from laggard.sources.pending import Pending
from laggard.store import inbox, notes
from laggard.store.database import Database, StoreError
from laggard.store.resend import still_to_write
from laggard.store.write import write_batch

EVERY_S = 0.5
MAX_PAUSE_S = 3.0
MAX_HELD = 100_000  # Rows, and spans of one pass. The rest waits in the store.
MAX_LAG_S = 60  # Past this, the senders of this collector are told to come back.
AT_ONCE = 1000
_NOTE = "joined"

log = logging.getLogger(__name__)


class Joiner(Background):
    def __init__(self, database: Database, rules: FlowRules, heard: Heard) -> None:
        self._database, self._pending, self._heard = database, Pending(rules), heard
        self._waiting = Waiting(database)
        note = notes.latest(database, _NOTE)
        self._in_doubt = codec.unpack(base64.b64decode(note[0])) if note and note[0] else None
        self._noted = self._in_doubt is not None
        super().__init__("joiner")

    @property
    def is_behind(self) -> bool:
        return self._waiting.lag_s > MAX_LAG_S

    def _run(self) -> None:
        pause_s, complained = EVERY_S, False
        while True:
            last, began_s = self._stop.wait(pause_s), time.thread_time()
            try:
                self._settle(last)
                complained = False
            except Exception as error:
                if not complained:
                    log.warning("joined requests must wait: %s", error)
                complained = True
            if last:
                return
            # A pass looks at all that is held, so under load fewer passes do the same work for less.
            pause_s = min(max(EVERY_S, 3 * (time.thread_time() - began_s) * self._waiting.caught_up), MAX_PAUSE_S)

    def _settle(self, last: bool) -> None:
        pending, now_ns = self._pending, time.monotonic_ns()
        if self._in_doubt:
            write_batch(self._database, still_to_write(self._database, self._in_doubt)[0])
            self._in_doubt = None
        self._read(now_ns)
        # With entries left unread, the other half of a call may be among them.
        due = pending.due(now_ns, everything=last and self._waiting.caught_up)
        due.sort(key=lambda call: call[0].request.end_ns)
        for first in range(0, len(due), AT_ONCE):
            self._store_what_can_be(due[first : first + AT_ONCE])
        while flows := [flow for _, flow in pending.flows[:AT_ONCE]]:
            self._write(Records(flows=list(new_flows(flows, inbox.related_flows(self._database, flows)))))
            del pending.flows[:AT_ONCE]
        if pending.lost:
            lost, pending.lost = pending.lost, 0
            self._in_doubt = _batch(Records(drops=[Drop(time.time_ns(), "collector", lost)]))
            write_batch(self._database, self._in_doubt)
            self._in_doubt = None
        if self._noted and (last or not due):
            notes.put(self._database, _NOTE, "")
            self._noted = False
        self._waiting.settled(pending.oldest_ns or now_ns + 1, last)

    def _read(self, now_ns: int) -> None:
        pending, spans = self._pending, 0
        for entry in self._waiting.read(now_ns) if len(pending) < MAX_HELD else ():
            if entry is None:
                pending.lost += 1
                continue
            traces = {(trace.end_ns, trace.id): trace for trace in entry.traces}
            pending.add_rows((Seen(row, traces.get((row.end_ns, row.id))) for row in entry.requests), now_ns)
            pending.add_spans(entry.spans, now_ns)
            if len(pending) + (spans := spans + len(entry.spans)) >= MAX_HELD:
                break
        for source, heard_ns in self._heard.lately().items() if spans or len(pending) else ():
            if source != "spans":  # Only reading them tells an engine's from an application's.
                pending.heard_from(source, heard_ns)

    def _store_what_can_be(self, due: list[Call]) -> None:
        try:
            self._store(due)
        except StoreError:
            raise
        except Exception:
            self._in_doubt = None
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
        batch = _batch(valid)
        if valid.requests:  # Rollups are written after their rows, and only the same batch again completes them.
            notes.put(self._database, _NOTE, base64.b64encode(codec.pack(batch)).decode())
            self._in_doubt, self._noted = batch, True
        write_batch(self._database, batch)
        self._in_doubt = None


def _batch(records: Records) -> Batch:
    return Batch(f"inbox-{os.urandom(8).hex()}", 0, records)
