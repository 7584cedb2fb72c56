"""Finds the spells in which the same work took far longer than the engine had shown it to need.

Batches grow while steps are slow, so a fit of all steps would take such a spell for the cost of large batches. It is
therefore held against a reference from before, and proven only by steps with no more work than the reference saw.
"""

from collections.abc import Callable, Sequence

import numpy as np

from laggard.diagnosis.arrays import Array, rolling_median, stretches, widened
from laggard.diagnosis.model.history import END_US, FIRST_FEATURE, SPELL_STEPS, TAKEN_NS, Pace, Reference, Spell

MIN_FACTOR = 2.25  # A shared host drifts by up to 2. A milder spell is not learned, but neither is it named.
EDGE = np.log(1.75)  # A spell begins and ends where steps are this much slower.
LASTING_US = 5_000_000
PROOF_STEPS = 9
REFERENCE_STEPS = 2 * SPELL_STEPS
MAX_ONSETS = 3  # Each costs a fit.
ALIKE = 1.1  # Paces within this factor count as the same.
MIN_SHARE_SEEN = 0.8  # Of the steps. A reference that has seen less of the work gives way to one as quick.


def factors(spells: Sequence[Spell], end_us: Array) -> Array:
    """How many times slower the steps were that ended then."""
    found = np.ones(end_us.size)
    for spell in spells:
        found[(spell.since_us <= end_us) & (end_us <= spell.until_us)] = spell.factor
    return found


def followed(pace: Pace, steps: Array) -> Pace:
    """Returns the pace, updated with the spells that these steps show against its reference."""
    if not pace.best:
        return pace
    spells, goes_on = list(pace.spells), False
    steps = steps[steps[:, END_US] > pace.best.shown_us]
    if spells:
        steps = steps[steps[:, END_US] > (spells[-1].since_us if pace.goes_on else spells[-1].until_us)]
    times, is_seen, is_known_kind = _against(pace.best, steps)
    times, is_seen, end_us = times[is_known_kind], is_seen[is_known_kind], steps[is_known_kind, END_US]
    if times.size < SPELL_STEPS:
        return pace
    # The step at which the last spell was left off.
    left_at = max(0, int(np.searchsorted(end_us, spells[-1].until_us, "right")) - 1) if pace.goes_on else -1
    for first, stop in stretches(rolling_median(np.log(times), SPELL_STEPS) > EDGE):
        proof = times[first:stop][is_seen[first:stop]]
        factor = round(float(np.median(proof)), 2) if proof.size >= PROOF_STEPS else 0
        spell = Spell(int(end_us[_onset(times, first)]), int(end_us[stop - 1]), factor)
        if first <= left_at < stop:
            spells[-1] = Spell(spells[-1].since_us, spell.until_us, max(1, factor or spells[-1].factor))
        elif first > left_at and _is_proven(spell, times[first:stop]):
            spells.append(spell)
        else:
            continue
        goes_on = stop == times.size
    return Pace(pace.best, tuple(spells), goes_on)


def reviewed(pace: Pace, steps: Array, now: Reference, learn: Callable[[Array], Reference]) -> Pace:
    """Looks for a spell that the best reference could not show. Without one, `now` may take that one's place.

    The times of `steps` are without the known spells, and `now` was learned from them all.
    """
    if pace.goes_on or len(steps) < REFERENCE_STEPS:
        return pace
    end_us, after_us = steps[:, END_US], pace.spells[-1].until_us if pace.spells else 0
    # However much of a spell the fit has taken in, its error jumps where the spell begins.
    has_jumped = _rise(_against(now, steps)[0]) > EDGE
    if has_jumped.any():
        is_longer = _rise(steps[:, TAKEN_NS]) > EDGE
        onsets = [
            first
            for first, _ in stretches(has_jumped & is_longer & (end_us > after_us))
            if first >= REFERENCE_STEPS
            and end_us[first] + LASTING_US <= end_us[-1]
            and is_longer[first : np.searchsorted(end_us, end_us[first] + LASTING_US)].all()
        ]
        for first in onsets[:MAX_ONSETS]:
            found = followed(pace._replace(best=learn(steps[:first])), steps[first - SPELL_STEPS :])
            if found.spells != pace.spells:
                return found
        if has_jumped[end_us > end_us[-1] - 2 * LASTING_US].any():
            return pace  # It may yet prove to be a spell.
    return pace._replace(best=now) if not pace.best or _is_outdone(pace.best, steps) else pace


def _onset(times: Array, near: int) -> int:
    """The rolling median places it only to within a few steps."""
    first = max(0, near - SPELL_STEPS // 2)
    is_slow = np.log(times[first : first + SPELL_STEPS]) > EDGE
    return min(first + int(np.argmin([0, *np.cumsum(is_slow - 0.5)])), times.size - 1)


def _is_proven(spell: Spell, times: Array) -> bool:
    lasted = times.size >= SPELL_STEPS and spell.until_us - spell.since_us >= LASTING_US
    return lasted and bool(min(spell.factor, np.median(times)) > np.exp(EDGE))


def _is_outdone(best: Reference, steps: Array) -> bool:
    times, is_seen, _ = _against(best, steps)
    if np.log(max(np.median(times), np.median(times[-SPELL_STEPS:]))) > EDGE:
        return False  # Perhaps the steps with more work are the slow ones of a spell.
    if is_seen.sum() < PROOF_STEPS:
        return True
    return bool(np.median(times[is_seen]) < (1 / ALIKE if is_seen.mean() >= MIN_SHARE_SEEN else ALIKE))


def _against(reference: Reference, steps: Array) -> tuple[Array, Array, Array]:
    """How many times longer each step took; whether the reference saw as much work; whether it saw such work at all."""
    features = steps[:, FIRST_FEATURE:]
    prices, most = (widened(np.array(each), features.shape[1]) for each in (reference.prices, reference.most))
    times = steps[:, TAKEN_NS] / np.maximum(features @ prices, reference.least_ns)
    return times, (features > most).sum(axis=1) == 0, features @ (most == 0) == 0


def _rise(values: Array) -> Array:
    """The logarithm of their rolling median over the lowest that it has been so far."""
    level = rolling_median(np.log(values), SPELL_STEPS)
    return np.asarray(level - np.minimum.accumulate(level))
