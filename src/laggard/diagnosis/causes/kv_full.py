"""It waited for cache blocks, or behind a request that did. Silent when a full cache keeps nobody out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.cause import Breakdown, Cause, Claim, Finder, Found, Loss, from_segment
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.inferred.waits import queued_ns
from laggard.diagnosis.model.limits import Limits
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.colours import ROOM, Look

SCRAPED_FULL = 0.95  # A scrape does not show that slots were free, so it must show more.


@dataclass(frozen=True, eq=False)
class _Blocked(Claim):
    heads: Array = field(kw_only=True)


def _waits(limits: Limits) -> Iterator[Claim]:
    yield _Blocked(limits.time * (limits.cache_short & limits.recorded), heads=limits.heads)
    yield _Blocked(limits.time * limits.cache_short, basis="inferred", heads=limits.heads)


def _head(loss: Loss) -> str:
    """The request that did not fit, if it was the same for most of the wait."""
    heads = next((source.heads for source, _ in loss.sources if isinstance(source, _Blocked)), None)
    if heads is None:
        return ""
    start, end = max(loss.stretches, key=lambda stretch: stretch[1] - stretch[0])
    seen = Counter(heads[int(start + (end - start) * share)] for share in (0.1, 0.3, 0.5, 0.7, 0.9))
    [(head, count)] = seen.most_common(1)
    return loss.traffic.evidence.request_of(head).id if head and count > seen.total() / 2 else ""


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
    title="a lack of room in the KV cache",
    story="It waited {time} for room in the KV cache, which was held by {who}",
    advice="Raise {kv_memory} if it leaves memory unused, cap long generations, or add replicas.",
    about="{subject} was first in the queue and did not fit",
    follows="load",
    acts_on="admission",
    waits=_waits,
    infers=_infers,
    subject=_head,
    blames=BlameBy.CACHE,
)
