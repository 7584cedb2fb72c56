"""An even sample of one replica's steps, as a table of the work in each and the time that it took."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.model.cost import Batches
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.groups import grouped
from laggard.records.rows import Process, RankStep, Records, Request, Step
from laggard.records.times import SECOND

STRETCH_NS = 10 * SECOND  # Steps are kept or left out by whole stretches.
MAX_STEPS = 30_000
IDLE_NS = 2_000_000


@dataclass(frozen=True)
class StepTable:
    """Of the steps that had work. Times count from the traffic's origin."""

    end: Array
    taken: Array  # From the end of the step before, if that was later than its own start.
    launch: Array  # The first rank's time on its host. NaN without ranks.
    woke: Array
    overlapped: Array  # It was planned before the step before it ended.
    decodes: Array
    decode_tokens: Array
    context: Array
    prefills: Array
    prefill_tokens: Array
    attention: Array
    running: Array
    waiting: Array
    kv_usage: Array
    evicted: Array

    def take(self, rows: Array) -> "StepTable":
        return StepTable(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True)
class Steps:
    table: StepTable
    stride: int  # One stretch in so many was kept.
    groups: int  # Schedulers that worked side by side.


def stride_for(counts: Mapping[int, int], most: int | None = None) -> int:
    """The least stride that keeps at most `most` steps, given the number of steps in each stretch."""
    stride, most = 1, most or MAX_STEPS
    while len(kept := kept_stretches(counts, stride)) > 1 and sum(map(counts.__getitem__, kept)) > most:
        stride *= 2
    return stride


def kept_stretches(stretches: Iterable[int], stride: int) -> list[int]:
    ordered = sorted(stretches)
    return [each for each in ordered if (each - ordered[0]) % stride == 0]


class StepSampler:
    """Takes one replica's rows in time order."""

    def __init__(self, stride: int = 1, most: int | None = None) -> None:
        """With a `stride`, it is given only the stretches that are kept."""
        self._stride, self._most, self._stretches = stride, most, dict[int, Records]()

    def add(self, steps: Iterable[Step], ranks: Iterable[RankStep]) -> None:
        for stretch, own in grouped(steps, lambda step: step.start_ns // STRETCH_NS).items():
            self._stretches.setdefault(stretch, Records()).steps += own
        counts = {key: len(own.steps) for key, own in self._stretches.items()}
        self._stride = max(self._stride, stride_for(counts, self._most))
        self._stretches = {key: self._stretches[key] for key in kept_stretches(self._stretches, self._stride)}
        for rank in ranks:
            if rank.rank == 0 and (kept := self._stretches.get(rank.start_ns // STRETCH_NS)):
                kept.ranks.append(rank)

    def steps(self, processes: list[Process], origin_ns: int, since_ns: int) -> Steps | None:
        rows = Records(processes=processes)
        for kept in self._stretches.values():
            rows.steps += [step for step in kept.steps if step.start_ns >= since_ns]
            rows.ranks += kept.ranks
        evidence = Evidence("", rows, [Request("", origin_ns, origin_ns)])  # A request gives it its origin.
        lives = list(grouped(rows.steps, lambda step: step.scheduler).values())
        if not lives:
            return None
        table = StepTable(*np.hstack([_columns(Timeline(evidence, own)) for own in lives]))
        middles = [(own[0].start_ns + own[-1].end_ns) // 2 for own in lives]
        groups = max(sum(own[0].start_ns <= t_ns <= own[-1].end_ns for own in lives) for t_ns in middles)
        return Steps(table.take(np.argsort(table.end, kind="stable")), self._stride, max(1, groups))


def _columns(timeline: Timeline) -> Array:
    work, ranks = Batches.recorded(timeline), timeline.ranks
    pause = timeline.start - np.append(-np.inf, timeline.delivered[:-1])
    went_on = _went_on(timeline)
    columns = (
        timeline.end / 1e6,
        np.where(went_on, np.diff(timeline.end, prepend=0), timeline.duration) / 1e6,
        (ranks.end - ranks.start)[:, 0] / 1e6 if ranks.numbers else np.full(pause.size, np.nan),
        timeline.woke & ~went_on & (pause > IDLE_NS),
        pause < 0,
        *map(np.rint, (work.size - work.prefills, work.decode_tokens, work.decode_context)),
        *map(np.rint, (work.prefills, work.prefill_tokens, work.prefill_attention)),
        timeline.running,
        timeline.waiting,
        timeline.kv_usage,
        timeline.steps.counts("preempted"),
    )
    has_work = (work.decode_tokens + work.prefill_tokens > 0.5) & (timeline.duration > 0)
    return np.array(columns, dtype=float)[:, has_work & _after_the_cut(timeline.steps)]


def _went_on(timeline: Timeline) -> Array:
    """A full step lists its members anew, so without their requests it would seem to have woken the engine."""
    runs, went_on = timeline.runs, np.zeros(len(timeline.steps), dtype=bool)
    as_before = (runs.prefill == runs.prefill[runs.next]) & (runs.decode == runs.decode[runs.next])
    went_on[runs.stop[(runs.next >= 0) & (runs.stop == runs.first[runs.next]) & as_before]] = True
    return np.asarray(went_on & runs.follows)


def _after_the_cut(steps: Sequence[Step]) -> Array:
    """A range that begins amid a batch knows it from the next full step on, which an export puts elsewhere."""
    first = steps[0]
    since_ns = first.start_ns + FULL_EVERY_NS * (not first.full or any(first.join_decode))
    return np.array([step.start_ns >= since_ns for step in steps])
