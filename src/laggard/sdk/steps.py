"""Scheduler steps. Only what changed since the step before is described, so a steady batch costs almost nothing."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from time import monotonic_ns
from types import TracebackType

from laggard.records.batches import FULL_EVERY_NS
from laggard.sdk.channel import MAX_DETAIL, Channel
from laggard.sdk.labels import labels

Join = tuple[str, int, int, int | None]  # A member, and its prefill, decode and context tokens.
Describe = Callable[[str, int], Join]
_NOBODY: Mapping[str, int] = {}


class Step:
    """Made by `Recorder.step`. Its public attributes may be set until it ends."""

    def __init__(self, log: "StepLog", number: int, previous_ns: int | None, start_ns: int) -> None:
        self._log, self.number = log, number
        self.emitted: Collection[str] | None = None  # Who got a token. By default, every member.
        self.preempted: Collection[str] = ()
        self.running: int | None = None
        self.waiting: int | None = None
        self.kv_usage: float | None = None
        self.finished: Collection[str] = ()  # Ids given to `Request.link` that no later step will hold.
        self._previous_ns, self._start_ns = previous_ns, start_ns
        self._scheduled_ns: int | None = None
        self._executed_ns: int | None = None
        self._change: tuple[bool, Sequence[Join], Sequence[str]] | None = None  # Full, joins, leaves, if recorded.
        self._members: Mapping[str, int] = _NOBODY
        self._silent: Sequence[str] = ()  # In place of `emitted`, for a caller who knows.

    def end(self) -> None:
        """The step's output has been handled. Steps may overlap, but end in order."""
        change, self._change = self._change, None
        if change is None:
            return
        end_ns, log = monotonic_ns(), self._log
        try:
            emitted, members = self.emitted, self._members
            silent = self._silent if emitted is None or len(emitted) == len(members) else members.keys() - emitted
            full, joins, leaves = change
            fields = (
                log.name,
                self.number,
                self._previous_ns,
                self._start_ns,
                self._scheduled_ns,
                self._executed_ns,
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
            )
            if log.channel.put_pair(("step", fields), MAX_DETAIL):
                return
        except Exception as error:
            log.channel.failed(error)
        log.lose_track()

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if kind is not None:
            self.emitted = ()
        self.end()


class StepLog:
    """The steps of one scheduler."""

    def __init__(self, channel: Channel, name: str | None = None) -> None:
        self.channel = channel
        self.name = os.urandom(4).hex() if name is None else name
        self._number = self._full_ns = 0
        self._previous_ns: int | None = None
        self._before: dict[str, int] | None = None
        self.prefilling: list[str] = []

    def begin(
        self,
        tokens: dict[str, int],
        describe: Describe,
        start_ns: int,
        also: Collection[str] = (),
        gone: Collection[str] = (),
    ) -> Step:
        """`tokens` must not change afterwards. `also` names members to describe even if their count is unchanged.

        `gone` is a guess at who has left. A right one saves time.
        """
        # The count goes on while nothing is recorded, so that the agent sees the hole.
        self._number += 1
        step = Step(self, self._number, self._previous_ns, start_ns)
        before, self._before, self._previous_ns = self._before, None, start_ns
        if not self.channel.on:
            return step
        if not self.channel.has_room:
            self.channel.dropped += 1
            return step
        try:
            if before is None or start_ns - self._full_ns >= FULL_EVERY_NS:
                self._full_ns, before = start_ns, tokens.copy()
                step._change = True, self._joins([*tokens], tokens, describe), ()
            elif self.prefilling or also or gone or tokens != before:
                # A prefill's last token looks like a decode by its count alone, so prefills are described again.
                staying, leaves = _catch_up(before, tokens, {*self.prefilling, *also}, gone)
                step._change = False, self._joins(staying, tokens, describe), labels(leaves)
            else:
                step._change = False, (), ()
            step._members, self._before = tokens, before
        except Exception as error:
            self.channel.failed(error)
        return step

    def _joins(self, members: list[str], tokens: dict[str, int], describe: Describe) -> list[Join]:
        joins, self.prefilling = [], []
        for member in members:
            joins.append(join := describe(member, tokens[member]))
            if join[1]:
                self.prefilling.append(member)
        if (safe := labels(members)) is not members:
            return [(name, *join[1:]) for name, join in zip(safe, joins, strict=True)]
        return joins

    def lose_track(self) -> None:
        self._before = None


def _catch_up(
    before: dict[str, int], tokens: dict[str, int], changed: set[str], gone: Collection[str]
) -> tuple[list[str], list[str]]:
    """Makes `before` equal to `tokens`. Of `changed` and all who differed, returns who is there and who is not.

    Checking a guess costs a third of finding the differences, and schedulers put their new members last.
    """
    for member in gone:
        if member in before:
            changed.add(member)
    for member in reversed(tokens):
        if member in before:
            break
        changed.add(member)
    staying, leaves = [], []
    for member in changed:
        if member in tokens:
            before[member] = tokens[member]
            staying.append(member)
        else:
            before.pop(member, None)
            leaves.append(member)
    if tokens != before:
        for member in {member for member, _ in tokens.items() ^ before.items()}:
            (staying if member in tokens else leaves).append(member)
        before.clear()
        before.update(tokens)
    return staying, leaves
