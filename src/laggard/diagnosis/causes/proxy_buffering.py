"""A hop held its chunks and passed them on in clumps. Silent when few streams clump, as after a stall.

The engine works on meanwhile, so this costs the first token and the gaps much, and the end next to nothing.
"""

from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.cause import Breakdown, Cause, Finder, Found
from laggard.diagnosis.columns import Columns
from laggard.diagnosis.inferred.clumps import MIN_CLUMP, Clumps, clumps_of
from laggard.diagnosis.inferred.traffic import Traffic, median
from laggard.records.colours import OUTSIDE, Look
from laggard.records.rows import Request
from laggard.records.verdicts import OWN

MIN_SHARE = 0.5  # Of the streams on a route.
MIN_CHUNK_NS = 1_000_000  # No engine makes chunks faster. Quicker ones were sent at once, as by a cache or a mock.
MIN_STREAM_NS = 20_000_000


def _may_clump(request: Request) -> bool:
    return request.observer == "client" and sum(request.gap_counts) >= MIN_CLUMP


def _finds(traffic: Traffic) -> Finder | None:
    streams = traffic.evidence.requests.take(traffic.evidence.requests.ints(_may_clump) > 0)
    buffered = {route for route, own in streams.grouped("route").items() if _is_buffered(own)}
    if not buffered:
        return None
    paces = [_chunk_ns(each, clumps) for each in streams if (clumps := clumps_of(each)) and clumps.number > 2]
    usual_ns = median(paces)

    def find(breakdown: Breakdown) -> Iterator[Found]:
        request = breakdown.request
        if request.route not in buffered or not (clumps := clumps_of(request)) or not request.first_chunk_ns:
            return
        if request.first_token_ns:
            held_ns = request.first_chunk_ns - request.first_token_ns
            if held_ns < ((request.last_token_ns or 0) - request.first_token_ns) / clumps.number / 4:
                return  # It left the engine in clumps.
        else:
            chunk_ns = usual_ns or (request.end_ns - request.start_ns) / (clumps.size * clumps.number)
            held_ns = int(chunk_ns * (clumps.size - 1))
        ns = {"ttft": held_ns, "gap": breakdown.end - breakdown.start, "e2e": clumps.drain_ns}[breakdown.metric]
        # A client's times alone cannot tell the engine's work from the wait, so some of that passed for own work.
        yield Found(ns, {}, "measured") if request.first_token_ns else Found(ns, {}, also_from=OWN)

    return find


def _is_buffered(streams: Columns[Request]) -> bool:
    """Most came in clumps, and their chunks took time to make: a longer stream took longer."""
    in_clumps = streams.take(~streams.equal(clumps_of, None))
    clumped = sorted((sum(each.gap_counts), each.end_ns - each.start_ns) for each in in_clumps)
    if len(clumped) < MIN_SHARE * len(streams):
        return False
    third = max(1, len(clumped) // 3)
    short, long = np.median(clumped[:third], axis=0), np.median(clumped[-third:], axis=0)
    chunks, ns = long - short if long[0] >= 2 * short[0] else np.median(clumped, axis=0)
    return bool(ns >= max(MIN_CHUNK_NS * chunks, MIN_STREAM_NS))


def _chunk_ns(request: Request, clumps: Clumps) -> float:
    return (request.end_ns - (request.first_chunk_ns or 0)) / (clumps.size * (clumps.number - 1))


CAUSE = Cause(
    name="proxy_buffering",
    look=Look(OUTSIDE, 3),
    acts_on="delivery",
    title="a proxy that buffers the stream",
    story="A hop on the way held its first token for {ttft} and passed the rest on in clumps",
    advice="Set `proxy_buffering off` in nginx, or send `X-Accel-Buffering: no`; turn off compression of streams.",
    finds=_finds,
    shows_in="ttft",
)
