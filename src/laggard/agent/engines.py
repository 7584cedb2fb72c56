"""Works out which of the connected processes make one engine. It does no I/O.

Processes are one engine unless two of them do the same job, as two schedulers or two ranks 0 do. Where that leaves a
choice, a process goes with its nearest relatives.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from laggard.agent.source import Source
from laggard.records.groups import grouped
from laggard.records.rows import PROXY

Engine = list[Source]


def engines_of(sources: Sequence[Source], unplaced: Collection[Source]) -> list[Engine]:
    """`sources` come oldest first. Those that have different names stay apart, unless one is `unplaced`."""
    engines = list(grouped(sources, lambda source: "" if has_fixed_name(source) else source.origin.family).values())

    def names(engine: Engine) -> set[str]:
        return {source.process.replica for source in engine if source not in unplaced}

    def share_a_name(one: Engine, other: Engine) -> bool:
        return bool(names(one) & names(other))

    def one_has_no_name(one: Engine, other: Engine) -> bool:
        return not (names(one) and names(other))

    for relatives in _relatives_nearest_first(sources):
        for may_join in (share_a_name, one_has_no_name):
            engines = _joined(engines, relatives, may_join)
    return engines


def has_fixed_name(source: Source) -> bool:
    """An older recorder says too little to be told from another engine's."""
    return bool(source.chosen_replica) or not source.origin.family


def _relatives_nearest_first(sources: Sequence[Source]) -> Iterator[frozenset[Source]]:
    descendants = defaultdict(list)
    for source in sources:
        for ancestor in source.origin.lineage:
            descendants[ancestor].append(source)
    yield from sorted(dict.fromkeys(frozenset(each) for each in descendants.values() if len(each) > 1), key=len)
    yield frozenset(sources)


def _joined(
    engines: list[Engine], relatives: frozenset[Source], may_join: Callable[[Engine, Engine], bool]
) -> list[Engine]:
    """Each engine among the `relatives` joins the oldest that has none of its jobs."""
    kept: list[Engine] = []
    candidates: list[Engine] = []
    for engine in engines:
        if relatives.isdisjoint(engine):
            kept.append(engine)
        elif older := next((each for each in candidates if may_join(each, engine) and _fit(each, engine)), None):
            older.extend(engine)
        else:
            kept.append(engine)
            candidates.append(engine)
    return kept


def _fit(one: Engine, other: Engine) -> bool:
    return not any(_are_of_two_engines(a, b) for a in one for b in other)


def _are_of_two_engines(a: Source, b: Source) -> bool:
    if a.origin.run and b.origin.run and a.origin.run != b.origin.run:
        return True
    if PROXY in (a.process.process, b.process.process):
        return False
    if a.scheduler is not None and a.scheduler == b.scheduler:
        return True
    same_name = a.process.process == b.process.process
    if a.serves and b.serves:  # One engine may have several front ends, each with a name of its own.
        return same_name or a.process.engine != b.process.engine or a.origin.run != b.origin.run
    return same_name and a.process.rank == b.process.rank and None in (a.scheduler, b.scheduler)
