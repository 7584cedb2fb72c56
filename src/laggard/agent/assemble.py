"""Makes one request's row and trace from the front end's events and the scheduler's steps."""

import math
import re
from array import array
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from cachetools import FIFOCache

from laggard.records import wire
from laggard.records.batches import Members, mean_collective_ns
from laggard.records.chunks import note_chunk_sizes
from laggard.records.latency import note_chunks
from laggard.records.rows import INSTANTS, PROXY, Process, RankStep, Request, Trace

FORGET_AFTER_NS = 60 * 10**9
MAX_HOLES = 64
MAX_WAITING_STEPS = 4096
MAX_SCHEDULERS = 256

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}")


@dataclass(slots=True)
class _Scheduler:
    last: wire.Stepped | None = None
    members: Members["Sequence"] = field(default_factory=Members)
    # By step, until it arrives.
    ranks: FIFOCache[int, list[RankStep]] = field(default_factory=lambda: FIFOCache(MAX_WAITING_STEPS))
    gpus: dict[int, str] = field(default_factory=dict)  # By rank.


@dataclass(slots=True)
class Sequence:
    seen_ns: int
    queued_ns: int | None = None
    first_scheduled_ns: int | None = None
    token_ns: list[int] = field(default_factory=list)  # As small as an array, since members share each number.
    collective_ns: int | None = 0
    preemptions: int = 0
    decode: int = 0  # Its tokens in each step, for now.
    drafted: int = 0
    finished: bool = False
    gpus: dict[int, str] = field(default_factory=dict)


class Sequences:
    """One replica's sequences, followed through its steps. All times here are monotonic."""

    def __init__(self) -> None:
        self.by_id: dict[str, Sequence] = {}
        self._schedulers: FIFOCache[str, _Scheduler] = FIFOCache(MAX_SCHEDULERS)
        self._holes: list[tuple[float, int]] = []  # Stretches in which steps began that were never seen.

    @property
    def has_steps(self) -> bool:
        return any(scheduler.last for scheduler in self._schedulers.values())

    def queued(self, event: wire.Queued) -> None:
        self._sequence(event.engine_id, event.t_ns).queued_ns = event.t_ns

    def ranked(self, rank: RankStep) -> None:
        scheduler = self._scheduler(rank.scheduler)
        scheduler.gpus[rank.rank] = rank.gpu
        scheduler.ranks.setdefault(rank.step, []).append(rank)

    def stepped(self, step: wire.Stepped) -> None:
        scheduler = self._scheduler(step.scheduler)
        last, members, scheduler.last = scheduler.last, scheduler.members.by_name, step
        if step.previous_ns is not None and (last is None or step.step != last.step + 1):
            self.add_hole(last.end_ns if last else float("-inf"), step.previous_ns)
        scheduler.members.advance(step.step, step.full, step.leaves)
        for member, _, decode, _ in step.joins:
            sequence = members[member] = self._sequence(member, step.start_ns)
            sequence.decode = decode
            if sequence.first_scheduled_ns is None:
                sequence.first_scheduled_ns, sequence.gpus = step.start_ns, scheduler.gpus
        collective_ns = mean_collective_ns(scheduler.ranks.pop(step.step, ()), len(scheduler.gpus))
        end_ns, everyone = step.end_ns, members.values()
        emitting = [members[name] for name in members.keys() - step.silent] if step.silent else everyone
        for sequence in emitting:
            sequence.token_ns.append(end_ns)
        for sequence in emitting if step.drafted else ():
            sequence.drafted += max(0, sequence.decode - 1)
        if collective_ns is None:
            for sequence in everyone:
                sequence.collective_ns = None
        elif collective_ns:
            for sequence in everyone:
                if sequence.collective_ns is not None:
                    sequence.collective_ns += collective_ns
        for member in step.preempted:
            self._sequence(member, step.start_ns).preemptions += 1
        for member in step.finished:
            self._sequence(member, step.start_ns).finished = True

    def add_hole(self, start_ns: float, end_ns: int) -> None:
        self._holes.append((start_ns, end_ns))
        if len(self._holes) > MAX_HOLES:
            (start_a, end_a), (start_b, end_b) = self._holes[:2]
            self._holes[:2] = [(min(start_a, start_b), max(end_a, end_b))]

    def holes_within(self, start_ns: int, end_ns: int) -> list[tuple[float, int]]:
        return [(start, end) for start, end in self._holes if start < end_ns and end > start_ns]

    def forget_unclaimed(self, claimed: Container[str], now_ns: int) -> None:
        for name, sequence in list(self.by_id.items()):
            if now_ns - sequence.seen_ns > FORGET_AFTER_NS and name not in claimed:
                del self.by_id[name]

    def _sequence(self, name: str, now_ns: int) -> Sequence:
        sequence = self.by_id.get(name) or self.by_id.setdefault(name, Sequence(now_ns))
        sequence.seen_ns = now_ns
        return sequence

    def _scheduler(self, name: str) -> _Scheduler:
        if name not in self._schedulers:
            self._schedulers[name] = _Scheduler()
        return self._schedulers[name]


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
        if process.process != PROXY:
            note_chunk_sizes(row, times, request.chunk_tokens, token_ns)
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
        adapter=opened.adapter,
        n=opened.n,
        sampling=list(opened.sampling),
        logprobs=opened.logprobs,
        stream_interval=opened.stream_interval,
        leg=opened.leg,
        leg_key=opened.leg_key,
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
        row.client_wait_ns, row.engine = ended.client_wait_ns, ended.engine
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
    if drafted := sum(each.drafted for each in sequences):
        row.drafted_tokens = drafted
        if row.output_tokens is not None:  # Each step gives one token that is no draft.
            beyond = row.output_tokens - sum(len(each.token_ns) for each in sequences)
            row.accepted_tokens = min(max(0, beyond), drafted)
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
