"""Who was in a step, to and from joins and leaves.

A member does the same work in the next step, with its context grown by that work, until it leaves or joins
again. A `full` step lists everyone, so a reader can begin there, or go on there after steps were dropped.

With speculation the context grows only by the drafts that were accepted. A step has their total, and each member
is given its share of that until it is next listed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from laggard.records.rows import RankStep, Step

FULL_EVERY_NS = 2_000_000_000  # No step starts longer than this after a full one.
_GOLDEN = 0.6180339887


class Work(NamedTuple):
    prefill: int
    decode: int
    context: int | None  # Tokens computed before this step.

    def continued(self, step: Step) -> "Work":
        """What follows this work in that step."""
        prefill, decode, context = self
        kept = decode
        if step.drafted and decode > 1:
            # Rounded up in some steps and down in others, so that the errors cancel.
            kept = 1 + int((decode - 1) * accepted_share(step) + step.step * _GOLDEN % 1)
        return Work(prefill, decode, None if context is None else context + prefill + kept)


def accepted_share(step: Step) -> float:
    """Of its members' decode tokens after each one's first."""
    return min(1.0, step.accepted / step.drafted) if step.drafted and step.accepted is not None else 1.0


Batch = dict[str, Work]
Member = TypeVar("Member")


class Members(Generic[Member]):
    """One scheduler's batch, from step to step. Each reader keeps what it needs of a member in `by_name`."""

    def __init__(self) -> None:
        self.by_name: dict[str, Member] = {}
        self.known = False  # Whether that is everyone: no step was lost since the last full one.
        self._number: int | None = None

    def advance(self, number: int, full: bool, leaves: Iterable[str], joined: Iterable[str] = ()) -> list[Member]:
        """Takes out, and returns, those who do not go on as before. The caller then puts the step's joins in."""
        follows, self._number = self._number == number - 1, number
        self.known = full or (follows and self.known)
        names = (*leaves, *joined) if follows and not full else list(self.by_name)
        return [self.by_name.pop(name) for name in names if name in self.by_name]


def joins_of(step: Step) -> Iterator[tuple[str, Work]]:
    return zip(step.join_ids, map(Work, step.join_prefill, step.join_decode, step.join_context), strict=True)


def expand(steps: Iterable[Step]) -> Iterator[tuple[Step, Batch | None]]:
    """Each step, in each scheduler's order, with its members; None where a lost step hides them."""
    schedulers: defaultdict[tuple[str, str], Members[Work]] = defaultdict(Members)
    last: dict[tuple[str, str], Step] = {}
    for step in steps:
        key = step.replica, step.scheduler
        members = schedulers[key]
        members.by_name = {name: work.continued(last[key]) for name, work in members.by_name.items()}
        last[key] = step
        members.advance(step.step, step.full, step.leaves)
        members.by_name.update(joins_of(step))
        yield step, members.by_name if members.known else None


def compress(steps: Iterable[tuple[Step, Mapping[str, Work] | None]]) -> Iterator[Step]:
    """The inverse of `expand`: fills in each step's joins and leaves."""
    last: dict[tuple[str, str], tuple[Step, int, Mapping[str, Work]]] = {}
    for step, batch in steps:
        key = step.replica, step.scheduler
        if batch is None:
            last.pop(key, None)
            yield step
            continue
        previous, full_ns, before = last.get(key, (step, 0, {}))
        step.full = previous.step != step.step - 1 or step.start_ns - full_ns >= FULL_EVERY_NS
        if step.full:
            full_ns, before = step.start_ns, {}
        step.leaves = [member for member in before if member not in batch]
        for member, work in batch.items():
            if member not in before or before[member].continued(previous) != work:
                step.join_ids.append(member)
                step.join_prefill.append(work.prefill)
                step.join_decode.append(work.decode)
                step.join_context.append(work.context)
        last[key] = step, full_ns, batch
        yield step


def mean_collective_ns(ranks: Sequence[RankStep], expected: int) -> int | None:
    """A step's time in collectives, if each of the `expected` ranks measured it."""
    times = [rank.collective_ns for rank in ranks if rank.collective_ns is not None]
    return sum(times) // len(times) if times and len(times) >= max(expected, len(ranks)) else None
