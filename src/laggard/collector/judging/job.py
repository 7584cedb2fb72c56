"""Runs the diagnosis on evidence as the store wrote it. A judge's process loads this, and nothing of the store."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from laggard.collector.judging.window import Windows
from laggard.diagnosis import EngineHistory, diagnose
from laggard.diagnosis.arrays import Array
from laggard.diagnosis.inferred.caching import REMEMBERED_NS
from laggard.diagnosis.model.history import NUMBER, SPELL_STEPS, HitStreak, by_kind, in_order
from laggard.records.rows import TABLES, Records, Verdict
from laggard.records.slots import HISTORY_SLOTS
from laggard.runtime.codec import from_lines, to_lines

STEPS_A_SLOT = 50  # Of each kind, with a prefill and without, that are kept for later slots.


@dataclass
class Job:
    """Slots of one replica, in a row. Rows are JSON lines, by table."""

    replica: str
    slots: list[tuple[int, bool]]  # Each one's start, and whether other replicas' requests are evidence for it.
    evidence: dict[str, bytes]
    margins_ns: tuple[int, int]
    lessons: list[tuple[int, str]]  # Those of earlier slots, oldest first.
    others: dict[str, bytes] = field(default_factory=dict)


class Judged(NamedTuple):
    verdicts: bytes
    lessons: list[tuple[int, bool, str]]  # Each slot's start, whether its lesson has steps, and the lesson or "".


class _Lesson(msgspec.Struct):
    """What one slot leaves for those after it."""

    steps: dict[str, list[list[int]]] = {}  # By scheduler: a sample of its sound steps, as `EngineHistory` holds them.
    cached: list[tuple[tuple[str, ...], HitStreak]] = []  # All of `EngineHistory.cached`.


def judge(job: Job) -> Judged:
    """It empties the job, to hold each row once."""
    windows = Windows(_records(job.evidence), _records(job.others), job.margins_ns)
    samples_by_slot: deque[dict[str, Array]] = deque(maxlen=HISTORY_SLOTS)
    last, verdicts, lessons = _Lesson(), list[Verdict](), []

    def remember(lesson: _Lesson) -> None:
        if lesson.steps:
            samples_by_slot.append({scheduler: np.array(rows, dtype=float) for scheduler, rows in lesson.steps.items()})

    for _, text in job.lessons:
        remember(last := msgspec.json.decode(text, type=_Lesson))
    for slot_ns, with_others in job.slots:
        if not (requests := windows.requests(slot_ns)):
            lessons.append((slot_ns, False, ""))
            continue
        history = EngineHistory()
        for scheduler in dict.fromkeys(name for samples in samples_by_slot for name in samples):
            history.add(
                job.replica, scheduler, np.vstack([each[scheduler] for each in samples_by_slot if scheduler in each])
            )
        history.cached = {kind: streak for kind, streak in last.cached if streak.until_ns > slot_ns - REMEMBERED_NS}
        before = history.steps(job.replica)
        verdicts += diagnose(windows.evidence(slot_ns, with_others), requests, history)
        remember(last := _Lesson(_new_steps(before, history.steps(job.replica)), sorted(history.cached.items())))
        text = msgspec.json.encode(last).decode() if last.steps or last.cached else ""
        lessons.append((slot_ns, bool(last.steps), text))
    return Judged(to_lines(verdicts), lessons)


def _records(lines: dict[str, bytes]) -> Records:
    records = Records()
    while lines:
        table, own = lines.popitem()
        setattr(records, table, from_lines(TABLES[table].row, own))
    return records


def _new_steps(before: dict[str, Array], after: dict[str, Array]) -> dict[str, list[list[int]]]:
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
