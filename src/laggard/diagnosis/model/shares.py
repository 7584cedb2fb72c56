"""Shares a delay among the requests that were in the engine during it."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, begins_anew, middle, ranges
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.model.cost import StepCosts
from laggard.diagnosis.model.runs import Runs
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit, in_ms

MAX_CULPRITS = 3
TOGETHER_STEPS = 5  # Requests of one tenant that arrive within this many steps of each other came together.
MAX_DELAYS, MAX_CELLS = 48, 200_000  # Of one table of delays by holders, so that it stays in the CPU's cache.


class BlameBy(Enum):
    """What a request's share of the blame follows."""

    PREFILL = auto()  # The time that its prefill took.
    DECODE = auto()  # What it added to each step.
    ENGINE_TIME = auto()  # Both, and its slot.
    CACHE = auto()  # The tokens that it held in the KV cache.
    OPTIONS = auto()  # What its options added to each step.


class Delay(NamedTuple):
    """Time that others are to blame for, between these pairs of positions, which are in order."""

    ns: float
    stretches: list[tuple[float, float]]
    spared: int = -1  # The place of the request that lost it, among the runs' owners.


class _Holders:
    """The runs that one kind of blame can fall on. In each tick a run weighs (constant + slope * tick) * pace."""

    def __init__(self, runs: Runs, rates: Array, paced: Array) -> None:
        run = runs.in_turn[np.count_nonzero(rates, axis=0)[runs.in_turn] > 0]
        # A full step begins all runs again, most of them as they were.
        anew = begins_anew(runs.owner[run]) | begins_anew(rates[0, run]) | begins_anew(rates[1, run])
        anew[1:] |= runs.first[run[1:]] != runs.stop[run[:-1]]
        stop, run = runs.stop[run[np.roll(anew, -1)]], run[anew]
        # Each owner's lie together, and the owners come as they first appear.
        np.minimum.at(appeared := np.full(len(runs.owners), runs.count), runs.owner[run], run)
        order = np.lexsort((run, appeared[runs.owner[run]]))
        run, self._stop = run[order], stop[order]
        self._first, self._owner = runs.first[run], runs.owner[run]
        self._terms = [
            (rate[run], sums[self._first], sums[self._stop]) for rate, sums in zip(rates, paced, strict=True)
        ]

    def between(self, start: float, end: float) -> Array:
        return np.flatnonzero((self._stop > start) & (self._first < end))

    def weights(self, near: Array, start: Array, end: Array) -> tuple[Array, Array]:
        """The owners, and their weights between each pair of points of the running sums of pace and of pace * tick."""
        weights = np.zeros((start.shape[1], near.size))
        for (rate, since, until), low, high in zip(self._terms, start, end, strict=True):
            if rate[near].any():
                amounts = np.minimum(until[near], high[:, None])
                amounts -= np.maximum(since[near], low[:, None])
                np.maximum(amounts, 0.0, out=amounts)
                amounts *= rate[near]
                weights += amounts
        firsts = np.flatnonzero(begins_anew(self._owner[near]))
        return self._owner[near[firsts]], weights if firsts.size == near.size else np.add.reduceat(weights, firsts, 1)


class WorkShares:
    def __init__(self, timeline: Timeline, cost: StepCosts, pace: Array, options: Mapping[BlameBy, Array]) -> None:
        """`options` has what each run's options add to a tick, by the kind of blame that they get."""
        self._timeline, self._cost, self._options = timeline, cost, options
        pace = np.append(pace * timeline.exposed, 0)
        self._paces = np.array([pace, pace * np.arange(pace.size)])
        self._paced = np.cumsum(np.roll(self._paces, 1, axis=1), axis=1)
        with_work = timeline.size > 0
        self.step_ns = float(middle(cost.expected[with_work])) if with_work.any() else 0.0
        self._slot_ns = float(middle(cost.base[with_work] / timeline.size[with_work])) if with_work.any() else 0.0
        self._holders: dict[BlameBy, _Holders] = {}
        self._largest_prefills: dict[tuple[float, float, float], list[Culprit]] = {}

    def cost_of(self, runs: Array, start: Array, end: Array) -> Array:
        """What each run's work took between two positions."""
        ticks, by_tick = self._paced_at(end) - self._paced_at(start)
        return np.asarray(self._cost.constant[runs] * ticks + self._cost.slope[runs] * by_tick)

    def ticks_between(self, start: Array, end: Array) -> Array:
        """A tick that was quicker than expected counts for less than one."""
        return np.asarray((self._paced_at(end) - self._paced_at(start))[0])

    def _paced_at(self, position: Array) -> Array:
        tick = position.astype(int)
        return np.asarray(self._paced.take(tick, 1) + (position - tick) * self._paces.take(tick, 1))

    def blame(self, by: BlameBy, delays: Sequence[Delay]) -> list[list[Culprit]]:
        """The largest shares of each, among those who were in the engine meanwhile."""
        if by not in self._holders:
            self._holders[by] = _Holders(self._timeline.runs, np.array(self._rates(by)), self._paced)
        counts = np.array([len(delay.stretches) for delay in delays])
        start, end = np.array(list(chain.from_iterable(delay.stretches for delay in delays))).T
        firsts, spared = np.cumsum(counts) - counts, np.array([delay.spared for delay in delays])
        named, shares = np.zeros((len(delays), MAX_CULPRITS), dtype=int), np.zeros((len(delays), MAX_CULPRITS))
        # Delays of about one length and time have much the same holders.
        lengths = np.ceil(np.log2(end[firsts + counts - 1] - start[firsts] + 1))
        holders, order = self._holders[by], np.lexsort((start[firsts], lengths))
        pending = [order[first : first + MAX_DELAYS] for first in range(0, order.size, MAX_DELAYS)]
        while pending:
            some = pending.pop()
            own = ranges(firsts[some], counts[some])
            near = holders.between(start[own].min(), end[own].max())
            if some.size > 1 and own.size * near.size > MAX_CELLS:
                pending += np.array_split(some, 2)
            elif near.size:
                owners, weights = holders.weights(near, self._paced_at(start[own]), self._paced_at(end[own]))
                if own.size > some.size:
                    weights = np.add.reduceat(weights, np.cumsum(counts[some]) - counts[some])
                weights[spared[some, None] == owners] = 0
                rows, total = np.arange(some.size), weights.sum(axis=1)
                for nth in range(MAX_CULPRITS):
                    largest = weights.argmax(axis=1)
                    named[some, nth], shares[some, nth] = owners[largest], weights[rows, largest]
                    weights[rows, largest] = 0
                shares[some] /= np.where(total > 0, total, np.inf)[:, None]
        requests = self._timeline.runs.owners.objects(None)[named].tolist()
        return [
            [request_culprit(each, delay.ns * share) for each, share in zip(*pairs, strict=True) if share > 1e-6]
            for delay, *pairs in zip(delays, requests, shares.tolist(), strict=True)
        ]

    def largest_prefill(self, ns: float, start: float, end: float) -> list[Culprit]:
        """If there was any. All the requests that one step admits ask for the same."""
        if (key := (ns, start, end)) not in self._largest_prefills:
            self._largest_prefills[key] = self.blame(BlameBy.PREFILL, [Delay(ns, [(start, end)])])[0][:1]
        return self._largest_prefills[key]

    def _rates(self, by: BlameBy) -> tuple[Array, Array]:
        runs, constant, slope = self._timeline.runs, self._cost.constant, self._cost.slope
        reads, none = runs.prefill > 0, np.zeros(runs.count)
        if by is BlameBy.PREFILL:
            return constant * reads, slope * reads
        if by is BlameBy.OPTIONS:
            return self._options.get(by, none), none
        if by is BlameBy.CACHE:
            # It is kept full by those who stay, not by one that holds as much and passes through.
            stay = np.bincount(runs.owner, runs.stop - runs.first)[runs.owner]
            return (runs.context_0 + runs.growth) * stay, runs.growth * stay
        if by is BlameBy.DECODE:
            return (constant * ~reads + self._options.get(by, 0)) * self._burst, slope * ~reads * self._burst
        return (constant + sum(self._options.values(), none) + self._slot_ns) * self._burst, slope * self._burst

    @cached_property
    def _burst(self) -> Array:
        """An engine copes with usual arrivals. Of two that hold a slot as long, the one from a burst made the queue."""
        runs = self._timeline.runs
        return np.asarray(_arrived_together(runs.owners, int(TOGETHER_STEPS * self.step_ns))[runs.owner])


def request_culprit(request: Request, ns: float) -> Culprit:
    ms = in_ms(ns)
    return {"request": request.id, "tenant": request.tenant or None, "prompt_tokens": request.prompt_tokens, "ms": ms}


def _arrived_together(requests: Columns[Request], within_ns: int) -> Array:
    """For each request, how many of its tenant's arrived near it, itself included."""
    tenants, start_ns = requests.keys("tenant"), requests.ints("start_ns")
    order = np.lexsort((start_ns, tenants))
    # One line of time for all tenants, on which any longer gap is just out of reach.
    gaps = np.minimum(np.diff(start_ns[order], prepend=0), within_ns + 1)
    times, counts = np.cumsum(np.where(begins_anew(tenants[order]), within_ns + 1, gaps)), np.empty(order.size)
    counts[order] = np.searchsorted(times, times + within_ns, "right") - np.searchsorted(times, times - within_ns)
    return counts
