"""Decides which slots to judge next, and gives them to the workers."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import count

from cachetools import LRUCache

from laggard.collector.judging.judges import Pressure
from laggard.collector.judging.sharing import Sharing
from laggard.collector.judging.worker import Worker
from laggard.records.evidence import AFTER_NS, SLOT_NS
from laggard.records.groups import grouped
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.runtime.background import Repeating
from laggard.store import notes
from laggard.store.database import Database, StoreError
from laggard.store.notes import Changes
from laggard.store.queries import slots
from laggard.store.queries.arrivals import EVIDENCE, OF_REQUESTS, Arrivals, Changed, changed
from laggard.store.queries.slots import Slot

READY_NS = SLOT_NS + AFTER_NS + 2 * SECOND  # After a slot's start, its evidence has usually come.
# An agent holds a step for half a second. With rows from this long after a slot's start, that slot's have all come.
SENT_NS = SLOT_NS + AFTER_NS + 6 * SECOND // 10
WORTH_WAITING = 50  # Requests in a slot. With fewer, judging it twice costs less than a later verdict.
CATCH_UP_S = 3 * 86_400  # As long as steps are kept by default.
FRESH_S = 90  # Requests that ended within this go before an older backlog.
OVERDUE_S = 15  # When a slot has waited so long for its turn, its tail is judged ahead of the rest.
QUIET_S, MAX_QUIET_WAIT_S = 2, 30  # Late rows come in a row, so verdicts are made again once they have stopped.
PASS_S = 3.0  # After this long, a pass looks for newer rows again.
IDLE_S = 60  # Between passes, while only samples come.
STOP_WAIT_S = 3
MAX_REQUESTS, MAX_SPAN_NS = 7000, 60 * SECOND  # Of the slots whose evidence is loaded together.
MOST_IN_THREAD = 500  # Requests in a pass. So few are not worth a process.
MAX_DUE = 200_000  # Slots. Past this, the oldest that have verdicts keep them as they are.
MAX_REPLICAS = 10_000


class _Turn(IntEnum):
    """In this order."""

    FRESH_TAIL = auto()
    FRESH = auto()
    OLD_TAIL = auto()
    BACKLOG = auto()
    REVISION = auto()

    @property
    def is_tail(self) -> bool:
        return self in (_Turn.FRESH_TAIL, _Turn.OLD_TAIL)


@dataclass
class _Due:
    slot: Slot
    stored_s: int  # When the first of the rows was stored that made it due.
    first_marked: float
    last_marked: float
    has_tail: bool = False  # Its slowest requests have verdicts for now.


Run = list[_Due]  # Slots of one replica, in a row.


class Evaluator(Repeating):
    def __init__(self, database: Database, judges: int = 0, pressure: Pressure | None = None, name: str = "") -> None:
        """With no `judges`, the diagnosis runs in this process. The `name` tells it from a server's others."""
        super().__init__("evaluator", "verdicts must wait")
        self._database, self._judges, self._pressure = database, judges, pressure or Pressure()
        self._threads = ThreadPoolExecutor(max(1, judges), "evaluator")
        self._arrivals = Arrivals(database)
        self._workers = [Worker(database, self._arrivals, in_a_process=False)]
        # A replica stays with its worker, which keeps its rows.
        self._places, self._next_place = LRUCache[str, int](MAX_REPLICAS), count()
        self._sharing, self._stop_by = Sharing(database, name), float("inf")
        self._sent: LRUCache[str, tuple[int, float]] = LRUCache(
            MAX_REPLICAS
        )  # The latest row's time, and when it came.
        self._idle: tuple[object, float] = None, 0  # A write mark, and when nothing was due at it.
        self._sharing.has_changed()
        self._take_share()

    def _take_share(self) -> None:
        oldest_s = self._database.now_s() - CATCH_UP_S
        self._changes = Changes(self._database, notes.JUDGED, dict.fromkeys(EVIDENCE, "1"), oldest_s)
        self._arrivals.tell_again()
        self._unmarked = slots.with_failed_causes(self._database, oldest_s)
        self._due: dict[tuple[str, int], _Due] = {}
        self._sharing.tell(self._changes.done_until_s(()))
        self._must_take_share = False

    def __exit__(self, *_: object) -> None:
        self._stop_by = time.monotonic() + STOP_WAIT_S
        super().__exit__()
        self.close()

    def close(self) -> None:
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
        with contextlib.suppress(StoreError):  # The others then notice by its silence.
            self._sharing.leave()

    def _work(self, last: bool) -> float:
        mark = self._database.write_mark(*OF_REQUESTS)
        if last or mark != self._idle[0] or time.monotonic() - self._idle[1] > IDLE_S:
            while not self.evaluate(everything=last):
                if not last or time.monotonic() > self._stop_by:
                    return 0
            self._idle = None if self._due else mark, time.monotonic()
        until_ready_s = (SLOT_NS - (time.time_ns() - READY_NS) % SLOT_NS) / SECOND
        is_late = any(
            each.slot.unjudged and each.slot.start_ns + READY_NS < time.time_ns() for each in self._due.values()
        )
        return min(until_ready_s, 1) if is_late else until_ready_s

    def evaluate(self, everything: bool = False) -> bool:
        """One pass. With `everything`, no slot waits for more rows. Whether it left none that could be judged."""
        self._look_for_rows()
        runs = self._runs(everything)
        if self._judges and not self._workers[0].in_a_process and _requests(run for _, run in runs) > MOST_IN_THREAD:
            self._workers = [Worker(self._database, self._arrivals, in_a_process=True) for _ in range(self._judges)]
        judged, errors, deadline = list[tuple[_Turn, Run]](), [], time.monotonic() + PASS_S

        def judge_in_turn(worker: Worker, own: list[tuple[_Turn, Run]]) -> None:
            for turn, together in _in_jobs(own):
                if worker.in_a_process and not turn.is_tail:
                    self._pressure.give_way(self._stop)
                if time.monotonic() > self._stop_by or (together[0] is not runs[0][1] and time.monotonic() > deadline):
                    return
                lasting = worker.judge([[each.slot for each in run] for run in together], turn.is_tail)
                for run in (run for run, has_changed in zip(together, lasting, strict=True) if has_changed):
                    slot, next_ns = run[-1].slot, run[-1].slot.start_ns + SLOT_NS
                    stored_s = min(each.stored_s for each in run)
                    self._unmarked.append(Changed(slot.replica, TimeRange(next_ns, next_ns), stored_s, False))
                judged.extend((turn, run) for run in together)

        # Prefill replicas go first, since the verdicts on their legs are a part of the others'.
        prefills = {run[0].slot.replica for _, run in runs if any(each.slot.prefill_legs for each in run)}
        by_role = grouped(runs, lambda pair: pair[1][0].slot.replica in prefills)
        for of_role in (by_role.get(True, []), by_role.get(False, [])):
            turns = [self._threads.submit(judge_in_turn, *pair) for pair in grouped(of_role, self._worker_for).items()]
            errors += [each.exception() for each in turns]
        left_as_due = self._settle(judged)
        was_due = len(self._due)
        self._mark([])
        left_as_due |= len(self._due) > was_due
        self._save(at_once=everything)
        if error := next(filter(None, errors), None):
            raise error
        has_rest = any(turn.is_tail for turn, _ in judged)
        return len(judged) == len(runs) and not has_rest and not (everything and left_as_due)

    def _look_for_rows(self) -> None:
        self._must_take_share |= self._sharing.has_changed()
        if self._must_take_share:
            self._take_share()
            for worker in self._workers:
                worker.forget_lessons()
        changes = self._changes.pending()
        arrivals = self._arrivals.new(changes)
        for worker in self._workers:
            worker.pieces.forget_after(arrivals)
        for each in arrivals:
            self._sent[each.replica] = max(each.last_ns, self._sent.get(each.replica, (0, 0))[0]), time.monotonic()
        self._mark(changed(self._database, arrivals))
        self._arrivals.handled()
        self._changes.handled(changes)

    def _save(self, at_once: bool) -> None:
        until_s = self._changes.done_until_s(each.stored_s for each in self._due.values())
        self._sharing.tell(until_s, at_once)
        if (others_s := self._sharing.others_until_s()) is not None:
            self._changes.save([until_s, *others_s], at_once)

    def _worker_for(self, pair: tuple[_Turn, Run]) -> Worker:
        if (replica := pair[1][0].slot.replica) not in self._places:
            self._places[replica] = next(self._next_place)
        return self._workers[self._places[replica] % len(self._workers)]

    def _mark(self, changes: list[Changed]) -> None:
        now = time.monotonic()
        for slot, change in slots.affected(self._database, [*self._unmarked, *changes], self._arrivals, time.time_ns()):
            if self._sharing.is_own(slot.replica):
                due = self._due.setdefault((slot.replica, slot.start_ns), _Due(slot, change.stored_s, now, now))
                due.has_tail &= slot.requests == due.slot.requests
                due.slot, due.stored_s, due.last_marked = slot, min(due.stored_s, change.stored_s), now
        self._unmarked = []
        with_verdicts = [key for key, each in self._due.items() if not each.slot.unjudged]
        for key in with_verdicts[: max(0, len(self._due) - MAX_DUE)]:
            del self._due[key]

    def _runs(self, everything: bool) -> list[tuple[_Turn, Run]]:
        """In the order in which to judge them. Of those without verdicts, the slowest go first."""
        now, now_ns = time.monotonic(), time.time_ns()

        def is_ready(due: _Due) -> bool:
            slot, waited_s = due.slot, now - due.first_marked
            if not slot.unjudged:
                return now - due.last_marked >= QUIET_S or waited_s >= MAX_QUIET_WAIT_S
            sent_ns, came = self._sent.get(slot.replica, (0, 0))
            if slot.requests >= WORTH_WAITING and sent_ns < slot.start_ns + SENT_NS and now - came < QUIET_S:
                return waited_s >= OVERDUE_S  # Its agent is behind.
            return slot.start_ns + READY_NS <= now_ns or waited_s >= READY_NS / SECOND  # Its clock may be ahead.

        def turn_of(run: Run) -> _Turn:
            if not (unjudged := [each for each in run if each.slot.unjudged]):
                return _Turn.REVISION
            if run[0].has_tail:
                return _Turn.BACKLOG
            is_fresh = unjudged[-1].slot.start_ns >= now_ns - FRESH_S * SECOND
            if not everything and now - unjudged[0].first_marked > OVERDUE_S + READY_NS / SECOND:
                return _Turn.FRESH_TAIL if is_fresh else _Turn.OLD_TAIL
            return _Turn.FRESH if is_fresh else _Turn.BACKLOG

        def order(pair: tuple[_Turn, Run]) -> tuple[int, float]:
            turn, run = pair
            if turn == _Turn.REVISION or run[0].has_tail:
                return turn, run[0].slot.start_ns
            return turn, -max(each.slot.slowest_ms for each in run if each.slot.unjudged)

        ready = (due for _, due in sorted(self._due.items()) if everything or is_ready(due))
        return sorted(((turn_of(run), run) for run in _in_runs(ready)), key=order)

    def _settle(self, judged: list[tuple[_Turn, Run]]) -> bool:
        """A slot learns from those before it, so one that was judged ahead of its turn stays due. Whether any does."""
        places = {}
        for place, (turn, run) in enumerate(judged):
            for due in run:
                if turn.is_tail:
                    due.has_tail, due.slot = True, due.slot._replace(has_verdicts=True)
                else:
                    places[id(due)] = place
        last_place: dict[str, float] = {}  # By replica: the latest among its earlier slots.
        any_stays = False
        for key, due in sorted(self._due.items()):
            own, before = places.get(id(due), float("inf")), last_place.get(due.slot.replica, 0)
            if id(due) in places and own >= before:
                del self._due[key]
            elif id(due) in places:
                due.slot, own, any_stays = due.slot._replace(unjudged=0, has_verdicts=True), float("inf"), True
            last_place[due.slot.replica] = max(own, before)
        return any_stays


def _requests(runs: Iterable[Run]) -> int:
    return sum(each.slot.requests for run in runs for each in run)


def _in_runs(ready: Iterable[_Due]) -> Iterator[Run]:
    """`ready` is in the order of replicas and time."""
    run: Run = []
    requests = 0
    for due in ready:
        slot, requests = due.slot, requests + due.slot.requests
        if run and (
            (slot.replica, due.has_tail) != (run[0].slot.replica, run[0].has_tail)
            or requests > MAX_REQUESTS
            or slot.start_ns - run[0].slot.start_ns >= MAX_SPAN_NS
        ):
            yield run
            run, requests = [], slot.requests
        run.append(due)
    if run:
        yield run


def _in_jobs(runs: list[tuple[_Turn, Run]]) -> Iterator[tuple[_Turn, list[Run]]]:
    """Runs that end with the same slot share their queries, which cost far more than a few rows do."""
    for (turn, _), pairs in grouped(runs, lambda pair: (pair[0], pair[1][-1].slot.start_ns)).items():
        together: list[Run] = []
        for _, run in pairs:
            if together and _requests([*together, run]) > MAX_REQUESTS:
                yield turn, together
                together = []
            together.append(run)
        yield turn, together
