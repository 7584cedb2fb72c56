"""Finds the slots that new rows make due, and has the workers judge them."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Self

from cachetools import LRUCache

from laggard.collector.judging.agenda import MAX_REPLICAS, Agenda, Run, Turn
from laggard.collector.judging.judges import Pressure
from laggard.collector.judging.pipeline import work_through
from laggard.collector.judging.sharing import Sharing
from laggard.collector.judging.worker import Worker
from laggard.records.evidence import SLOT_NS
from laggard.records.groups import grouped
from laggard.records.summary import TimeRange
from laggard.runtime.background import Repeating
from laggard.store import notes
from laggard.store.database import Database, StoreError
from laggard.store.notes import Changes
from laggard.store.queries import slots
from laggard.store.queries.arrivals import EVIDENCE, OF_REQUESTS, Arrivals, Changed, changed

CATCH_UP_S = 3 * 86_400  # As long as steps are kept by default.
PASS_S = 3.0  # After this long, a pass looks for newer rows again.
IDLE_S = 60  # Between passes, while only samples come.
STOP_WAIT_S = 3
MOST_IN_THREAD = 500  # Requests in a pass. So few are not worth a process.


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
        self._idle: tuple[object, float] = None, 0  # A write mark, and when nothing was due at it.
        self._sharing.has_changed()
        self._take_share()

    def _take_share(self) -> None:
        oldest_s = self._database.now_s() - CATCH_UP_S
        self._changes = Changes(self._database, notes.JUDGED, dict.fromkeys(EVIDENCE, "1"), oldest_s)
        self._arrivals.tell_again()
        self._unmarked = slots.with_failed_causes(self._database, oldest_s)
        self._agenda = Agenda()
        self._sharing.tell(self._changes.done_until_s(()), at_once=True)
        self._must_take_share = False

    def __enter__(self) -> Self:
        self._sharing.__enter__()
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        self._stop_by = time.monotonic() + STOP_WAIT_S
        super().__exit__()
        self._sharing.__exit__()
        self.close()

    def close(self) -> None:
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
        with contextlib.suppress(StoreError):  # The others then notice by its silence.
            self._sharing.leave()

    def _work(self, last: bool) -> float:
        mark, began_ns = self._database.write_mark(*OF_REQUESTS), time.time_ns()
        if last or mark != self._idle[0] or time.monotonic() - self._idle[1] > IDLE_S:
            while not self.evaluate(everything=last):
                if not last or time.monotonic() > self._stop_by:
                    return 0
            self._idle = None if self._agenda else mark, time.monotonic()
        return self._agenda.until_ready_s(began_ns)

    def evaluate(self, everything: bool = False) -> bool:
        """One pass. With `everything`, no slot waits for more rows. Whether it left none that could be judged."""
        self._look_for_rows()
        runs, judged, errors = self._agenda.runs(everything), list[Run](), list[Exception]()
        if self._judges and not self._workers[0].in_a_process and sum(run.requests for run in runs) > MOST_IN_THREAD:
            self._workers = [Worker(self._database, self._arrivals, in_a_process=True) for _ in range(self._judges)]
        deadline = time.monotonic() + PASS_S

        def gives_way() -> bool:
            return self._workers[0].in_a_process and self._pressure.is_high

        def may_begin(run: Run) -> bool:
            # The judge rests between passes, so it would never catch up if each ended at the deadline.
            goes_on = run is runs[0] or (run.turn == Turn.FRESH and not self._agenda.is_overdue(run))
            is_late = time.monotonic() > (self._stop_by if goes_on else min(self._stop_by, deadline))
            return not is_late and (run.turn.is_tail or not gives_way())

        def judge_in_turn(worker: Worker, own: list[Run]) -> None:
            for done in work_through(worker, own, runs[0].turn, may_begin):
                if done.error:
                    errors.append(done.error)
                    for due in (due for run in done.runs for due in run.due):
                        due.has_failed = True
                else:
                    judged.extend(done.runs)
                    self._note_lasting_changes(done.runs, done.lasting)

        # Within the tails, and within the rest, prefill replicas go first: their verdicts are a part of the others'.
        prefills = {run.replica for run in runs if any(slot.prefill_legs for slot in run.slots)}
        stages = grouped(runs, lambda run: (run.has_failed, not run.turn.is_tail, run.replica not in prefills))
        for stage in sorted(stages):
            by_worker = grouped(stages[stage], self._worker_for)
            list(self._threads.map(judge_in_turn, by_worker, by_worker.values()))
        left_as_due, was_due = self._agenda.settle(judged), len(self._agenda)
        self._mark([])
        left_as_due |= len(self._agenda) > was_due
        self._save(at_once=everything)
        if gives_way():
            self._stop.wait(deadline - time.monotonic())
        if errors:
            raise errors[0]
        return sum(not run.turn.is_tail for run in judged) == len(runs) and not (everything and left_as_due)

    def _note_lasting_changes(self, runs: list[Run], lasting: list[bool]) -> None:
        for run in (run for run, has_changed in zip(runs, lasting, strict=True) if has_changed):
            next_ns, stored_s = run.due[-1].slot.start_ns + SLOT_NS, min(each.stored_s for each in run.due)
            self._unmarked.append(Changed(run.replica, TimeRange(next_ns, next_ns), stored_s))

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
        self._agenda.note(arrivals)
        self._mark(changed(self._database, arrivals))
        self._arrivals.handled()
        self._changes.handled(changes)

    def _save(self, at_once: bool) -> None:
        until_s = self._changes.done_until_s(self._agenda.stored_s())
        self._sharing.tell(until_s, at_once)
        if (others_s := self._sharing.others_until_s()) is not None:
            self._changes.save([until_s, *others_s], at_once)

    def _worker_for(self, run: Run) -> Worker:
        if run.replica not in self._places:
            self._places[run.replica] = next(self._next_place)
        return self._workers[self._places[run.replica] % len(self._workers)]

    def _mark(self, changes: list[Changed]) -> None:
        affected = slots.affected(self._database, [*self._unmarked, *changes], self._arrivals, time.time_ns())
        self._agenda.add((slot, change.stored_s) for slot, change in affected if self._sharing.is_own(slot.replica))
        self._unmarked = []
