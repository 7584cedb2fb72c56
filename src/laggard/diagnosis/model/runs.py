"""Who did what work in which steps. A run is one sequence repeating the same work from a join to its next change."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.options import Option, asked_by
from laggard.records.batches import Members, accepted_share, joins_of
from laggard.records.rows import Request, Step


@dataclass(slots=True)
class Run:
    index: int  # Its place in the arrays of `Runs`.
    sequence: str
    first: int  # Its first tick.
    stop: int  # The tick after its last.
    prefill: int  # Tokens in each tick.
    decode: int
    context: int  # At its first tick.


class Runs:
    def __init__(self, steps: list[Step], evidence: Evidence) -> None:
        self._ticks = len(steps)
        self.known = np.zeros(len(steps), dtype=bool)  # False where a lost step hides the members.
        self.by_sequence: dict[str, list[Run]] = defaultdict(list)
        self.preempted: dict[str, list[int]] = defaultdict(list)  # The ticks that evicted each sequence.
        self.rows: list[Run] = []
        self._follow(steps)
        self.by_sequence, self.preempted = dict(self.by_sequence), dict(self.preempted)
        self.count = len(self.rows)
        table = np.array([(run.first, run.stop, run.prefill, run.decode, run.context) for run in self.rows], np.int64)
        self.first, self.stop, self.prefill, self.decode, context = table.reshape(-1, 5).T
        self.tokens = (self.prefill + self.decode).astype(float)  # In each tick, with its drafts.
        # A run's context at tick i is context_0 + growth * i. Drafts that were rejected add nothing to it.
        rejected = np.cumsum([0, *(1 - accepted_share(step) for step in steps)])
        lost = (rejected[self.stop] - rejected[self.first]) / np.maximum(self.stop - self.first, 1)
        self.growth = self.tokens - np.maximum(self.decode - 1, 0) * lost
        self.context_0 = context - self.growth * self.first
        self.continues = self.total(np.ones(self.count)) > np.bincount(self.first, minlength=self._ticks)
        self.owners, self.owner = self._owners(evidence, steps)

    def _follow(self, steps: list[Step]) -> None:
        members = Members[Run]()
        for tick, step in enumerate(steps):
            for run in members.advance(step.step, step.full, step.leaves, step.join_ids):
                run.stop = tick
            for name in step.preempted:
                self.preempted[name].append(tick)
            self.known[tick] = members.known
            if not members.known:
                continue
            for name, (prefill, decode, context) in joins_of(step):
                run = members.by_name[name] = Run(len(self.rows), name, tick, len(steps), prefill, decode, context or 0)
                self.by_sequence[name].append(run)
                self.rows.append(run)

    def _owners(self, evidence: Evidence, steps: list[Step]) -> tuple[list[Request], Array]:
        """The requests, and each run's index among them. A sequence whose row has not arrived stands for itself."""
        owners = list(evidence.requests)
        users = defaultdict(list)
        for index, request in enumerate(owners):
            for name in request.sequences:
                users[name].append(index)
        owner = []
        for run in self.rows:
            name, step = run.sequence, steps[run.first]
            if name not in users:
                users[name].append(len(owners))
                owners.append(Request(name, step.start_ns, step.start_ns, "running"))
            candidates = users[name]
            if len(candidates) > 1:  # The id was used again: take its last user to have begun.
                candidates = [each for each in candidates if owners[each].start_ns < step.end_ns] or candidates
            owner.append(candidates[-1])
        return owners, np.array(owner, dtype=int)

    @cached_property
    def asked(self) -> Array:
        """For each run and `Option`, how much it needs in each tick."""
        asked = np.zeros((self.count, len(Option)))
        asks = np.array([bool(owner.sampling or owner.adapter) for owner in self.owners], dtype=bool)
        for index in np.flatnonzero(asks[self.owner]).tolist():
            asked[index] = asked_by(self.owners[self.owner[index]], self.rows[index].prefill)
        return asked

    def total(self, constant: Array, slope: Array | None = None) -> Array:
        """For each tick i, the sum of constant + slope * i over the runs in it."""

        def summed(values: Array) -> Array:
            size = self._ticks + 1
            return np.cumsum(np.bincount(self.first, values, size) - np.bincount(self.stop, values, size))[:-1]

        total = summed(constant) if slope is None else summed(constant) + summed(slope) * np.arange(self._ticks)
        return np.asarray(np.maximum(total, 0), dtype=float)
