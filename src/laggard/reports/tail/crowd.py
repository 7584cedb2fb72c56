"""Whether a tenant made the crowd that requests queued or ran in, or only was part of it.

The tenant that sends most is in every queue. It is a culprit only if it sent more than usual then, or if it is a small
tenant with far larger requests.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.causes import BY_NAME
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.rows import Verdict

# A request that lost less than this much of what the slow ones did shows the usual traffic.
CALM_WAIT, CALM_STEPS = 0.1, 0.5
SURGE = 2.5  # Times the usual odds that a request, or a token, is the tenant's.
MIN_Z = 3
LARGER = 3  # Times the others' tokens.


def is_crowd(cause: str) -> bool:
    """Its culprits are whoever else was in the engine."""
    return cause in BY_NAME and BY_NAME[cause].blames in (BlameBy.ENGINE_TIME, BlameBy.DECODE, BlameBy.CACHE)


class Traffic:
    """Slow requests and others, each with how many it stands for."""

    def __init__(self, verdicts: Sequence[tuple[Verdict, float]]) -> None:
        self._verdicts, self._weights = [each for each, _ in verdicts], floats(weight for _, weight in verdicts)
        self._lost: dict[str, Array] = {}

    @cached_property
    def _tenants(self) -> Array:
        return np.array([verdict.tenant for verdict in self._verdicts], dtype=object)

    @cached_property
    def _tokens(self) -> Array:
        return floats((verdict.prompt_tokens or 0) + (verdict.output_tokens or 0) for verdict in self._verdicts)

    @cached_property
    def _starts_ms(self) -> Array:
        return _starts_ms(self._verdicts)

    def how_it_stood_out(self, tenant: str, cause: str, victims: Sequence[Verdict]) -> str | None:
        """A clause. It is None if the tenant did not, and empty if a filter hides its requests."""
        own, is_wait = self._tenants == tenant, BY_NAME[cause].acts_on == "admission"
        if not own.any():
            return ""
        if own.all():
            return None
        if cause not in self._lost:
            self._lost[cause] = _lost(self._verdicts, cause, is_wait)
        calm_below = (CALM_WAIT if is_wait else CALM_STEPS) * np.median(_lost(victims, cause, is_wait))
        calm, near = self._lost[cause] < calm_below, self._came_with(victims, is_wait)
        amounts = {"requests": self._weights, "tokens": self._weights * self._tokens}
        # Its share of the tokens also rises when the others' requests shrink, which is not its doing.
        evened = self._weights * np.where(own, self._tokens, np.median(self._tokens[~own]))
        # A short burst shows better among the delayed alone. Requests that fill the cache are not among those.
        for (then, usual), things in product([(near, calm & ~near), (near & ~calm, calm)], amounts):
            shares = _surge(own, amounts[things] * then, amounts[things] * usual)
            if shares and (things == "requests" or _surge(own, evened * then, evened * usual)):
                return f"{shares[0]:.0%} of {things} then, usually {shares[1]:.0%}"
        theirs, others = (np.average(self._tokens[side], weights=self._weights[side]) for side in (own, ~own))
        if theirs >= LARGER * others > 0 and np.average(own, weights=self._weights) < 0.5:
            return f"about {theirs:,.0f} tokens a request, others {others:,.0f}"
        return None

    def _came_with(self, victims: Sequence[Verdict], only_before: bool) -> Array:
        """Those that arrived up to a victim's latency before it. In its steps are also those that came after it."""
        starts_ms, lengths_ms = _starts_ms(victims), floats(verdict.latency_ms for verdict in victims)
        opened = np.searchsorted(np.sort(starts_ms - lengths_ms), self._starts_ms, "right")
        closed = np.searchsorted(np.sort(starts_ms if only_before else starts_ms + lengths_ms), self._starts_ms)
        return np.asarray(opened > closed)


def _starts_ms(verdicts: Sequence[Verdict]) -> Array:
    return floats(verdict.end_ns / 1e6 - verdict.latency_ms for verdict in verdicts)


def _lost(verdicts: Sequence[Verdict], cause: str, is_wait: bool) -> Array:
    """A wait is the same for any size of request. What steps lose grows with the size, so that is a share."""
    ms = floats(each.cause_ms[each.causes.index(cause)] if cause in each.causes else 0 for each in verdicts)
    return ms if is_wait else np.asarray(ms / np.maximum(floats(each.latency_ms for each in verdicts), 1e-9))


def _surge(own: Array, *sides: Array) -> tuple[float, float] | None:
    """Its share then and usually, by each side's weights, if that rose by much and by more than chance."""
    if not all(weights.any() for weights in sides):
        return None
    then, usual = (float(np.average(own, weights=weights)) for weights in sides)
    sizes = [weights.sum() ** 2 / np.sum(weights**2) for weights in sides]
    pooled = np.average([then, usual], weights=sizes)
    error = np.sqrt(pooled * (1 - pooled) * (1 / sizes[0] + 1 / sizes[1]))
    return (then, usual) if then * (1 - usual) >= SURGE * usual * (1 - then) and then - usual > MIN_Z * error else None
