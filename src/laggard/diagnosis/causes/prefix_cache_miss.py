"""It read a prompt that requests like it find in the cache. Silent where prompts are rarely cached."""

from collections.abc import Iterator

from laggard.diagnosis.causes.base import Cause, Finder, Found, Stretch
from laggard.diagnosis.crowd import request_culprit
from laggard.diagnosis.scene import Scene
from laggard.records.colours import ROOM, Look
from laggard.records.verdicts import OWN


def _finds(scene: Scene) -> Finder | None:
    def find(stretch: Stretch) -> Iterator[Found]:
        if ns := stretch.own_prefill_ns * scene.cache_miss(stretch.request):
            yield Found(ns, request_culprit(stretch.request, ns), taken_from=OWN)

    return find if scene.cache_misses else None


CAUSE = Cause(
    name="prefix_cache_miss",
    look=Look(ROOM, 3),
    title="a miss in the prefix cache",
    story="It spent {time} reading a prompt that requests like it find in the cache",
    advice="Keep the head of the prompt the same, route a conversation to one replica, or give the cache more room "
    "with {--kv-offloading-size}.",
    finds=_finds,
)
