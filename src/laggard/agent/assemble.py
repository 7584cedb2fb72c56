"""Makes one request's row and trace from the front end's events and the scheduler's steps."""

import math
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from laggard.agent.sequences import Sequence, Sequences
from laggard.records import wire
from laggard.records.latency import note_chunks
from laggard.records.rows import INSTANTS, PROXY, Process, Request, Trace

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}")


@dataclass(slots=True)
class OpenRequest:
    opened: wire.Opened
    chunk_ns: "array[int]" = field(default_factory=lambda: array("q"))
    chunk_tokens: list[int] = field(default_factory=list)  # As small as an array, since small numbers are shared.
    chunks_lost: bool = False

    def add(self, chunks: wire.Chunks) -> None:
        self.chunks_lost |= chunks.offset != len(self.chunk_ns)
        if not self.chunks_lost:
            self.chunk_ns.fromlist([*chunks.chunk_ns])  # Twice as fast as `extend`.
            self.chunk_tokens += chunks.chunk_tokens

    @property
    def sequences(self) -> list[str]:
        return list(self.opened.engine_ids) or [self.opened.id]


def assemble(
    request: OpenRequest, ended: wire.Ended | None, now_ns: int, process: Process, steps: Sequences, offset_ns: int
) -> tuple[Request, Trace]:
    """Without `ended` it is still running at `now_ns`. The trace's chunk times are left monotonic, as few are kept."""
    row = _from_front_end(request.opened, ended, now_ns, process)
    names = [] if process.process == PROXY else request.sequences
    token_ns = _add_steps(row, [steps.by_id.get(name) for name in names], steps)
    if ended:
        _prefer_own_marks(row, ended)
    if row.output_tokens == 0:  # An embedding's result is no token: all its time in the engine is prefill.
        row.first_token_ns, token_ns = row.last_token_ns, []
    trace = Trace(row.id, row.end_ns + offset_ns, row.replica, streamed=bool(request.chunk_ns) or request.chunks_lost)
    if ended and not request.chunks_lost:
        times = request.chunk_ns.tolist() or [t for t in token_ns if t <= row.end_ns]
        note_chunks(row, times)
        trace.chunk_ns, trace.chunk_tokens = times, request.chunk_tokens
    elif request.chunk_ns:
        row.first_chunk_ns = request.chunk_ns[0]
    for mark in INSTANTS:
        if (monotonic_ns := getattr(row, mark)) is not None:
            setattr(row, mark, monotonic_ns + offset_ns)
    return row, trace


def _from_front_end(opened: wire.Opened, ended: wire.Ended | None, now_ns: int, process: Process) -> Request:
    row = Request(
        id=opened.id,
        start_ns=opened.start_ns,
        end_ns=ended.end_ns if ended else max(now_ns, opened.start_ns),
        outcome=ended.outcome if ended else "running",
        replica=process.replica,
        model=opened.model or process.model,
        route=opened.route,
        tenant=opened.tenant,
        engine_ids=list(opened.engine_ids),
        prompt_tokens=opened.prompt_tokens,
    )
    if process.process == PROXY:
        row.observer, row.sources = "client", ["proxy"]
    else:
        row.sources, row.arrival_ns, row.submitted_ns = ["recorder"], opened.start_ns, opened.submitted_ns
    if ended:
        row.finish_reason, row.http_status = ended.finish_reason, ended.http_status
        row.request_bytes, row.output_tokens = ended.request_bytes, ended.output_tokens
        row.cached_tokens, row.max_tokens = ended.cached_tokens, ended.max_tokens
        row.attempts, row.attempt_ns, row.failed_upstream = ended.attempts, ended.attempt_ns, ended.failed_upstream
        row.client_wait_ns = ended.client_wait_ns
        if parent := _TRACEPARENT.match(ended.traceparent.strip().lower()):
            row.trace_id, row.parent_span_id = parent.groups()
    return row


def _add_steps(row: Request, found: list[Sequence | None], steps: Sequences) -> list[int]:
    """Sets the marks that no lost step could have changed. Returns the token times, if none is lost."""
    sequences = [sequence for sequence in found if sequence]
    if not sequences:
        return []
    holes = steps.holes_within(row.start_ns, row.end_ns)
    whole_until = min(holes)[0] if holes else math.inf
    token_ns = sorted({t for each in sequences for t in each.token_ns}) if len(found) > 1 else sequences[0].token_ns
    row.gpus = sorted(set().union(*[each.gpus.values() for each in sequences]) - {""})
    row.first_scheduled_ns = _earliest([each.first_scheduled_ns for each in sequences], whole_until)
    row.first_token_ns = _earliest(token_ns[:1], whole_until)
    row.queued_ns = _earliest([each.queued_ns for each in sequences], whole_until)
    seen_to_the_end = all(each and (each.finished or not row.engine_ids) for each in found)
    seen_to_the_end &= len(found) < wire.MAX_SEQUENCES
    if token_ns and seen_to_the_end and all(end < token_ns[-1] for _, end in holes):
        row.last_token_ns = token_ns[-1]
    if holes or not seen_to_the_end:
        if holes and row.first_scheduled_ns is None:
            row.queued_ns = None  # Or it would seem to have waited to its end.
        return []
    row.preemptions = sum(each.preemptions for each in sequences)
    times = [each.collective_ns for each in sequences if each.collective_ns is not None]
    if row.first_scheduled_ns is not None and len(times) == len(sequences):
        row.collective_ns = max(times)
    return token_ns


def _earliest(times: Iterable[int | None], until: float) -> int | None:
    return min([t for t in times if t is not None and t <= until], default=None)


def _prefer_own_marks(row: Request, ended: wire.Ended) -> None:
    for mark in ("first_scheduled_ns", "first_token_ns", "last_token_ns", "frontend_done_ns"):
        if (own := getattr(ended, mark)) is not None:
            setattr(row, mark, own)
    # A phase lasts until the caller names the next one.
    if ended.first_token_ns is not None and row.last_token_ns is None and row.outcome == "completed":
        row.last_token_ns = row.end_ns if ended.frontend_done_ns is None else ended.frontend_done_ns
