"""Rows from all over a recording, which show each window of it what is usual.

Without them, a neighbour that takes the CPU or a model that leaves its GPU for longer than a window would look normal.
"""

import random

from laggard.files.recording.index import Index
from laggard.records.rows import GpuSample, Records, Request
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE

REQUESTS, MIN_REQUESTS_EACH = 1000, 20  # In all, and at least for each model on each replica.
HOST_STRETCHES, HOST_ROWS_EACH = 32, 500  # In all, about twice as many as a window has at most.
GPU_ROWS = 4000


def usual_rows(index: Index) -> Records:
    requests = _requests(index)
    host = index.evenly("host", HOST_STRETCHES, HOST_ROWS_EACH)
    return Records(requests=requests, host=host, gpus=_gpus_during(index, requests))


def _requests(index: Index) -> list[Request]:
    """Each request draws a lot, and the lowest lots of each model on each replica stay. They come lowest lot first."""
    lots, kept = random.Random(0), dict[tuple[str, str], list[tuple[float, Request]]]()
    for block in index.blocks(["requests"], context=True):
        for request in block.requests:
            kept.setdefault((request.replica, request.model), []).append((lots.random(), request))
        for drawn in kept.values():
            drawn.sort(key=lambda pair: pair[0])
            del drawn[max(MIN_REQUESTS_EACH, REQUESTS // len(kept)) :]
    return [request for _, request in sorted((pair for drawn in kept.values() for pair in drawn), key=lambda p: p[0])]


def _gpus_during(index: Index, requests: list[Request]) -> list[GpuSample]:
    """For as many of the requests as there is room for."""
    rows: dict[tuple[int, str], GpuSample] = {}
    for request in requests:
        time = TimeRange(request.start_ns, min(request.end_ns, request.start_ns + MINUTE))
        rows |= {(row.t_ns, row.uuid): row for row in index.rows("gpus", time)}
        if len(rows) >= GPU_ROWS:
            break
    return [rows[key] for key in sorted(rows)]
