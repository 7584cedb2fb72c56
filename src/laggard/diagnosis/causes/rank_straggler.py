"""Some ranks, or a pipeline stage, kept the rest waiting. Silent for ordinary skew, one slow step and uneven work."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.cause import Cause, Claim
from laggard.diagnosis.causes import cold_start, gpu_throttling
from laggard.diagnosis.model.launches import late_ranks
from laggard.diagnosis.model.ledger import MeasuredClaim
from laggard.diagnosis.model.ranks import laggards
from laggard.diagnosis.model.stages import slow_stages
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import DEVICES, Look


def _by_all_collectives(timeline: Timeline, group: list[int]) -> Iterator[Claim]:
    # In the first steps, one rank may compile or load what the others then use.
    ranks, warm = timeline.ranks, ~cold_start.first_steps(timeline)[:, None]
    found = dict(laggards(ranks.working[:, group] * warm, ranks.stages_known))
    if not found:
        return
    in_all, held_back = np.sum(list(found.values()), axis=0), gpu_throttling.held_back(timeline)
    for position, waited in found.items():
        # Its collections and its CPU have been asked already: those causes come earlier in the table.
        throttled, culprit = held_back.get(group[position], False), ranks.culprit(group[position])
        yield Claim(waited * throttled, culprit, exact=True, behind=gpu_throttling.CAUSE.name)
        yield MeasuredClaim(waited - waited * throttled, culprit, exact=True, sure_ns=in_all)


def _by_one_collective(timeline: Timeline, group: list[int]) -> Iterator[Claim]:
    """It says who came last, but not what that cost the step."""
    ranks, waits = timeline.ranks, timeline.ranks.sampled[:, group]
    mirrored = waits.max(axis=1, keepdims=True) + waits.min(axis=1, keepdims=True) - waits
    for position, waited in laggards(mirrored, ranks.stages_known):
        yield Claim(timeline.duration * (waited > 0), ranks.culprit(group[position]), "inferred")


def _by_launches(timeline: Timeline, group: list[int]) -> Iterator[Claim]:
    found = list(late_ranks(timeline, group))
    in_all = np.sum([late.sure_ns for late in found], axis=0)
    for late in found:
        yield MeasuredClaim(late.most_ns, timeline.ranks.culprit(late.column), "inferred", sure_ns=in_all)


def _holds(timeline: Timeline) -> Iterator[Claim]:
    for group in timeline.ranks.peer_groups:
        for claims in (_by_all_collectives, _by_launches, _by_one_collective):
            yield from claims(timeline, group)
    for stage in slow_stages(timeline):
        for culprit in map(timeline.ranks.culprit, stage.columns):
            yield MeasuredClaim(stage.ns / len(stage.columns), culprit, stage.basis, sure_ns=stage.ns)


CAUSE = Cause(
    name="rank_straggler",
    look=Look(DEVICES, 0),
    title="a slow rank",
    story="It lost {time} while the other ranks waited for {who}",
    advice="Drain this replica and check that rank's GPU, cores and memory placement ({numa_binding}). "
    "In an MoE model, its experts may get more tokens ({expert_balancing}).",
    acts_on="ranks",
    holds=_holds,
)
