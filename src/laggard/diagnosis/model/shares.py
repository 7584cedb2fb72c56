"""Shares a delay among the requests that were in the engine during it."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from enum import Enum, auto
from functools import reduce
from operator import add

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.model.cost import StepCosts
from laggard.diagnosis.model.runs import Runs
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.groups import grouped
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit

MAX_CULPRITS = 3
TOGETHER_STEPS = 5  # Requests of one tenant that arrive within this many steps of each other came together.


class BlameBy(Enum):
    """What a request's share of the blame follows."""

    PREFILL = auto()  # The time that its prefill took.
    DECODE = auto()  # What it added to each step.
    ENGINE_TIME = auto()  # Both, and its slot.
    CACHE = auto()  # The tokens that it held in the KV cache.
    OPTIONS = auto()  # What its options added to each step.


class _Holders:
    """The runs that one kind of blame can fall on. In each tick a run weighs (constant + slope * tick) * pace."""

    def __init__(self, runs: Runs, rates: Array, paced: Array) -> None:
        chosen = np.flatnonzero(rates.any(axis=0))
        first, stop = runs.first[chosen], runs.stop[chosen]
        self._first: list[int] = first.tolist()
        self._over_by: list[int] = np.maximum.accumulate(stop).tolist()
        # Rows of their own, since NumPy takes longer to broadcast than to work through a batch.
        self._terms = [(rate[chosen], sums[first], sums[stop]) for rate, sums in zip(rates, paced, strict=True)]
        # Numbered as they first appear, so that those of one stretch of time have numbers close together.
        numbers: dict[int, int] = {}
        self.owner = np.array([numbers.setdefault(each, len(numbers)) for each in runs.owner[chosen].tolist()], int)
        self.lowest_from: list[int] = np.minimum.accumulate(self.owner[::-1])[::-1].tolist()
        self.requests = [runs.owners[each] for each in numbers]

    def between(self, start: float, end: float) -> slice:
        return slice(bisect_right(self._over_by, start), bisect_left(self._first, end))

    def weights(self, near: slice, start: tuple[float, float], end: tuple[float, float]) -> Array:
        """Between two points of the running sums of pace, and of pace * tick."""
        terms = []
        for (rate, since, until), low, high in zip(self._terms, start, end, strict=True):
            amounts = np.minimum(until[near], high)
            amounts -= np.maximum(since[near], low)
            np.maximum(amounts, 0.0, out=amounts)
            amounts *= rate[near]
            terms.append(amounts)
        weights: Array = terms[0] + terms[1]
        return weights


class WorkShares:
    def __init__(self, timeline: Timeline, cost: StepCosts, pace: Array, options: Mapping[BlameBy, Array]) -> None:
        """`options` has what each run's options add to a tick, by the kind of blame that they get."""
        runs, pace = timeline.runs, pace * timeline.exposed
        ticks = np.arange(pace.size)
        paced = np.array([np.concatenate([[0], np.cumsum(each)]) for each in (pace, pace * ticks)])
        # Plain lists, which are quicker to index one value at a time.
        self._by_tick: list[list[float]] = np.column_stack([*paced, [*pace, 0]]).tolist()
        self._constant: list[float] = cost.constant.tolist()
        self._slope: list[float] = cost.slope.tolist()
        reads, with_work = runs.prefill > 0, timeline.size > 0
        self.step_ns = float(np.median(cost.expected[with_work])) if with_work.any() else 0.0
        slot_ns = float(np.median(cost.base[with_work] / timeline.size[with_work])) if with_work.any() else 0.0
        # An engine copes with its usual arrivals. Of two that hold a slot as long, the one from a burst made the queue.
        burst = _arrived_together(runs.owners, TOGETHER_STEPS * self.step_ns)[runs.owner]
        # Likewise the cache: it is kept full by those who stay, not by one that holds as much and passes through.
        stay = np.bincount(runs.owner, runs.stop - runs.first)[runs.owner]
        none = np.zeros(runs.count)
        added = sum(options.values(), none)
        rates = {
            BlameBy.PREFILL: (cost.constant * reads, cost.slope * reads),
            BlameBy.DECODE: (
                (cost.constant * ~reads + options.get(BlameBy.DECODE, 0)) * burst,
                cost.slope * ~reads * burst,
            ),
            BlameBy.ENGINE_TIME: ((cost.constant + added + slot_ns) * burst, cost.slope * burst),
            BlameBy.OPTIONS: (options.get(BlameBy.OPTIONS, none), none),
            BlameBy.CACHE: ((runs.context_0 + runs.growth) * stay, runs.growth * stay),
        }
        self._holders = {by: _Holders(runs, np.array(rate), paced) for by, rate in rates.items()}

    def cost_of(self, run: int, start: float, end: float) -> float:
        """What one run's work took between two positions."""
        (first, first_by_tick), (last, last_by_tick) = self._paced_at(start), self._paced_at(end)
        return self._constant[run] * (last - first) + self._slope[run] * (last_by_tick - first_by_tick)

    def ticks_between(self, start: float, end: float) -> float:
        """One that was quicker than expected counts for less."""
        return self._paced_at(end)[0] - self._paced_at(start)[0]

    def _paced_at(self, position: float) -> tuple[float, float]:
        tick = int(position)
        paced, by_tick, pace = self._by_tick[tick]
        return paced + (position - tick) * pace, by_tick + (position - tick) * pace * tick

    def blame(
        self, by: BlameBy, stretches: list[tuple[float, float]], ns: float, spared: Request | None
    ) -> list[Culprit]:
        """The largest shares of `ns`, among those in the engine between these pairs of positions."""
        holders = self._holders[by]
        near = holders.between(stretches[0][0], stretches[-1][1])
        if near.start >= near.stop:
            return []
        weights = reduce(add, [holders.weights(near, self._paced_at(a), self._paced_at(b)) for a, b in stretches])
        lowest = holders.lowest_from[near.start]
        shares = np.bincount(holders.owner[near] - lowest, weights)
        total, largest = float(np.add.reduce(shares)), []
        # A few passes for the largest are quicker than a partition, which many equal shares slow down.
        for _ in range(min(MAX_CULPRITS + 1, shares.size)):
            index = int(shares.argmax())
            share, owner, shares[index] = shares.item(index), holders.requests[lowest + index], -np.inf
            largest.append((share, owner))
            total -= share if owner is spared else 0
        named = [(share, owner) for share, owner in largest if owner is not spared and share > 1e-6 * total > 0]
        return [request_culprit(owner, ns * share / total) for share, owner in named[:MAX_CULPRITS]]


def request_culprit(request: Request, ns: float) -> Culprit:
    ms = round(ns / 1e6, 3)
    return {"request": request.id, "tenant": request.tenant or None, "prompt_tokens": request.prompt_tokens, "ms": ms}


def _arrived_together(requests: list[Request], within_ns: float) -> Array:
    """For each request, how many of its tenant's arrived near it, itself included."""
    counts = np.ones(len(requests))
    for indexes in grouped(range(len(requests)), lambda index: requests[index].tenant).values():
        starts = np.array([requests[index].start_ns for index in indexes])
        ordered = np.sort(starts)
        reach = int(within_ns)
        counts[indexes] = np.searchsorted(ordered, starts + reach, "right") - np.searchsorted(ordered, starts - reach)
    return counts
