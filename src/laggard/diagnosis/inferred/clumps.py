"""Whether a stream's chunks came in clumps, which no engine's steps produce."""

import math
from bisect import bisect_right
from typing import NamedTuple

from laggard.records.rows import Request
from laggard.records.sketch import GAMMA

TOGETHER_NS = 500_000  # Chunks that came in one read are this close, however slow the client's parser.
TOGETHER_SHARE = 0.05  # And this share of the request's time for each chunk, however quick the engine.
MIN_CLUMP = 6  # Speculative decoding gives a few chunks a step.


class Clumps(NamedTuple):
    size: float  # Chunks in each, on average.
    number: int
    drain_ns: float  # To read one.


def clumps_of(request: Request) -> Clumps | None:
    chunks = sum(request.gap_counts) + 1
    if chunks < MIN_CLUMP or request.observer != "client":
        return None
    close_ns = min(TOGETHER_NS, TOGETHER_SHARE * (request.end_ns - request.start_ns) / chunks)
    close = bisect_right(request.gap_bins, math.log(max(close_ns, 1), GAMMA))
    count = chunks - sum(request.gap_counts[:close])
    if chunks / count < MIN_CLUMP * len(request.sequences):
        return None
    drain_ns = sum(GAMMA**key * gaps for key, gaps in zip(request.gap_bins[:close], request.gap_counts, strict=False))
    return Clumps(chunks / count, count, drain_ns / count)
