"""What one slot leaves for those after it, as JSON: a sample of its sound steps, and each engine's pace."""

import math
from collections import deque
from collections.abc import Iterable

import msgspec
import numpy as np

from laggard.diagnosis import EngineHistory
from laggard.diagnosis.arrays import Array, stacked
from laggard.diagnosis.inferred.caching import REMEMBERED_NS
from laggard.diagnosis.model.history import NUMBER, SPELL_STEPS, HitStreak, Pace, by_kind, in_order
from laggard.records.evidence import HISTORY_SLOTS

STEPS_A_SLOT = 50  # Of each kind, with a prefill and without, that are kept for later slots.
KEPT_SPELLS = 8  # Of each scheduler.

Samples = dict[str, Array]  # By scheduler.


class _Outline(msgspec.Struct):
    cached: list[tuple[tuple[str, ...], HitStreak]] = []  # All of `EngineHistory.cached`.
    paces: list[tuple[str, Pace]] = []  # By scheduler, in the order of `EngineHistory.paces`. Each slot hands them on.


class _Lesson(_Outline):
    steps: dict[str, list[list[int]]] = {}  # By scheduler: a sample of its sound steps, as `EngineHistory` holds them.


def lasting_part(lesson: str) -> dict[str, object]:
    """What can change a verdict however much later."""
    paces = msgspec.json.decode(lesson, type=_Outline).paces if lesson else []
    return {name: (pace.best, pace.goes_on and pace.spells[-1]._replace(until_us=0)) for name, pace in paces}


class Lessons:
    """Of one replica's slots so far."""

    def __init__(self, replica: str, earlier: Iterable[str], known: "Lessons | None") -> None:
        """`known` spares reading again the lessons that it has."""
        self._replica, self._last, self._before = replica, "", Samples()
        self._samples: deque[tuple[str, Samples]] = deque(maxlen=HISTORY_SLOTS)
        samples = dict(known._samples) if known else {}
        for text in earlier:
            self._remember(text, samples.get(text))

    def history(self, slot_ns: int) -> EngineHistory:
        history, last = EngineHistory(), msgspec.json.decode(self._last or "{}", type=_Outline)
        for scheduler in dict.fromkeys(name for _, samples in self._samples for name in samples):
            history.add(
                self._replica, scheduler, stacked([own[scheduler] for _, own in self._samples if scheduler in own])
            )
        history.cached.update((kind, it) for kind, it in last.cached if it.until_ns > slot_ns - REMEMBERED_NS)
        history.paces.update(((self._replica, scheduler), pace) for scheduler, pace in last.paces)
        self._before = history.steps(self._replica)
        return history

    def learn(self, history: EngineHistory) -> tuple[bool, str]:
        """From the last `history`, once a slot was judged by it. Whether the lesson has steps, and the lesson or ""."""
        paces = [(name, pace._replace(spells=pace.spells[-KEPT_SPELLS:])) for (_, name), pace in history.paces.items()]
        lesson = _Lesson(sorted(history.cached.items()), paces, _new_steps(self._before, history.steps(self._replica)))
        text = msgspec.json.encode(lesson).decode() if lesson.steps or lesson.cached or lesson.paces else ""
        self._remember(text, _as_arrays(lesson))
        return bool(lesson.steps), text

    def _remember(self, text: str, samples: Samples | None) -> None:
        self._last = text
        if samples := _as_arrays(msgspec.json.decode(text, type=_Lesson)) if samples is None else samples:
            self._samples.append((text, samples))


def _as_arrays(lesson: _Lesson) -> Samples:
    return {scheduler: np.array(rows, dtype=float) for scheduler, rows in lesson.steps.items()}


def _new_steps(before: Samples, after: Samples) -> dict[str, list[list[int]]]:
    """The few sound steps of a long fault are left out, or in time they would push out all that was known."""
    found = {}
    for scheduler, steps in after.items():
        known = before.get(scheduler, steps[:0])[:, NUMBER]
        new = steps[steps[:, NUMBER] > known[known <= steps[:, NUMBER].max(initial=0)].max(initial=-1)]
        if len(new) >= SPELL_STEPS:
            # Every nth, counted from the newest.
            sample = [kind[:: -max(1, math.ceil(len(kind) / STEPS_A_SLOT))] for kind in by_kind(new)]
            found[scheduler] = np.rint(in_order(sample)).astype(np.int64).tolist()
    return found
