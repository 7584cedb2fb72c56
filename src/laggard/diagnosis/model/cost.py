"""What a step should cost, learned from the work in it and robust to the faults among the same steps."""

import numpy as np

from laggard.diagnosis.arrays import Array, non_negative_least_squares, rolling_median, spread
from laggard.diagnosis.model.timeline import Timeline

KEPT_STEPS = 3000  # Of each kind: with a prefill, and without.
MAX_SCHEDULERS = 32
ROUNDS = 20
SPELL_STEPS = 31
LONG_CHUNK = 256  # Tokens. A GPU reads a short prompt almost free, and a long one at a cost for each token.
_SHARED = 2  # The first features belong to the step, and the rest to its members.


class EngineHistory:
    """The latest sound steps of each scheduler, and when each kind of request last had its prompts cached."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, str], Array] = {}
        self.cached: dict[tuple[str, ...], tuple[int, float, float]] = {}  # With the share and the tokens that were.

    def add(self, replica: str, scheduler: str, steps: Array) -> None:
        """Takes over what was learned earlier."""
        self._steps[replica, scheduler] = steps

    def steps(self, replica: str) -> dict[str, Array]:
        """By scheduler, in the form that `with_these` takes."""
        return {scheduler: steps for (name, scheduler), steps in self._steps.items() if name == replica}

    def has(self, timeline: Timeline) -> bool:
        """Whether it holds enough steps from before these."""
        steps = self._steps.get((timeline.evidence.replica, timeline.scheduler))
        return steps is not None and bool(np.sum(steps[:, 0] < timeline.steps[0].step) >= SPELL_STEPS)

    def with_these(self, timeline: Timeline, steps: Array) -> Array:
        """Rows are a step's number, whether it had a prefill, its time and its features."""
        key = timeline.evidence.replica, timeline.scheduler
        if (older := self._steps.pop(key, None)) is not None:
            steps = np.vstack([older[older[:, 0] < timeline.steps[0].step], steps])
        kinds = [steps[steps[:, 1] == kind] for kind in (0, 1)]
        self._steps[key] = np.vstack([kind[-KEPT_STEPS:] for kind in kinds])
        if len(self._steps) > MAX_SCHEDULERS:
            del self._steps[next(iter(self._steps))]
        steps = np.vstack([kind[:: 1 + len(kind) // (2 * KEPT_STEPS)] for kind in kinds])
        return steps[np.argsort(steps[:, 0], kind="stable")]


class StepCosts:
    """A step costs a base, plus something for each member by its tokens and its context. Nothing costs less than 0."""

    def __init__(self, timeline: Timeline, taken: Array, sound: Array, history: EngineHistory) -> None:
        """`taken` is each tick's time less the faults that were measured in it; `sound` marks ticks to learn from."""
        runs = timeline.runs
        constants, slopes = _member_features(timeline)
        members = [runs.total(constant, slope) for constant, slope in zip(constants, slopes, strict=True)]
        features = np.column_stack([np.ones(taken.size), timeline.woke, *members])
        prefills = runs.prefill > 0
        numbers = [step.step for step in timeline.steps]
        had_prefill, had_decode = (runs.total(kind.astype(float)) > 0 for kind in (prefills, ~prefills))
        steps = history.with_these(timeline, np.column_stack([numbers, had_prefill, taken, features])[sound])
        times, learned_from = steps[:, 2], steps[:, 3:]
        prices = _fit(learned_from, times)

        # A run costs constant + slope * tick in each of its ticks.
        self.constant, self.slope = prices[_SHARED:] @ constants, prices[_SHARED:] @ slopes
        self.base = features[:, :_SHARED] @ prices[:_SHARED] * (timeline.size > 0)
        # Running sums leave rounding dust in the ticks that have no such run, where it would pass for work.
        self.prefill = runs.total(self.constant * prefills, self.slope * prefills) * had_prefill
        self.decode = runs.total(self.constant * ~prefills, self.slope * ~prefills) * had_decode
        self.expected = self.base + self.prefill + self.decode
        errors = np.log(times / np.maximum(learned_from @ prices, 1))
        self.noise = spread(errors)  # Of the logarithm.
        self.fastest = float(np.exp(-2 * self.noise))  # No sound step takes much less than this share of its cost.


def _member_features(timeline: Timeline) -> tuple[Array, Array]:
    runs = timeline.runs
    prefill, reads, none = runs.prefill, runs.prefill > 0, np.zeros(runs.count)
    features = [
        (runs.decode, none),
        (runs.context_0 * ~reads, runs.growth * ~reads),  # Attention over the context, for a decode.
        (reads, none),
        (prefill, none),
        (np.maximum(prefill - LONG_CHUNK, 0), none),
        (prefill * (runs.context_0 + prefill / 2), prefill * runs.growth),  # And for each token of a prefill.
    ]
    return np.array([pair[0] for pair in features], dtype=float), np.array([pair[1] for pair in features])


def _fit(features: Array, times: Array) -> Array:
    """Least squares of relative error, reweighted until steps far from the fit no longer pull at it.

    Batches grow while an engine is slow, so a slow spell could pass for the cost of large batches. The later rounds
    therefore take out what neighbouring steps have in common, and learn from how they differ.
    """
    if not times.size:
        return np.zeros(features.shape[1])
    scale, trust, evened = times, np.ones(times.size), times
    for round_ in range(ROUNDS):
        weights = np.sqrt(trust) / scale
        prices = non_negative_least_squares(features * weights[:, None], evened * weights)
        predicted = np.maximum(features @ prices, 1)
        if round_ >= ROUNDS // 4:
            spell = rolling_median(np.log(times / predicted), SPELL_STEPS)
            evened = times / np.exp(spell - np.median(spell))
        errors = np.log(evened / predicted)
        trust = 1 / (1 + (errors / max(2 * spread(errors), 0.02)) ** 2)
        scale = np.sqrt(predicted * evened)
    return prices
