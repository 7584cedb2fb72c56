"""Other requests' prefills lengthened its steps or took the token budget. Silent for its own prefill."""

from collections.abc import Iterator
from functools import cache

from laggard.diagnosis.cause import Breakdown, Cause, Claim, Finder, Found, Loss, from_segment
from laggard.diagnosis.causes import prefix_cache_miss
from laggard.diagnosis.inferred.caching import culprit_as_name
from laggard.diagnosis.inferred.stalls import Stalls
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.shares import BlameBy
from laggard.records.colours import OTHER_REQUESTS, Look
from laggard.records.verdicts import Behind, Culprit

MIN_SHARE_BEHIND = 0.5  # Of the culprits' time.


def _infers(traffic: Traffic) -> Finder:
    stalls = cache(lambda: Stalls(traffic))

    def find(breakdown: Breakdown) -> Iterator[Found]:
        if breakdown.request.clock == "none":
            return
        for segment in breakdown.segments:
            # Ordinary prompts are always there. A wait behind them is a queue, and a little delay is jitter.
            crawled = segment.kind == "decode" and segment.spare_ns >= segment.own_ns
            yield from from_segment(
                segment, (stalls().all if crawled else stalls().long).during(segment, breakdown.request)
            )

    return find


def _behind(loss: Loss) -> Behind | None:
    """The prompts that held it up were long only because the cache had lost them."""
    if not loss.traffic.cache_misses:
        return None
    missed: list[Culprit] = [
        {**culprit, "ms": round(culprit["ms"] * min(shares.values()), 3)}
        for culprit in loss.culprits
        if (shares := loss.traffic.cache_misses.get(culprit_as_name(culprit)))
    ]
    ms = sum(each["ms"] for each in missed)
    if not missed or ms < MIN_SHARE_BEHIND * sum(each["ms"] for each in loss.culprits):
        return None
    return {"cause": prefix_cache_miss.CAUSE.name, "ms": round(ms, 3), "basis": "inferred", "culprits": missed}


CAUSE = Cause(
    name="prefill_stall",
    look=Look(OTHER_REQUESTS, 0),
    title="another request's prefill",
    story="It stood still for {time} during the prefill of {who}",
    advice="Set {prefill_chunk} to a small part of {token_budget}, so that a long prompt "
    "leaves room in each step, or send long prompts to replicas of their own.",
    advice_on={
        "sglang": "Lower {prefill_chunk} and set {mixed_steps} or {decode_interval}, so that running requests get "
        "tokens between the chunks of a long prompt, or send long prompts to replicas of their own.",
        "llama.cpp": "Lower {token_budget}, so that the other slots get tokens between the chunks of a long prompt, "
        "or send long prompts to replicas of their own.",
    },
    follows="load",
    waits=lambda limits: [
        Claim(limits.prefill * (~limits.slots_full & limits.tokens_spent)),
        Claim(limits.prefill * ~limits.slots_full, brief=True),
    ],
    in_batch=lambda work: work.others_prefill_ns,
    infers=_infers,
    behind=_behind,
    blames=BlameBy.PREFILL,
)
