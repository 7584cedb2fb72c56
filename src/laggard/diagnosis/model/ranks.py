"""The ranks' parts of one scheduler's steps, and which rank its peers keep waiting for."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array, floats, rolling_median, spread, stretches
from laggard.diagnosis.evidence import Evidence
from laggard.records.ranks import peer_groups
from laggard.records.rows import Step
from laggard.records.verdicts import Culprit

# Steps in a row; by how many times the step-to-step noise a rank must lag over them; and the ratio that is a lag
# however noisy the ranks are. Sound ranks drift apart for a while too, so a shorter spell needs a larger lag.
PROOFS = ((9, 5.5, 3.0), (45, 3.75, 2.0), (225, 2.0, 1.5))
BEYOND_CHANCE = 9  # Times the noise, over the root of the number of steps.
MIN_LAG = 0.1  # As a logarithm: about 10%.
EDGE_STEPS = 5


class Ranks:
    """Each matrix has a row for each step and a column for each rank."""

    def __init__(self, evidence: Evidence, steps: list[Step]) -> None:
        ticks = {step.step: tick for tick, step in enumerate(steps)}
        rows = [rank for rank in evidence.records.ranks if rank.scheduler == steps[0].scheduler and rank.step in ticks]
        self.gpus = {rank.rank: rank.gpu for rank in rows}
        self.numbers = sorted(self.gpus)
        where = (
            np.array([ticks[rank.step] for rank in rows], dtype=int),
            np.searchsorted(self.numbers, [r.rank for r in rows]),
        )

        def matrix(values: Array) -> Array:
            filled = np.full((len(steps), len(self.numbers)), np.nan)
            filled[where] = values
            return filled

        self.step = matrix(floats(rank.step_ns for rank in rows))
        self.collective = matrix(floats(rank.collective_ns for rank in rows))
        self.sampled = matrix(floats(rank.sampled_collective_ns for rank in rows))
        self.peer_groups = peer_groups(self.numbers, evidence.settings)

    def culprit(self, column: int) -> Culprit:
        rank = self.numbers[column]
        return {"rank": rank, "gpu": self.gpus[rank] or None}


def slowest_peer(working: Array) -> Array:
    """For each step and rank, the longest that another rank worked. A rank's lag is its own time less this."""
    second, slowest = np.partition(working, -2, axis=1)[:, -2:].T
    return np.asarray(np.where(working == slowest[:, None], second[:, None], slowest[:, None]))


def laggards(working: Array) -> Iterator[tuple[int, Array]]:
    """`working` has a row for each step and a column for each of a group of ranks that should do equal work.

    Yields a lagging rank's column, and how long the others waited for it alone in each step. Lag is taken against the
    next slowest, so several ranks with the same extra work accuse nobody; nor does one whose turn it is by chance.
    """
    whole = np.flatnonzero(np.all(working > 0, axis=1))
    if working.shape[1] < 2 or whole.size < PROOFS[0][0]:
        return
    times = working[whole]
    peers = slowest_peer(times)
    for column in np.flatnonzero(np.bincount(times.argmax(axis=1)) > PROOFS[0][0] // 2).tolist():
        own, others = times[:, column], peers[:, column]
        lagging = _lagging(np.log(own / others))
        if lagging.any():
            waited = np.zeros(len(working))
            waited[whole] = np.maximum(own - others, 0) * lagging
            yield column, waited


def _lagging(lag: Array) -> Array:
    # Differences leave out a lag that lasts, so the noise is known even if the rank was slow from the start.
    noise = spread(np.diff(lag)) / np.sqrt(2)
    near, lagging = rolling_median(lag, EDGE_STEPS), np.zeros(lag.size, dtype=bool)
    for width, times_noise, ratio in PROOFS:
        if lag.size < width:
            break
        level = rolling_median(lag, width)
        least = max(min(times_noise * noise, np.log(ratio)), BEYOND_CHANCE * noise / np.sqrt(width), MIN_LAG)
        for first, stop in stretches(level > least):
            # The spell reaches as far as the lag stays above half of its own.
            half = np.median(level[first:stop]) / 2
            low, high = max(0, first - width), min(lag.size, stop + width)
            for start, end in stretches(near[low:high] > half):
                if low + end > first and low + start < stop:
                    lagging[low + start : low + end] = True
    return lagging
