"""Decides which slots to judge next, has them judged, and stores the verdicts."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from laggard.collector.judging import job
from laggard.collector.judging.judges import Judges, Pressure
from laggard.diagnosis import VERSION
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.evidence import AFTER_NS, SLOT_NS, WAITED_SHARE, evidence_range_ns, slot_of
from laggard.records.groups import grouped
from laggard.records.legs import is_on_a_prefill_leg, leg_name
from laggard.records.rows import Verdict
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.runtime.background import Repeating
from laggard.runtime.codec import from_lines
from laggard.store import notes
from laggard.store.database import Database
from laggard.store.notes import Changes
from laggard.store.queries import evidence, slots
from laggard.store.queries.slots import Changed, Slot
from laggard.store.write import revise

READY_NS = SLOT_NS + AFTER_NS + 2 * SECOND  # After a slot's start, its evidence has usually come.
CATCH_UP_S = 3 * 86_400  # As long as steps are kept by default.
FRESH_S = 90  # Requests that ended within this go before an older backlog.
QUIET_S, MAX_QUIET_WAIT_S = 2, 30  # Late rows come in a row, so verdicts are made again once they have stopped.
PASS_S = 3.0  # After this long, a pass looks for newer rows again.
STOP_WAIT_S = 3
MAX_REQUESTS, MAX_SPAN_NS = 7000, 60 * SECOND  # Of the slots whose evidence is loaded together.
MOST_IN_THREAD = 500  # Requests in a pass. So few are not worth a process.
MAX_DUE = 200_000  # Slots. Past this, the oldest that have verdicts keep them as they are.


@dataclass
class _Due:
    slot: Slot
    stored_s: int  # When the first of the rows was stored that made it due.
    first_marked: float
    last_marked: float


Run = list[_Due]  # Slots of one replica, in a row.


class Evaluator(Repeating):
    def __init__(self, database: Database, judges: int = 0, pressure: Pressure | None = None) -> None:
        """With no `judges`, the diagnosis runs in this process."""
        super().__init__("evaluator", "verdicts must wait")
        self._database, self._judges = database, Judges(judges) if judges else None
        self._pressure = pressure or Pressure()
        # One more than the judges, so that evidence is read while they work.
        self._threads = ThreadPoolExecutor(judges + 1, "evaluator")
        oldest_s = database.now_s() - CATCH_UP_S
        self._changes = Changes(database, notes.JUDGED, dict.fromkeys(slots.EVIDENCE, "1"), oldest_s)
        self._unmarked = slots.with_failed_causes(database, oldest_s)
        self._due: dict[tuple[str, int], _Due] = {}
        self._stop_by = float("inf")

    def __exit__(self, *_: object) -> None:
        self._stop_by = time.monotonic() + STOP_WAIT_S
        super().__exit__()
        self._threads.shutdown()
        if self._judges:
            self._judges.close()

    def _work(self, last: bool) -> float:
        while not self.evaluate(everything=last):
            if not last or time.monotonic() > self._stop_by:
                return 0
        return (SLOT_NS - (time.time_ns() - READY_NS) % SLOT_NS) / SECOND  # Until the next slot is ready.

    def evaluate(self, everything: bool = False) -> bool:
        """One pass. With `everything`, no slot waits for more rows. Whether it left none that could be judged."""
        changes = self._changes.pending()
        self._mark([*self._unmarked, *slots.changed(self._database, changes)])
        self._changes.handled(changes)
        self._unmarked = []
        runs, deadline = self._runs(everything), time.monotonic() + PASS_S
        judges = self._judges if sum(each.slot.requests for run in runs for each in run) > MOST_IN_THREAD else None

        def judge_in_turn(own: list[Run]) -> bool:
            for run in own:
                if judges:
                    self._pressure.give_way(self._stop)
                if time.monotonic() > self._stop_by or (run is not runs[0] and time.monotonic() > deadline):
                    return False
                if self._judge([each.slot for each in run], judges):
                    slot, next_ns = run[-1].slot, run[-1].slot.start_ns + SLOT_NS
                    stored_s = min(each.stored_s for each in run)
                    self._unmarked.append(Changed(slot.replica, TimeRange(next_ns, next_ns), stored_s, False))
                judged.append(run)
            return True

        judged: list[Run] = []
        errors = []
        # Prefill replicas go first, since the verdicts on their legs are a part of the others'.
        by_role = grouped(grouped(runs, lambda run: run[0].slot.replica).values(), _has_prefill_legs)
        for replicas in (by_role.get(True, []), by_role.get(False, [])):
            errors += [turn.exception() for turn in [self._threads.submit(judge_in_turn, own) for own in replicas]]
        left_as_due = self._settle(judged)
        was_due = len(self._due)
        self._mark(self._unmarked)
        self._unmarked, left_as_due = [], left_as_due or len(self._due) > was_due
        self._changes.save((each.stored_s for each in self._due.values()), at_once=everything)
        if error := next(filter(None, errors), None):
            raise error
        return len(judged) == len(runs) and not (everything and left_as_due)

    def _mark(self, changes: list[Changed]) -> None:
        now = time.monotonic()
        for slot, change in slots.affected(self._database, changes, time.time_ns()):
            due = self._due.setdefault((slot.replica, slot.start_ns), _Due(slot, change.stored_s, now, now))
            due.slot, due.stored_s, due.last_marked = slot, min(due.stored_s, change.stored_s), now
        with_verdicts = [key for key, each in self._due.items() if not each.slot.unjudged]
        for key in with_verdicts[: max(0, len(self._due) - MAX_DUE)]:
            del self._due[key]

    def _runs(self, everything: bool) -> list[Run]:
        """In the order in which to judge them: new requests, the backlog, and last those that have verdicts.

        Among the first two the slowest go first, so that the tail is judged even when the rest cannot be.
        """
        now, now_ns = time.monotonic(), time.time_ns()

        def is_ready(due: _Due) -> bool:
            waited_s = now - due.first_marked
            if due.slot.unjudged:  # Its host's clock may be ahead.
                return due.slot.start_ns + READY_NS <= now_ns or waited_s >= READY_NS / SECOND
            return now - due.last_marked >= QUIET_S or waited_s >= MAX_QUIET_WAIT_S

        def order(run: Run) -> tuple[int, float]:
            if unjudged := [each for each in run if each.slot.unjudged]:
                is_fresh = unjudged[-1].slot.start_ns >= now_ns - FRESH_S * SECOND
                return 0 if is_fresh else 1, -max(each.slot.slowest_ms for each in unjudged)
            return 2, run[0].slot.start_ns

        ready = (due for _, due in sorted(self._due.items()) if everything or is_ready(due))
        return sorted(_in_runs(ready), key=order)

    def _settle(self, judged: list[Run]) -> bool:
        """A slot learns from those before it, so one that was judged ahead of its turn stays due. Whether any does."""
        turn = {id(each): place for place, run in enumerate(judged) for each in run}
        last_turn: dict[str, float] = {}  # By replica: the latest turn among its earlier slots.
        any_stays = False
        for key, due in sorted(self._due.items()):
            own, before = turn.get(id(due), float("inf")), last_turn.get(due.slot.replica, 0)
            if id(due) in turn and own >= before:
                del self._due[key]
            elif id(due) in turn:
                due.slot, own, any_stays = due.slot._replace(unjudged=0), float("inf"), True
            last_turn[due.slot.replica] = max(own, before)
        return any_stays

    def _judge(self, run: list[Slot], judges: Judges | None) -> bool:
        """Whether it changed what all later slots learn, even those beyond the reach of the rows that made it due."""
        database, replica, first_ns, last_ns = self._database, run[0].replica, run[0].start_ns, run[-1].start_ns
        ranges = [evidence_range_ns(slot.start_ns, slot.first_start_ns) for slot in run]
        span = TimeRange(min(start_ns for start_ns, _ in ranges), ranges[-1][1])
        # Read before the evidence, so that the verdict of a request that is withdrawn meanwhile is not missed.
        ends = TimeRange(first_ns, last_ns).widened(0, SLOT_NS - 1)
        known = slots.known(database, replica, ends)
        lines, seen = evidence.evidence(database, replica, span, first_ns)
        learned = evidence.learned(database, replica, VERSION, first_ns, last_ns)
        work = job.Job(
            replica,
            [(slot.start_ns, slot.waited_share >= WAITED_SHARE) for slot in run],
            lines,
            (max(0, span.start_ns - FULL_EVERY_NS - seen.start_ns), seen.end_ns - span.end_ns),
            [(each.slot_ns, each.payload) for each in learned if each.slot_ns < first_ns],
        )
        # Other replicas matter only to one that keeps requests waiting, and reading them costs their square.
        if any(with_others for _, with_others in work.slots):
            work.others = evidence.others(database, replica, span, first_ns)
        if any(slot.with_legs for slot in run):
            work.on_prefill_legs = evidence.on_prefill_legs(database, replica, ends.widened(0, 1))
        judged = judges.run(job.judge, work) if judges else job.judge(work)

        before = {each.slot_ns: each.payload for each in learned}
        lessons = (evidence.Learned(*each) for each in judged.lessons)
        changed = [each for each in lessons if each.payload != before.get(each.slot_ns, "")]
        evidence.keep_learned(database, replica, VERSION, changed)
        verdicts, judged_ns = (
            grouped(from_lines(Verdict, judged.verdicts), is_on_a_prefill_leg),
            {slot.start_ns for slot in run},
        )
        if any(slot.prefill_legs or not slot.requests for slot in run):
            self._store_on_legs(verdicts.get(True, []), slots.on_legs(database, replica, ends), judged_ns)
        self._store(replica, verdicts.get(False, []), known, judged_ns)
        now = before | {each.slot_ns: each.payload for each in changed}
        return job.lasting_part(_latest(before)) != job.lasting_part(_latest(now))

    def _store(self, replica: str, verdicts: list[Verdict], known: list[slots.Known], judged_ns: set[int]) -> None:
        old = {(each.end_ns, each.id): each for each in known if each.end_ns - each.end_ns % SLOT_NS in judged_ns}

        by_key = {(verdict.end_ns, verdict.id): verdict for verdict in verdicts}
        new = [verdict for key, verdict in by_key.items() if key not in old or _replaces(verdict, old[key])]
        orphans = [each for key, each in old.items() if each.is_revisable and key not in by_key]
        gone = [Verdict(each.id, each.end_ns, VERSION, 0, 0, replica=replica) for each in orphans]
        revise(self._database, "verdicts", new + gone, deleted=[False] * len(new) + [True] * len(gone))

    def _store_on_legs(self, verdicts: list[Verdict], stored: list[Verdict], judged_ns: set[int]) -> None:
        """Only what has changed, since each has its call judged again."""
        old = {leg_name(each): each for each in stored if slot_of(each.end_ns) in judged_ns}
        new = [verdict for verdict in verdicts if old.pop(leg_name(verdict), None) != verdict]
        revise(self._database, "leg_verdicts", [*new, *old.values()], deleted=[False] * len(new) + [True] * len(old))


def _has_prefill_legs(runs: list[Run]) -> bool:
    return any(each.slot.prefill_legs for run in runs for each in run)


def _latest(lessons: dict[int, str]) -> str:
    return next((lessons[slot_ns] for slot_ns in sorted(lessons, reverse=True) if lessons[slot_ns]), "")


def _replaces(verdict: Verdict, before: slots.Known) -> bool:
    """A verdict from steps outlives them."""
    is_poorer = before.from_steps and not verdict.from_steps and before.latency_ms == verdict.latency_ms
    return before.is_revisable and not is_poorer


def _in_runs(ready: Iterable[_Due]) -> Iterator[Run]:
    """`ready` is in the order of replicas and time."""
    run: Run = []
    requests = 0
    for due in ready:
        slot, requests = due.slot, requests + due.slot.requests
        if run and (
            slot.replica != run[0].slot.replica
            or requests > MAX_REQUESTS
            or slot.start_ns - run[0].slot.start_ns >= MAX_SPAN_NS
        ):
            yield run
            run, requests = [], slot.requests
        run.append(due)
    if run:
        yield run
