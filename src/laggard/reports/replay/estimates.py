"""From replays to a figure with a range. The replay of the unchanged traffic says how far to trust it."""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.replay.clock import CannotRun, Draw
from laggard.diagnosis.replay.fleet import Change, Fleet, Outcome, replay
from laggard.diagnosis.replay.traffic import Latencies
from laggard.reports.figures import quantiles

MAX_DRAWS, EFFORT_OF_ALL_DRAWS = 7, 100_000
MAX_ERROR = 2  # Times off, either way. Beyond it, nothing is said of that metric.
MAX_REACH = 10  # A step this many times off the size of any recorded one has no trustworthy cost.
MIN_WIDTH = 0.03  # Of a range, each way.
MIN_MS = 1e-3
UNCHECKED_WIDTH = 0.4  # Of a metric that was not measured.
SLOW, FAST = Draw(lean=1), Draw(lean=-1)


class Figure(NamedTuple):
    """One percentile of one metric, over the requests that have a weight."""

    metric: str
    level: float
    weights: Array

    def of(self, latencies: Latencies) -> float | None:
        ms, counts = latencies.values(self.metric, self.weights)
        return max(quantiles(ms, [self.level], counts)[0], MIN_MS) if ms.size else None

    def of_all(self, outcomes: Sequence[Outcome]) -> list[float]:
        return [ms for each in outcomes if (ms := self.of(each.latencies)) is not None]


class Anchor(NamedTuple):
    """A figure as it was measured, and as it is replayed with nothing changed."""

    measured: float | None
    replayed: float

    @property
    def off(self) -> float:
        """As a logarithm."""
        return math.log(self.replayed / self.measured) if self.measured else 0

    @property
    def is_sound(self) -> bool:
        return abs(self.off) <= math.log(MAX_ERROR)

    def corrected(self, ms: float) -> float:
        """Takes the unchanged replay's error out: all of it near that figure, and less the further `ms` is from it."""
        return ms * math.exp(-self.off * math.exp(-abs(math.log(ms / self.replayed))))

    def widened(self, ms: float, way: int) -> float:
        return self.corrected(ms) * math.exp(way * (abs(self.off) + MIN_WIDTH if self.measured else UNCHECKED_WIDTH))


class Replayer:
    """Plays one fleet's traffic, as often as its size allows."""

    def __init__(self, fleet: Fleet, most_draws: int = MAX_DRAWS) -> None:
        self.fleet = fleet
        self._draws = [Draw(seed) for seed in range(int(np.clip(EFFORT_OF_ALL_DRAWS // fleet.effort, 1, most_draws)))]

    def draws(self, change: Change) -> list[Outcome]:
        return self.unchanged if change == Change() else [replay(self.fleet, change, draw) for draw in self._draws]

    def usable_draws(self, change: Change) -> list[Outcome] | None:
        """None if the engine cannot run so, or its steps would be too unlike those that were recorded."""
        try:
            outcomes = self.draws(change)
        except CannotRun:
            return None
        return outcomes if within_reach(outcomes[0]) else None

    @cached_property
    def unchanged(self) -> list[Outcome]:
        return [replay(self.fleet, Change(), draw) for draw in self._draws]

    def anchor(self, figure: Figure, measured: float | None) -> Anchor | None:
        """None if no request has that metric."""
        replayed = figure.of_all(self.unchanged)
        return Anchor(measured, statistics.median(replayed)) if replayed else None


def central(figure: Figure, anchor: Anchor, outcomes: Sequence[Outcome]) -> float:
    return anchor.corrected(statistics.median(figure.of_all(outcomes)))


def within_reach(outcome: Outcome) -> bool:
    return all(times <= MAX_REACH for times, _ in outcome.reach)
