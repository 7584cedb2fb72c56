"""Shares a delay among the requests that were in the engine during it."""

from collections import defaultdict
from enum import Enum, auto

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cost import Cost
from laggard.diagnosis.timeline import Timeline
from laggard.records.rows import Request
from laggard.records.verdicts import Culprit

MAX_CULPRITS = 3
TOGETHER_STEPS = 5  # Requests of one tenant that arrive within this many steps of each other came together.


class By(Enum):
    """What a request's share of the blame follows."""

    PREFILL = auto()  # The time that its prefill took.
    DECODE = auto()  # What it added to each step.
    ENGINE_TIME = auto()  # Both, and its slot.
    CACHE = auto()  # The tokens that it held in the KV cache.


class Crowd:
    def __init__(self, timeline: Timeline, cost: Cost, pace: Array) -> None:
        self._runs = runs = timeline.runs
        ticks = np.arange(pace.size)
        self._positions = np.arange(pace.size + 1.0)
        self._paced, self._paced_by_tick = (np.concatenate([[0], np.cumsum(each)]) for each in (pace, pace * ticks))
        # Plain lists, which are quicker to index one value at a time.
        self._by_tick: list[list[float]] = np.column_stack([self._paced, self._paced_by_tick, [*pace, 0]]).tolist()
        self._constant: list[float] = cost.constant.tolist()
        self._slope: list[float] = cost.slope.tolist()
        reads, with_work = runs.prefill > 0, timeline.size > 0
        self.step_ns = float(np.median(cost.expected[with_work])) if with_work.any() else 0.0
        slot_ns = float(np.median(cost.base[with_work] / timeline.size[with_work])) if with_work.any() else 0.0
        # An engine copes with its usual arrivals. Of two that hold a slot as long, the one from a burst made the queue.
        burst = _arrived_together(runs.owners, TOGETHER_STEPS * self.step_ns)[runs.owner]
        # Likewise the cache: it is kept full by those who stay, not by one that holds as much and passes through.
        stay = np.bincount(runs.owner, runs.stop - runs.first)[runs.owner]
        self._rates = {
            By.PREFILL: (cost.constant * reads, cost.slope * reads),
            By.DECODE: (cost.constant * ~reads * burst, cost.slope * ~reads * burst),
            By.ENGINE_TIME: ((cost.constant + slot_ns) * burst, cost.slope * burst),
            By.CACHE: ((runs.context_0 + runs.growth) * stay, runs.growth * stay),
        }

    def cost_of(self, run: int, start: float, end: float) -> float:
        """What one run's work took between two positions."""
        (first, first_by_tick), (last, last_by_tick) = self._paced_at(start), self._paced_at(end)
        return self._constant[run] * (last - first) + self._slope[run] * (last_by_tick - first_by_tick)

    def _paced_at(self, position: float) -> tuple[float, float]:
        tick = int(position)
        paced, by_tick, pace = self._by_tick[tick]
        return paced + (position - tick) * pace, by_tick + (position - tick) * pace * tick

    def blame(self, by: By, stretches: list[tuple[float, float]], ns: float, spared: Request | None) -> list[Culprit]:
        """The largest shares of `ns`, among those in the engine between these pairs of positions."""
        runs, (constant, slope) = self._runs, self._rates[by]
        near = runs.overlapping(stretches[0][0], stretches[-1][1])
        weights = np.zeros(near.stop - near.start)
        for start, end in stretches:
            bounds = np.clip((runs.first[near], runs.stop[near]), start, end)
            paced, by_tick = (np.interp(bounds, self._positions, each) for each in (self._paced, self._paced_by_tick))
            weights += constant[near] * (paced[1] - paced[0]) + slope[near] * (by_tick[1] - by_tick[0])
        owners, inverse = np.unique(runs.owner[near], return_inverse=True)
        shares = np.maximum(np.bincount(inverse, weights, owners.size), 0)
        largest = [(shares[n], runs.owners[owners[n]]) for n in np.argsort(-shares, kind="stable")[: MAX_CULPRITS + 1]]
        total = shares.sum() - sum(share for share, owner in largest if owner is spared)
        named = [(share, owner) for share, owner in largest if owner is not spared and share > 1e-6 * total > 0]
        return [request_culprit(owner, float(ns * share / total)) for share, owner in named[:MAX_CULPRITS]]


def request_culprit(request: Request, ns: float) -> Culprit:
    ms = round(ns / 1e6, 3)
    return {"request": request.id, "tenant": request.tenant or None, "prompt_tokens": request.prompt_tokens, "ms": ms}


def _arrived_together(requests: list[Request], within_ns: float) -> Array:
    """For each request, how many of its tenant's arrived near it, itself included."""
    tenants = defaultdict(list)
    for index, request in enumerate(requests):
        tenants[request.tenant].append(index)
    counts = np.ones(len(requests))
    for indexes in tenants.values():
        starts = np.array([requests[index].start_ns for index in indexes])
        ordered = np.sort(starts)
        reach = int(within_ns)
        counts[indexes] = np.searchsorted(ordered, starts + reach, "right") - np.searchsorted(ordered, starts - reach)
    return counts
