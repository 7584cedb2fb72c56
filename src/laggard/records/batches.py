"""Who was in a step, to and from joins and leaves.

A member does the same work in the next step, with its context grown by that work, until it leaves or joins
again. A `full` step lists everyone, so a reader can begin there, or go on there after steps were dropped.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from laggard.records.rows import RankStep, Step

FULL_EVERY_NS = 2_000_000_000  # No step starts longer than this after a full one.


class Work(NamedTuple):
    prefill: int
    decode: int
    context: int | None  # Tokens computed before this step.

    def continued(self) -> "Work":
        prefill, decode, context = self
        return Work(prefill, decode, None if context is None else context + prefill + decode)


Batch = dict[str, Work]


def expand(steps: Iterable[Step]) -> Iterator[tuple[Step, Batch | None]]:
    """Each step, in each scheduler's order, with its members; None where a lost step hides them."""
    last: dict[tuple[str, str], tuple[int, Batch | None]] = {}
    for step in steps:
        key = step.replica, step.scheduler
        number, before = last.get(key, (0, None))
        batch: Batch | None = None
        if step.full:
            batch = {}
        elif before is not None and step.step == number + 1:
            batch = {member: work.continued() for member, work in before.items()}
        if batch is not None:
            for member in step.leaves:
                batch.pop(member, None)
            works = map(Work, step.join_prefill, step.join_decode, step.join_context)
            batch.update(zip(step.join_ids, works, strict=True))
        last[key] = step.step, batch
        yield step, batch


def compress(steps: Iterable[tuple[Step, Mapping[str, Work] | None]]) -> Iterator[Step]:
    """The inverse of `expand`: fills in each step's joins and leaves."""
    last: dict[tuple[str, str], tuple[int, int, Mapping[str, Work]]] = {}
    for step, batch in steps:
        key = step.replica, step.scheduler
        if batch is None:
            last.pop(key, None)
            yield step
            continue
        number, full_ns, before = last.get(key, (None, 0, {}))
        step.full = number != step.step - 1 or step.start_ns - full_ns >= FULL_EVERY_NS
        if step.full:
            full_ns, before = step.start_ns, {}
        step.leaves = [member for member in before if member not in batch]
        for member, work in batch.items():
            if member not in before or before[member].continued() != work:
                step.join_ids.append(member)
                step.join_prefill.append(work.prefill)
                step.join_decode.append(work.decode)
                step.join_context.append(work.context)
        last[key] = step.step, full_ns, batch
        yield step


def mean_collective_ns(ranks: Sequence[RankStep], expected: int) -> int | None:
    """A step's time in collectives, if each of the `expected` ranks measured it."""
    times = [rank.collective_ns for rank in ranks if rank.collective_ns is not None]
    return sum(times) // len(times) if times and len(times) >= max(expected, len(ranks)) else None
