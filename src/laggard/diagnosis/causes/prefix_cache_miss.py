"""It read a prompt that requests like it find in the cache. Silent where prompts are rarely cached."""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.causes.base import Cause, Finder, Found, Stretch
from laggard.diagnosis.crowd import request_culprit
from laggard.diagnosis.scene import Scene, median
from laggard.diagnosis.usual import MIN_REQUESTS
from laggard.records.colours import ROOM, Look
from laggard.records.groups import grouped
from laggard.records.rows import Request
from laggard.records.verdicts import OWN

USUALLY_CACHED = 0.5


def _cached_share(request: Request, scene: Scene) -> float | None:
    """Its own, or else that of all prompts looked up between the two scrapes around it."""
    if request.cached_tokens is not None and request.prompt_tokens:
        return min(1.0, request.cached_tokens / request.prompt_tokens)
    if scene.gauges is None or not request.prompt_tokens:
        return None
    after = int(np.searchsorted(scene.gauges.times, (request.first_token_ns or 0) - scene.evidence.origin_ns))
    if not 0 < after < scene.gauges.times.size:
        return None
    hits, queries = (scene.gauges.rises(name)[after - 1] for name in ("prefix_hits_total", "prefix_queries_total"))
    # Only if most of what was looked up then was this prompt.
    return min(1.0, float(hits / queries)) if 0.9 <= queries / request.prompt_tokens < 2 else None


def _kind(request: Request) -> tuple[str, str, str]:
    return request.model, request.route, request.tenant


def _finds(scene: Scene) -> Finder | None:
    usual = {}
    for kind, requests in grouped(scene.evidence.requests, _kind).items():
        shares = [share for request in requests if (share := _cached_share(request, scene)) is not None]
        if len(shares) >= MIN_REQUESTS and median(shares) >= USUALLY_CACHED:
            usual[kind] = median(shares)

    def find(stretch: Stretch) -> Iterator[Found]:
        request = stretch.request
        expected, share = usual.get(_kind(request)), _cached_share(request, scene)
        if expected and share is not None and share < expected / 2:
            ns = stretch.own_prefill_ns * (expected - share) / (1 - share)
            yield Found(ns, request_culprit(request, ns), taken_from=OWN)

    return find if usual else None


CAUSE = Cause(
    name="prefix_cache_miss",
    look=Look(ROOM, 3),
    title="misses in the prefix cache",
    story="It spent {time} reading a prompt that requests like it find in the cache",
    advice="Keep the head of the prompt the same, route a conversation to one replica, or give the cache more room "
    "with {--kv-offloading-size}.",
    finds=_finds,
)
