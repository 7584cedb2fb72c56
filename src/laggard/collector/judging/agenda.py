"""The slots that are due to be judged, when each is ready, and the order in which they get their turn."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import accumulate, groupby
from math import inf
from operator import itemgetter
from typing import NamedTuple

from cachetools import LRUCache

from laggard.records.evidence import AFTER_NS, HISTORY_REQUESTS, MAX_LOOK_BACK_NS, SLOT_NS, slot_of
from laggard.records.groups import grouped
from laggard.records.times import SECOND
from laggard.store.queries.arrivals import Arrival
from laggard.store.queries.slots import Slot

READY_NS = SLOT_NS + AFTER_NS + 2 * SECOND  # After a slot's start, its evidence has usually come.
# An agent holds a step for half a second. With rows from this long after a slot's start, that slot's have all come.
SENT_NS = SLOT_NS + AFTER_NS + 6 * SECOND // 10
WORTH_WAITING = 50  # Requests in a slot. With fewer, judging it twice costs less than a later verdict.
FRESH_S = 90  # Requests that ended within this go before an older backlog.
# When a slot has been ready for so long, its tail is judged ahead of the rest. That is extra work, and would turn a
# shorter delay, as from a large report, into a lasting one.
OVERDUE_S = 15
# For so long after that, the delay is known to be no hiccup: a slot is overdue much sooner, and older work waits.
# That work evicts the rows that a judge has cached, which would make the next slots overdue too.
OVERLOADED_S = 30
# Of the slots after one that was passed over, so many are judged again. Late rows reach about as far. Without this
# limit, one delay would have a collector that is over half busy judge every slot twice from then on.
REACH_SLOTS = max(HISTORY_REQUESTS, MAX_LOOK_BACK_NS // SLOT_NS)
MAX_AGENT_WAIT_S = 10
QUIET_S, MAX_QUIET_WAIT_S = 2, 30  # Late rows come in a row, so verdicts are made again once they have stopped.
MAX_REQUESTS, MAX_SPAN_NS = 12_000, 60 * SECOND  # Of the slots whose evidence is loaded together.
MAX_SLOTS = 100  # In one job. Each has its steps, however few its requests, and a job can't give way.
MAX_DUE = 100_000  # Slots. Past this, the oldest that have some verdicts keep them as they are.
MAX_REPLICAS = 10_000


class Turn(IntEnum):
    """In this order."""

    FRESH_TAIL = auto()
    OLD_TAIL = auto()
    FRESH = auto()
    BACKLOG = auto()
    REVISION = auto()

    @property
    def is_tail(self) -> bool:
        return self in (Turn.FRESH_TAIL, Turn.OLD_TAIL)


@dataclass
class Due:
    slot: Slot
    stored_s: int  # When the first of the rows was stored that made it due.
    first_marked: float
    last_marked: float
    has_tail: bool = False  # Its slowest requests have verdicts for now.
    has_failed: bool = False  # It is then judged after the others, and apart from them.
    reach: int = REACH_SLOTS  # How many of the next slots must be judged after it.

    @property
    def ready_for_s(self) -> float:
        return time.monotonic() - self.first_marked - READY_NS / SECOND


class Run(NamedTuple):
    """Slots of one replica, in a row."""

    turn: Turn
    due: list[Due]

    @property
    def slots(self) -> list[Slot]:
        return [each.slot for each in self.due]

    @property
    def replica(self) -> str:
        return self.due[0].slot.replica

    @property
    def has_failed(self) -> bool:
        return any(each.has_failed for each in self.due)

    @property
    def requests(self) -> int:
        return sum(each.slot.requests for each in self.due)


class Agenda:
    def __init__(self) -> None:
        self._due: dict[tuple[str, int], Due] = {}
        self._overloaded_until_s = -inf
        self._pass_began_s = self._last_pass_s = 0.0
        self._sent = LRUCache[str, tuple[int, float]](MAX_REPLICAS)  # Each one's latest row's time, and when it came.

    def __len__(self) -> int:
        return len(self._due)

    def note(self, arrivals: Iterable[Arrival]) -> None:
        for each in arrivals:
            self._sent[each.replica] = max(each.last_ns, self._sent.get(each.replica, (0, 0))[0]), time.monotonic()

    def add(self, slots: Iterable[tuple[Slot, int]]) -> None:
        """Each with the second in which the first of the rows was stored that make it due."""
        now = time.monotonic()
        for slot, stored_s in slots:
            # Its rows may have come at any time in the last pass, which did not look for them.
            unseen_s = min(self._last_pass_s, max(0, time.time_ns() - slot.start_ns) / SECOND)
            due = self._due.setdefault((slot.replica, slot.start_ns), Due(slot, stored_s, now - unseen_s, now))
            if slot.requests > due.slot.requests and (due.has_tail or not due.slot.unjudged):
                due.first_marked = now - unseen_s  # Or each late request would be overdue, and prolong an overload.
            due.has_tail &= slot.requests == due.slot.requests
            due.slot, due.stored_s, due.last_marked, due.reach = slot, min(due.stored_s, stored_s), now, REACH_SLOTS
        if (too_many := len(self._due) - MAX_DUE) > 0:
            for key in [key for key, each in self._due.items() if each.has_tail or not each.slot.unjudged][:too_many]:
                del self._due[key]

    def stored_s(self) -> Iterator[int]:
        return (each.stored_s for each in self._due.values())

    def until_ready_s(self, since_ns: int) -> float:
        """Until the first slot is that was not at `since_ns`, or sooner if one still waits for its rows."""
        now_ns = time.time_ns()
        next_ns = slot_of(min(since_ns, now_ns) - READY_NS) + SLOT_NS + READY_NS
        next_s = max(0, next_ns - now_ns) / SECOND
        is_late = any(each.slot.unjudged and each.slot.start_ns + READY_NS < now_ns for each in self._due.values())
        return min(next_s, 1) if is_late else next_s

    def runs(self, everything: bool) -> list[Run]:
        """Those that are ready, in the order in which to judge them. With `everything`, none waits for more rows."""
        self._pass_began_s = time.monotonic()
        ready = (due for _, due in sorted(self._due.items()) if everything or self._is_ready(due))
        overdue_s, is_overloaded = (inf, False) if everything else (self._overdue_s, self._is_overloaded)
        runs = [run for own in _in_a_row(ready) for run in _with_turns(own, overdue_s)]
        fresh = [run for run in runs if run.turn == Turn.FRESH]
        others = (run for run in runs if run.turn.is_tail or not (run.turn == Turn.FRESH or is_overloaded))
        return sorted([*_side_by_side(fresh), *others], key=_order)

    def is_overdue(self, run: Run) -> bool:
        return any(due.slot.unjudged and due.ready_for_s > self._overdue_s for due in run.due)

    @property
    def _is_overloaded(self) -> bool:
        return time.monotonic() < self._overloaded_until_s

    @property
    def _overdue_s(self) -> float:
        return OVERDUE_S / (3 if self._is_overloaded else 1)

    def _is_ready(self, due: Due) -> bool:
        slot, now = due.slot, time.monotonic()
        waited_s = now - due.first_marked
        if not slot.unjudged:
            return now - due.last_marked >= QUIET_S or waited_s >= MAX_QUIET_WAIT_S
        sent_ns, came = self._sent.get(slot.replica, (0, 0))
        if slot.requests >= WORTH_WAITING and sent_ns < slot.start_ns + SENT_NS and now - came < QUIET_S:
            return waited_s >= MAX_AGENT_WAIT_S  # Its agent is behind.
        return slot.start_ns + READY_NS <= time.time_ns() or due.ready_for_s >= 0  # Its clock may be ahead.

    def settle(self, judged: list[Run]) -> bool:
        """A slot learns from those before it, so one that was judged ahead of its turn stays due. Whether any does."""
        self._last_pass_s = time.monotonic() - self._pass_began_s
        for due in (due for run in judged if run.turn.is_tail for due in run.due):
            due.has_tail, due.slot = True, due.slot._replace(has_verdicts=True)
        if any(run.turn == Turn.FRESH_TAIL for run in judged):
            self._overloaded_until_s = time.monotonic() + OVERLOADED_S
        places = {
            (run.replica, slot.start_ns): place
            for place, run in enumerate(judged)
            if not run.turn.is_tail
            for slot in run.slots
        }
        any_stays, never = False, len(judged)
        for _, keys in groupby(sorted(self._due), itemgetter(0)):
            done_at = reach = 0  # `done_at` is the place from which all the earlier slots were judged for good.
            for key in keys:
                due, place = self._due[key], places.get(key, never)
                done_at, reach = (done_at, reach - 1) if reach else (0, 0)  # Out of reach, nothing holds it back.
                if done_at <= place < never:
                    done_at = place
                    del self._due[key]
                else:
                    done_at = never
                    if place < never:
                        any_stays, due.has_failed, due.reach = True, False, reach
                        due.slot = due.slot._replace(unjudged=0, has_verdicts=True)
                reach = max(reach, due.reach)
        return any_stays


def in_jobs(runs: list[Run]) -> Iterator[list[Run]]:
    """Runs that end with the same slot share their queries, which cost far more than a few rows do."""
    for alike in grouped(
        runs, lambda run: (run.turn, run.due[-1].slot.start_ns, run.has_failed and run.replica)
    ).values():
        together, requests, slots = list[Run](), 0, 0
        for run in alike:
            requests, slots = requests + run.requests, slots + len(run.due)
            if together and (requests > MAX_REQUESTS or slots > MAX_SLOTS):
                yield together
                together, requests, slots = [], run.requests, len(run.due)
            together.append(run)
        yield together


def _with_turns(run: list[Due], overdue_s: float) -> Iterator[Run]:
    """A run that is just overdue has its older half hurried, so that a small overload costs few verdicts.

    The later it is, the more is hurried, since the tail of many slots costs little more than that of one.
    """
    turn, count = _turn_of(run, overdue_s), len(run)
    if turn.is_tail:
        from_s = 1.5 * overdue_s - max(due.ready_for_s for due in run)
        count = max(place for place, due in enumerate(run, 1) if due.ready_for_s >= from_s)
    yield Run(turn, run[:count])
    if rest := run[count:]:
        yield Run(_turn_of(rest, overdue_s), rest)


def _turn_of(run: list[Due], overdue_s: float) -> Turn:
    if not (unjudged := [each for each in run if each.slot.unjudged]):
        return Turn.REVISION
    if run[0].has_tail:
        return Turn.BACKLOG
    is_fresh = unjudged[-1].slot.start_ns >= time.time_ns() - FRESH_S * SECOND
    if unjudged[0].ready_for_s > overdue_s:
        return Turn.FRESH_TAIL if is_fresh else Turn.OLD_TAIL
    return Turn.FRESH if is_fresh else Turn.BACKLOG


def _side_by_side(runs: list[Run]) -> Iterator[Run]:
    """Cuts them at the same times, into about two jobs each time. Replicas then catch up together, on few rows."""
    requests = Counter[int]()
    for slot in (slot for run in runs for slot in run.slots):
        requests[slot.start_ns] += slot.requests
    starts_ns = sorted(requests)
    so_far = dict(zip(starts_ns, accumulate(requests[start_ns] for start_ns in starts_ns), strict=True))
    for run in runs:
        for own in grouped(run.due, lambda due: so_far[due.slot.start_ns] // (2 * MAX_REQUESTS)).values():
            yield Run(run.turn, own)


def _order(run: Run) -> tuple[bool, int, float]:
    """Fresh ones go oldest first, so that none becomes overdue while there is time for all.

    Of a backlog that has no verdicts at all, the slowest go first.
    """
    if run.turn == Turn.FRESH:  # By its last slot, as `in_jobs` groups them.
        return run.has_failed, run.turn, run.due[-1].slot.start_ns
    if run.turn in (Turn.FRESH_TAIL, Turn.REVISION) or run.due[0].has_tail:
        return run.has_failed, run.turn, run.due[0].slot.start_ns
    return run.has_failed, run.turn, -max(slot.slowest_ms for slot in run.slots if slot.unjudged)


def _in_a_row(ready: Iterable[Due]) -> Iterator[list[Due]]:
    """`ready` is in the order of replicas and time."""
    run: list[Due] = []
    requests, is_first_run = 0, True
    for due in ready:
        slot, requests = due.slot, requests + due.slot.requests
        # Revisions go along with a new slot only if that settles them. Behind an earlier run they would stay due.
        ends_revisions = slot.unjudged and not (is_first_run or any(each.slot.unjudged for each in run))
        if run and (
            (slot.replica, due.has_tail) != (run[0].slot.replica, run[0].has_tail)
            or ends_revisions
            or due.has_failed  # Alone, a slot that keeps failing takes no other with it.
            or run[-1].has_failed
            or slot.previous_ns > run[-1].slot.start_ns
            or requests > MAX_REQUESTS
            or slot.start_ns - run[0].slot.start_ns >= MAX_SPAN_NS
        ):
            yield run
            run, requests, is_first_run = [], slot.requests, slot.replica != run[0].slot.replica
        run.append(due)
    if run:
        yield run
