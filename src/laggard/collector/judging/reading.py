"""Makes a job of some runs of slots: it works out what evidence they need, and reads what the judge lacks."""

from collections.abc import Iterator, Mapping
from typing import Any

from laggard.collector.judging import arrow
from laggard.collector.judging.job import Job, Source, Task
from laggard.collector.judging.pieces import Pieces
from laggard.records.batches import FULL_EVERY_NS
from laggard.records.evidence import (
    GPU_HISTORY_NS,
    HISTORY_NS,
    HISTORY_REQUESTS,
    MAX_OTHERS,
    described_range,
    evidence_range,
    hull,
    slot_of,
)
from laggard.records.groups import grouped
from laggard.records.rows import OF_PROCESSES, Process
from laggard.records.summary import TimeRange
from laggard.store.database import Database
from laggard.store.queries import evidence
from laggard.store.queries.hosts import on_every_clock
from laggard.store.queries.slots import Slot

FINISHED = ("requests", "legs")


def ends_of(slots: list[Slot]) -> TimeRange:
    return TimeRange(slots[0].start_ns, slots[-1].ends.end_ns)


def read_job(
    database: Database, pieces: Pieces, runs: list[list[Slot]], lessons: Mapping[str, list[str]], tail_only: bool
) -> Job:
    """The runs are of different replicas, and end with the same slot. For the tail, a run is judged as one slot."""
    spans = {run[0].replica: _span(run, tail_only) for run in runs}
    whole = hull(spans.values())
    processes = _processes(database, pieces, spans, described_range(whole))
    # Ranks may be on other hosts.
    seen = {
        name: on_every_clock(database, processes[name], span.widened(FULL_EVERY_NS, 0)) for name, span in spans.items()
    }
    with_others = set() if tail_only else _with_others(database, [slot for run in runs for slot in run])
    shared = [hull(slot.evidence for slot in with_others)] if with_others else []

    # Running requests first, since one that ends between the two queries would otherwise be in neither.
    for kind in ("running", *FINISHED):
        pieces.need({Source(kind, name): span for name, span in spans.items()})
        pieces.need({Source(kind, None): span for span in shared})
    pieces.need({Source("steps", name): span.widened(FULL_EVERY_NS, 0) for name, span in spans.items()})
    pieces.need({Source(kind, name): span for kind in OF_PROCESSES for name, span in seen.items()})
    pieces.need({Source("gauges", None): whole})
    for name, span in spans.items():
        pieces.need(dict(_history(database, pieces, name, span)))
    gpus: dict[Source, TimeRange] = {}
    for run in runs:
        for source, span in _gpus(pieces, run, processes[run[0].replica], seen[run[0].replica]):
            gpus[source] = hull([span, gpus.get(source, span)])  # Replicas may share a GPU or a host.
    pieces.need(gpus)

    def task(run: list[Slot]) -> Task:
        name = run[0].replica
        slots = [(ends_of(run), False)] if tail_only else [(slot.ends, slot in with_others) for slot in run]
        before_ns = max(0, spans[name].start_ns - FULL_EVERY_NS - seen[name].start_ns)
        margins_ns = before_ns, seen[name].end_ns - whole.end_ns
        on_legs = evidence.on_prefill_legs(database, name, ends_of(run)) if any(it.with_legs for it in run) else []
        return Task(name, slots, processes[name], sorted(pieces.gpus(name)), margins_ns, lessons[name], on_legs)

    later = dict(_later(database, pieces, list(spans), whole.end_ns))
    for span in shared:
        later.update(_later(database, pieces, None, span.end_ns))
    ends = hull(map(ends_of, runs))
    tail_from_ms = evidence.tail_from_ms(database, ends) if tail_only else None
    return Job(list(map(task, runs)), *pieces.hand_over(ends.end_ns - ends.start_ns), later, tail_from_ms)


def _span(run: list[Slot], as_one: bool) -> TimeRange:
    return hull(evidence_range(ends_of(run), slot.first_start_ns) if as_one else slot.evidence for slot in run)


def _with_others(database: Database, slots: list[Slot]) -> set[Slot]:
    """A part of a peer's load would make it look idle, so a slot gets all of the others' requests or none."""
    if not (slots := [slot for slot in slots if slot.may_read_others()]):
        return set()
    first_ns, until_ns = hull(slot.evidence for slot in slots)
    counts = evidence.requests_by_slot(database, TimeRange(slot_of(first_ns), until_ns))

    def has_few(slot: Slot) -> bool:
        since_ns = slot_of(slot.evidence.start_ns)
        return (
            sum(n for name, t_ns, n in counts if name != slot.replica and since_ns <= t_ns <= slot.start_ns)
            <= MAX_OTHERS
        )

    return set(filter(has_few, slots)) if len({name for name, _, _ in counts}) > 1 else set()


def _processes(
    database: Database, pieces: Pieces, replicas: dict[str, TimeRange], time: TimeRange
) -> dict[str, list[Process]]:
    """They are few, and needed here too."""
    rows = (
        arrow.objects(Process, evidence.rows(database, "processes", replicas, time))
        if pieces.has_rows("processes", time.start_ns)
        else []
    )
    return {replica: list[Process]() for replica in replicas} | grouped(rows, lambda process: process.replica)


def _history(database: Database, pieces: Pieces, replica: str, span: TimeRange) -> Iterator[tuple[Source, TimeRange]]:
    """The requests before its evidence, which show what is usual."""
    for kind in (kind for kind in FINISHED if pieces.has_rows(kind, 0)):
        source, oldest_ns = Source(kind, replica), max(0, span.start_ns - HISTORY_NS)
        earlier = (times := pieces.times(source))[: times.searchsorted(span.start_ns)]
        if earlier.size >= HISTORY_REQUESTS:
            oldest_ns = int(earlier[-HISTORY_REQUESTS])
        elif not pieces.reaches_back_to(source, oldest_ns):
            oldest_ns = evidence.history_from_ns(database, kind, replica, span.start_ns)
        yield source, span._replace(start_ns=oldest_ns)


def _gpus(
    pieces: Pieces, run: list[Slot], processes: list[Process], seen: TimeRange
) -> Iterator[tuple[Source, TimeRange]]:
    """Those of its ranks, and those of its hosts for a slot that may have no steps."""
    replica = run[0].replica
    yield from ((Source("gpus", uuid), seen) for uuid in pieces.gpus(replica))
    steps = pieces.times(Source("steps", replica))
    if any(first == stop for first, stop in (steps.searchsorted(slot.ends) for slot in run)):
        for host in {replica, *(process.host for process in processes)}:
            yield Source("gpus of a host", host), seen.widened(GPU_HISTORY_NS, 0)


def _later(
    database: Database, pieces: Pieces, replicas: list[str] | None, from_ns: int
) -> Iterator[tuple[Source, bytes]]:
    for kind in (kind for kind in FINISHED if pieces.has_rows(kind, from_ns)):
        found = evidence.later_requests(database, kind, replicas, from_ns)
        by_owner: dict[Any, Any] = {None: found} if replicas is None else arrow.split(found, "replica")
        yield from ((Source(kind, owner), arrow.to_bytes(rows)) for owner, rows in by_owner.items())
