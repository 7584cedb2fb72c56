"""It waited for a slot, or for a step to end. Silent when the scheduler left it out with room to spare."""

from collections.abc import Iterator

from laggard.diagnosis.causes.base import Cause, Claim, Finder, Found, Stretch, from_segment
from laggard.diagnosis.crowd import By
from laggard.diagnosis.scene import Scene
from laggard.diagnosis.waits import queued_ns
from laggard.records.colours import ROOM, Look


def _finds(scene: Scene) -> Finder:
    def find(stretch: Stretch) -> Iterator[Found]:
        for segment in stretch.segments:
            if (ns := queued_ns(scene, stretch.request, segment)) > 0:
                yield from from_segment(segment, scene.holders(stretch.request, segment.start, segment.end, ns))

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
    blames=By.ENGINE_TIME,
)
