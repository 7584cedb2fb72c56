"""One rank kept reaching the collectives last. Silent for ordinary skew, a single slow step and uneven work."""

from collections.abc import Iterator

from laggard.diagnosis.cause import Cause, Claim
from laggard.diagnosis.causes import gpu_throttling
from laggard.diagnosis.model.ranks import laggards
from laggard.diagnosis.model.timeline import Timeline
from laggard.records.colours import DEVICES, Look


def _holds(timeline: Timeline) -> Iterator[Claim]:
    ranks = timeline.ranks
    for group in ranks.peer_groups:
        for position, waited in laggards((ranks.step - ranks.collective)[:, group]):
            column = group[position]
            # Its collections and its CPU have been asked already: those causes come earlier in the table.
            throttled = gpu_throttling.held_back(timeline).get(column, False)
            yield Claim(waited * throttled, ranks.culprit(column), exact=True, behind=gpu_throttling.CAUSE.name)
            yield Claim(waited - waited * throttled, ranks.culprit(column), exact=True)
        # One collective says who came last, but not what that cost the step.
        waits = ranks.sampled[:, group]
        for position, waited in laggards(waits.max(axis=1, keepdims=True) + waits.min(axis=1, keepdims=True) - waits):
            yield Claim(timeline.duration * (waited > 0), ranks.culprit(group[position]), "inferred")


CAUSE = Cause(
    name="rank_straggler",
    look=Look(DEVICES, 0),
    title="a slow rank",
    story="It lost {time} while the other ranks waited for {who}",
    advice="Drain this replica and check that rank's GPU, cores and memory placement ({numa_binding}). "
    "With experts, it may have more of the load ({expert_balancing}).",
    acts_on="ranks",
    holds=_holds,
)
