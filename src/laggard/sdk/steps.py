"""Scheduler steps. Only what changed since the step before is described, so a steady batch costs almost nothing."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from time import monotonic_ns
from types import TracebackType

from laggard.records.batches import FULL_EVERY_NS
from laggard.sdk.channel import MAX_DETAIL, Channel
from laggard.sdk.labels import label, labels

Join = tuple[str, int, int, int | None]  # A member, and its prefill, decode and context tokens.
_PREFILL = 1  # Its index in a Join. A plain tuple is several times quicker to make than a named one.
Describe = Callable[[str, int], Join]
_NOBODY: Mapping[str, int] = {}
_UNCHANGED = False, (), ()


class Step:
    """Made by `Recorder.step` or `Scheduler.begin`. Its public attributes may be set until it ends."""

    def __init__(self, scheduler: "Scheduler", number: int, previous_ns: int | None, start_ns: int) -> None:
        self._scheduler, self.number = scheduler, number
        self._previous_ns, self._start_ns = previous_ns, start_ns
        self.emitted: Collection[str] | None = None  # Who got a token. By default, every member.
        self.preempted: Collection[str] = ()
        self.running: int | None = None
        self.waiting: int | None = None
        self.kv_usage: float | None = None
        self.finished: Collection[str] = ()  # Ids given to `Request.link` that no later step will hold.
        self.silent: Sequence[str] = ()  # Who got no token: in place of `emitted`, for a caller who knows.
        self.scheduled_ns: int | None = None  # When its batch was chosen, by `time.monotonic_ns`.
        self.executed_ns: int | None = None  # When the model's output came back.
        self.end_ns: int | None = None  # For a step that is told after it ended.
        self.deferred: int | None = None  # This and the next four are as in `rows.Step`.
        self.stopped_by = ""
        self.blocked = ""
        self.drafted: int | None = None
        self.accepted: int | None = None
        self._change: tuple[bool, Sequence[Join], Collection[str]] | None = None  # Full, joins, leaves, if recorded.
        self._members: Mapping[str, int] = _NOBODY

    def end(self) -> None:
        """The step's output has been handled. Steps may overlap, but end in order."""
        change, self._change = self._change, None
        if change is None:
            return
        end_ns, scheduler = self.end_ns or monotonic_ns(), self._scheduler
        try:
            emitted, members = self.emitted, self._members
            silent = self.silent if emitted is None or len(emitted) == len(members) else members.keys() - emitted
            full, joins, leaves = change
            fields: tuple[object, ...] = (
                scheduler.name,
                self.number,
                self._previous_ns,
                self._start_ns,
                self.scheduled_ns,
                self.executed_ns,
                end_ns,
                full,
                joins,
                leaves,
                labels([*silent]) if silent else (),
                labels([*self.preempted]) if self.preempted else (),
                labels([*self.finished]) if self.finished else (),
                self.running,
                self.waiting,
                self.kv_usage,
                self.deferred,
            )
            if self.stopped_by or self.drafted:
                fields += (label(self.stopped_by), label(self.blocked), self.drafted, self.accepted)
            if scheduler._channel.put_pair(("step", fields), MAX_DETAIL):
                return
        except Exception as error:
            scheduler._channel.failed(error)
        scheduler._lose_track()

    def drop(self) -> None:
        """Gives up a step whose end will never be seen, and counts it as dropped."""
        change, self._change = self._change, None
        if change is not None:
            self._scheduler._channel.dropped += 1
            self._scheduler._lose_track()

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if kind is not None:
            self.emitted = ()
        self.end()


class Scheduler:
    """Made by `Recorder.scheduler`. The steps of one scheduler, for a caller who knows each member's context."""

    def __init__(self, channel: Channel, name: str | None = None) -> None:
        self._channel = channel
        self.name = os.urandom(4).hex() if name is None else name
        self._number = self._full_ns = 0
        self._previous_ns: int | None = None
        self._before: dict[str, int] | None = None
        self._prefilling: list[str] = []  # The members of the last step that were reading their prompt.

    def queued(self, engine_id: str) -> None:
        """A sequence has reached the scheduler's waiting queue."""
        try:
            if self._channel.on:
                self._channel.put_pair(("queued", (label(engine_id), monotonic_ns())), MAX_DETAIL)
        except Exception as error:
            self._channel.failed(error)

    def begin(
        self,
        tokens: dict[str, int],
        describe: Describe,
        start_ns: int,
        gone: Collection[str] = (),
        also: Collection[str] = (),
    ) -> Step:
        """A step begins. `tokens` must not change afterwards, and `describe` is asked only about members that changed.

        `gone` is a guess at who has left, and a right one saves time. `also` names members to describe in any case.
        """
        # The count goes on while nothing is recorded, so that the agent sees the hole.
        self._number += 1
        step = Step(self, self._number, self._previous_ns, start_ns)
        before, self._before, self._previous_ns = self._before, None, start_ns
        channel = self._channel
        if not channel.on:
            return step
        if len(channel._queue) >= MAX_DETAIL:
            channel.dropped += 1
            return step
        try:
            if before is None or start_ns - self._full_ns >= FULL_EVERY_NS:
                self._full_ns, before = start_ns, tokens.copy()
                step._change = True, self._joins(tokens, describe), ()
            elif self._prefilling or also or gone or tokens != before:
                # A prefill's last token looks like a decode by its count alone, so prefills are described again.
                changed, leaves = _catch_up(before, tokens, (*self._prefilling, *also, *gone))
                step._change = False, self._joins(changed, describe), labels(leaves) if leaves else ()
            else:
                step._change = _UNCHANGED
            step._members, self._before = tokens, before
        except Exception as error:
            self._channel.failed(error)
        return step

    def _joins(self, members: dict[str, int], describe: Describe) -> list[Join]:
        joins, prefilling = [], []
        for member, tokens in members.items():
            joins.append(join := describe(member, tokens))
            if join[_PREFILL]:
                prefilling.append(member)
        self._prefilling = prefilling
        if (safe := labels(members)) is not members:
            return [(name, *join[1:]) for name, join in zip(safe, joins, strict=True)]
        return joins

    def _lose_track(self) -> None:
        self._before = None


def _catch_up(
    before: dict[str, int], tokens: dict[str, int], suspects: Iterable[str]
) -> tuple[dict[str, int], list[str]]:
    """Makes `before` equal to `tokens`. Of the suspects and all who differed, returns who is there and who has left.

    Checking a guess costs a third of finding the differences, and schedulers put their new members last.
    """
    changed, leaves = {}, []
    if before.keys().isdisjoint(tokens.keys()):  # As in each of SGLang's turns between prefill and decode.
        leaves = [*before]
        before.clear()
        before.update(tokens)
        return tokens, leaves
    for member in reversed(tokens):
        if member in before:
            break
        changed[member] = before[member] = tokens[member]
    for member in suspects:
        if member in tokens:
            changed[member] = before[member] = tokens[member]
        elif member in before:
            del before[member]
            leaves.append(member)
    if tokens != before:
        for member, _ in tokens.items() ^ before.items():
            if member in tokens:
                changed[member] = before[member] = tokens[member]
            else:
                del before[member]
                leaves.append(member)
    return changed, leaves
