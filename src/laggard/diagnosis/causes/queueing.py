"""It waited for a slot, or for a step to end. Silent when the scheduler left it out with room to spare."""

from collections.abc import Iterator

from laggard.diagnosis.cause import Breakdown, Cause, Claim, Finder, Found, from_segment
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.inferred.waits import queued_ns
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.colours import ROOM, Look


def _finds(traffic: Traffic) -> Finder:
    def find(breakdown: Breakdown) -> Iterator[Found]:
        for segment in breakdown.segments:
            if (ns := queued_ns(traffic, breakdown.request, segment)) > 0:
                yield from from_segment(segment, traffic.holders(breakdown.request, segment.start, segment.end, ns))

    return find


CAUSE = Cause(
    name="queueing",
    look=Look(ROOM, 0),
    title="queueing",
    story="It queued for {time} behind {who}",
    advice="Raise {--max-num-seqs} if the KV cache has room, add replicas, or rate-limit a tenant that bursts.",
    follows="load",
    waits=lambda limits: [
        Claim(limits.work * (limits.slots_full | limits.tokens_spent)),
        Claim(limits.work * ~limits.left_out, brief=True),
    ],
    finds=_finds,
    blames=BlameBy.ENGINE_TIME,
)
