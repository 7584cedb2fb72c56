"""Who did what work in which steps. A run is one sequence repeating the same work from a join to its next change."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, begins_anew, places_in
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.options import Option, asked_by
from laggard.records.rows import Request, Step


class Run(NamedTuple):
    place: int  # In the arrays of `Runs`.
    first: int
    stop: int
    decode: int


class Runs:
    """Each array has a value for each run, in time order.

    It applies the rules of `records.batches.expand` to whole columns, which needs no object for each step.
    """

    def __init__(self, steps: Columns[Step], evidence: Evidence) -> None:
        self._ticks, self._evidence, ticks = len(steps), evidence, np.arange(len(steps))
        numbers, full = steps.ints("step"), steps.ints("full") > 0
        self.follows = np.diff(numbers, prepend=numbers[:1]) == 1  # For each tick: no step was lost before it.
        # For each tick. False where a lost step hides the members.
        self.known = _latest(full, ticks) >= _latest(~self.follows, ticks)
        joined_at = steps.row_of_items("join_ids")
        shown = self.known[joined_at]
        self._names, self.first = steps.items("join_ids").take(shown), joined_at[shown]
        self.count = self.first.size
        # Tokens in each tick, and the context at its first.
        self.prefill, self.decode, context = (
            np.maximum(steps.items(name).ints(None)[shown], 0)
            for name in ("join_prefill", "join_decode", "join_context")
        )
        self._keys, self.sequence = np.unique(self._names.keys(None), return_inverse=True)
        # The runs of one sequence after another, and where each sequence's begin.
        self.in_turn = np.argsort(self.sequence * self.count + np.arange(self.count))
        self.turn_of = np.append(np.flatnonzero(begins_anew(self.sequence[self.in_turn])), self.count)
        self.next = np.full(self.count, -1)  # Its sequence's next run.
        self.next[self.in_turn[:-1]] = self.in_turn[1:]
        self.next[self.in_turn[self.turn_of[1:] - 1]] = -1
        self.stop = self._stops(steps, full | ~self.follows)  # The tick after its last.
        self.preempted: dict[str, list[int]] = defaultdict(list)  # The ticks that evicted each sequence.
        for name, tick in zip(steps.items("preempted"), steps.row_of_items("preempted").tolist(), strict=True):
            self.preempted[name].append(tick)
        self.preempted = dict(self.preempted)

        self.tokens = (self.prefill + self.decode).astype(float)  # In each tick, with its drafts.
        # A run's context at tick i is context_0 + growth * i. Drafts that were rejected add nothing to it.
        drafted, accepted = steps.floats("drafted"), steps.floats("accepted")
        kept = np.fmin(1, np.divide(accepted, drafted, np.ones(ticks.size), where=drafted > 0))
        rejected = np.append(0, np.cumsum(1 - kept))
        lost = (rejected[self.stop] - rejected[self.first]) / np.maximum(self.stop - self.first, 1)
        self.growth = self.tokens - np.maximum(self.decode - 1, 0) * lost
        self.context_0 = context - self.growth * self.first
        self.size = self.total(np.ones(self.count))  # For each tick.
        self.continues = self.size > np.bincount(self.first, minlength=self._ticks)
        self.owners, self.owner = self._owners(steps)

    def _stops(self, steps: Columns[Step], all_leave: Array) -> Array:
        """A run stops where its sequence leaves or is listed again, or at a full step or a lost one."""
        anew = np.minimum.accumulate(np.where(all_leave, np.arange(self._ticks), self._ticks)[::-1])[::-1]
        stop = np.append(anew[1:], self._ticks)[self.first]
        stop = np.where(self.next >= 0, np.minimum(stop, self.first[self.next]), stop)
        width, leavers = self._ticks + 1, self.sequence_of(steps.items("leaves").keys(None))
        left_at = steps.row_of_items("leaves")
        last_begun = np.searchsorted((self.sequence * width + self.first)[self.in_turn], leavers * width + left_at) - 1
        left_at, leavers, run = (each[last_begun >= 0] for each in (left_at, leavers, last_begun))
        is_its_own = self.sequence[run := self.in_turn[run]] == leavers
        np.minimum.at(stop, run[is_its_own], left_at[is_its_own])
        return np.asarray(stop)

    def _owners(self, steps: Columns[Step]) -> tuple[Columns[Request], Array]:
        """The requests, and each run's place among them. A sequence whose row has not arrived gets a placeholder."""
        requests = self._evidence.requests
        sequences, users = self.sequence_of(requests.items("sequences").keys(None)), requests.row_of_items("sequences")
        sequences, users = sequences[sequences >= 0], users[sequences >= 0]
        user = np.full(self._keys.size, -1)
        np.maximum.at(user, sequences, users)
        firsts = np.sort(self.in_turn[self.turn_of[:-1]][user < 0])
        user[self.sequence[firsts]] = len(requests) + np.arange(firsts.size)
        since_ns = steps.ints("start_ns")[self.first[firsts]].tolist()
        unseen = [Request(name, t, t, "running") for name, t in zip(self._names.take(firsts), since_ns, strict=True)]
        owner = user[self.sequence]
        for sequence in np.flatnonzero(np.bincount(sequences) > 1).tolist():
            # The id was used again: take its last user to have begun.
            runs, candidates = self._of_sequence(sequence), users[sequences == sequence]
            begun = np.searchsorted(requests.ints("start_ns")[candidates], steps.ints("end_ns")[self.first[runs]])
            owner[runs] = candidates[begun - 1]
        return Columns.joined(requests, Columns.of(unseen)), owner

    def sequence_of(self, keys: Array) -> Array:
        """The index of each sequence, given the hashes of their names. One without a run gets -1."""
        return places_in(self._keys, keys)

    def has(self, name: str) -> bool:
        return hash(name) in self._sequences

    def of(self, name: str) -> list[Run]:
        if not self.has(name):
            return []
        own = self._of_sequence(self._sequences[hash(name)])
        return list(map(Run, *(each.tolist() for each in (own, self.first[own], self.stop[own], self.decode[own]))))

    def _of_sequence(self, sequence: int) -> Array:
        return self.in_turn[self.turn_of[sequence] : self.turn_of[sequence + 1]]

    @cached_property
    def _sequences(self) -> dict[int, int]:
        return dict(zip(self._keys.tolist(), range(self._keys.size), strict=True))

    @cached_property
    def asked(self) -> Array:
        """For each run and `Option`, how much it needs in each tick."""
        if not (asks := self.owners.counts(_asked_either_way) > 0).any():
            return np.zeros((self.count, len(Option)))
        by_owner = np.zeros((len(self.owners), 2, len(Option)))
        by_owner[asks] = self.owners.items(_asked_either_way).floats(None).reshape(-1, 2, len(Option))
        asked: Array = by_owner[self.owner, np.sign(self.prefill)]
        asked[:, Option.PROMPT_LOGPROBS] *= self.prefill
        return asked

    def total(self, constant: Array, slope: Array | None = None) -> Array:
        """For each tick i, the sum of constant + slope * i over the runs in it."""

        def summed(values: Array) -> Array:
            size = self._ticks + 1
            return np.cumsum(np.bincount(self.first, values, size) - np.bincount(self.stop, values, size))[:-1]

        total = summed(constant)
        if slope is not None and slope.any():
            total = total + summed(slope) * np.arange(self._ticks)
        return np.asarray(np.maximum(total, 0), dtype=float)


def _latest(marked: Array, ticks: Array) -> Array:
    return np.asarray(np.maximum.accumulate(np.where(marked, ticks, -1)))


def _asked_either_way(request: Request) -> list[int]:
    """What its options need in a decode, and then for one prompt token. Empty if it has no options."""
    return [*asked_by(request, 0), *asked_by(request, 1)] if request.sampling or request.adapter else []
