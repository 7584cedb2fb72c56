"""Turns the events of several processes into rows."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from laggard.agent.assemble import Call, OpenRequest, Sequences, complete, finished_call, running_row
from laggard.agent.clock import Clock
from laggard.agent.endings import Endings
from laggard.agent.replicas import Replicas
from laggard.agent.source import Origin, RequestCounter, Source
from laggard.agent.traces import TracePicker
from laggard.records import wire
from laggard.records.endings import ENGINE_EXITED
from laggard.records.labels import MAX_LABELS
from laggard.records.outcomes import Losses
from laggard.records.rows import PROXY, TABLES, Pause, Process, RankStep, Records, Request, Step, Wait
from laggard.runtime.codec import Label, checked

STEP_WAIT_NS = 500_000_000  # For its ranks.
REQUEST_WAIT_NS = 750_000_000  # For its steps.
FINISH_WAIT_NS = 5_000_000_000  # For the scheduler to say that it is done with a request.
MAX_OPEN = 20_000
MAX_RUNNING_ROWS = 1000
MAX_NAME_CHARS = 32
_KNOWN_TO_THE_AGENT = ("t_ns", "replica", "host", "pid", "started_ns", "gpu")


class _OtherFacts(msgspec.Struct):
    """Those of a hello that are not stored."""

    origin: Origin = msgspec.field(default_factory=Origin)
    labels: Annotated[dict[Label, Label], msgspec.Meta(max_length=MAX_LABELS)] = {}
    upstream: Label = ""
    scheduler: int | None = None
    goodbye: Label = ""


@dataclass(slots=True)
class _Ended:
    received_ns: int
    process: Process
    request: OpenRequest
    event: wire.Ended
    recorder: str
    labels: dict[str, str]


class Join:
    def __init__(
        self,
        clock: Clock,
        traces: TracePicker,
        labels: dict[str, str],
        counter: RequestCounter | None = None,
        names: Replicas | None = None,
    ) -> None:
        self.names, self.endings = names or Replicas(), Endings()
        self._counter = counter or RequestCounter({})
        self._clock, self._traces, self._labels = clock, traces, labels
        self._replicas: defaultdict[str, Sequences] = defaultdict(Sequences)
        self._steps: deque[tuple[int, str, wire.Stepped]] = deque()
        self._ended: list[_Ended] = []
        self.sources: set[Source] = set()
        self.departed: list[Source] = []  # Gone before a heartbeat could describe them.
        self.records = Records()
        self.losses = Losses()
        self._handlers: dict[type[Any], Callable[[Source, Any], None]] = {
            wire.Hello: self._hello,
            wire.Opened: self._opened,
            wire.Chunks: self._chunks,
            wire.Ended: self._end,
            wire.Queued: lambda source, event: self._replicas[source.process.replica].queued(event),
            wire.Stepped: self._step,
            wire.RankStepped: self._rank,
            wire.Paused: self._pause,
            wire.Waited: self._wait,
            wire.Dropped: self._dropped,
            wire.Tally: self._tally,
            wire.Sampled: self._sample,
            wire.Exited: lambda _source, event: self.endings.run_exited(event),
        }

    def take(self, source: Source, event: tuple[Any, ...]) -> None:
        self._handlers[type(event)](source, event)

    def closed(self, source: Source) -> None:
        """The process is gone, and its open requests with it."""
        if source in self.sources:
            self.sources.remove(source)
            self.names.left(source)
            self.endings.closed(source, self._clock.monotonic_ns())
        source.recorder = ""  # It never said that these ended.
        if source.changed:
            self.departed.append(source)
        reason = "proxy exited" if source.process.process == PROXY else ENGINE_EXITED
        for request in list(source.open.values()):
            no_more = wire.Chunks(request.opened.key, -1, (), ())
            self._end(source, wire.Ended(request.opened, no_more, self._clock.monotonic_ns(), "failed", reason))

    def unreadable(self, source: Source, events: int, ends: int = 0) -> None:
        self.losses.add("unreadable", source.process.process, events, ends)
        if ends:
            self._counter.ended(source.recorder, ends)

    def tallies(self) -> dict[str, int]:
        """By recorder: its requests that are in `records` or `losses`, now or earlier."""
        return self._counter.settled(each.recorder for each in self._ended)

    def switched_off(self) -> None:
        """No step will come to show the hole that begins now."""
        now = self._clock.monotonic_ns()
        for replica in self._replicas.values():
            replica.add_hole(now, now + 1)

    def settle(self, everything: bool = False) -> None:
        """Makes rows of what has waited long enough."""
        now = self._clock.monotonic_ns()
        while self._steps and (everything or now - self._steps[0][0] >= STEP_WAIT_NS):
            _, replica, step = self._steps.popleft()
            try:
                self._replicas[replica].stepped(step)
            except (ValueError, OverflowError):
                self.losses.add("unreadable", "", 1)
        ended, self._ended, calls = self._ended, [], []
        for each in ended:
            if not (everything or self._is_ready(each, now - each.received_ns)):
                self._ended.append(each)
                continue
            try:
                calls.append(self._finish(each))
            except (ValueError, OverflowError):
                self.losses.add("unreadable", "", 1, 1)
        complete(calls, self._clock.offset_ns)
        for call in calls:
            self.records.requests.append(call.row)
            if reason := self._traces.reason_to_keep(call.row, len(call.chunk_ns), now):
                self.records.traces.append(replace(call.trace(self._clock.offset_ns), reason=reason))

    def running(self, now_ns: int) -> tuple[int, list[Request]]:
        """How many requests are open, and rows for the oldest."""
        engines = [source for source in self.sources if source.process.process != PROXY]
        counted = [source for source in self.sources if not _is_in_front_of(source, engines)]
        open_now = [(source, request) for source in counted for request in source.open.values()]
        rows = []
        for source, request in heapq.nsmallest(MAX_RUNNING_ROWS, open_now, key=lambda pair: pair[1].opened.start_ns):
            steps = self._replicas[source.process.replica]
            row = running_row(request, now_ns, source.process, steps, self._clock.offset_ns)
            row.labels = source.labels
            rows.append(row)
        return len(open_now), rows

    def progress(self, heard_until_ns: int) -> tuple[int, int | None]:
        """A heartbeat's `sent_until_ns` and `proxy_open_ns`, if the recorders have told all up to that reading."""
        offset_ns = self._clock.offset_ns
        until_ns = min([heard_until_ns, *(each.event.end_ns for each in self._ended)])
        proxies = [source for source in self.sources if source.process.process == PROXY]
        open_ns = min([until_ns, *(call.opened.start_ns for proxy in proxies for call in proxy.open.values())])
        # One request's absurd time must not make the heartbeat invalid.
        return max(0, until_ns + offset_ns), max(0, open_ns + offset_ns) if proxies else None

    def forget_unclaimed(self) -> None:
        requests = [request for source in self.sources for request in source.open.values()]
        claimed = {name for request in requests + [each.request for each in self._ended] for name in request.sequences}
        live = {source.process.replica for source in self.sources}
        for name, replica in list(self._replicas.items()):
            replica.forget_unclaimed(claimed, self._clock.monotonic_ns())
            if not replica.by_id and name not in live:
                del self._replicas[name]

    def _is_ready(self, ended: _Ended, waited_ns: int) -> bool:
        replica, linked = self._replicas[ended.process.replica], ended.request.opened.engine_ids
        if ended.process.process == PROXY:
            return True
        if not linked or not replica.has_steps:
            return waited_ns >= REQUEST_WAIT_NS
        sequences = map(replica.by_id.get, linked)
        return waited_ns >= FINISH_WAIT_NS or all(each and each.finished for each in sequences)

    def _finish(self, ended: _Ended) -> Call:
        replica = self._replicas[ended.process.replica]
        call = finished_call(ended.request, ended.event, ended.process, replica)
        if ended.process.process != PROXY:
            for name in call.row.sequences:
                replica.by_id.pop(name, None)
        call.row.labels = ended.labels
        return call

    def _hello(self, source: Source, event: wire.Hello) -> None:
        known = {name: getattr(source.process, name) for name in _KNOWN_TO_THE_AGENT}
        told = {name: value for name, value in event.facts.items() if value != ""}
        other, before = msgspec.convert(told, _OtherFacts), source.process
        source.process = checked(Process, {"process": "engine", **known, **told, "ended": ""})
        source.upstream, source.goodbye = other.upstream, other.goodbye
        source.labels = source.process.labels = self._labels | other.labels
        if event.version > wire.VERSION:
            newer = f"A recorder speaks format {event.version}, newer than its agent's, so records may be dropped."
            source.process.not_visible.append(f"{newer} Upgrade the agent.")
        source.changed = True
        job_before = before.process, before.rank, source.scheduler
        if other.scheduler is not None:
            source.scheduler = other.scheduler
        if source not in self.sources:
            source.origin, source.chosen_replica = other.origin, source.process.replica if "replica" in told else ""
            self.sources.add(source)
            self.names.arrived(source)
            self.endings.connected(source)
        elif job_before != (source.process.process, source.process.rank, source.scheduler):
            self.names.changed(source)

    def _note_serving(self, source: Source) -> None:
        if not source.serves:
            source.serves = True
            self.names.changed(source)

    def _opened(self, source: Source, event: wire.Opened) -> None:
        self._note_serving(source)
        if event.key in source.open:
            source.open[event.key].opened = event
        elif len(source.open) < MAX_OPEN:
            source.open[event.key] = OpenRequest(event)

    def _chunks(self, source: Source, event: wire.Chunks) -> None:
        if request := source.open.get(event.key):
            request.add(event)

    def _end(self, source: Source, event: wire.Ended) -> None:
        self._note_serving(source)
        request = source.open.pop(event.opened.key, None) or OpenRequest(event.opened)
        request.opened = event.opened
        request.add(event.chunks)
        now, labels = self._clock.monotonic_ns(), source.labels or self._labels
        self._ended.append(_Ended(now, source.process, request, event, source.recorder, labels))
        self._counter.ended(source.recorder)

    def _step(self, source: Source, event: wire.Stepped) -> None:
        if source.scheduler is None:
            source.scheduler = 0
            self.names.changed(source)
        epoch, offset, joins = self._clock.epoch, self._clock.offset_ns, event.joins
        self._steps.append((self._clock.monotonic_ns(), source.process.replica, event))
        self.records.steps.append(
            Step(
                step=event.step,
                start_ns=event.start_ns + offset,
                end_ns=event.end_ns + offset,
                replica=source.process.replica,
                scheduler=event.scheduler,
                scheduled_ns=epoch(event.scheduled_ns),
                executed_ns=epoch(event.executed_ns),
                full=event.full,
                join_ids=[join[0] for join in joins],
                join_prefill=[join[1] for join in joins],
                join_decode=[join[2] for join in joins],
                join_context=[join[3] for join in joins],
                leaves=list(event.leaves),
                silent=list(event.silent),
                preempted=list(event.preempted),
                running=event.running,
                waiting=event.waiting,
                kv_usage=event.kv_usage,
                deferred=event.deferred,
                stopped_by=event.stopped_by,
                blocked=event.blocked,
                drafted=event.drafted,
                accepted=event.accepted,
            )
        )

    def _rank(self, source: Source, event: wire.RankStepped) -> None:
        scheduler, step, rank, start_ns, end_ns, *times = event
        process, offset = source.process, self._clock.offset_ns
        # By position, which is twice as quick: most events are these.
        row = RankStep(step, rank, start_ns + offset, end_ns + offset, process.replica, scheduler, process.gpu, *times)
        self.records.ranks.append(row)
        self._replicas[row.replica].ranked(row)

    def _pause(self, source: Source, event: wire.Paused) -> None:
        process, offset = source.process, self._clock.offset_ns
        times = event.start_ns + offset, event.end_ns + offset
        self.records.pauses.append(Pause(process.process, event.kind, *times, process.replica))

    def _wait(self, source: Source, event: wire.Waited) -> None:
        times = event.start_ns + self._clock.offset_ns, event.end_ns + self._clock.offset_ns
        self.records.waits.append(Wait(event.sequence, event.kind, *times, source.process.replica, event.subject))

    def _dropped(self, source: Source, event: wire.Dropped) -> None:
        self.losses.add("recorder", source.process.process, _count(event.events))
        if event.with_ends:
            source.open.clear()  # Those that do end still get a row.

    def _tally(self, source: Source, event: wire.Tally) -> None:
        if len(event.recorder) > MAX_NAME_CHARS:
            raise ValueError("not a recorder's name")
        _count(event.requests)
        source.recorder = event.recorder
        self.losses.add("recorder", source.process.process, 0, self._counter.missed(event))

    def _sample(self, _source: Source, event: wire.Sampled) -> None:
        if event.table not in ("host", "gpus", "gpu_events"):
            raise ValueError("not a table of samples")
        row = checked(TABLES[event.table].row, event.row)
        row.t_ns += self._clock.offset_ns - self._clock.host_offset_ns
        getattr(self.records, event.table).append(row)


def _is_in_front_of(source: Source, engines: list[Source]) -> bool:
    """Whether it is a proxy whose requests an engine reports too. That of `laggard run` has only its own engine."""
    run = source.origin.run
    return source.process.process == PROXY and any(run in ("", engine.origin.run) for engine in engines)


def _count(number: int) -> int:
    if not 0 <= number < 2**53:
        raise ValueError("not a count")
    return number
