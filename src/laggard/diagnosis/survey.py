"""What steps cost throughout a recording, so that each window of it is judged by the whole.

A fault that outlasts a window would otherwise pass for what is usual there.
"""

import numpy as np

from laggard.diagnosis.arrays import Array, stacked, widened
from laggard.diagnosis.model.history import (
    END_US,
    FIRST_FEATURE,
    KEPT_STEPS,
    NUMBER,
    SPELL_STEPS,
    EngineHistory,
    HitStreak,
    by_kind,
    in_order,
    scheduler_of,
)
from laggard.diagnosis.model.ranks import near_sum
from laggard.diagnosis.model.timeline import Timeline

ENOUGH_STEPS = 100  # With a kind of work, to learn its price.


class _EvenSample:
    """Every nth of the rows added, with n doubled whenever they become too many."""

    def __init__(self, width: int) -> None:
        self.rows: Array = np.empty((0, width))
        self._seen, self._stride = 0, 1

    def add(self, rows: Array) -> None:
        self.rows = stacked([self.rows, rows[-self._seen % self._stride :: self._stride]])
        self._seen += len(rows)
        while len(self.rows) > 2 * KEPT_STEPS:
            self.rows, self._stride = self.rows[::2], 2 * self._stride


class Survey(EngineHistory):
    """Diagnose every window with this, in time order, to gather each scheduler's sound steps and slow spells."""

    def __init__(self) -> None:
        super().__init__()
        self._samples: dict[tuple[str, str], list[_EvenSample]] = {}  # Of steps without a prefill, and with one.
        self._until_us: dict[tuple[str, str], int] = {}

    def has(self, timeline: Timeline) -> bool:
        """A window without sound steps then adds nothing, rather than its suspect ones."""
        return True

    def with_these(self, timeline: Timeline, steps: Array) -> Array:
        key = scheduler_of(timeline)
        new = _by_time(steps[steps[:, END_US] > self._until_us.get(key, 0)])  # Windows overlap.
        self._until_us[key] = max(self._until_us.get(key, 0), int(timeline.steps.ints("end_ns")[-1]) // 1000)
        samples = self._samples.setdefault(key, [_EvenSample(steps.shape[1]) for _ in range(2)])
        for sample, kind in zip(samples, by_kind(new), strict=True):
            sample.add(kind)
        return super().with_these(timeline, steps)  # Spells are found as a collector finds them.

    def sound_steps(self, timeline: Timeline) -> Array | None:
        """In time order, unless they are too few to learn from."""
        kinds = [sample.rows for sample in self._samples.get(scheduler_of(timeline), ())]
        return in_order(kinds) if sum(map(len, kinds)) >= SPELL_STEPS else None


class Surveyed(EngineHistory):
    """One window's history. It leaves the survey as it is, so no verdict depends on which others are asked for."""

    knows_all_spells = True

    def __init__(self, survey: Survey, cached_before: dict[tuple[str, ...], HitStreak]) -> None:
        super().__init__()
        self._survey = survey
        self.paces.update(survey.paces)
        self.cached.update(cached_before)

    def has(self, timeline: Timeline) -> bool:
        return self._survey.sound_steps(timeline) is not None

    def with_these(self, timeline: Timeline, steps: Array) -> Array:
        surveyed = self._survey.sound_steps(timeline)
        if surveyed is None:
            return super().with_these(timeline, steps)
        # The sample may miss a rare kind of work. Its steps, and those around them, then come from the window.
        is_rare = np.count_nonzero(widened(surveyed, steps.shape[1])[:, FIRST_FEATURE:], axis=0) < ENOUGH_STEPS
        own = steps[near_sum(steps[:, FIRST_FEATURE:] @ is_rare, SPELL_STEPS) > 0]
        return in_order([surveyed, _by_time(own[~np.isin(own[:, END_US], surveyed[:, END_US])])])


def _by_time(steps: Array) -> Array:
    """Times take the place of the numbers, which begin again with a restart."""
    timed = steps.copy()
    timed[:, NUMBER] = steps[:, END_US]
    return timed
