"""Gives each stored request its verdict, once. New requests come first, and what was missed follows, newest first."""

import logging
import os
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, wait
from itertools import islice

from laggard.background import Background
from laggard.codec import Batch, from_lines
from laggard.collector import judging
from laggard.collector.judges import Judges
from laggard.collector.pressure import Pressure
from laggard.diagnosis import Experience
from laggard.diagnosis.causes import replica_imbalance
from laggard.records.groups import grouped
from laggard.records.rows import Records, Verdict
from laggard.records.summary import TimeRange
from laggard.store import awaiting, evidence, hosts, notes, verdicts
from laggard.store.awaiting import Key, Second, Shift
from laggard.store.database import Database, StoreError
from laggard.store.write import write_batch

EVERY_S = 3.0  # Each pass reads its context again, so fewer passes cost less.
CATCH_UP_S = 3 * 86_400  # As long as steps are kept by default.
OVERLAP_S = 10  # A row is stamped a moment before it can be read.
FRESH_S = 30  # A pass that begins further behind than MAX_BEHIND_S takes only this much, and the rest waits.
MAX_BEHIND_S = 90
NOTE, NOTE_EVERY_S = "judged_until", 60
NOTE_MARGIN_S = 600  # A cluster may show a row late.
STOP_WAIT_S = 3
MAX_TRIES = 5
MAX_REQUESTS = 7000  # Judged together.
MAX_SPAN_NS = 120 * 10**9  # Of the ends judged together.
MAX_WINDOWS = 10  # Of those, for one replica in one pass.
MAX_REPLICAS = 256  # Whose costs are remembered, at up to half a megabyte each.
MOST_IN_THREAD = 500  # Requests in a pass. So few are not worth a process.
MAX_LOOK_BACK_NS = 900 * 10**9  # The earlier part of a longer request is unexplained.
CONTEXT_NS = 10 * 10**9  # A backlog or a lagging rank may have begun before the request did.

log = logging.getLogger(__name__)


class Evaluator(Background):
    def __init__(self, database: Database, judges: int = 0, pressure: Pressure | None = None) -> None:
        """With no `judges`, the diagnosis runs in this process."""
        self._database, self._judges = database, Judges(judges) if judges else None
        self._pressure = pressure or Pressure()
        # One more than the judges, so that evidence is read while they work.
        self._threads = ThreadPoolExecutor(judges + 1, "evaluator")
        self._experience: OrderedDict[str, Experience] = OrderedDict()
        self._fresh_s: int | None = None  # What was stored before this is judged, or among the missed.
        self._missed: deque[Shift] = deque()
        self._unwritten: deque[Batch] = deque()
        self._failures: Counter[str] = Counter()
        self._noted_s, self._deadline_s = time.monotonic(), float("inf")
        super().__init__("evaluator")

    def __exit__(self, *_: object) -> None:
        self._deadline_s = time.monotonic() + STOP_WAIT_S
        super().__exit__()
        self._threads.shutdown()
        if self._judges:
            self._judges.close()

    def _run(self) -> None:
        pause_s, complained = 0.0, False
        while True:
            last = self._stop.wait(pause_s)
            try:
                pause_s, complained = EVERY_S * self.evaluate(), False
            except Exception as error:
                if not complained:
                    log.warning("verdicts must wait: %s", error)
                pause_s, complained = EVERY_S, True
            if last:
                return

    def evaluate(self) -> bool:
        """One pass. Whether it left none waiting that could be judged."""
        # A write that failed may yet succeed, so it is repeated under its own token before anything is judged again.
        while self._unwritten:
            write_batch(self._database, self._unwritten[0])
            self._unwritten.popleft()
        now_s, starting = verdicts.now_s(self._database), self._fresh_s is None
        from_s = self._resume_from(now_s) if self._fresh_s is None else min(self._fresh_s, now_s - OVERLAP_S)
        if behind := from_s < now_s - MAX_BEHIND_S:
            self._missed += list(awaiting.shifts(self._database, Shift(from_s, now_s - FRESH_S)))
            from_s = now_s - FRESH_S
        self._fresh_s = from_s
        done, left_s = self._judge_shift(Shift(from_s, now_s + 1), now_s, fresh=True)
        self._fresh_s = max(from_s, min(now_s - OVERLAP_S, left_s))
        while self._missed and self._missed[0].until_s < now_s - CATCH_UP_S:
            self._missed.popleft()
        # Under overload all time goes to new requests.
        if self._missed and (starting or not behind):
            shift = self._missed[-1]
            if self._judge_shift(shift, now_s, fresh=False)[1] == shift.until_s:
                self._missed.pop()
        if time.monotonic() - self._noted_s >= NOTE_EVERY_S:
            notes.put(self._database, NOTE, str(self._missed[0].from_s if self._missed else self._fresh_s))
            self._noted_s = time.monotonic()
        return done and not self._missed

    def _resume_from(self, now_s: int) -> int:
        noted = notes.latest(self._database, NOTE)
        return max(now_s - CATCH_UP_S, min(int(noted[0]), now_s) - NOTE_MARGIN_S if noted else 0)

    def _judge_shift(self, shift: Shift, now_s: int, fresh: bool) -> tuple[bool, int]:
        """Whether all that was ready is judged, and when the first that is left was stored, or else the shift's end."""
        waiting = awaiting.seconds(self._database, shift)
        ready = self._heard_in_full(waiting, now_s) if fresh else waiting
        judges = self._judges if sum(second.requests for second in ready) > MOST_IN_THREAD else None
        jobs = [
            self._threads.submit(self._judge_replica, shift, own, self._experience_of(replica, fresh), judges)
            for replica, own in grouped(ready, lambda second: second.replica).items()
        ]
        wait(jobs)
        judged = {second for job in jobs for second in job.result()}
        if len(waiting) == awaiting.MAX_SECONDS:
            return False, shift.from_s
        left_s = min((second.stored_s for second in waiting if second not in judged), default=shift.until_s)
        return len(judged) == len(ready), left_s

    def _heard_in_full(self, waiting: list[Second], now_s: int) -> list[Second]:
        """A verdict is stored once, so it waits for the ranks of the engine's other hosts."""
        heard_ns = hosts.heard_until_ns(self._database, now_s) if waiting else {}
        return [
            second._replace(last_end_ns=min(second.last_end_ns, until_ns))
            for second in waiting
            if second.first_end_ns <= (until_ns := heard_ns.get(second.replica, second.last_end_ns))
        ]

    def _experience_of(self, replica: str, fresh: bool) -> Experience:
        """Older steps would push out what is known of later ones, so what was missed starts anew."""
        if not fresh:
            return Experience()
        self._experience[replica] = known = self._experience.pop(replica, None) or Experience()
        if len(self._experience) > MAX_REPLICAS:
            self._experience.popitem(last=False)
        return known

    def _judge_replica(
        self, shift: Shift, seconds: list[Second], experience: Experience, judges: Judges | None
    ) -> list[Second]:
        """Returns those that are now judged in full."""
        judged: list[Second] = []
        for window in islice(_windows(seconds), MAX_WINDOWS):
            if judges:
                self._pressure.give_way(self._stop)
            if time.monotonic() > self._deadline_s or self._unwritten:
                break
            ends = TimeRange(window[0].first_end_ns, window[-1].last_end_ns)
            if due := awaiting.keys(self._database, shift, window[0].replica, ends, MAX_REQUESTS + 1):
                rows = Records(verdicts=from_lines(Verdict, self._verdicts(window, due, experience, judges)))
                batch = Batch(f"evaluator-{os.urandom(8).hex()}", 0, rows)
                try:
                    write_batch(self._database, batch)
                except StoreError:
                    self._unwritten.append(batch)
                    raise
            judged += window if len(due) <= MAX_REQUESTS else ()
        return judged

    def _verdicts(self, window: list[Second], due: list[Key], experience: Experience, judges: Judges | None) -> bytes:
        replica, first_ns, last_ns = window[0].replica, window[0].first_end_ns, window[-1].last_end_ns
        start_ns = max(min(second.first_start_ns for second in window), first_ns - MAX_LOOK_BACK_NS)
        span = TimeRange(start_ns, last_ns).widened(CONTEXT_NS, CONTEXT_NS)
        try:
            docket = judging.Docket(due, evidence.evidence(self._database, replica, span, due[0][0]), experience)
            # Other replicas matter only to one that keeps requests waiting, and reading them costs their square.
            if any(second.waited_share >= replica_imbalance.MIN_SHARE for second in window):
                docket.others, docket.most_others = evidence.others(self._database, replica, span), evidence.MAX_OTHERS
            lines, learned = judges.run(judging.judge, docket) if judges else judging.judge(docket)
            experience.become(learned)
        except Exception as error:
            # The store or the judge may be back in a moment, and a verdict is stored only once.
            self._failures[replica] += 1
            if isinstance(error, StoreError | BrokenExecutor) and self._failures[replica] < MAX_TRIES:
                raise
            # Evidence that trips the diagnosis must not keep every later request from its verdict.
            log.exception("could not diagnose some requests of %s, so they are stored as unexplained", replica)
            lines = judging.unexplained(due, awaiting.requests(self._database, replica, due))
        del self._failures[replica]
        return lines


def _windows(seconds: list[Second]) -> Iterator[list[Second]]:
    window: list[Second] = []
    requests = 0
    for second in seconds:
        requests += second.requests
        if window and (requests > MAX_REQUESTS or second.last_end_ns - window[0].first_end_ns > MAX_SPAN_NS):
            yield window
            window, requests = [], second.requests
        window.append(second)
    yield window
