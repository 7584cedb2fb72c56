"""Runs the diagnosis on evidence as the store wrote it. A judge's process loads this, and nothing of the store."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from laggard.diagnosis import EngineHistory, diagnose
from laggard.diagnosis.arrays import Array, stacked
from laggard.diagnosis.inferred.caching import REMEMBERED_NS
from laggard.diagnosis.model.history import NUMBER, SPELL_STEPS, HitStreak, Pace, by_kind, in_order
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.evidence import (
    GPU_HISTORY_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    HISTORY_SLOTS,
    LATER_NS,
    LISTED_WITHIN_NS,
    SLOT_NS,
    UNLISTED_NS,
    evidence_range_ns,
)
from laggard.records.legs import leg_name
from laggard.records.rows import OF_PROCESSES, TABLES, UNTIMED, GpuSample, Process, Records, Request, Verdict
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE
from laggard.runtime.codec import from_lines, to_lines

STEPS_A_SLOT = 50  # Of each kind, with a prefill and without, that are kept for later slots.
KEPT_SPELLS = 8  # Of each scheduler.
# With the time, these put rows in one order, however they were stored.
_TIES = {
    "requests": ("id", "replica", "start_ns"),
    "running": ("id", "replica", "start_ns"),
    "steps": ("scheduler", "step"),
    "ranks": ("scheduler", "step", "rank"),
    "pauses": ("process", "kind", "end_ns"),
    "waits": ("sequence", "kind"),
    "host": ("process",),
    "gauges": ("replica",),
    "gpus": ("uuid",),
    "processes": ("process", "host"),
}


@dataclass
class Job:
    """Slots of one replica, in a row. Rows are JSON lines, by table."""

    replica: str
    slots: list[tuple[int, bool]]  # Each one's start, and whether other replicas' requests are evidence for it.
    evidence: dict[str, bytes]
    margins_ns: tuple[int, int]
    lessons: list[tuple[int, str]]  # Those of earlier slots, oldest first.
    others: dict[str, bytes] = field(default_factory=dict)
    on_prefill_legs: bytes = b""  # The verdicts on those of its calls.


class Judged(NamedTuple):
    verdicts: bytes
    lessons: list[tuple[int, bool, str]]  # Each slot's start, whether its lesson has steps, and the lesson or "".


class _Lesson(msgspec.Struct):
    """What one slot leaves for those after it."""

    steps: dict[str, list[list[int]]] = {}  # By scheduler: a sample of its sound steps, as `EngineHistory` holds them.
    cached: list[tuple[tuple[str, ...], HitStreak]] = []  # All of `EngineHistory.cached`.
    paces: list[tuple[str, Pace]] = []  # By scheduler, in the order of `EngineHistory.paces`. Each slot hands them on.


def lasting_part(lesson: str) -> dict[str, object]:
    """What can change a verdict however much later."""
    paces = msgspec.json.decode(lesson, type=_Lesson).paces if lesson else []
    return {name: (pace.best, pace.goes_on and pace.spells[-1]._replace(until_us=0)) for name, pace in paces}


def judge(job: Job) -> Judged:
    """It empties the job, to hold each row once."""
    windows = Windows(_records(job.evidence), _records(job.others), job.margins_ns)
    samples_by_slot: deque[dict[str, Array]] = deque(maxlen=HISTORY_SLOTS)
    last, verdicts, lessons = _Lesson(), list[Verdict](), []
    on_legs = {leg_name(each): each for each in from_lines(Verdict, job.on_prefill_legs)}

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
                job.replica, scheduler, stacked([each[scheduler] for each in samples_by_slot if scheduler in each])
            )
        history.cached.update((kind, it) for kind, it in last.cached if it.until_ns > slot_ns - REMEMBERED_NS)
        history.paces.update(((job.replica, scheduler), pace) for scheduler, pace in last.paces)
        before = history.steps(job.replica)
        verdicts += diagnose(windows.evidence(slot_ns, with_others), requests, history, on_legs)
        paces = [(name, pace._replace(spells=pace.spells[-KEPT_SPELLS:])) for (_, name), pace in history.paces.items()]
        last = _Lesson(_new_steps(before, history.steps(job.replica)), sorted(history.cached.items()), paces)
        remember(last)
        text = msgspec.json.encode(last).decode() if last.steps or last.cached or last.paces else ""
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


class Windows:
    """Cuts one slot's evidence out of the rows that were loaded for several slots."""

    def __init__(self, own: Records, others: Records, margins_ns: tuple[int, int]) -> None:
        """`margins_ns` say how far before and after the scheduler's clock the ranks' clocks may be."""
        self._own, self._others, self._margins_ns = own, others, margins_ns
        for records in (own, others):
            for table, ties in _TIES.items():
                getattr(records, table).sort(key=attrgetter(TABLES[table].time, *ties))

    def requests(self, slot_ns: int) -> list[Request]:
        """Those that the slot's verdicts are on."""
        ended = _within(self._own, "requests", TimeRange(slot_ns, slot_ns + SLOT_NS))
        return [request for request in ended if request.finish_reason != UNTIMED]

    def evidence(self, slot_ns: int, with_others: bool) -> Records:
        own, requests = self._own, self.requests(slot_ns)
        time = TimeRange(*evidence_range_ns(slot_ns, min(request.start_ns for request in requests)))
        seen = time.widened(FULL_EVERY_NS, 0).widened(*self._margins_ns)
        records = Records(
            steps=_within(own, "steps", time.widened(FULL_EVERY_NS, 0)),
            gauges=_within(own, "gauges", time),
            processes=_described(_within(own, "processes", time.widened(MINUTE, LATER_NS)), seen),
            **{table: _within(own, table, seen) for table in OF_PROCESSES},
        )
        history = _within(own, "requests", TimeRange(time.start_ns - HISTORY_NS, time.start_ns))[-HISTORY_REQUESTS:]
        present, records.running = _present(own, slot_ns, time, history)
        records.requests = history + present
        records.gpus = self._gpus(records, seen)
        if with_others:
            finished, running = _present(self._others, slot_ns, time, [])
            records.requests += finished + running
        return records

    def _gpus(self, records: Records, seen: TimeRange) -> list[GpuSample]:
        """With no steps they go back to the first of its requests, to show what the GPUs usually do."""
        if not records.steps:
            first_ns = min(seen.start_ns, records.requests[0].start_ns)
            seen = seen._replace(start_ns=max(first_ns, seen.start_ns + FULL_EVERY_NS - GPU_HISTORY_NS))
        return _within(self._own, "gpus", seen)


def _within(records: Records, table: str, time: TimeRange) -> list[Any]:
    rows: list[Any] = getattr(records, table)
    key: Callable[[Any], int] = attrgetter(TABLES[table].time)
    return rows[bisect_left(rows, time.start_ns, key=key) : bisect_left(rows, time.end_ns, key=key)]


def _present(
    records: Records, slot_ns: int, time: TimeRange, earlier: list[Request]
) -> tuple[list[Request], list[Request]]:
    """The finished and the running requests of that time.

    One that ends later is seen as a heartbeat listed it, so that its end changes no earlier verdict. Only one that no
    heartbeat listed is seen as it ended.
    """
    finished = _within(records, "requests", time._replace(end_ns=max(time.end_ns, slot_ns + SLOT_NS)))
    ended = set(map(_name, earlier + finished))
    running = {_name(row): row for row in _within(records, "running", time) if _name(row) not in ended}
    listed = {name for name, row in running.items() if row.end_ns >= time.end_ns - LISTED_WITHIN_NS}
    later = _within(records, "requests", TimeRange(max(time.end_ns, slot_ns + SLOT_NS), time.end_ns + LATER_NS))
    unlisted = [row for row in later if row.start_ns < time.end_ns - UNLISTED_NS and _name(row) not in listed]
    for row in unlisted:
        running.pop(_name(row), None)
    return finished + unlisted, list(running.values())


def _name(request: Request) -> tuple[str, str, int]:
    """A joined request begins when its client saw it begin, and its running rows when the engine did."""
    return request.replica, request.id, request.arrival_ns or request.start_ns


def _described(processes: list[Process], time: TimeRange) -> list[Process]:
    """The last row of each by then. If there is none, as in a recording that lists them at its end, the next."""
    by_then = [process for process in processes if process.t_ns < time.end_ns] or processes[::-1]
    return sorted({(each.process, each.pid): each for each in by_then}.values(), key=attrgetter("t_ns", "process"))
