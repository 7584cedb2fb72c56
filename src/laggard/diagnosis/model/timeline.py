"""One scheduler's steps laid end to end, with the work in each.

A tick is a step's share of the wall clock: from the end of the step before, or from the first arrival after an idle
spell, to its own end. Ticks never overlap, although steps do under async scheduling. A position is a tick's index
plus the fraction of it that has passed.
"""

from bisect import bisect_right
from functools import cached_property

import numpy as np

from laggard.diagnosis.arrays import Array, Curve, floats
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.ranks import Ranks
from laggard.diagnosis.model.runs import Runs
from laggard.records.engines import FRONT_END, rank_of
from laggard.records.latency import handed_over_ns
from laggard.records.rows import Request, Step


class Timeline:
    def __init__(self, evidence: Evidence, steps: list[Step]) -> None:
        self.evidence, self.steps, self.scheduler = evidence, steps, steps[0].scheduler
        self.runs = Runs(steps, evidence)
        self.start = evidence.times(step.start_ns for step in steps)
        self.end = np.maximum.accumulate(evidence.times(step.end_ns for step in steps))
        self.begin, self.woke = self._beginnings()
        self.duration = self.end - self.begin
        self.size = self.runs.total(np.ones(self.runs.count))
        self.running, self.waiting, self.kv_usage = (
            floats(getattr(step, name) for step in steps) for name in ("running", "waiting", "kv_usage")
        )
        if (unsaid := np.isnan(self.waiting)).any():
            self.waiting = np.where(unsaid, self._waiting_by_marks(), self.waiting)
        self._ends: list[float] = self.end.tolist()
        self._begins: list[float] = self.begin.tolist()

    def _beginnings(self) -> tuple[Array, Array]:
        before = np.concatenate([[-np.inf], self.end[:-1]])
        handed = [(t, each) for each in self.evidence.requests if (t := handed_over_ns(each)) and self.knows(each)]
        handed.sort(key=lambda pair: pair[0])
        arrivals = np.append(self.evidence.times(t for t, _ in handed), np.inf)
        served = self.evidence.times(each.last_token_ns or each.end_ns for _, each in handed)
        # The last moment at which anyone who had arrived by the end of the step before was still being served.
        arrived = np.searchsorted(arrivals, before, side="right")
        busy_until = np.concatenate([[-np.inf], np.maximum.accumulate(served)])[arrived]
        busy = (busy_until > before) | self.runs.continues
        numbers = np.array([step.step for step in self.steps])
        follows = np.diff(numbers, prepend=numbers[0]) == 1
        begin = np.where(busy, before, np.minimum(arrivals[arrived], self.start))
        # Lost steps filled the time before this one; before the first step there may have been some too.
        begin = np.where(follows | (numbers <= 1), begin, self.start)
        return np.clip(begin, before, self.end), ~busy

    def _waiting_by_marks(self) -> Array:
        """For an engine that does not say how many wait."""
        own = [each for each in self.evidence.requests if each.first_scheduled_ns and self.knows(each)]
        came = self.evidence.times(each.queued_ns or handed_over_ns(each) or each.start_ns for each in own)
        let_in = self.evidence.times(each.first_scheduled_ns for each in own)
        counts = [np.searchsorted(np.sort(times), self.start, side="right") for times in (came, let_in)]
        return np.asarray(np.maximum(counts[0] - counts[1], 0))

    def knows(self, request: Request) -> bool:
        return request.sequences[0] in self.runs.by_sequence

    def position(self, t: float) -> float:
        tick = bisect_right(self._ends, t)
        if tick == len(self._ends) or t <= self._begins[tick]:
            return float(tick)
        return tick + (t - self._begins[tick]) / (self._ends[tick] - self._begins[tick])

    def within(self, curve: Curve) -> Array:
        """How much of it fell in each tick."""
        return np.asarray(curve.between(self.begin, self.end))

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks(self.evidence, self.steps)

    def depends_on(self, process: str) -> bool:
        """Whether a stop of that process can hold up these steps."""
        rank = rank_of(process)
        return process != FRONT_END and (rank is None or not self.ranks.numbers or rank in self.ranks.numbers)
