"""Follows each sequence through one replica's steps."""

from collections.abc import Container
from dataclasses import dataclass, field

from cachetools import FIFOCache

from laggard.records import wire
from laggard.records.batches import Members, mean_collective_ns
from laggard.records.rows import RankStep

FORGET_AFTER_NS = 60 * 10**9
MAX_HOLES = 64
MAX_WAITING_STEPS = 4096
MAX_SCHEDULERS = 256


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
        for member, *_ in step.joins:
            sequence = members[member] = self._sequence(member, step.start_ns)
            if sequence.first_scheduled_ns is None:
                sequence.first_scheduled_ns, sequence.gpus = step.start_ns, scheduler.gpus
        collective_ns = mean_collective_ns(scheduler.ranks.pop(step.step, ()), len(scheduler.gpus))
        end_ns, everyone = step.end_ns, members.values()
        emitting = [members[name] for name in members.keys() - step.silent] if step.silent else everyone
        for sequence in emitting:
            sequence.token_ns.append(end_ns)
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
