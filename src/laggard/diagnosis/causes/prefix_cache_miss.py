"""It read a prompt that requests like it find in the cache. Silent where prompts are rarely cached."""

from collections.abc import Iterator

from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found
from laggard.diagnosis.inferred.caching import name_of
from laggard.diagnosis.inferred.traffic import Traffic
from laggard.diagnosis.model.shares import request_culprit
from laggard.records.colours import ROOM, Look
from laggard.records.verdicts import OWN


def _finds(traffic: Traffic) -> Finder | None:
    def find(breakdown: Breakdown) -> Iterator[Found]:
        request = breakdown.request
        share = traffic.cache_misses.get(name_of(request), {}).get(request.start_ns, 0)
        if ns := breakdown.own_prefill_ns * share:
            yield Found(ns, request_culprit(request, ns), taken_from=OWN)

    return find if traffic.cache_misses else None


CAUSE = Cause(
    name="prefix_cache_miss",
    look=Look(ROOM, 3),
    title="a miss in the prefix cache",
    story="It spent {time} reading a prompt that requests like it find in the cache",
    advice="Keep the head of the prompt the same, route a conversation to one replica, or give the cache more room "
    "with {kv_offload}.",
    finds=_finds,
)
