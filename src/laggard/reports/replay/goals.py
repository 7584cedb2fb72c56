"""Objectives as figures that a replay can give, and how far a change is from meeting them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.replay.fleet import Change, Outcome, replay
from laggard.diagnosis.replay.traffic import Kind
from laggard.records.latency import MAIN_LATENCIES
from laggard.records.objectives import Objective
from laggard.records.selection import LABEL_PREFIX, Selection, stored_as
from laggard.reports.objectives.verdict import blamed_metric
from laggard.reports.replay.estimates import SLOW, Anchor, Figure, Replayer, central, within_reach
from laggard.reports.replay.predict import Predictor

MAX_GROUPS = 8  # Of an objective with `by`, the largest.
SEARCHED = 70_000  # If the traffic takes more steps than this to replay, the search replays an excerpt.
EXCERPT_STRETCHES = 10  # Half are the worst, and half stand for the rest.
MIN_STRETCH = 50  # Requests.
LEAD_IN = 0.3  # Of a stretch. The requests before it fill the engine, and do not count.
MISSED = 1.0  # A score from this up says that a goal is missed. Below it, it says how narrowly all are met.


class Goal(NamedTuple):
    objective: Objective
    group: str
    weights: Array


def goals_of(predictor: Predictor, objectives: Sequence[Objective]) -> tuple[list[Goal], list[str]]:
    """With a sentence for each objective that is left out."""
    goals, notes = [], []
    for objective in objectives:
        needs_labels = objective.selection.labels or objective.by.startswith(LABEL_PREFIX)
        if objective.metric not in MAIN_LATENCIES or needs_labels:
            known = ", ".join(MAIN_LATENCIES)
            notes.append(f"`{objective.text}` is left out: a replay has only {known}, and no labels.")
            continue
        own = [
            Goal(objective, group, weights)
            for group in _groups(predictor, objective)
            if (weights := _selected(predictor, objective.selection_of(group) if group else objective.selection)).any()
            and Figure(objective.metric, objective.level, weights).of(predictor.measured) is not None
        ]
        goals += own
        notes += [] if own else [f"`{objective.text}` is left out: no replayed request has a measurement for it."]
    return goals, notes


def _groups(predictor: Predictor, objective: Objective) -> list[str]:
    if not objective.by:
        return [""]
    kinds, sizes = predictor.sample.kinds, Counter[str]()
    counts = np.bincount(predictor.sample.traffic.kind, _selected(predictor, objective.selection), len(kinds))
    for kind, count in zip(kinds, counts.tolist(), strict=True):
        sizes[getattr(kind, objective.by)] += count
    return [name for name, _ in sizes.most_common(MAX_GROUPS) if name] or [""]


def _selected(predictor: Predictor, selection: Selection) -> Array:
    wanted = {name: stored_as(name, value) for name, value in selection.pairs().items() if name in Kind._fields}
    return predictor.counted(lambda kind: all(getattr(kind, name) in values for name, values in wanted.items()))


class Estimator:
    """Estimates one goal's figure from replays. Their traffic may be an excerpt whose requests have weights."""

    def __init__(self, goal: Goal, predictor: Predictor, replayer: Replayer, weights: Array) -> None:
        self.goal, objective = goal, goal.objective
        self._parts: list[tuple[Figure, Anchor]] = []  # The percentile, and for a ratio the median.
        for level in [objective.level, *[0.5] * objective.is_ratio]:
            measured = Figure(objective.metric, level, goal.weights).of(predictor.measured)
            figure = Figure(objective.metric, level, weights)
            if anchor := replayer.anchor(figure, measured):
                self._parts.append((figure, anchor))

    def __bool__(self) -> bool:
        return bool(self._parts)

    @property
    def is_sound(self) -> bool:
        return all(anchor.is_sound for _, anchor in self._parts)

    @property
    def measured(self) -> float:
        return _over(*(anchor.measured or 1 for _, anchor in self._parts))

    def value(self, outcomes: Sequence[Outcome]) -> float:
        return _over(*(central(figure, anchor, outcomes) for figure, anchor in self._parts))

    def at_worst(self, outcomes: Sequence[Outcome]) -> float:
        (figure, anchor), *median = self._parts
        return _over(anchor.widened(max(figure.of_all(outcomes)), 1), *(central(*each, outcomes) for each in median))

    def excess(self, value: float) -> float:
        """As a logarithm. 0 if the objective allows it."""
        objective = self.goal.objective
        if objective.is_within(value):
            return 0
        return max(1e-9, math.log(value / objective.limit))


def _over(value: float, median: float = 1) -> float:
    return value / median


class Scorer:
    """Scores changes by some goals. Lower is better."""

    def __init__(self, predictor: Predictor, goals: Sequence[Goal], excerpt: tuple[Array, Array] | None = None) -> None:
        """An `excerpt` has rows, and how many requests each stands for."""
        rows, weights = excerpt or (np.arange(len(predictor.fleet.traffic)), np.ones(1, int))
        self.replayer = Replayer(predictor.fleet.take(rows), most_draws=1) if excerpt else predictor.whole
        measures = (Estimator(goal, predictor, self.replayer, goal.weights[rows] * weights) for goal in goals)
        self.estimators = list(filter(None, measures))

    def meets(self, outcomes: Sequence[Outcome]) -> bool:
        return within_reach(outcomes[0]) and not any(each.excess(each.value(outcomes)) for each in self.estimators)

    def score(self, change: Change) -> tuple[float, Outcome | None]:
        if not (outcomes := self.replayer.usable_draws(change)):
            return math.inf, None
        if missed := sum(each.excess(each.value(outcomes)) for each in self.estimators):
            return MISSED + missed, outcomes[0]
        with_slow = [*outcomes, replay(self.replayer.fleet, change, SLOW)]
        narrowly = sum(each.excess(each.at_worst(with_slow)) for each in self.estimators)
        return MISSED / 2 * math.tanh(2 * narrowly), outcomes[0]


def excerpt_for(predictor: Predictor, goals: Sequence[Goal], effort: int) -> tuple[Array, Array] | None:
    """The stretches in which most requests were slow, and an even sample of the rest. None if all can be replayed."""
    count, share = len(predictor.fleet.traffic), effort / predictor.fleet.effort
    length = max(MIN_STRETCH, int(count * share / EXCERPT_STRETCHES / (1 + LEAD_IN)))
    if length * (1 + LEAD_IN) * EXCERPT_STRETCHES > 0.7 * count:
        return None
    stretch, slow = np.arange(count) // length, np.zeros(count)
    for objective, _, weights in goals:
        metric = blamed_metric(objective)
        limit = Figure(metric, objective.level, weights).of(predictor.measured) or math.inf
        slow += weights * (predictor.measured.by_request[metric] >= limit)
    worst_first, half = np.argsort(-np.bincount(stretch, slow), kind="stable"), EXCERPT_STRETCHES // 2
    stands_for, rest = np.zeros(worst_first.size, int), worst_first[half:]
    stands_for[worst_first[:half]] = 1
    for alike in np.array_split(rest, half):
        stands_for[alike[alike.size // 2]] = alike.size
    soon = stretch[np.minimum(np.arange(count) + int(LEAD_IN * length), count - 1)]
    rows = np.flatnonzero(stands_for[stretch] + stands_for[soon])
    return rows, stands_for[stretch[rows]]
