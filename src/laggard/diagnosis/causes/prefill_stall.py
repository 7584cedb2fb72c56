"""Other requests' prefills lengthened its steps or took the token budget. Silent for its own prefill."""

from collections.abc import Iterator
from functools import cache

from laggard.diagnosis.causes.base import Cause, Claim, Finder, Found, Stretch, from_segment
from laggard.diagnosis.crowd import By
from laggard.diagnosis.scene import Scene
from laggard.diagnosis.stalls import Stalls
from laggard.records.colours import OTHER_REQUESTS, Look


def _finds(scene: Scene) -> Finder:
    stalls = cache(lambda: Stalls(scene))

    def find(stretch: Stretch) -> Iterator[Found]:
        for segment in stretch.segments if stretch.request.clock != "none" else ():
            # Ordinary prompts are always there. A wait behind them is a queue, and a little delay is jitter.
            crawled = segment.kind == "decode" and segment.spare_ns >= segment.own_ns
            yield from from_segment(
                segment, (stalls().all if crawled else stalls().long).during(segment, stretch.request)
            )

    return find


CAUSE = Cause(
    name="prefill_stall",
    look=Look(OTHER_REQUESTS, 0),
    title="another request's prefill",
    story="It stood still for {time} during the prefill of {who}",
    advice="Set {--long-prefill-token-threshold} to a small part of {--max-num-batched-tokens}, so that a long prompt "
    "leaves room in each step, or send long prompts to replicas of their own.",
    follows="load",
    waits=lambda limits: [
        Claim(limits.prefill * (~limits.slots_full & (limits.left_out | limits.tokens_spent))),
        Claim(limits.prefill * ~limits.slots_full, brief=True),
    ],
    finds=_finds,
    blames=By.PREFILL,
)
