"""What steps cost on an engine whose steps were not recorded, from when its requests got their first and last tokens.

The time between two marks of a request is that of its steps, plus that of all the work which the engine did
meanwhile, for anyone. Each request's work is taken to be spread evenly between its marks.
"""

import numpy as np

from laggard.diagnosis.arrays import Array, Curve, non_negative_least_squares, robust_weights, spread
from laggard.diagnosis.replay.costs import Costs, Prices, Seen
from laggard.diagnosis.replay.traffic import Traffic

ROUNDS = 8
MIN_DOUBT = 0.08
SAME_STEP_MS = 3  # First tokens that are closer together came from one step.
_PRICED = ("step", "decode", "context_alone", "token", "attention")


def fit(traffic: Traffic, budget: int, overlaps: bool, groups: int) -> Costs | None:
    """`budget` is the most tokens in a step, on each of `groups` engines. None if there are too few marks."""
    own = traffic.take(np.flatnonzero(traffic.first_token >= traffic.handed))
    if len(own) < len(_PRICED):
        return None
    began, first, last = prefill_began(own), own.first_token, np.maximum(own.last_token, own.first_token)
    read, decodes = own.prompt - own.cached, own.output - own.drafts_kept - 1
    context, attention = decodes * (own.prompt + own.output / 2), read * (own.cached + read / 2)
    curves = [_spread(first, last, it) for it in (decodes, context)] + [
        _spread(began, first, it) for it in (read, attention)
    ]
    start, end = np.append(first, began), np.append(last, first)
    work = np.column_stack([curve.between(start, end) for curve in curves])
    none = np.zeros(len(own))
    alone = np.vstack([np.column_stack([decodes, context, none, none]), np.column_stack([none, none, read, attention])])
    work = alone + np.maximum(work - alone, 0) / groups  # Of the others, only some shared its engine.
    tokens = np.maximum(work[len(own) :, 2], read) + work[len(own) :, 0]
    # A step that was planned ahead also waits for the one before it, unless the engine was idle.
    ahead = overlaps * (work[len(own) :, 0] > 0) * np.where(np.isnan(own.scheduled), 1.5, 1)
    features = np.column_stack([np.append(decodes, np.ceil(tokens / budget) + ahead), work])
    usable = (end > start) & (features[:, 0] > 0)
    if usable.sum() < len(_PRICED):
        return None
    features, taken, trust = features[usable], (end - start)[usable], np.ones(usable.sum())
    for _ in range(ROUNDS):
        weights = np.sqrt(trust) / taken
        found = non_negative_least_squares(features * weights[:, None], taken * weights)
        errors = np.log(taken / np.maximum(features @ found, 1e-6))
        trust = robust_weights(errors)
    by_name = dict(zip(_PRICED, found.tolist(), strict=True))
    prices = Prices(context_mixed=by_name["context_alone"])._replace(**by_name)
    together = np.ceil(work[: len(own), 0] / np.maximum(decodes, 1))
    sizes = np.arange(1, max(1, together.max()) + 1), np.sort(np.minimum(np.ceil(tokens), budget))
    without, with_prefill = map(Seen.exactly, sizes)
    return Costs(prices, (without, with_prefill), doubt=max(MIN_DOUBT, spread(errors)), from_steps=False)


def prefill_began(traffic: Traffic) -> Array:
    """Without a mark, when it arrived or when the prefill before it ended."""
    firsts = np.append(-np.inf, np.sort(traffic.first_token))
    in_turn = np.maximum(traffic.handed, firsts[np.searchsorted(firsts, traffic.first_token - SAME_STEP_MS) - 1])
    return np.fmin(np.where(np.isnan(traffic.scheduled), in_turn, traffic.scheduled), traffic.first_token)


def _spread(starts: Array, ends: Array, amounts: Array) -> Curve:
    rates = amounts / np.maximum(ends - starts, 1e-3)
    times = np.append(starts, np.maximum(ends, starts + 1e-3))
    order = np.argsort(times, kind="stable")
    going = np.maximum(np.cumsum(np.append(rates, -rates)[order])[:-1], 0)
    return Curve.of_losses(times[order], going * np.diff(times[order]))
