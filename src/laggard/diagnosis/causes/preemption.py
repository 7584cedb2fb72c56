"""It was evicted from the KV cache: its wait to come back, and its prefill done again. Silent for those who stayed."""

from collections.abc import Iterator

from laggard.diagnosis.arrays import Curve
from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found, from_segment
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.shares import BlameBy
from laggard.diagnosis.remedies import Either, Remedy
from laggard.records.colours import ROOM, Look

MIN_GAP_TOKENS = 20


def _infers(traffic: Traffic) -> Finder | None:
    """A long gap that began as the engine counted a preemption, while it had a queue."""
    if traffic.gauges is None or not traffic.gauges.rises("preemptions_total").any():
        return None
    preemptions = Curve.of_losses(traffic.gauges.times, traffic.gauges.rises("preemptions_total"))

    def find(breakdown: Breakdown) -> Iterator[Found]:
        request = breakdown.request
        for segment in (each for each in breakdown.segments if each.kind == "decode" and request.max_gap_end_ns):
            token_ns, end = (
                traffic.usual(request.model).token_ns,
                (request.max_gap_end_ns or 0) - traffic.evidence.origin_ns,
            )
            start = end - (request.max_gap_ns or 0)
            counted = preemptions.between(start, start + token_ns) > 0
            if (
                counted
                and end - start >= MIN_GAP_TOKENS * token_ns
                and (traffic.gauged("waiting", start, end) > 0).any()
            ):
                ns = min(segment.spare_ns, end - start - token_ns)
                yield from from_segment(segment, traffic.holders(request, start, end, ns))

    return find


_MORE_CACHE = Remedy("raise {kv_memory} if it leaves memory unused", raises="kv_memory")
CAUSE = Cause(
    name="preemption",
    look=Look(ROOM, 2),
    title="eviction from the KV cache",
    story="It lost {time} to being evicted from the KV cache, which was held by {who}",
    advice=Either(_MORE_CACHE, Remedy("admit fewer with {slots}", lowers="slots")),
    advice_on={
        "sglang": Either(
            _MORE_CACHE, Remedy("admit fewer with a higher {admission_caution} or a lower {slots}", lowers="slots")
        )
    },
    follows="load",
    after_eviction=True,
    in_batch=lambda work: work.repeated_prefill_ns,
    infers=_infers,
    blames=BlameBy.CACHE,
)
