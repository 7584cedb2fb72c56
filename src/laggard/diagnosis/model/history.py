"""What earlier windows showed of each engine, so that a short window is judged by a long one."""

from typing import NamedTuple

import numpy as np
from cachetools import FIFOCache

from laggard.diagnosis.arrays import Array, stacked
from laggard.diagnosis.model.timeline import Timeline

KEPT_STEPS = 3000  # Of each kind: with a prefill, and without.
MAX_SCHEDULERS = 32
MAX_KINDS = 1000  # Of requests.
SPELL_STEPS = 31  # Fewer steps than this say nothing of what is usual.
# The columns of a table of steps. The collector stores them, so a change needs a new `VERSION` of the diagnosis.
NUMBER, END_US, HAD_PREFILL, SIZE, TAKEN_NS, FIRST_FEATURE = range(6)


class HitStreak(NamedTuple):
    """Requests of one kind that found their prompts in the prefix cache, one after another."""

    until_ns: int
    share: float  # Of a prompt, the least that was cached.
    tokens: float  # The most cached tokens to expect.


class Reference(NamedTuple):
    """What steps cost at one time, and for how much work that is known. The lists go by feature."""

    prices: tuple[float, ...]
    most: tuple[float, ...]
    least_ns: float  # Less work than was seen may take as long as this.
    shown_us: int  # The middle of that time. Earlier steps are not held to it.


class Spell(NamedTuple):
    """A lasting slowdown, from the end of its first step to the end of its last so far."""

    since_us: int
    until_us: int
    factor: float


class Pace(NamedTuple):
    """What a scheduler has shown that it can do, and when it fell far short of that."""

    best: Reference | None = None
    spells: tuple[Spell, ...] = ()
    goes_on: bool = False  # The last spell has not ended.


def by_kind(steps: Array) -> list[Array]:
    """Those without a prefill, and those with one."""
    return [steps[steps[:, HAD_PREFILL] == had_prefill] for had_prefill in (0, 1)]


def in_order(kinds: list[Array]) -> Array:
    steps = stacked(kinds)
    return steps[np.argsort(steps[:, NUMBER], kind="stable")]


def scheduler_of(timeline: Timeline) -> tuple[str, str]:
    return timeline.evidence.replica, timeline.scheduler


class EngineHistory:
    """Each scheduler's pace and latest sound steps, and when each kind of request last had its prompts cached."""

    knows_all_spells = False

    def __init__(self) -> None:
        self._steps = FIFOCache[tuple[str, str], Array](MAX_SCHEDULERS)
        self.paces = FIFOCache[tuple[str, str], Pace](MAX_SCHEDULERS)
        self.cached = FIFOCache[tuple[str, ...], HitStreak](MAX_KINDS)

    def add(self, replica: str, scheduler: str, steps: Array) -> None:
        """Restores the steps that were learned from earlier."""
        self._steps[replica, scheduler] = steps

    def steps(self, replica: str) -> dict[str, Array]:
        """By scheduler."""
        return {scheduler: steps for (name, scheduler), steps in self._steps.items() if name == replica}

    def has(self, timeline: Timeline) -> bool:
        """Whether it holds enough steps from before these."""
        steps = self._steps.get(scheduler_of(timeline))
        return steps is not None and bool(np.sum(steps[:, NUMBER] < timeline.numbers[0]) >= SPELL_STEPS)

    def with_these(self, timeline: Timeline, steps: Array) -> Array:
        """Remembers the timeline's sound steps, and returns all the steps to learn from."""
        key = scheduler_of(timeline)
        if (older := self._steps.pop(key, None)) is not None:
            first = timeline.numbers[timeline.runs.known.argmax()]  # Those before it hide their members.
            steps = stacked([older[older[:, NUMBER] < first], steps])
        kinds = by_kind(steps)
        self._steps[key] = np.vstack([kind[-KEPT_STEPS:] for kind in kinds])
        return in_order([kind[:: 1 + len(kind) // (2 * KEPT_STEPS)] for kind in kinds])
