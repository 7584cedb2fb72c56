"""Follows what is stored, and has it joined. One collector on a store runs it."""

import time
from functools import cache, partial
from typing import NamedTuple, TypeVar

from laggard.collector.joining.calls import AT_ONCE, Family, Key, Unstored, near_in_time
from laggard.collector.joining.traces import read_traces
from laggard.records.legs import has_legs, lacks_decode_leg
from laggard.records.rows import NO_DECODE_LEG, Request
from laggard.records.summary import TimeRange
from laggard.runtime.background import Repeating
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.join.legs import may_be_prefill_leg
from laggard.sources.join.merge import sources_of
from laggard.store import inbox, notes
from laggard.store.database import Database
from laggard.store.notes import Change, Changes, stored_in
from laggard.store.queries import progress

EVERY_S = 1.0
PASS_S = 2.0  # After this long, a pass looks for newer rows again.
MAX_LAG_S = 60  # Past this, the senders of this collector are told to come back.
# A call is stored only after its other views have had time to come. That is not needed for it to be right in the end,
# but it keeps the call from counting twice meanwhile.
WAIT_FOR_RECORDER_S = 7
WAIT_FOR_DECODE_SPAN_S = 600
WAIT_FOR_DECODE_LEG_S = 60  # And again, for as long as heartbeats list that leg as running.
MAX_WAITING = 100_000
SKIPPED_PASSES = 4  # In a row, while only one source sends. Only an import can then bring rows to join.
_SENT = {"spans": "1", "inbox": "revision = 0", "requests": "revision = 0"}
Item = TypeVar("Item")


class _Waiting(NamedTuple):
    """A call or a trace that must be looked at again."""

    until_s: int
    since_s: int  # When the rows were stored that a restart must read to find it.
    time: TimeRange
    is_in_flight: bool  # More of it is known to be under way.
    request: Request | None = None


class Joiner(Repeating):
    def __init__(self, database: Database, rules: FlowRules) -> None:
        super().__init__("joiner", "joined requests must wait")
        self._database, self._rules = database, rules
        self._changes = Changes(database, notes.JOINED, _SENT)
        self._calls: dict[Key, _Waiting] = {}
        self._traces: dict[str, _Waiting] = {}
        self._prefill_replicas: set[str] = set()
        self._progress = progress.Joined(0, None)
        self._worked_s = -1  # The latest second that had rows to join.
        self._one_source_at: object = None  # The views' write mark when requests last had nothing to be joined with.
        self._skipped = 0
        self.is_behind = False

    def _work(self, last: bool) -> float:
        began_s = time.thread_time()
        caught_up = self.settle(everything=last)
        # Under load, fewer passes do the same work for less.
        return min(max(EVERY_S, 2 * (time.thread_time() - began_s)), 3 * EVERY_S) if caught_up else 0

    def settle(self, everything: bool = False) -> bool:
        """One pass. With `everything`, nothing waits for other views. Whether it got through all that is stored."""
        mark = self._database.write_mark("spans", "inbox")
        is_alone = mark == self._one_source_at and not self._traces
        self._skipped = self._skipped + 1 if is_alone and not everything and self._skipped < SKIPPED_PASSES else 0
        if self._skipped:
            return True
        now_s, deadline_s = self._database.now_s(), time.monotonic() + PASS_S
        # Views come first, since they are in no report until they are joined.
        pending = sorted(self._changes.pending(), key=lambda change: change.table == "requests")
        while pending and time.monotonic() < deadline_s:
            changes, pending = _first(pending)
            self._one_source_at = None if self._take(changes, now_s, everything) else mark
            self._changes.handled(changes)
        self.is_behind = any(change.table != "requests" and change.stored_s < now_s - MAX_LAG_S for change in pending)

        def due(waiting: dict[Item, _Waiting]) -> dict[Item, _Waiting]:
            is_full = len(waiting) > MAX_WAITING
            return {key: each for key, each in waiting.items() if everything or is_full or each.until_s <= now_s}

        if traces := due(self._traces):
            since_s = min(each.since_s for each in traces.values())
            rows = self._read({name: each.time for name, each in traces.items()}, since_s, everything)
            self._join(rows, since_s, now_s, everything)
        if calls := due(self._calls).values():
            since_s = min(each.since_s for each in calls)
            self._join([each.request for each in calls if each.request], since_s, now_s, everything)
        self._note_progress(min([now_s, *(change.stored_s for change in pending)]), everything)
        return not pending

    def _take(self, changes: list[Change], now_s: int, everything: bool) -> bool:
        """Whether they were worth joining."""
        database, since_s, rows = self._database, min(change.stored_s for change in changes), []
        if condition := stored_in(changes, "spans"):
            rows += self._read(inbox.traces_in(database, condition), since_s, everything)
        if condition := stored_in(changes, "inbox"):
            rows += inbox.sent_views(database, condition)
        if (condition := stored_in(changes, "requests")) and (chosen := inbox.worth_joining(database)):
            rows += inbox.sent_requests(database, f"{condition} AND {chosen}")
        elif all(change.table == "requests" for change in changes):
            return False
        self._join(rows, since_s, now_s, everything)
        self._worked_s = max(self._worked_s, *(change.stored_s for change in changes))
        return True

    def _read(self, traces: dict[str, TimeRange], since_s: int, everything: bool) -> list[Request]:
        rows = []
        for some in near_in_time(traces, lambda name: traces[name].end_ns):
            close_all = everything or len(self._traces) > MAX_WAITING
            reading = read_traces(self._database, self._rules, {name: traces[name] for name in some}, close_all)
            rows += [view.request for view in reading.views + reading.withdrawn]
            for name in some:
                first_s = min(since_s, before.since_s) if (before := self._traces.pop(name, None)) else since_s
                if until_s := reading.open_until_s.get(name):
                    self._traces[name] = _Waiting(until_s, first_s, traces[name], name in reading.rootless)
        return rows

    def _join(self, rows: list[Request], since_s: int, now_s: int, everything: bool) -> None:
        is_recorder_heard = cache(partial(inbox.is_recorder_heard, self._database))
        running_legs = cache(partial(inbox.running_legs, self._database))
        waiting: dict[Key, _Waiting] = {}

        def must_wait(call: Unstored) -> bool:
            row, is_leg = call.request, self._awaits_decode_leg(call.request)
            if is_leg:
                wait_s = WAIT_FOR_DECODE_LEG_S if "recorder" in sources_of(row) else WAIT_FOR_DECODE_SPAN_S
            elif "recorder" in sources_of(row):
                wait_s = WAIT_FOR_RECORDER_S if row.leg or lacks_decode_leg(row) else 0  # For the other engine's.
            else:
                wait_s = WAIT_FOR_RECORDER_S if is_recorder_heard() else 0
            until_s = call.stored_s + wait_s
            is_over = everything or not call.stored_s <= now_s + 1 < until_s
            if is_over and is_leg and row.leg_key in running_legs():
                until_s, is_over = now_s + wait_s, False
            if is_over or len(self._calls) > MAX_WAITING:
                return False
            for view in call.views:
                first_s = min(since_s, self._calls[view.key].since_s) if view.key in self._calls else since_s
                time = TimeRange(row.end_ns, row.end_ns)
                waiting[view.key] = _Waiting(until_s, first_s, time, is_leg, view.request)
            return True

        for some in near_in_time(rows, lambda row: row.end_ns):
            waiting.clear()
            family = Family(self._database, some)
            self._prefill_replicas.update(row.prefill_replica for row in family.revise(must_wait) if has_legs(row))
            for key in (*family.view_keys, *(inbox.View(row).key for row in some if self._calls)):
                self._calls.pop(key, None)
            self._calls |= waiting

    def _awaits_decode_leg(self, row: Request) -> bool:
        """Not once its end has been seen from outside."""
        if has_legs(row):
            return row.finish_reason == NO_DECODE_LEG and set(sources_of(row)) <= {"recorder", "spans"}
        return row.replica in self._prefill_replicas and may_be_prefill_leg(row)

    def _note_progress(self, read_until_s: int, at_once: bool) -> None:
        waiting = [*self._calls.values(), *self._traces.values()]
        first_ns = min((each.time.start_ns for each in waiting if not each.is_in_flight), default=None)
        if self._progress.read_until_s <= self._worked_s or first_ns != self._progress.first_waiting_ns:
            progress.note_joined(self._database, now := progress.Joined(read_until_s, first_ns))
            self._progress = now
        self._changes.save((each.since_s for each in waiting), at_once)


def _first(pending: list[Change]) -> tuple[list[Change], list[Change]]:
    """Enough for one look-up, and the rest."""
    rows = 0
    for count, change in enumerate(pending, start=1):
        if (rows := rows + change.rows) >= 5 * AT_ONCE:
            return pending[:count], pending[count:]
    return pending, []
