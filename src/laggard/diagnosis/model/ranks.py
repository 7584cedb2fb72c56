"""The ranks' parts of one scheduler's steps, and which ranks their peers keep waiting for."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array, middle, places_in, rolling_median, spread, stretches
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.evidence import Evidence
from laggard.records.ranks import peer_groups
from laggard.records.rows import Step
from laggard.records.verdicts import Culprit

# Steps in a row; by how many times the noise a rank must lag over them; and the ratio that is a lag however noisy the
# ranks are. Sound ranks drift apart for a while too, so a shorter spell needs a larger lag. On a shared virtual
# machine they reached 4.5, 3.5, 2.6, 1.7, 0.9 and 0.6 times the noise.
PROOFS = ((9, 5.5, 3.0), (45, 4.25, 2.0), (225, 3.25, 1.7), (450, 2.2, 1.5), (675, 1.5, 1.35), (900, 1.2, 1.25))
BEYOND_CHANCE = 9  # Times the noise, over the root of the number of steps.
MIN_LAG = 0.1  # As a logarithm: about 10%.
STEADY = 0.7  # Of those steps must show it. Drift comes and goes, yet may tip their median.
EDGE_STEPS = 5
NEAR_STEPS = 15
DRIFT_WEIGHT = 1.5  # On sound ranks, medians of NEAR_STEPS steps varied at most 2/3 as much as single steps.
ONE_OFF = 5  # Times the loss in the steps around it.
LEFT_TO_THE_GPU = 0.1  # Of a step. A launch that ends later than that may include the wait for the GPU.


class Ranks:
    """Each matrix has a row for each step and a column for each rank."""

    def __init__(self, evidence: Evidence, steps: Columns[Step]) -> None:
        rows, order = evidence.records.ranks, np.argsort(steps.ints("step"), kind="stable")
        place = places_in(steps.ints("step")[order], rows.ints("step"))
        rows = rows.take(own := (rows.keys("scheduler") == steps.keys("scheduler")[0]) & (place >= 0))
        numbers = np.unique(rows.ints("rank"))
        column, last = np.searchsorted(numbers, rows.ints("rank")), np.zeros(numbers.size, dtype=int)
        last[column] = np.arange(column.size)
        self.numbers: list[int] = numbers.tolist()
        self.gpus: dict[int, str] = dict(zip(self.numbers, rows.objects("gpu")[last], strict=True))
        cells = order[place[own]] * numbers.size + column

        def matrix(values: Array) -> Array:
            filled = np.full(len(steps) * numbers.size, np.nan)
            filled[cells] = values
            return filled.reshape(len(steps), numbers.size)

        self.step = matrix(rows.floats("step_ns"))
        self.collective = matrix(rows.floats("collective_ns"))
        self.sampled = matrix(rows.floats("sampled_collective_ns"))
        self.start = matrix(rows.ints("start_ns") - evidence.origin_ns)  # Both by its own host's clock.
        self.end = matrix(rows.ints("end_ns") - evidence.origin_ns)
        self.off_cpu = self.end - self.start - matrix(rows.floats("cpu_ns"))  # Its main thread.
        self.working = self.step - self.collective
        self.peer_groups = peer_groups(self.numbers, evidence.settings)
        settings = evidence.settings
        self.stages_known = bool(settings.number("stages")) or settings.number("stage_width") == len(self.numbers)

    def culprit(self, column: int) -> Culprit:
        rank = self.numbers[column]
        return {"rank": rank, "gpu": self.gpus[rank] or None}


def median_peer(times: Array) -> Array:
    """For each step and rank, the median of the other ranks' times. A rank's lag is its own time less this."""
    ordered, peers = np.sort(times, axis=1), times.shape[1] - 1

    def nth(place: int) -> Array:
        return np.where(times > ordered[:, [place]], ordered[:, [place]], ordered[:, [place + 1]])

    return np.asarray((nth((peers - 1) // 2) + nth(peers // 2)) / 2)


def laggards(working: Array, stages_known: bool = False) -> Iterator[tuple[int, Array]]:
    """`working` has a row for each step and a column for each of a group of ranks that should do equal work.

    Yields each lagging rank's column, and its share of how long the sound ranks waited in each step. A rank must lag
    behind most of its peers, and then behind all that do not, so uneven work and turns by chance accuse nobody.
    """
    whole = np.flatnonzero(np.all(working > 0, axis=1))
    if working.shape[1] < 2 or whole.size < PROOFS[0][0]:
        return
    times = working[whole]
    slow = np.column_stack([lagging(lag) for lag in np.log(times / median_peer(times)).T])
    slow &= 2 * slow.sum(axis=1, keepdims=True) <= times.shape[1] + 1
    if times.shape[1] > 2:
        sound = np.where(slow, 0, times)
        for column in np.flatnonzero(slow.any(axis=0)).tolist():
            slow[:, column] &= lagging(np.log(times[:, column] / np.delete(sound, column, axis=1).max(axis=1)))
    if not stages_known and _may_be_a_stage(slow):
        return
    for column, ns in waited_for(times, slow):
        waited = np.zeros(len(working))
        waited[whole] = ns
        yield column, waited


def _may_be_a_stage(slow: Array) -> bool:
    """Several ranks that are numbered as one pipeline stage would be, and were slower throughout."""
    always = np.flatnonzero(slow.mean(axis=0) > 0.9).tolist()
    width = len(always)
    return width > 1 and always[-1] - always[0] + 1 == width and always[0] % width == slow.shape[1] % width == 0


def waited_for(times: Array, slow: Array) -> Iterator[tuple[int, Array]]:
    """A step lost what its slowest rank took beyond all the sound ones. The `slow` ranks share that."""
    sound = np.where(slow, 0, times).max(axis=1)
    beyond = np.maximum(times - sound[:, None], 0) * ~slow.all(axis=1, keepdims=True)
    shares = beyond * beyond.max(axis=1, keepdims=True) / np.maximum(beyond.sum(axis=1, keepdims=True), 1e-12)
    for column in np.flatnonzero(shares.any(axis=0)).tolist():
        yield column, without_one_offs(shares[:, column], sound)


def without_one_offs(losses: Array, work: Array) -> Array:
    """A single huge step, such as a first use that compiles, has another cause than the lag around it.

    A slow rank loses a fixed time in each step or a share of its `work`, and a loss that fits either is kept.
    """
    kept, own, work = losses.copy(), losses[losses > 0], np.maximum(work[losses > 0], 1e-12)
    usual = rolling_median(own, NEAR_STEPS)
    most = ONE_OFF * np.maximum(usual, work * rolling_median(own / work, NEAR_STEPS))
    kept[losses > 0] = np.where(own > most, usual, own)
    return kept


def lagging(lag: Array, min_lag: float = MIN_LAG) -> Array:
    """The steps of the spells in which `lag`, the logarithm of a ratio of times, is more than noise and drift."""
    found = np.zeros(lag.size, dtype=bool)
    if np.sum(lag > min_lag) <= PROOFS[0][0] // 2:
        return found
    noise, near = _noise(lag), rolling_median(lag, EDGE_STEPS)
    for width, times_noise, ratio in PROOFS:
        if lag.size < width:
            break
        level = rolling_median(lag, width)
        least = max(min(times_noise * noise, np.log(ratio)), BEYOND_CHANCE * noise / np.sqrt(width), min_lag)
        steady = near_sum(near > least / 2, width) >= STEADY * width
        for first, stop in stretches((level > least) & steady):
            # The spell reaches as far as the lag stays above half of its own.
            half = np.median(level[first:stop]) / 2
            low, high = max(0, first - width), min(lag.size, stop + width)
            for start, end in stretches(near[low:high] > half):
                if low + end > first and low + start < stop:
                    found[low + start : low + end] = True
    return found


def _noise(lag: Array) -> float:
    """Differences leave out a lag that lasts, so the noise is known even if the rank was slow from the start."""
    blocks = lag[: lag.size - lag.size % NEAR_STEPS].reshape(-1, NEAR_STEPS)
    drift = spread(np.diff(middle(blocks))) if len(blocks) >= NEAR_STEPS else 0
    return float(max(spread(np.diff(lag)), DRIFT_WEIGHT * drift) / np.sqrt(2))


def near_sum(values: Array, width: int) -> Array:
    """For each row, the sum of the `width` rows around it. At either end the window stays whole."""
    totals = np.cumsum(np.concatenate([np.zeros((1, *values.shape[1:])), values]), axis=0)
    first = np.clip(np.arange(len(values)) - width // 2, 0, max(0, len(values) - width))
    return np.asarray(totals[np.minimum(first + width, len(values))] - totals[first])
