"""Gives each tick's time to the faults that held the engine up, to the work in it, or to nobody."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from laggard.diagnosis.arrays import Array, rolling_median
from laggard.diagnosis.cause import Cause, Claim
from laggard.diagnosis.model.cost import Batches, CostTerm, OptionTerm, StepCosts
from laggard.diagnosis.model.history import EngineHistory, Spell
from laggard.diagnosis.model.limits import Limits
from laggard.diagnosis.model.ranks import near_sum
from laggard.diagnosis.model.shares import BlameBy, WorkShares
from laggard.diagnosis.model.slowdowns import MIN_FACTOR, factors
from laggard.diagnosis.model.timeline import Timeline

SUSTAINED_STEPS = 9
MIN_SOUND_SHARE, FEW_SOUND_SHARE = 0.1, 0.33
MAX_HIDDEN_SHARE = 0.98  # Of a step. Its work took some time.
MOST_NOISE = 1.5  # Times a step's cost. A host that varies more than this has something to explain.
MOST_JITTER = 2  # Times its work. Of a longer step, the rest is unexplained even for a request that a limit kept out.

# What the ledger adds up over ticks. The cost terms, the waits and the holds follow, in that order.
BASE, PREFILL, DECODE, PRESENT, TIME = range(5)
Seen = TypeVar("Seen", Timeline, Limits)


@dataclass(frozen=True, eq=False)
class MeasuredClaim(Claim):
    """A measured loss, never learned as a step's cost. Unless it is exact, it is placed to within a few ticks."""

    sure_ns: Array = field(kw_only=True)  # What the steps are known to have lost, to it and to claims that share it.
    stretches: bool = False  # It draws out all that a step does. What it added to another fault's time is that fault's.


@dataclass(frozen=True, eq=False)
class SlowdownClaim(Claim):
    """Claims the part of `ns` that lasting slowdowns took. Once costs are learned, it is split into one per spell."""

    spell: Spell | None = None


class Ledger:
    def __init__(self, timeline: Timeline, history: EngineHistory, causes: Sequence[Cause]) -> None:
        self.timeline = timeline
        self.after_eviction = next((cause for cause in causes if cause.after_eviction), None)
        self.in_batch = [(cause, cause.in_batch) for cause in causes if cause.in_batch]
        terms = [(cause, term) for cause in causes for term in cause.cost_terms]
        claims = [
            (cause, claim) for cause in causes for claim in self._claims(cause, cause.holds, timeline) if claim.ns.any()
        ]
        faults = [claim for _, claim in claims if not isinstance(claim, SlowdownClaim)]
        self.cost = cost = self._learn(faults, history, [self._isolated(*each) for each in terms])
        self._terms = [(*terms[index], price) for index, price in cost.term_prices.items()]
        self.holds = list(self._grant([(cause, each) for cause, claim in claims for each in self._by_spell(claim)]))
        self.held = sum((ns for _, _, ns in self.holds), np.zeros(timeline.duration.size))
        pace = self._pace()
        self.work, self.prefill = cost.expected * pace, cost.prefill * pace
        self.waits = [each for each in self._split_waiting(causes, pace) if each[2].any()]
        self._first_wait = TIME + 1 + len(self._terms)
        self._first_hold = self._first_wait + len(self.waits)
        present = np.nan_to_num(timeline.waiting) + timeline.running
        self._columns = np.zeros((self._first_hold + len(self.holds), pace.size + 1))  # Nothing follows the last tick.
        self._columns[:, :-1] = [
            *(cost.base * pace, self.prefill, cost.decode * pace),
            *(present * timeline.duration, timeline.duration),
            *(ns * pace for ns in cost.terms),
            *(ns for _, _, ns in self.waits + self.holds),
        ]
        self._before = np.zeros(self._columns.shape)
        np.cumsum(self._columns[:, :-1], axis=1, out=self._before[:, 1:])
        self.shares = WorkShares(timeline, cost, pace, self._added_by_options())
        # For each tick, the last one at which nobody waited.
        self.last_empty = np.maximum.accumulate(np.where(timeline.waiting > 0, 0, np.arange(pace.size)))

    def between(self, start: Array, end: Array) -> Array:
        """For each thing that it adds up, its sum between each pair of positions."""
        return np.asarray(self._until(end) - self._until(start))

    def _until(self, position: Array) -> Array:
        tick = position.astype(int)
        return np.asarray(self._before.take(tick, 1) + (position - tick) * self._columns.take(tick, 1))

    def further_work(self, sums: Array) -> Iterator[tuple[tuple[Cause, CostTerm, float], Array]]:
        """Each of the causes' cost terms with its price, and what it added."""
        return zip(self._terms, sums[TIME + 1 : self._first_wait], strict=True)

    def waited(self, sums: Array) -> list[tuple[Cause, Claim, Array]]:
        """What each claim cost a request that was left out of those ticks."""
        return _with_sums(self.waits, sums[self._first_wait : self._first_hold])

    def was_held(self, sums: Array) -> list[tuple[Cause, Claim, Array]]:
        return _with_sums(self.holds, sums[self._first_hold :])

    def _claims(self, cause: Cause, hook: Callable[[Seen], Iterable[Claim]] | None, seen: Seen) -> list[Claim]:
        with self.timeline.evidence.failures.isolating(cause.name):
            claims = list(hook(seen)) if hook else []
            for claim in claims:
                np.broadcast_to(claim.ns, self.timeline.duration.shape)  # Raises unless it has a value for each tick.
            return claims
        return []

    def _isolated(self, cause: Cause, term: CostTerm) -> CostTerm:
        """A term that fails keeps its column, since the history's steps have one for it."""
        failures = self.timeline.evidence.failures  # Holding `self` would make a cycle, and free its arrays late.

        def amounts(batches: Batches) -> Array:
            with failures.isolating(cause.name):
                return np.maximum(np.asarray_chkfinite(term(batches), float).reshape(batches.size.shape), 0)
            return np.zeros(batches.size.shape)

        return amounts

    def _added_by_options(self) -> dict[BlameBy, Array]:
        runs, added = self.timeline.runs, dict[BlameBy, Array]()
        for cause, term, price in self._terms:
            if isinstance(term, OptionTerm) and cause.blames:
                amounts = runs.asked[:, term.option]
                if term.per != "asker":  # A request switches it on once, however many sequences it has.
                    amounts = (amounts > 0) / runs.owners.counts("sequences")[runs.owner]
                    amounts *= self.timeline.size[runs.first] if term.per == "member" else 1
                added[cause.blames] = added.get(cause.blames, 0) + amounts * price
        return added

    def _by_spell(self, claim: Claim) -> Iterator[Claim]:
        if not isinstance(claim, SlowdownClaim):
            yield claim
            return
        for spell in self.cost.spells:
            if spell.factor >= MIN_FACTOR and (share := 1 - 1 / factors([spell], self.cost.end_us)).any():
                yield replace(claim, ns=claim.ns * share, spell=spell)

    def _learn(self, claims: list[Claim], history: EngineHistory, terms: list[CostTerm]) -> StepCosts:
        timeline = self.timeline
        usable = timeline.runs.known & (timeline.size > 0)
        none, bounds = np.zeros(usable.size), [claim for claim in claims if not claim.exact]
        most = np.max([none, *(claim.ns for claim in bounds)], axis=0)
        sure = np.max([none, *(claim.sure_ns for claim in bounds if isinstance(claim, MeasuredClaim))], axis=0)
        clear = most <= 0
        now, before = np.sum(usable & clear), len(history.steps(timeline.evidence.replica).get(timeline.scheduler, ()))
        # With no sound step now or before, the fit's own robustness must do.
        clear |= now < MIN_SOUND_SHARE * np.sum(usable) and not history.has(timeline)
        # A few sound steps seldom show each kind of work, so steps whose loss was measured are used too.
        clear |= (now + before < FEW_SOUND_SHARE * np.sum(usable)) & (sure > most / 2)
        timed = [claim.sure_ns if isinstance(claim, MeasuredClaim) else claim.ns for claim in claims if claim.exact]
        taken = timeline.duration - np.max([none, *timed], axis=0)
        sound = usable & (taken > 0.1 * timeline.duration) & clear
        if (sure * sound).any():
            # What was measured and does not stand out from a first fit has gone into that fit.
            work = np.minimum(taken, StepCosts(timeline, taken, sound, EngineHistory(), terms).expected)
            hidden = _share_nearby(sure - (taken - work), work)
            taken = taken * (1 - np.minimum(hidden, MAX_HIDDEN_SHARE))
        return StepCosts(timeline, taken, sound, history, terms)

    def _grant(self, claims: list[tuple[Cause, Claim]]) -> Iterator[tuple[Cause, Claim, Array]]:
        """Grants in the order of `CAUSES`, and never time that the work needed, so a harmless fault is silent."""
        cost, left = self.cost, self.timeline.duration.copy()
        for cause, claim in claims:
            if claim.exact:
                most = claim.ns
                if isinstance(claim, MeasuredClaim) and claim.stretches:
                    # It was timed within the ranks' steps, so it drew out nothing that lies between them.
                    in_ranks = np.fmin(self.timeline.duration, np.fmax.reduce(self.timeline.ranks.step, axis=1))
                    rest = np.maximum(in_ranks - claim.sure_ns, 1)
                    most = most * np.minimum(1, cost.expected * np.exp(cost.model.noise) / rest)
                granted = np.clip(left - cost.expected * cost.fastest, 0, most)
            else:
                over, most = np.maximum(left - cost.expected, 0), claim.ns
                if isinstance(claim, MeasuredClaim):
                    most = np.maximum(most, over * _share_nearby(np.minimum(claim.sure_ns, most), over) * (most > 0))
                granted = np.minimum(over, most) * self._is_slow(left)
            left -= granted
            yield cause, claim, granted

    def _pace(self) -> Array:
        """Each step's work over its expected cost. Sound steps vary, so one that is not slow may use their noise."""
        expected, taken = self.cost.expected, self.timeline.duration - self.held
        work = np.minimum(taken, expected * np.where(self._is_slow(taken), 1, min(1 / self.cost.fastest, MOST_NOISE)))
        return np.asarray(work / np.maximum(expected, 1))

    def _is_slow(self, taken: Array) -> Array:
        """Whether each step was slower than noise explains, alone or as one of several in a row."""
        excess = np.log(np.maximum(taken, 1) / np.maximum(self.cost.expected, 1))
        noise, has_work = self.cost.model.noise, self.cost.expected > 0
        slow: Array = excess > max(3 * noise, 0.4)
        slow[has_work] |= rolling_median(excess[has_work], SUSTAINED_STEPS) > max(1.5 * noise, 0.05)
        # A step with no work has no cost to compare with, so it must outlast a step with some.
        slow &= has_work | (taken > np.max(self.cost.base))
        return slow

    def _split_waiting(self, causes: Sequence[Cause], pace: Array) -> Iterator[tuple[Cause, Claim, Array]]:
        terms = zip(self._terms, self.cost.terms, strict=True)
        options = sum((ns for (cause, _, _), ns in terms if cause.blames is BlameBy.OPTIONS), 0 * pace) * pace
        limits = Limits(self.timeline, self.work, self.prefill, options)
        left = np.minimum(self.timeline.duration - self.held, MOST_JITTER * self.work)
        for cause in causes:
            taken = np.zeros(left.size, dtype=bool)
            for claim in self._claims(cause, cause.waits, limits):
                # A cause's later claim covers only the ticks that its earlier ones did not.
                granted = np.minimum(claim.ns, left) * ~taken
                taken |= granted > 0
                left -= granted
                yield cause, claim, granted


def _share_nearby(part: Array, whole: Array) -> Array:
    return np.asarray(np.clip(near_sum(part, SUSTAINED_STEPS) / np.maximum(near_sum(whole, SUSTAINED_STEPS), 1), 0, 1))


def _with_sums(claims: list[tuple[Cause, Claim, Array]], sums: Array) -> list[tuple[Cause, Claim, Array]]:
    return [(cause, claim, ns) for (cause, claim, _), ns in zip(claims, sums, strict=True)]
