"""What a step should cost, learned from the work in it and robust to the faults among the same steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from laggard.diagnosis.arrays import (
    Array,
    middle,
    non_negative_least_squares,
    robust_weights,
    rolling_median,
    spread,
    widened,
)
from laggard.diagnosis.model import slowdowns
from laggard.diagnosis.model.history import (
    END_US,
    FIRST_FEATURE,
    SIZE,
    SPELL_STEPS,
    TAKEN_NS,
    EngineHistory,
    Pace,
    Reference,
    scheduler_of,
)
from laggard.diagnosis.model.options import Option
from laggard.diagnosis.model.timeline import Timeline

ROUNDS = 20
LONG_CHUNK = 256  # Tokens. A GPU reads a short prompt almost free, and a long one at a cost for each token.
# A term's price is checked on pairs of steps that lie this far apart, and between which the term came or went.
APART_STEPS = MIN_PAIRS = 5
MIN_CHANGE = 1.5  # The factor by which its amount must change, beyond the change in the batch's size.
MIN_EFFECT = 0.15  # Of a step, and no less than the noise.
RARE = 0.02  # So small a share of the steps does not show what their work costs.
CONTEXT_REACH = 1.5  # Contexts grow with every step, and their cost has no cliff.


class Batches(NamedTuple):
    """The work in some steps. Each field has a value for each step."""

    size: Array  # Members.
    woke: Array  # Whether the engine was idle before it.
    # The next six are sums over the members, in the order of `_member_features`.
    decode_tokens: Array
    decode_context: Array  # The tokens that the decodes attend to.
    prefills: Array
    prefill_tokens: Array
    long_chunk_tokens: Array  # Those of a prefill beyond LONG_CHUNK.
    prefill_attention: Array  # Each prefill token, times the tokens that it attends to.
    graph_tokens: Array  # The most that a CUDA graph holds. Infinite without graphs.
    asked: Array  # A column for each `Option`, summed over the members.

    @classmethod
    def recorded(cls, timeline: Timeline) -> "Batches":
        runs, size = timeline.runs, timeline.size
        constants, slopes = _member_features(runs.prefill, runs.decode, runs.context_0, runs.growth)
        graph_tokens = np.full(size.size, timeline.evidence.settings.number("graph_tokens") or np.inf)
        asked = np.zeros((size.size, len(Option)))
        for option in np.flatnonzero(runs.asked.any(axis=0)):
            asked[:, option] = runs.total(runs.asked[:, option])
        return cls._make([size, timeline.woke, *map(runs.total, constants, slopes), graph_tokens, asked])


# How much of some further kind of work each step has, as whole numbers. Its price is learned with the others, and
# kept only if steps were seen to change when the term did.
CostTerm = Callable[[Batches], Array]


@dataclass(frozen=True)
class OptionTerm:
    """Work that some members ask for. One that asks may switch a path on for the step, or for each of its members."""

    option: Option
    per: Literal["step", "member", "asker"]

    def __call__(self, batches: Batches) -> Array:
        asked: Array = batches.asked[:, self.option]
        return asked if self.per == "asker" else (asked > 0) * (batches.size if self.per == "member" else 1)


def option_terms(*options: Option) -> list[OptionTerm]:
    return [OptionTerm(option, per) for option in options for per in ("step", "member", "asker")]


# Where the price of each feature is: the step's own, its members', that of a prefill which takes the step beyond its
# graphs, and those of the further terms.
_OF_STEP, _OF_MEMBERS, _EAGER_PREFILL, _FIRST_TERM = slice(2), slice(2, 8), 8, 9
_CONTEXT = Batches._fields.index("decode_context")


@dataclass(frozen=True)
class CostModel:
    """A step costs a base, plus something for each member by its tokens and its context. Nothing costs less than 0."""

    prices: Array  # Nanoseconds for each unit of each feature.
    terms: Sequence[CostTerm]
    noise: float  # The spread of the logarithm of a step's time over its predicted time.

    @classmethod
    def fit(cls, features: Array, taken_ns: Array, size: Array, terms: Sequence[CostTerm]) -> "CostModel":
        prices = fit_prices(features, taken_ns, features.sum(axis=0) > 0)
        if prices[_FIRST_TERM:].any():
            is_shown = np.concatenate([np.ones(_FIRST_TERM, dtype=bool), _shown(features, taken_ns, size, prices)])
            if prices[~is_shown].any():
                prices = fit_prices(features, taken_ns, is_shown)
        noise = spread(np.log(taken_ns / np.maximum(features @ prices, 1)))
        return cls(widened(prices, _FIRST_TERM + len(terms)), terms, noise)

    @classmethod
    def of(cls, batches: Batches, taken_ns: Array) -> "CostModel":
        return cls.fit(_features(batches, ()), taken_ns, batches.size, ())

    def predict(self, batches: Batches) -> Array:
        """Nanoseconds for each step. A kind of work that no step had yet is taken to be free."""
        return np.asarray(self._priced(_features(batches, self.terms)) * (batches.size > 0))

    def reference(self, steps: Array) -> Reference:
        """`steps` is the table that this model was learned from."""
        features = steps[:, FIRST_FEATURE:]
        most = np.quantile(features, 1 - RARE, axis=0, method="lower")
        most[_CONTEXT] *= CONTEXT_REACH
        least_ns = max(1.0, float(np.quantile(self._priced(features), RARE)))
        prices, shown_us = self.prices[: most.size], int(steps[len(steps) // 2, END_US])
        return Reference(tuple(prices.tolist()), tuple(most.tolist()), least_ns, shown_us)

    def _priced(self, features: Array) -> Array:
        return np.asarray(features @ widened(self.prices, features.shape[1]))


class StepCosts:
    """The model that one timeline teaches, and what it expects of each tick, part by part."""

    def __init__(
        self, timeline: Timeline, taken: Array, sound: Array, history: EngineHistory, terms: Sequence[CostTerm]
    ) -> None:
        """`taken` is each tick's time less the faults that were measured in it; `sound` marks ticks to learn from."""
        runs = timeline.runs
        constants, slopes = _member_features(runs.prefill, runs.decode, runs.context_0, runs.growth)
        self.batches = batches = Batches.recorded(timeline)
        features = _features(batches, terms)
        prefills, has_work = runs.prefill > 0, timeline.size > 0
        self.end_us = timeline.steps.ints("end_ns") // 1000
        had_prefill, had_decode = batches.prefills > 0, timeline.size > batches.prefills
        facts = timeline.numbers, self.end_us, had_prefill, timeline.size, taken / timeline.exposed
        table = np.column_stack([*facts, features])
        steps, key = history.with_these(timeline, table[sound]), scheduler_of(timeline)
        self.model, pace = _learn(steps, history.paces.get(key, Pace()), history.knows_all_spells, terms)
        history.paces[key], self.spells, prices = pace, pace.spells, self.model.prices

        # A run costs constant + slope * tick in each of its ticks.
        self.constant, self.slope = prices[_OF_MEMBERS] @ constants, prices[_OF_MEMBERS] @ slopes
        if prices[_EAGER_PREFILL]:  # A step's prefills share that by their tokens.
            a_token = features[:, _EAGER_PREFILL] * prices[_EAGER_PREFILL] / np.maximum(batches.prefill_tokens, 1)
            so_far = np.concatenate([[0], np.cumsum(a_token)])
            ticks = np.maximum(runs.stop - runs.first, 1)
            self.constant += runs.prefill * (so_far[runs.stop] - so_far[runs.first]) / ticks
        self.base = features[:, _OF_STEP] @ prices[_OF_STEP] * has_work
        # Running sums leave rounding dust in the ticks that have no such run, where it would pass for work.
        self.prefill = runs.total(self.constant * prefills, self.slope * prefills) * had_prefill
        self.decode = runs.total(self.constant * ~prefills, self.slope * ~prefills) * had_decode
        # By the index of each term that has a price and occurs here.
        self.term_prices: dict[int, float] = {
            index: price for index, price in enumerate(prices[_FIRST_TERM : features.shape[1]].tolist()) if price
        }
        self.terms = [features[:, _FIRST_TERM + index] * price * has_work for index, price in self.term_prices.items()]
        for part in (self.base, self.prefill, self.decode, *self.terms):
            part *= timeline.exposed  # The prices are those of a whole step.
        self.expected = sum(self.terms, self.base + self.prefill + self.decode)
        # No sound step takes much less than this share of its cost.
        self.fastest = float(np.exp(-2 * self.model.noise))


def _learn(steps: Array, pace: Pace, is_settled: bool, terms: Sequence[CostTerm]) -> tuple[CostModel, Pace]:
    """The steps of a slow spell still teach what work costs, once they are brought back to the usual pace."""

    def fit(table: Array) -> CostModel:
        return CostModel.fit(table[:, FIRST_FEATURE:], table[:, TAKEN_NS], table[:, SIZE], terms)

    def at_usual_pace(pace: Pace) -> Array:
        table = steps.copy()
        table[:, TAKEN_NS] /= slowdowns.factors(pace.spells, steps[:, END_US])
        return table

    if is_settled or not len(steps):
        return fit(at_usual_pace(pace)), pace
    pace = slowdowns.followed(pace, steps)
    model = fit(usual := at_usual_pace(pace))
    found = slowdowns.reviewed(pace, usual, model.reference(usual), lambda table: fit(table).reference(table))
    return model if found.spells == pace.spells else fit(at_usual_pace(found)), found


def _features(batches: Batches, terms: Sequence[CostTerm]) -> Array:
    """A row for each step and a column for each feature. Trailing terms that no step has are left off."""
    decodes, limit = batches.decode_tokens, batches.graph_tokens
    eager_prefill = (decodes <= limit) & (decodes + batches.prefill_tokens > limit)
    further = [term(batches) for term in terms]
    while further and not further[-1].any():
        further.pop()
    return np.column_stack([np.ones(decodes.size), batches.woke, *batches[_OF_MEMBERS], eager_prefill, *further])


def _shown(features: Array, times: Array, size: Array, prices: Array) -> Array:
    """Whether steps changed with each term, by at least half of what the prices say.

    Otherwise it only met a slow spell, or all requests ask for it and it is part of what any step costs.
    """

    def changes(values: Array) -> Array:
        return np.asarray(values[APART_STEPS:] - values[:-APART_STEPS])

    amounts = features[:, _FIRST_TERM:]
    added, rest = amounts @ prices[_FIRST_TERM:], features[:, :_FIRST_TERM] @ prices[:_FIRST_TERM]
    due, came = changes(added), changes(times - rest)
    noise = spread(np.log(times / np.maximum(added + rest, 1)))
    is_large = np.abs(due) > max(MIN_EFFECT, noise) * rest[APART_STEPS:]
    least = np.log(MIN_CHANGE) + np.abs(changes(np.log(size)))
    is_shown = np.zeros(amounts.shape[1], dtype=bool)
    for term in np.flatnonzero(prices[_FIRST_TERM:]):
        pairs = is_large & (changes(np.log(np.maximum(amounts[:, term], 1e-9))) * np.sign(due) > least)
        is_shown[term] = pairs.sum() >= MIN_PAIRS and np.median(came[pairs] / due[pairs]) >= 0.5
    return is_shown


def _member_features(prefill: Array, decode: Array, context: Array, growth: Array) -> tuple[Array, Array]:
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


def fit_prices(features: Array, times: Array, chosen: Array) -> Array:
    """Least squares of relative error, reweighted until steps far from the fit no longer pull at it.

    Batches grow while an engine is slow, so a slow spell could pass for the cost of large batches. The later rounds
    therefore take out what neighbouring steps have in common, and learn from how they differ.
    """
    all_prices, features = np.zeros(chosen.size), features[:, chosen]
    if not times.size:
        return all_prices
    scale, trust, evened = times, np.ones(times.size), times
    for round_ in range(ROUNDS):
        weights = np.sqrt(trust) / scale
        prices = non_negative_least_squares(features * weights[:, None], evened * weights)
        predicted = np.maximum(features @ prices, 1)
        if round_ >= ROUNDS // 4:
            spell = rolling_median(np.log(times / predicted), SPELL_STEPS)
            evened = times / np.exp(spell - middle(spell))
        trust = robust_weights(np.log(evened / predicted))
        scale = np.sqrt(predicted * evened)
    all_prices[chosen] = prices
    return all_prices
