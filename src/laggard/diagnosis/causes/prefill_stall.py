"""Other requests' prefills lengthened its steps or took the token budget. Silent for its own prefill."""

from collections.abc import Iterator
from functools import cache

from laggard.diagnosis.cause import Breakdown, Cause, Claim, Finder, Found, from_segment
from laggard.diagnosis.inferred.stalls import Stalls
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.colours import OTHER_REQUESTS, Look


def _finds(traffic: Traffic) -> Finder:
    stalls = cache(lambda: Stalls(traffic))

    def find(breakdown: Breakdown) -> Iterator[Found]:
        for segment in breakdown.segments if breakdown.request.clock != "none" else ():
            # Ordinary prompts are always there. A wait behind them is a queue, and a little delay is jitter.
            crawled = segment.kind == "decode" and segment.spare_ns >= segment.own_ns
            yield from from_segment(
                segment, (stalls().all if crawled else stalls().long).during(segment, breakdown.request)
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
    blames=BlameBy.PREFILL,
)
