"""What steps cost throughout a recording, so that each window of it is judged by the whole.

A fault that outlasts a window would otherwise pass for what is usual there.
"""

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.model.history import (
    KEPT_STEPS,
    NUMBER,
    SPELL_STEPS,
    EngineHistory,
    HitStreak,
    by_kind,
    in_order,
)
from laggard.diagnosis.model.timeline import Timeline


class _EvenSample:
    """Every nth of the rows added, with n doubled whenever they become too many."""

    def __init__(self, width: int) -> None:
        self.rows: Array = np.empty((0, width))
        self._seen, self._stride = 0, 1

    def add(self, rows: Array) -> None:
        self.rows = np.vstack([self.rows, rows[-self._seen % self._stride :: self._stride]])
        self._seen += len(rows)
        while len(self.rows) > 2 * KEPT_STEPS:
            self.rows, self._stride = self.rows[::2], 2 * self._stride


class Survey(EngineHistory):
    """Diagnose every window with this, in time order, to gather each scheduler's sound steps."""

    def __init__(self) -> None:
        super().__init__()
        self._samples: dict[tuple[str, str], list[_EvenSample]] = {}  # Of steps without a prefill, and with one.
        self._until_ns: dict[tuple[str, str], int] = {}

    def has(self, timeline: Timeline) -> bool:
        """A window without sound steps then adds nothing, rather than its suspect ones."""
        return True

    def with_these(self, timeline: Timeline, steps: Array) -> Array:
        key = _scheduler(timeline)
        start_ns = {step.step: step.start_ns for step in timeline.steps}
        timed = steps.copy()  # Start times take the place of the numbers, which begin again with a restart.
        timed[:, NUMBER] = [start_ns.get(number, 0) for number in steps[:, NUMBER].tolist()]
        new = timed[timed[:, NUMBER] > self._until_ns.get(key, 0)]  # Windows overlap.
        self._until_ns[key] = max(self._until_ns.get(key, 0), timeline.steps[-1].start_ns)
        samples = self._samples.setdefault(key, [_EvenSample(steps.shape[1]) for _ in range(2)])
        for sample, kind in zip(samples, by_kind(new), strict=True):
            sample.add(kind)
        return steps[:0]  # The survey's own verdicts are not used, so no costs are fitted for them.

    def sound_steps(self, timeline: Timeline) -> Array | None:
        """In time order, unless they are too few to learn from."""
        kinds = [sample.rows for sample in self._samples.get(_scheduler(timeline), ())]
        return in_order(kinds) if sum(map(len, kinds)) >= SPELL_STEPS else None


class Surveyed(EngineHistory):
    """For one window. It changes nothing in the survey, so a verdict is the same whichever others are asked for."""

    def __init__(self, survey: Survey, cached_before: dict[tuple[str, ...], HitStreak]) -> None:
        super().__init__()
        self._survey = survey
        self.cached.update(cached_before)

    def has(self, timeline: Timeline) -> bool:
        return self._survey.sound_steps(timeline) is not None

    def with_these(self, timeline: Timeline, steps: Array) -> Array:
        surveyed = self._survey.sound_steps(timeline)
        return super().with_these(timeline, steps) if surveyed is None else surveyed


def _scheduler(timeline: Timeline) -> tuple[str, str]:
    return timeline.evidence.replica, timeline.scheduler
