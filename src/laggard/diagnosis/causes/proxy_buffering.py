"""A hop held its chunks and passed them on in clumps. Silent when few streams clump, as after a stall.

The engine works on meanwhile, so this costs the first token and the gaps much, and the end next to nothing.
"""

from collections.abc import Iterator

from laggard.diagnosis.causes.base import OWN, Cause, Finder, Found, Stretch
from laggard.diagnosis.clumps import MIN_CLUMP, Clumps, clumps_of
from laggard.diagnosis.scene import Scene, median
from laggard.records.groups import grouped
from laggard.records.rows import Request

MIN_SHARE = 0.5  # Of the streams on a route.


def _finds(scene: Scene) -> Finder | None:
    streams = [each for each in scene.evidence.requests if each.observer == "client" and each.gap_counts]
    streams = [each for each in streams if sum(each.gap_counts) >= MIN_CLUMP]
    buffered = {
        route
        for route, own in grouped(streams, lambda request: request.route).items()
        if sum(clumps_of(request) is not None for request in own) >= MIN_SHARE * len(own)
    }
    if not buffered:
        return None
    paces = [_chunk_ns(each, clumps) for each in streams if (clumps := clumps_of(each)) and clumps.number > 2]
    usual_ns = median(paces)

    def find(stretch: Stretch) -> Iterator[Found]:
        request = stretch.request
        if request.route not in buffered or not (clumps := clumps_of(request)) or not request.first_chunk_ns:
            return
        if request.first_token_ns:
            held_ns = request.first_chunk_ns - request.first_token_ns
            if held_ns < ((request.last_token_ns or 0) - request.first_token_ns) / clumps.number / 4:
                return  # It left the engine in clumps.
        else:
            chunk_ns = usual_ns or (request.end_ns - request.start_ns) / (clumps.size * clumps.number)
            held_ns = int(chunk_ns * (clumps.size - 1))
        ns = {"ttft": held_ns, "gap": stretch.end - stretch.start, "e2e": clumps.drain_ns}[stretch.metric]
        # A client's times alone cannot tell the engine's work from the wait, so some of that passed for own work.
        yield Found(ns, {}, "measured") if request.first_token_ns else Found(ns, {}, also_from=OWN)

    return find


def _chunk_ns(request: Request, clumps: Clumps) -> float:
    return (request.end_ns - (request.first_chunk_ns or 0)) / (clumps.size * (clumps.number - 1))


CAUSE = Cause(
    name="proxy_buffering",
    title="a proxy that buffers the stream",
    story="A hop on the way held its first token for {ttft} and passed the rest on in clumps",
    advice="Set `proxy_buffering off` in nginx, or send `X-Accel-Buffering: no`; turn off compression of streams.",
    finds=_finds,
    spares_the_end=True,
)
