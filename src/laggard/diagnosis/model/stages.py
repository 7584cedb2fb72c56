"""Which pipeline stage fell behind. Stages may differ by design, so each is held to what it takes at its best."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array, rolling_median
from laggard.diagnosis.model.cost import Batches, CostModel
from laggard.diagnosis.model.history import SPELL_STEPS
from laggard.diagnosis.model.ranks import Ranks, lagging, median_peer, without_one_offs
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.verdicts import Basis

AT_ITS_BEST = 0.03  # The share of steps that shows it.
MIN_LAG = 0.3  # As a logarithm. Shares move with the load: only a stage with nothing queued waits for its launch.


class SlowStage(NamedTuple):
    columns: list[int]
    ns: Array  # For each tick, how much longer it took than its usual share.
    basis: Basis


def slow_stages(timeline: Timeline) -> Iterator[SlowStage]:
    ranks = timeline.ranks
    if len(ranks.peer_groups) < 2:
        return
    is_timed = not np.isnan(ranks.working).all()
    # A stage's quickest rank stands for it, since one that lags behind its own peers is found as such.
    times = _of_stages(ranks, ranks.working) if is_timed else _between_hand_overs(ranks, timeline.inputs_from)
    seen = np.all(times > 0, axis=1) & timeline.runs.known & (timeline.size > 0)
    if seen.sum() < 2 * SPELL_STEPS:
        return
    times, batches = times[seen], Batches(*(values[seen] for values in Batches.recorded(timeline)))
    excess = np.column_stack([_over_its_best(own, batches) for own in times.T])
    lags = excess - np.maximum(median_peer(excess), 0)
    for columns, own, lag in zip(ranks.peer_groups, times.T, lags.T, strict=True):
        if (slow := lagging(lag, MIN_LAG) & (lag > 0)).any():
            ns, usual = np.zeros(seen.size), own * np.exp(-lag)
            ns[seen] = without_one_offs((own - usual) * slow, usual)
            yield SlowStage(columns, ns, "measured" if is_timed else "inferred")


def _of_stages(ranks: Ranks, values: Array) -> Array:
    return np.column_stack([np.fmin.reduce(values[:, group], axis=1) for group in ranks.peer_groups])


def _between_hand_overs(ranks: Ranks, inputs_from: Array) -> Array:
    """A GPU's step includes its wait for the stage before, so its own part begins when that stage is done.

    The first stage waits likewise for the last, which samples the tokens that it reads.
    """
    lengths = np.nan_to_num(ranks.step)
    total = np.cumsum(lengths, axis=0)
    # A GPU begins a step when it is launched, or else when it has finished the one before.
    done = total + np.fmax.accumulate(ranks.start - (total - lengths), axis=0)
    done = _of_stages(ranks, done)
    sampled = np.nan_to_num(np.append(done[:, -1], np.nan), nan=-np.inf)[inputs_from, None]
    if np.mean(done[:, :1] < sampled) > AT_ITS_BEST:  # Then that wait is not within its steps.
        sampled[:] = -np.inf
    return np.asarray(np.minimum(_of_stages(ranks, ranks.step), np.diff(done, axis=1, prepend=sampled)))


def _over_its_best(times: Array, batches: Batches) -> Array:
    """The logarithm of a stage's time over its best. Its share depends on the work, so it has its own cost model."""
    excess = np.log(times / np.maximum(CostModel.of(batches, times).predict(batches), 1))
    return np.asarray(excess - np.quantile(rolling_median(excess, SPELL_STEPS), AT_ITS_BEST))
