"""Finds which of a replica's data-parallel engines hold requests and take no steps."""

from collections.abc import Sequence
from typing import NamedTuple

from laggard.diagnosis.causes.cold_start import FIRST_STEPS
from laggard.records.engines import SCHEDULER
from laggard.records.rows import Request
from laggard.records.times import MINUTE
from laggard.store.queries.alerts import ReplicaState
from laggard.store.queries.alerts_engines import LiveProcess, Scheduler

UNKNOWN = "unknown"
UNSEEN_STEPS_NS = 5 * MINUTE


class Suspect(NamedTuple):
    names: list[str]  # It is one of these.
    from_ns: int
    requests: list[Request]
    holds: int
    is_cold: bool


def engine_count(state: ReplicaState) -> int:
    return sum(each.process == SCHEDULER for each in state.processes)


def live_engines(schedulers: Sequence[Scheduler], processes: Sequence[LiveProcess]) -> dict[str, Scheduler]:
    """By name. A scheduler's id is random, so an engine is named by its ranks where those tell it apart."""

    def is_replaced(old: Scheduler) -> bool:
        its_ranks = [each.started_ns or 0 for each in processes if each.rank in old.ranks]
        oldest_ns = min((each.started_ns or 0 for each in processes if each.process == SCHEDULER), default=0)
        heirs = [each.first_ns for each in schedulers if old.ranks and each.ranks == old.ranks]
        return max([oldest_ns, *its_ranks, *heirs]) > old.last_ns

    def name(own: Scheduler) -> str:
        if not own.ranks or sum(each.ranks == own.ranks for each in live) > 1:
            return f"scheduler {own.id}"
        return f"rank {own.ranks[0]}" if len(own.ranks) == 1 else f"ranks {own.ranks[0]}-{own.ranks[-1]}"

    live = [each for each in schedulers if not is_replaced(each)]
    return {name(each): each for each in live}


def suspects(state: ReplicaState, engines: dict[str, Scheduler], lately_ns: int) -> list[Suspect]:
    """Among the engines that have not stepped since `lately_ns`."""
    quiet = {name: each for name, each in engines.items() if each.stepped_ns < lately_ns}
    found = [suspect for name, each in quiet.items() if (suspect := _left_its_batch(state, name, each))]
    return found or list(filter(None, [_never_began(state, engines, quiet)]))


def _left_its_batch(state: ReplicaState, name: str, engine: Scheduler) -> Suspect | None:
    # A request is open until all its sequences end, and some may be on other engines.
    is_held = any if engine.holds else all
    held = [each for each in state.waiting if is_held(sequence in engine.members for sequence in each.sequences)]
    if engine.holds == 0 or not held:
        return None
    resumed_ns = [pause.time.end_ns for pause in state.pauses if pause.rank is None or pause.rank in engine.ranks]
    return Suspect([name], max([engine.stepped_ns, *resumed_ns]), held, len(held), engine.last_step <= FIRST_STEPS)


def _never_began(state: ReplicaState, engines: dict[str, Scheduler], quiet: dict[str, Scheduler]) -> Suspect | None:
    """Nothing says which engine a request was handed to. But those that step count their queues, so a request beyond
    those counts is with one that does not."""
    queues = [each.least_waiting for name, each in engines.items() if name not in quiet]
    members = frozenset[str]().union(*(each.members for each in engines.values()))
    unstarted = [
        each
        for each in state.waiting
        if handed_ns(each)
        and not (each.first_scheduled_ns or each.first_token_ns or each.first_chunk_ns)
        and members.isdisjoint(each.sequences)
    ]
    queued = sum(filter(None, queues))
    names = [name for name, each in quiet.items() if each.holds] or list(quiet)
    names += [UNKNOWN] * (engine_count(state) - len(engines))  # These have taken no step.
    if None in queues or len(unstarted) <= queued or not names:
        return None
    unstarted.sort(key=handed_ns)
    stepped_ns = (each.stepped_ns for each in quiet.values())
    from_ns = max(handed_ns(unstarted[queued]), *stepped_ns, state.resumed_ns)
    if (state.history.unstepped_ns or 0) > from_ns - UNSEEN_STEPS_NS:  # An engine serves whose steps are not seen.
        return None
    is_cold = any(name == UNKNOWN or quiet[name].last_step <= FIRST_STEPS for name in names)
    return Suspect(names, from_ns, [] if queued else unstarted, len(unstarted) - queued, is_cold)


def handed_ns(request: Request) -> int:
    """When it was first known to be in the engine, or 0."""
    return request.submitted_ns or request.queued_ns or request.first_scheduled_ns or 0
