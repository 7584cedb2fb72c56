"""Other requests' prefills lengthened its steps or took the token budget. Silent for its own prefill."""

import math
from collections.abc import Iterator
from functools import cache

from laggard.diagnosis.cause import Breakdown, Cause, Claim, Finder, Found, Loss, from_segment
from laggard.diagnosis.causes import prefix_cache_miss
from laggard.diagnosis.inferred.caching import culprit_as_name
from laggard.diagnosis.inferred.stalls import Stalls
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.shares import BlameBy
from laggard.diagnosis.remedies import LAST_RESORT, Either, Facts, Remedy
from laggard.records.colours import OTHER_REQUESTS, Look
from laggard.records.verdicts import Behind, Culprit

MIN_SHARE_BEHIND = 0.5  # Of the culprits' time.
SMALL_BUDGET = 128  # Tokens. With fewer, a step is hardly any shorter.
_BETWEEN = "so that running requests get tokens between the chunks of a long prompt"
_ELSEWHERE = (
    Remedy("send long prompts to replicas of their own", fits=lambda facts: facts.may_be_long),
    Remedy(LAST_RESORT, fits=lambda facts: not facts.may_be_long),
)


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


def _decodes_between(facts: Facts) -> bool:
    return facts.is_set("mixed_steps") or facts.is_set("decode_interval")


CAUSE = Cause(
    name="prefill_stall",
    look=Look(OTHER_REQUESTS, 0),
    title="another request's prefill",
    story="It stood still for {time} during the prefill of {who}",
    advice=Either(
        Remedy(
            "lower {token_budget} for shorter gaps",
            lowers="token_budget",
            fits=lambda facts: (facts.settings.number("token_budget") or math.inf) > SMALL_BUDGET,
        ),
        Remedy(
            "set {prefill_chunk} so that short prompts can pass a long one",
            lowers="prefill_chunk",
            fits=lambda facts: facts.may_be_long and not facts.is_set("prefill_chunk"),
        ),
        *_ELSEWHERE,
    ),
    advice_on={
        "sglang": Either(
            Remedy(
                f"lower {{prefill_chunk}} and set {{mixed_steps}} or {{decode_interval}}, {_BETWEEN}",
                lowers="token_budget",
                fits=lambda facts: not _decodes_between(facts),
            ),
            Remedy("lower {prefill_chunk} for shorter gaps", lowers="token_budget", fits=_decodes_between),
            *_ELSEWHERE,
        ),
        "llama.cpp": Either(
            Remedy(
                "lower {token_budget}, so that the other slots get tokens between the chunks of a long prompt",
                lowers="token_budget",
            ),
            *_ELSEWHERE,
        ),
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
