"""What a step of any batch costs on one replica, with its noise, and how far that batch is from those seen."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, rolling_median, spread
from laggard.diagnosis.model.cost import fit_prices
from laggard.diagnosis.replay.steps import STRETCH_NS, Steps, StepTable

MIN_STEPS = 50
MAX_FITTED = 3000  # Steps of each kind.
# Past each of these, a step's further tokens may cost more: a GPU computes a small batch while it reads its weights.
KNEES = (32, 64, 128, 192, 256, 512, 1024, 2048, 4096)
# Steps of fewer tokens cannot show what more of them cost. From about here a GPU takes time in proportion to them.
COMPUTE_BOUND = 256
MIN_PAST_A_KNEE = 5  # Steps.
ALIKE = 12  # So many steps with about the same tokens correct the price of such a step.
NEIGHBOURS = 200  # And so many give it their noise.
# A step of so many times its cost met a stall, which keeps its time and its length. So did a long one with fewer times.
MAX_NOISE, LONG_NOISE, LONG_MS = 7, 3, 400
PACE_MS, PACE_STEPS, DRIFT_STEPS = 500, 31, 201
DOUBT_PER_DOUBLING = 0.12  # Of a step's cost, for each doubling between its tokens and the nearest that were seen.
MIN_DOUBT = 0.015
DRAWN, RARELY_DRAWN = 4096, 256  # Values of noise, which then repeat, for a size that many steps had and for others.
WHOLE_STEP = 0.7  # A launch that takes this much of its step is all of it.
MAX_STRIDE = 64


class Prices(NamedTuple):
    """In ms."""

    step: float = 0
    waking: float = 0
    first_prefill: float = 0
    beyond_graphs: float = 0
    decode: float = 0
    context_alone: float = 0
    context_mixed: float = 0
    prefill: float = 0
    attention: float = 0
    token: float = 0
    past_knees: tuple[float, ...] = ()


class Seen(NamedTuple):
    """The steps of one kind, by rising tokens."""

    tokens: Array
    usual: Array  # What such steps take, over their price.
    noise: Array  # What each one took, over that.

    @classmethod
    def exactly(cls, tokens: Array) -> "Seen":
        return cls(tokens, np.ones(tokens.size), np.ones(tokens.size))


class Upset(NamedTuple):
    """From this time on steps take `pace` times their cost, and the engine stands still for `stall` ms."""

    at: float
    pace: float
    stall: float


class Priced(NamedTuple):
    """A step of so many tokens."""

    fixed: float
    noise: Iterator[float]
    launch: float  # As a time, to which `launch_share` of the step is added.
    launch_share: float


@dataclass(frozen=True)
class Costs:
    prices: Prices
    seen: tuple[Seen, Seen]  # Without a prefill, and with one.
    graph_tokens: float = np.inf
    # By whether a step has a prefill and whether it is beyond the graphs: a time, and a share of the step.
    launches: dict[tuple[bool, bool], tuple[float, float]] = field(default_factory=dict)
    upsets: list[Upset] = field(default_factory=list)
    doubt: float = 0  # As a logarithm, how far the same work may be from its cost at another time.
    from_steps: bool = True

    def priced(self, tokens: int, has_prefill: bool, lean: float, random: np.random.Generator) -> Priced:
        """With a `lean` of 1 it is as slow as it may be, and with -1 as fast."""
        is_eager, fixed = tokens > self.graph_tokens, self._fixed(tokens, has_prefill)
        most = int(max(seen.tokens[-1] for seen in self.seen if seen.tokens.size))
        if most < min(tokens, 2 * COMPUTE_BOUND):
            fixed = max(fixed, self._fixed(most, has_prefill) * tokens / max(most, COMPUTE_BOUND))
        seen = self._like(has_prefill, is_eager)
        first, stop = np.searchsorted(seen.tokens, [tokens, tokens + 1]).tolist()
        usual, drawn = seen.usual[min(first, seen.tokens.size - 1)], DRAWN if stop - first >= ALIKE else RARELY_DRAWN
        if stop - first < NEIGHBOURS:
            first = max(0, min((first + stop - NEIGHBOURS) // 2, seen.tokens.size - NEIGHBOURS))
            stop = first + NEIGHBOURS
        pool = seen.noise[first:stop]
        noise = usual * pool[random.integers(pool.size, size=drawn)]
        if lean:
            doubt = self.doubt + DOUBT_PER_DOUBLING * float(self.doublings_away(np.array([tokens]), has_prefill)[0])
            noise = noise * np.exp(lean * doubt)
        return Priced(fixed, cycle(noise.tolist()), *self.launches.get((has_prefill, is_eager), (0, 0)))

    def _fixed(self, tokens: int, has_prefill: bool) -> float:
        prices = self.prices
        of_step = prices.step + prices.first_prefill * has_prefill + prices.beyond_graphs * (tokens > self.graph_tokens)
        past_knees = (price * max(0, tokens - knee) for price, knee in zip(prices.past_knees, KNEES, strict=False))
        return of_step + prices.token * tokens + sum(past_knees)

    def _like(self, has_prefill: bool, is_eager: bool) -> Seen:
        """The steps of that kind, on that side of the largest graph if there were enough."""
        seen = self.seen[has_prefill] if self.seen[has_prefill].tokens.size else self.seen[not has_prefill]
        edge = int(np.searchsorted(seen.tokens, self.graph_tokens, "right"))
        side = Seen._make(column[edge:] if is_eager else column[:edge] for column in seen)
        return side if side.tokens.size >= ALIKE else seen

    def doublings_away(self, tokens: Array, has_prefill: bool) -> Array:
        """From the nearest batches of that kind that were seen."""
        seen = self.seen[has_prefill].tokens
        if not seen.size:
            return np.asarray(np.log2(tokens + 1))
        after = np.searchsorted(seen, tokens)
        nearest = seen[np.clip([after - 1, after], 0, seen.size - 1)]
        return np.asarray(np.abs(np.log2(nearest / tokens)).min(axis=0))


_NONE_SEEN = Seen.exactly(np.zeros(0))
FREE = Costs(Prices(), (_NONE_SEEN, _NONE_SEEN))  # Stands in until they are learned.


def learn(steps: Steps, graph_tokens: float) -> Costs:
    table = steps.table
    tokens, mixed = table.decode_tokens + table.prefill_tokens, table.prefills > 0
    features = _features(table, graph_tokens)
    kinds = [np.flatnonzero(mixed == kind) for kind in (False, True)]
    rows = np.sort(np.concatenate([own[:: 1 + own.size // MAX_FITTED] for own in kinds]))
    known = np.count_nonzero(features[rows], axis=0) >= MIN_PAST_A_KNEE
    known[-len(KNEES) :] = [np.sum(tokens[rows] > 1.5 * knee) >= MIN_PAST_A_KNEE for knee in KNEES]
    known[Prices._fields.index("token")] = True
    # The fit wants nanoseconds.
    found = fit_prices(features[rows], table.taken[rows] * 1e6, known) / 1e6
    expected = np.maximum(features @ found, 1e-3)
    drift = rolling_median(np.log(table.taken / expected), DRIFT_STEPS)
    ordered, usual = [own[np.argsort(tokens[own], kind="stable")] for own in kinds], np.ones(tokens.size)
    for alike in (alike for own in ordered for alike in _alike(own, tokens, graph_tokens)):
        usual[alike] = np.median(table.taken[alike] / expected[alike] / np.exp(drift[alike]))
    pace = rolling_median(np.log(table.taken / expected / usual), PACE_STEPS)
    begins = np.flatnonzero(np.diff(table.end // PACE_MS, prepend=-np.inf))
    lengths = np.diff(begins, append=pace.size)
    pace = np.repeat(np.exp(np.add.reduceat(pace, begins) / lengths), lengths)
    noise, excess = table.taken / (expected * usual * pace), table.taken - expected * usual * pace
    stalls = excess * ((noise > MAX_NOISE) | ((noise > LONG_NOISE) & (excess > LONG_MS)))
    noise[stalls > 0] = 1
    without, with_prefill = (Seen(tokens[own], usual[own], noise[own]) for own in ordered)
    when = np.union1d(begins, np.flatnonzero(stalls))
    began = table.end[when] - table.taken[when]
    upsets = [  # A stretch stands for those after it that were left out.
        Upset(at + later * STRETCH_NS / 1e6, own_pace, stall)
        for at, own_pace, stall in zip(began.tolist(), pace[when].tolist(), stalls[when].tolist(), strict=True)
        for later in range(min(steps.stride, MAX_STRIDE))
    ]
    prices = Prices._make([*found[: -len(KNEES)].tolist(), tuple(found[-len(KNEES) :].tolist())])
    doubt = max(MIN_DOUBT, spread(drift))
    if not np.any(mixed & (table.decodes > 0)):
        prices = prices._replace(context_mixed=prices.context_alone)
    launches = _launches(table, mixed, tokens > graph_tokens)
    return Costs(prices, (without, with_prefill), graph_tokens, launches, sorted(upsets), doubt)


def _alike(rows: Array, tokens: Array, graph_tokens: float) -> Iterator[Array]:
    """`rows` are by rising tokens. Equal ones stay together, and no group lies on both sides of the largest graph."""
    for side in (rows[tokens[rows] <= graph_tokens], rows[tokens[rows] > graph_tokens]):
        first = 0
        for stop in np.flatnonzero(np.diff(tokens[side])).tolist():
            if min(stop + 1 - first, side.size - stop - 1) >= ALIKE:
                yield side[first : (first := stop + 1)]
        if side.size >= ALIKE:
            yield side[first:]


def _features(table: StepTable, graph_tokens: float) -> Array:
    """In the order of `Prices`."""
    tokens, mixed = table.decode_tokens + table.prefill_tokens, table.prefills > 0
    of_step = np.ones(tokens.size), table.woke, mixed, tokens > graph_tokens
    of_decodes = table.decodes, table.context * ~mixed, table.context * mixed
    past_knees = (np.maximum(tokens - knee, 0) for knee in KNEES)
    return np.column_stack([*of_step, *of_decodes, table.prefills, table.attention, tokens, *past_knees])


def _launches(table: StepTable, mixed: Array, eager: Array) -> dict[tuple[bool, bool], tuple[float, float]]:
    """On a CPU the launch is the whole step. On a GPU it takes a time of its own, whatever the batch."""
    timed = ~np.isnan(table.launch)
    plain = timed & ~eager
    kinds = [(has_prefill, is_eager) for has_prefill in (False, True) for is_eager in (False, True)]
    if plain.any() and np.median(table.launch[plain] / table.taken[plain]) > WHOLE_STEP:
        return dict.fromkeys(kinds, (0, 1))
    rows = {kind: timed & (mixed == kind[0]) & (eager == kind[1]) for kind in kinds}
    return {kind: (float(np.median(table.launch[own])), 0) for kind, own in rows.items() if own.any()}
