"""Makes one request's row and trace from the front end's events and the scheduler's steps."""

import math
import re
from array import array
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from laggard.agent.gaps import note_all_chunks
from laggard.records import wire
from laggard.records.batches import Members, mean_collective_ns
from laggard.records.chunks import note_chunk_sizes
from laggard.records.rows import INSTANTS, PROXY, Process, RankStep, Request, Trace

FORGET_AFTER_NS = 60 * 10**9
MAX_HOLES = 64
MAX_WAITING_STEPS = 4096
MAX_SCHEDULERS = 256

_instants = attrgetter(*INSTANTS)
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}")


@dataclass(slots=True)
class _Scheduler:
    last: wire.Stepped | None = None
    members: Members["Sequence"] = field(default_factory=Members)
    ranks: dict[int, list[RankStep]] = field(default_factory=dict)  # By step, until it arrives.
    gpu_of_rank: dict[int, str] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)  # Those that are known, sorted. Its sequences share this list.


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
    gpus: list[str] = field(default_factory=list)


def forget_oldest(table: dict[Any, Any], most: int) -> None:
    """Bounds a table that every event uses. A cache class would cost more than the rest of the event."""
    if len(table) > most:
        del table[next(iter(table))]


class Sequences:
    """One replica's sequences, followed through its steps. All times here are monotonic."""

    def __init__(self) -> None:
        self.by_id: dict[str, Sequence] = {}
        self._schedulers: dict[str, _Scheduler] = {}
        self._holes: list[tuple[float, int]] = []  # Stretches in which steps began that were never seen.
        self.has_steps = False

    def queued(self, event: wire.Queued) -> None:
        self._sequence(event.engine_id, event.t_ns).queued_ns = event.t_ns

    def ranked(self, rank: RankStep) -> None:
        scheduler = self._schedulers.get(rank.scheduler) or self._new_scheduler(rank.scheduler)
        if scheduler.gpu_of_rank.get(rank.rank) != rank.gpu:
            scheduler.gpu_of_rank[rank.rank] = rank.gpu
            scheduler.gpus[:] = sorted(set(scheduler.gpu_of_rank.values()) - {""})
        if others := scheduler.ranks.get(rank.step):
            others.append(rank)
        else:
            scheduler.ranks[rank.step] = [rank]
            forget_oldest(scheduler.ranks, MAX_WAITING_STEPS)

    def stepped(self, step: wire.Stepped) -> None:
        scheduler, self.has_steps = self._schedulers.get(step.scheduler) or self._new_scheduler(step.scheduler), True
        last, members, scheduler.last = scheduler.last, scheduler.members.by_name, step
        if step.previous_ns is not None and (last is None or step.step != last.step + 1):
            self.add_hole(last.end_ns if last else float("-inf"), step.previous_ns)
        scheduler.members.advance(step.step, step.full, step.leaves)
        for member, _, decode, _ in step.joins:
            sequence = members[member] = self._sequence(member, step.start_ns)
            sequence.decode = decode
            if sequence.first_scheduled_ns is None:
                sequence.first_scheduled_ns, sequence.gpus = step.start_ns, scheduler.gpus
        collective_ns = mean_collective_ns(scheduler.ranks.pop(step.step, ()), len(scheduler.gpu_of_rank))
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
        return self._holes and [(start, end) for start, end in self._holes if start < end_ns and end > start_ns]

    def forget_unclaimed(self, claimed: Container[str], now_ns: int) -> None:
        for name, sequence in list(self.by_id.items()):
            if now_ns - sequence.seen_ns > FORGET_AFTER_NS and name not in claimed:
                del self.by_id[name]

    def _sequence(self, name: str, now_ns: int) -> Sequence:
        sequence = self.by_id.get(name) or self.by_id.setdefault(name, Sequence(now_ns))
        sequence.seen_ns = now_ns
        return sequence

    def _new_scheduler(self, name: str) -> _Scheduler:
        scheduler = self._schedulers[name] = _Scheduler()
        forget_oldest(self._schedulers, MAX_SCHEDULERS)
        return scheduler


@dataclass(slots=True)
class OpenRequest:
    opened: wire.Opened
    chunk_ns: "array[int]" = field(default_factory=lambda: array("q"))
    chunk_tokens: list[int] = field(default_factory=list)  # As small as an array, since small numbers are shared.
    chunks_lost: bool = False

    def add(self, chunks: wire.Chunks) -> None:
        self.chunks_lost |= chunks.offset != len(self.chunk_ns)
        if not self.chunks_lost:
            self.chunk_ns.fromlist(list(chunks.chunk_ns))  # Twice as fast as `extend`.
            self.chunk_tokens += chunks.chunk_tokens

    @property
    def sequences(self) -> list[str]:
        return list(self.opened.engine_ids) or [self.opened.id]


class Call(NamedTuple):
    """A finished request on its way to a row and a trace. All its times are monotonic until `complete`."""

    row: Request
    request: OpenRequest
    chunk_ns: "array[int]"  # The times of its tokens if it did not stream, and none if a part was lost.
    token_ns: list[int]

    def trace(self, offset_ns: int) -> Trace:
        row, request = self.row, self.request
        trace = Trace(row.id, row.end_ns, row.replica, streamed=bool(request.chunk_ns) or request.chunks_lost)
        if not request.chunks_lost:
            trace.chunk_ns, trace.chunk_tokens = [t + offset_ns for t in self.chunk_ns], request.chunk_tokens
        return trace


def running_row(request: OpenRequest, now_ns: int, process: Process, steps: Sequences, offset_ns: int) -> Request:
    row = _from_front_end(request.opened, None, now_ns, process)
    if process.process != PROXY:
        _add_steps(row, steps)
    if request.chunk_ns:
        row.first_chunk_ns = request.chunk_ns[0]
    _shift(row, offset_ns)
    return row


def finished_call(request: OpenRequest, ended: wire.Ended, process: Process, steps: Sequences) -> Call:
    row = _from_front_end(request.opened, ended, ended.end_ns, process)
    token_ns = [] if process.process == PROXY else _add_steps(row, steps)
    _prefer_own_marks(row, ended)
    if row.output_tokens == 0:  # An embedding's result is no token: all its time in the engine is prefill.
        row.first_token_ns, token_ns = row.last_token_ns, []
    if request.chunks_lost:
        row.first_chunk_ns = request.chunk_ns[0] if request.chunk_ns else None
        return Call(row, request, array("q"), token_ns)
    return Call(row, request, request.chunk_ns or array("q", [t for t in token_ns if t <= row.end_ns]), token_ns)


def complete(calls: list[Call], offset_ns: int) -> None:
    """Gives their rows the figures of their chunks, and the epoch's times."""
    note_all_chunks([(call.row, call.chunk_ns) for call in calls])
    for row, request, chunk_ns, token_ns in calls:
        if row.observer == "server":
            note_chunk_sizes(row, chunk_ns, request.chunk_tokens, token_ns)
        _shift(row, offset_ns)


def _shift(row: Request, offset_ns: int) -> None:
    for mark, monotonic_ns in zip(INSTANTS, _instants(row), strict=True):
        if monotonic_ns is not None:
            setattr(row, mark, monotonic_ns + offset_ns)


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
        if ended.traceparent and (parent := _TRACEPARENT.match(ended.traceparent.strip().lower())):
            row.trace_id, row.parent_span_id = parent.groups()
    return row


def _add_steps(row: Request, steps: Sequences) -> list[int]:
    """Sets the marks that no lost step could have changed. Returns the token times, if none is lost."""
    names = row.sequences
    if not (sequences := list(filter(None, map(steps.by_id.get, names)))):
        return []
    whole = sequences[0] if len(sequences) == 1 else _as_one(sequences)
    token_ns, holes = whole.token_ns, steps.holes_within(row.start_ns, row.end_ns)
    whole_until = min(holes)[0] if holes else math.inf
    row.gpus = whole.gpus.copy()
    if whole.first_scheduled_ns is not None and whole.first_scheduled_ns <= whole_until:
        row.first_scheduled_ns = whole.first_scheduled_ns
    if token_ns and token_ns[0] <= whole_until:
        row.first_token_ns = token_ns[0]
    if whole.queued_ns is not None and whole.queued_ns <= whole_until:
        row.queued_ns = whole.queued_ns
    seen_to_the_end = (whole.finished or not row.engine_ids) and len(sequences) == len(names) < wire.MAX_SEQUENCES
    if token_ns and seen_to_the_end and not (holes and max(end for _, end in holes) >= token_ns[-1]):
        row.last_token_ns = token_ns[-1]
    if holes or not seen_to_the_end:
        if holes and row.first_scheduled_ns is None:
            row.queued_ns = None  # Or it would seem to have waited to its end.
        return []
    row.preemptions = whole.preemptions
    if whole.drafted:
        row.drafted_tokens = whole.drafted
        if row.output_tokens is not None:  # Each step gives one token that is no draft.
            beyond = row.output_tokens - sum(len(each.token_ns) for each in sequences)
            row.accepted_tokens = min(max(0, beyond), whole.drafted)
    if row.first_scheduled_ns is not None:
        row.collective_ns = whole.collective_ns
    return token_ns


def _as_one(sequences: list[Sequence]) -> Sequence:
    """For a call with `n` over 1, or with several prompts."""
    collectives_ns = [each.collective_ns for each in sequences if each.collective_ns is not None]
    return Sequence(
        seen_ns=0,
        queued_ns=_earliest(each.queued_ns for each in sequences),
        first_scheduled_ns=_earliest(each.first_scheduled_ns for each in sequences),
        token_ns=sorted({t for each in sequences for t in each.token_ns}),
        collective_ns=max(collectives_ns) if len(collectives_ns) == len(sequences) else None,
        preemptions=sum(each.preemptions for each in sequences),
        drafted=sum(each.drafted for each in sequences),
        finished=all(each.finished for each in sequences),
        gpus=sorted({gpu for each in sequences for gpu in each.gpus}),
    )


def _earliest(times: Iterable[int | None]) -> int | None:
    return min((t for t in times if t is not None), default=None)


def _prefer_own_marks(row: Request, ended: wire.Ended) -> None:
    for mark in ("first_scheduled_ns", "first_token_ns", "last_token_ns", "frontend_done_ns"):
        if (own := getattr(ended, mark)) is not None:
            setattr(row, mark, own)
    # A phase lasts until the caller names the next one.
    if ended.first_token_ns is not None and row.last_token_ns is None and row.outcome == "completed":
        row.last_token_ns = row.end_ns if ended.frontend_done_ns is None else ended.frontend_done_ns
