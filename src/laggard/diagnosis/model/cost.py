"""What a step should cost, learned from the work in it and robust to the faults among the same steps."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, non_negative_least_squares, rolling_median, spread
from laggard.diagnosis.model.history import FIRST_FEATURE, SPELL_STEPS, TAKEN_NS, EngineHistory
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.batches import Work

ROUNDS = 20
LONG_CHUNK = 256  # Tokens. A GPU reads a short prompt almost free, and a long one at a cost for each token.


class Batches(NamedTuple):
    """The work in some steps, recorded or only planned. Each field has a value for each step."""

    size: Array  # Members.
    woke: Array  # Whether the engine was idle before it.
    # The rest are sums over the members, in the order of `_member_features`.
    decode_tokens: Array
    decode_context: Array  # The tokens that the decodes attend to.
    prefills: Array
    prefill_tokens: Array
    long_chunk_tokens: Array  # Those of a prefill beyond LONG_CHUNK.
    prefill_attention: Array  # Each prefill token, times the tokens that it attends to.

    @classmethod
    def of(cls, batches: Sequence[Collection[Work]], woke: bool = False) -> "Batches":
        members = [(work.prefill, work.decode, work.context or 0) for batch in batches for work in batch]
        amounts, _ = _member_features(*np.array(members, dtype=float).reshape(-1, 3).T)
        size = np.array([len(batch) for batch in batches], dtype=int)
        step = np.repeat(np.arange(size.size), size)
        return cls(size, np.full(size.size, woke), *(np.bincount(step, amount, size.size) for amount in amounts))

    @classmethod
    def recorded(cls, timeline: Timeline) -> "Batches":
        runs = timeline.runs
        constants, slopes = _member_features(runs.prefill, runs.decode, runs.context_0, runs.growth)
        return cls(timeline.size, timeline.woke, *map(runs.total, constants, slopes))


# How much of some further kind of work each step has, as whole numbers. Its price is learned with the others.
CostTerm = Callable[[Batches], Array]

# Where the price of each feature is: the step's own, its members', and those of the further terms.
_OF_STEP, _OF_MEMBERS, _OF_TERMS = slice(2), slice(2, len(Batches._fields)), slice(len(Batches._fields), None)


@dataclass(frozen=True)
class CostModel:
    """A step costs a base, plus something for each member by its tokens and its context. Nothing costs less than 0."""

    prices: Array  # Nanoseconds for each unit of each feature.
    terms: Sequence[CostTerm]
    noise: float  # The spread of the logarithm of a step's time over its predicted time.

    @classmethod
    def fit(cls, features: Array, taken_ns: Array, terms: Sequence[CostTerm]) -> "CostModel":
        prices = _fit(features, taken_ns)
        return cls(prices, terms, spread(np.log(taken_ns / np.maximum(features @ prices, 1))))

    @classmethod
    def of(cls, batches: Batches, taken_ns: Array) -> "CostModel":
        return cls.fit(_features(batches, ()), taken_ns, ())

    def predict(self, batches: Batches) -> Array:
        """Nanoseconds for each step. A kind of work that no step had yet is taken to be free."""
        return np.asarray(_features(batches, self.terms) @ self.prices * (batches.size > 0))


class StepCosts:
    """The model that one timeline teaches, and what it expects of each tick, part by part."""

    def __init__(
        self, timeline: Timeline, taken: Array, sound: Array, history: EngineHistory, terms: Sequence[CostTerm]
    ) -> None:
        """`taken` is each tick's time less the faults that were measured in it; `sound` marks ticks to learn from."""
        runs = timeline.runs
        constants, slopes = _member_features(runs.prefill, runs.decode, runs.context_0, runs.growth)
        features = _features(Batches.recorded(timeline), terms)
        prefills, has_work = runs.prefill > 0, timeline.size > 0
        numbers = [step.step for step in timeline.steps]
        had_prefill, had_decode = (runs.total(kind.astype(float)) > 0 for kind in (prefills, ~prefills))
        steps = history.with_these(timeline, np.column_stack([numbers, had_prefill, taken, features])[sound])
        self.model = CostModel.fit(steps[:, FIRST_FEATURE:], steps[:, TAKEN_NS], terms)
        prices = self.model.prices

        # A run costs constant + slope * tick in each of its ticks.
        self.constant, self.slope = prices[_OF_MEMBERS] @ constants, prices[_OF_MEMBERS] @ slopes
        self.base = features[:, _OF_STEP] @ prices[_OF_STEP] * has_work
        # Running sums leave rounding dust in the ticks that have no such run, where it would pass for work.
        self.prefill = runs.total(self.constant * prefills, self.slope * prefills) * had_prefill
        self.decode = runs.total(self.constant * ~prefills, self.slope * ~prefills) * had_decode
        self.terms = (features[:, _OF_TERMS] * prices[_OF_TERMS]).T * has_work  # A row for each term.
        self.expected = self.base + self.prefill + self.decode + self.terms.sum(axis=0)
        # No sound step takes much less than this share of its cost.
        self.fastest = float(np.exp(-2 * self.model.noise))


def _features(batches: Batches, terms: Sequence[CostTerm]) -> Array:
    size, woke, *of_members = batches
    return np.column_stack([np.ones(size.size), woke, *of_members, *(term(batches) for term in terms)])


def _member_features(prefill: Array, decode: Array, context: Array, growth: Array | float = 0) -> tuple[Array, Array]:
    """For each feature and member, its amount at this context, and how much that grows with each further step."""
    reads, none = prefill > 0, np.zeros(prefill.size)
    amounts, slopes = zip(
        (decode, none),
        (context * ~reads, growth * ~reads),
        (reads, none),
        (prefill, none),
        (np.maximum(prefill - LONG_CHUNK, 0), none),
        (prefill * (context + prefill / 2), prefill * growth),
        strict=True,
    )
    return np.array(amounts, dtype=float), np.array(slopes)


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
