"""It waited for cache blocks, with slots and tokens to spare. Silent when a full cache keeps nobody out."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.cause import Breakdown, Cause, Claim, Finder, Found, from_segment
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.inferred.waits import queued_ns
from laggard.diagnosis.model.limits import Limits
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.colours import ROOM, Look

FULL = 0.8
SCRAPED_FULL = 0.95  # A scrape does not show that slots were free, so it must show more.
HALF_FULL = 0.5  # A long prompt at the head of the queue may not fit even then.


def _waits(limits: Limits) -> Iterator[Claim]:
    no_other_reason = limits.left_out & ~limits.slots_full & ~limits.tokens_spent
    yield Claim(limits.work * (no_other_reason & (limits.kv_usage >= FULL)))
    yield Claim(limits.work * (no_other_reason & (limits.kv_usage >= HALF_FULL)), basis="inferred")


def _infers(traffic: Traffic) -> Finder | None:
    def find(breakdown: Breakdown) -> Iterator[Found]:
        for segment in breakdown.segments:
            full = float(np.mean(traffic.gauged("kv_usage", segment.start, segment.end) >= SCRAPED_FULL))
            if full and (ns := full * queued_ns(traffic, breakdown.request, segment)):
                yield from from_segment(segment, traffic.holders(breakdown.request, segment.start, segment.end, ns))

    return find if traffic.gauges else None


CAUSE = Cause(
    name="kv_full",
    look=Look(ROOM, 1),
    title="a full KV cache",
    story="It waited {time} for room in the KV cache, which was held by {who}",
    advice="Raise {kv_memory} if it leaves memory unused, cap long generations, or add replicas.",
    follows="load",
    acts_on="admission",
    waits=_waits,
    infers=_infers,
    blames=BlameBy.CACHE,
)
