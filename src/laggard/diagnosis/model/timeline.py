"""One scheduler's steps laid end to end, with the work in each.

A tick is a step's share of the wall clock: from the end of the step before, or from the first arrival after an idle
spell, to its own end. Ticks never overlap, although steps do under async scheduling. In a pipeline a step's work
begins during earlier ticks, so its own tick shows only a part of its cost. A position is a tick's index plus the
fraction of it that has passed.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from laggard.diagnosis.arrays import Array, Curve
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence, first_sequence
from laggard.diagnosis.model.pipeline import inputs_from, passages
from laggard.diagnosis.model.ranks import LEFT_TO_THE_GPU, Ranks
from laggard.diagnosis.model.runs import Runs
from laggard.records.engines import FRONT_END, SCHEDULER, rank_of
from laggard.records.latency import handed_over_ns
from laggard.records.rows import Request, Step

MAX_STAGES = 64


class Timeline:
    def __init__(self, evidence: Evidence, steps: Sequence[Step]) -> None:
        self.evidence, self.steps = evidence, (steps := Columns.of(steps))
        self.scheduler: str = steps.objects("scheduler")[0]
        self.numbers = steps.ints("step")
        self.runs = Runs(steps, evidence)
        self.start, self.size = evidence.times_of(steps, "start_ns"), self.runs.size
        self.stages = min(evidence.settings.number("stages") or 1, MAX_STAGES)
        self._empty = self.runs.known & (self.size == 0)
        # When the scheduler took in each step's tokens. Its tick may end earlier.
        self.delivered = np.maximum.accumulate(evidence.times_of(steps, "end_ns"))
        self.end = self._endings()
        self.begin, self.woke = self._beginnings()
        self.duration = self.end - self.begin
        # When each step's work began, and the share of that work's time which its own tick has.
        self._entered, self.exposed = self._passages()
        self.running = np.fmax(steps.floats("running"), self.size)
        self.waiting, self.kv_usage = steps.floats("waiting"), steps.floats("kv_usage")
        if (unsaid := np.isnan(self.waiting)).any():
            self.waiting = np.where(unsaid, self._waiting_by_marks(), self.waiting)
        self.deferred = np.fmax(steps.floats("deferred"), 0)

    def _endings(self) -> Array:
        """An empty step has no part in the time for which a later one was under way, or was due as a decode's turn."""
        end, due = self._without_later_launches(), self.start
        if self.stages > 1:
            in_turn = np.arange(end.size) - self.inputs_from <= self.stages
            due = np.where(in_turn, np.minimum(due, np.append(end, np.inf)[self.inputs_from]), due)
        next_due = np.minimum.accumulate(np.where(self._empty, np.inf, due)[::-1])[::-1]
        return np.maximum.accumulate(np.where(self._empty, np.minimum(end, next_due), end))

    def _without_later_launches(self) -> Array:
        """A scheduler that launches steps itself takes in a result only once it has launched those that follow."""
        end, ranks = self.delivered.copy(), self.ranks
        if (len(ranks.numbers) != 1 and self._own_rank is None) or self.stages > 1:
            return end
        own = 0 if self._own_rank is None else ranks.numbers.index(self._own_rank)
        launched = np.fmax.accumulate(np.nan_to_num(ranks.end[:, own], nan=-np.inf))
        latest = np.searchsorted(launched, end, side="right") - 1
        start, step = np.fmax(ranks.start[:, own], self.start), np.where(self._empty, 0, ranks.step[:, own])
        for tick in np.flatnonzero((latest > np.arange(end.size)) & (step >= 0)).tolist():
            done = max(start[tick], end[tick - 1] if tick else -np.inf) + step[tick]
            end[tick] -= max(0, launched[latest[tick]] - done)
        return end

    def _passages(self) -> tuple[Array, Array]:
        entered, taken, works = self.begin.copy(), self.duration.copy(), ~self._empty & (self.duration > 0)
        if self.stages > 1:
            ready = np.minimum(np.maximum(self.start, np.append(self.end, -np.inf)[self.inputs_from]), self.begin)
            entered[works], taken[works] = passages(ready[works], self.end[works], self.stages)
        elif len(self.ranks.numbers) == 1:
            # A step that ends with its launch takes as long as that, however much of it the steps before have hidden.
            start, launched = np.maximum(self.ranks.start[:, 0], self.start), self.ranks.end[:, 0]
            ends_so = np.abs(self.end - launched) < LEFT_TO_THE_GPU * self.duration
            taken = np.where(ends_so, launched - start, taken)
        return entered, np.divide(self.duration, np.maximum(taken, self.duration), np.ones(taken.size), where=works)

    def _beginnings(self) -> tuple[Array, Array]:
        before = np.concatenate([[-np.inf], self.end[:-1]])
        evidence, requests = self.evidence, self.evidence.requests
        own = np.flatnonzero(self.served & (requests.ints(handed_over_ns) > 0))
        came = evidence.times_of(requests, handed_over_ns)[own]
        if evidence.waits and not self._empty.any():  # No empty steps fill the time in which all had to wait.
            came = np.maximum(came, evidence.times(map(self._ready_ns, requests.take(own))))
        order = np.argsort(came)
        arrivals, served = (
            np.append(came[order], np.inf),
            evidence.times_of(requests, "last_token_ns", "end_ns")[own[order]],
        )
        # The last moment at which anyone who had arrived by the end of the step before was still being served.
        arrived = np.searchsorted(arrivals, before, side="right")
        busy_until = np.concatenate([[-np.inf], np.maximum.accumulate(served)])[arrived]
        busy = (busy_until > before) | self.runs.continues
        begin = np.where(busy, before, np.minimum(arrivals[arrived], self.start))
        # Lost steps filled the time before this one; before the first step there may have been some too.
        begin = np.where(self.runs.follows | (self.numbers <= 1), begin, self.start)
        return np.clip(begin, before, self.end), ~busy

    def _ready_ns(self, request: Request) -> int:
        """When the waits of its own before its first step ended, or 0."""
        waits, first_ns = self.evidence.waits.get(request.sequences[0], ()), request.first_scheduled_ns or 0
        return max((wait.end_ns for wait in waits if wait.end_ns <= first_ns), default=0)

    def _waiting_by_marks(self) -> Array:
        """Counts the waiting requests by their timestamps, for an engine that does not say how many wait."""
        own = self.evidence.requests.take(self.served & (self.evidence.requests.ints("first_scheduled_ns") > 0))
        came = self.evidence.times_of(own, "queued_ns", handed_over_ns, "start_ns")
        let_in = self.evidence.times_of(own, "first_scheduled_ns")
        counts = [np.searchsorted(np.sort(times), self.start, side="right") for times in (came, let_in)]
        return np.asarray(np.maximum(counts[0] - counts[1], 0))

    @cached_property
    def reads_prompts(self) -> Array:
        """Whether each tick has a prefill."""
        return np.asarray(self.runs.total((self.runs.prefill > 0).astype(float)) > 0)

    @cached_property
    def served(self) -> Array:
        """For each of the evidence's requests, whether it was in these steps."""
        return self.knows_each(self.evidence.requests)

    def knows_each(self, requests: Columns[Request]) -> Array:
        return np.asarray(self.runs.sequence_of(requests.keys(first_sequence)) >= 0)

    def knows(self, request: Request) -> bool:
        return self.runs.has(first_sequence(request))

    def position(self, times: Array | float) -> Array:
        tick = np.searchsorted(self.end, times, "right")
        last = np.minimum(tick, self.end.size - 1)
        passed = np.where(tick == last, np.maximum(times - self.begin[last], 0), 0)
        return np.asarray(tick + passed / np.where(passed > 0, self.duration[last], 1))

    def under_way_from(self, runs: Array) -> Array:
        """The position at which each one's work began. The steps ahead of it in the pipeline end after that."""
        first = self.runs.first[runs]
        earliest = np.maximum(0, first - self.stages + 1).astype(float)
        if self.stages == 1:
            return np.asarray(earliest)
        # A decode's turn comes once in as many steps as there are stages.
        entered = np.clip(self.position(self._entered[first]), earliest, first)
        return np.asarray(np.where(self.runs.decode[runs] > 0, earliest, entered))

    def too_late_from(self, ticks: Array) -> Array:
        """The position from which an arrival may be in no step before that one, since those were planned already.

        It can just miss the step before, as it is still on its way to the scheduler.
        """
        planned = np.maximum(0, np.minimum(ticks, self.end.size) - 2)
        return np.asarray(np.minimum(planned, np.searchsorted(self.end, self.start[planned], "right")))

    def within(self, curve: Curve) -> Array:
        """How much of the curve's time fell in each tick."""
        return np.asarray(curve.between(self.begin, self.end))

    @cached_property
    def sent_from(self) -> Array:
        """The earliest that each step's tokens can have left. SGLang sends them before it is done with the step."""
        executed = self.evidence.times_of(self.steps, "executed_ns")
        return np.asarray(np.maximum.accumulate(np.fmin(executed, self.delivered)))

    @cached_property
    def inputs_from(self) -> Array:
        return inputs_from(self.runs)

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks(self.evidence, self.steps)

    @cached_property
    def _own_rank(self) -> int | None:
        """Of several ranks, the one that runs in the scheduler's process, as SGLang's first does."""
        numbers, processes = self.ranks.numbers, self.evidence.records.processes
        own = (each.rank for each in processes if each.process == SCHEDULER and each.rank in numbers)
        return next(own, None) if len(numbers) > 1 else None

    def rank_in(self, process: str) -> int | None:
        """None for a scheduler that runs no rank, or the only one."""
        return self._own_rank if process == SCHEDULER else rank_of(process)

    def own_pauses(self, process: str, pauses: Curve) -> Curve:
        """Data-parallel schedulers share one name. A pause during which this one began a step was another's."""
        if process != SCHEDULER or len(self.steps) == len(self.evidence.records.steps):
            return pauses
        starts, ends, began = pauses.times[::2], pauses.times[1::2], np.sort(self.start)
        stood_still = np.searchsorted(began, ends) <= np.searchsorted(began, starts, "right")
        return Curve.of_intervals(starts[stood_still], ends[stood_still])

    def depends_on(self, process: str) -> bool:
        """Whether a stop of that process can hold up these steps."""
        rank = rank_of(process)
        return process != FRONT_END and (rank is None or not self.ranks.numbers or rank in self.ranks.numbers)
