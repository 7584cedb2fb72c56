"""How steps pass through a pipeline, worked out from when each could begin and when it ended.

Each stage takes one step at a time, in order. A full pipeline therefore ends a step in the time of one stage, and a
lone step takes the time of all. Only the time of all stages together says what the step's work cost.
"""

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.model.runs import Runs


def inputs_from(runs: Runs) -> Array:
    """For each tick, the latest one that made a token which its decodes read, or else -1."""
    ticks = np.arange(runs.known.size)
    found = np.full(ticks.size, -1)
    before = np.flatnonzero((runs.next >= 0) & (runs.decode[runs.next] > 0))
    np.maximum.at(found, runs.first[runs.next[before]], runs.stop[before] - 1)
    decodes = (runs.decode > 0).astype(float)
    goes_on = runs.total(decodes) > np.bincount(runs.first, decodes, ticks.size)
    return np.where(goes_on, ticks - 1, found)


def passages(ready: Array, end: Array, stages: int) -> tuple[Array, Array]:
    """When each step entered the first stage, and its time in all of them, without its waits between them."""
    free, entered, taken = [-np.inf] * stages, [], []
    for at, until in zip(ready.tolist(), end.tolist(), strict=True):
        at = free[0] = max(at, free[0])
        # From the last stage that it had to wait for, it went straight through.
        each = min((until - since) / (stages - stage) for stage, since in enumerate(free))
        entered.append(at)
        taken.append(each * stages)
        for stage, since in enumerate(free):
            at = free[stage] = max(at, since) + each
    return np.array(entered), np.array(taken)
