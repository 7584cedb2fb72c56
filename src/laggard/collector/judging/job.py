"""What a judge does: it runs the diagnosis on slots, with the rows that it is given and those that it has kept."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from laggard.collector.judging import arrow
from laggard.collector.judging.lessons import Lessons
from laggard.collector.judging.windows import Rows, Windows
from laggard.diagnosis import diagnose
from laggard.diagnosis.columns import Columns
from laggard.records.evidence import slot_of
from laggard.records.groups import grouped
from laggard.records.latency import first_output_ns
from laggard.records.legs import is_on_a_prefill_leg, leg_name
from laggard.records.rows import TABLES, Process, Request, Verdict
from laggard.records.summary import TimeRange
from laggard.store.queries.evidence import KINDS, TAIL_LEVEL, Learned
from laggard.store.write import arrow_table

MAX_REPLICAS = 64  # Whose lessons a judge keeps.


class Source(NamedTuple):
    kind: str
    owner: str | None  # None for everybody's rows.


class Piece(NamedTuple):
    """Rows of one source that were read together, as far as they lie between two times."""

    number: int
    first_ns: int
    last_ns: int
    data: bytes | None  # None if the judge has them.


@dataclass
class Task:
    """Slots of one replica in a row, with what they need besides pieces."""

    replica: str
    slots: list[tuple[TimeRange, bool]]  # When its requests ended, and whether other replicas' are evidence for them.
    processes: list[Process]
    gpus: list[str]  # Those that its ranks may have run on.
    margins_ns: tuple[int, int]
    lessons: list[str]  # Those of earlier slots, oldest first.
    on_prefill_legs: list[Verdict]  # The verdicts on those of its calls.


@dataclass
class Job:
    tasks: list[Task]
    pieces: dict[Source, list[Piece]]
    kept: set[int]  # The numbers of the pieces to keep afterwards, also of earlier jobs.
    later: dict[Source, bytes] = field(default_factory=dict)  # Requests that ended after the evidence of its slots.
    tail_from_ms: dict[str, float] | None = None  # By metric. With this, only the slowest requests are judged.


class Judged(NamedTuple):
    """Of one task."""

    verdicts: bytes
    on_prefill_legs: list[Verdict]
    lessons: list[Learned]


class Judge:
    def __init__(self) -> None:
        self._pieces: dict[int, Columns[Any]] = {}
        self._lessons: dict[str, Lessons] = {}

    def submit(self, job: Job) -> Callable[[], list[Judged]]:
        """As a `JudgeProcess` does, but the work is done by whoever asks for the answer."""
        return partial(self.do, job)

    def close(self) -> None:
        self._pieces.clear()

    def do(self, job: Job) -> list[Judged]:
        for source, pieces in job.pieces.items():
            self._pieces |= {piece.number: _read(source.kind, piece.data) for piece in pieces if piece.data}

        def rows(kind: str, owner: str | None) -> Columns[Any]:
            source = Source(kind, owner)
            pieces = [self._rows_of(kind, piece) for piece in job.pieces.get(source, ())]
            if source in job.later:  # Rows that were read for a later slot would be there twice.
                held, later = Columns.joined(*pieces), _read(kind, job.later[source])
                pieces = [held, later[later.ints("end_ns").searchsorted(held.ints("end_ns").max(initial=0), "right") :]]
            return Columns.joined(*pieces)

        try:
            return [self._judge(task, cache(rows), job) for task in job.tasks]
        finally:
            self._pieces = {number: piece for number, piece in self._pieces.items() if number in job.kept}
            while len(self._lessons) > MAX_REPLICAS:
                del self._lessons[next(iter(self._lessons))]

    def _rows_of(self, kind: str, piece: Piece) -> Columns[Any]:
        rows = self._pieces[piece.number]
        times = rows.ints(TABLES[KINDS[kind].table].time)
        if times[0] < piece.first_ns or times[-1] > piece.last_ns:
            return rows[int(times.searchsorted(piece.first_ns)) : int(times.searchsorted(piece.last_ns, "right"))]
        return rows

    def _judge(self, task: Task, rows: Rows, job: Job) -> Judged:
        windows = Windows(rows, task.replica, task.processes, task.gpus, task.margins_ns)
        lessons = self._lessons[task.replica] = Lessons(
            task.replica, task.lessons, self._lessons.pop(task.replica, None)
        )
        on_legs, verdicts, learned = {leg_name(each): each for each in task.on_prefill_legs}, list[Verdict](), []
        for ends, with_others in task.slots:
            lesson = False, ""
            if requests := windows.requests(ends):
                evidence, history = windows.evidence(ends, requests, with_others), lessons.history(ends.start_ns)
                chosen = requests if job.tail_from_ms is None else _tail(requests, job.tail_from_ms)
                verdicts += diagnose(evidence, chosen, history, on_legs)
                lesson = lessons.learn(history)
            learned.append(Learned(task.replica, slot_of(ends.end_ns - 1), *lesson))
        by_leg = grouped(verdicts, is_on_a_prefill_leg)
        whole = {(each.end_ns, each.id): each for each in by_leg.get(False, ())}.values()
        return Judged(arrow.to_bytes(arrow_table("verdicts", list(whole))), by_leg.get(True, []), learned)


def _read(kind: str, data: bytes) -> Columns[Any]:
    """A request is mostly read as an object, so the store's form of it is let go."""
    row_type, table = TABLES[KINDS[kind].table].row, arrow.from_bytes(data)
    return Columns.of(arrow.objects(row_type, table)) if row_type is Request else arrow.ArrowColumns(row_type, table)


def _tail(requests: Columns[Request], fleets_from_ms: dict[str, float]) -> Columns[Request]:
    """The slowest by any metric, of the fleet or of these alone, and all that did not complete."""
    start_ns, first_ns = requests.ints("start_ns"), requests.ints(first_output_ns)
    by_metric = {
        "e2e": requests.ints("end_ns") - start_ns,
        "ttft": np.where(first_ns > 0, first_ns - start_ns, -1),
        "max_gap": np.maximum(requests.ints("max_gap_ns"), -1),
    }
    chosen = ~requests.equal("outcome", "completed")
    for metric, ns in by_metric.items():
        if (ns >= 0).any():
            own_ns = np.quantile(ns[ns >= 0], TAIL_LEVEL, method="lower")
            chosen |= ns >= np.fmin(own_ns, fleets_from_ms.get(metric, np.inf) * 1e6)
    return requests.take(chosen)
