"""The stretches in which the engine recorded that a request could not run, for a reason of its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from laggard.diagnosis.cause import Cause, OwnWait
from laggard.diagnosis.evidence import SEAM_NS, Evidence
from laggard.records.groups import grouped
from laggard.records.rows import WIRE, Request, Wait

# A scheduler sees that a wait is over only as it plans a step. Async scheduling adds one more step.
STEPS_TO_NOTICE = 2
LONG_NS = 100_000_000


def own_waits(
    request: Request, evidence: Evidence, causes: Sequence[Cause], in_batch: Iterable[tuple[float, float]]
) -> list[OwnWait]:
    """The waits are sorted and do not overlap. While one of its sequences is `in_batch`, a request is not waiting."""
    rows = [
        wait for name in request.sequences for wait in evidence.waits.get(name, ()) if not _is_doubtful(wait, evidence)
    ]
    if not rows:
        return []
    by_kind, running = {cause.own_wait: cause for cause in causes if cause.own_wait}, sorted(in_batch)
    waits, done_until = list[OwnWait](), float("-inf")
    for row in sorted(_around_subjects(rows), key=lambda row: row.start_ns):
        start, end = max(row.start_ns - evidence.origin_ns, done_until), row.end_ns - evidence.origin_ns
        waits += [OwnWait(*part, by_kind.get(row.kind), row.subject, {}) for part in outside(running, start, end)]
        done_until = max(done_until, end)
    return waits


def _around_subjects(rows: list[Wait]) -> Iterator[Wait]:
    """Another process may record part of a wait again with its subject. That part is cut from the bare row."""
    for own in grouped(rows, lambda row: (row.sequence, row.kind)).values():
        known = sorted((row.start_ns, row.end_ns) for row in own if row.subject)
        for row in own:
            parts = outside([] if row.subject else known, row.start_ns, row.end_ns)
            yield from (replace(row, start_ns=int(start_ns), end_ns=int(end_ns)) for start_ns, end_ns in parts)


def _is_doubtful(wait: Wait, evidence: Evidence) -> bool:
    """It is long only because a step was, and may have been over at once. What made that step long is the cause."""
    is_long = wait.end_ns - wait.start_ns >= LONG_NS
    return is_long and wait.subject != WIRE and lasted_until_a_step(wait.start_ns, wait.end_ns, evidence)


def lasted_until_a_step(start_ns: int, end_ns: int, evidence: Evidence) -> bool:
    """A busy scheduler could not have seen it end any sooner."""
    running = evidence.steps_begun(start_ns - SEAM_NS, end_ns - SEAM_NS)
    return 0 < len(running) <= STEPS_TO_NOTICE and bool((running > 0).all())


def outside(intervals: Iterable[tuple[float, float]], start: float, end: float) -> Iterator[tuple[float, float]]:
    """The parts of a stretch that none of these intervals covers. They are in order of their starts."""
    for first, last in (*intervals, (end, end)):
        if start < min(first, end):
            yield start, min(first, end)
        start = max(start, last)
