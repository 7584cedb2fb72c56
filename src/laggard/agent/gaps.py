"""`latency.note_chunks` for many requests at once, which takes a fifth of the time."""

from array import array
from collections.abc import Sequence

import numpy as np

from laggard.records.rows import Request
from laggard.records.sketch import BINS_PER_DOUBLING, MAX_BIN


def note_all_chunks(calls: Sequence[tuple[Request, "array[int]"]]) -> None:
    """Each request comes with its chunks' times."""
    for request, chunk_ns in calls:
        if chunk_ns:
            request.first_chunk_ns = chunk_ns[0]
    if not (calls := [call for call in calls if len(call[1]) > 1]):
        return
    times = np.frombuffer(b"".join([chunk_ns for _, chunk_ns in calls]), np.int64)
    sizes = np.array([len(chunk_ns) - 1 for _, chunk_ns in calls])
    numbers, firsts = np.arange(len(calls)), np.cumsum(sizes) - sizes
    gaps = np.delete(np.diff(times), (firsts + numbers - 1)[1:])  # Without those from one request to the next.

    longest = np.maximum.reduceat(gaps, firsts)
    as_long = np.flatnonzero(gaps == np.repeat(longest, sizes))
    longest_ends = times[as_long[np.searchsorted(as_long, firsts)] + numbers + 1]

    # Each request gets a range of keys of its own, so that one sort counts them all.
    keys = np.ceil(np.log2(np.maximum(gaps, 1)) * BINS_PER_DOUBLING).astype(np.int64)
    keys, counts = np.unique(keys + np.repeat(numbers * MAX_BIN, sizes), return_counts=True)
    edges = [*np.searchsorted(keys, numbers * MAX_BIN).tolist(), len(keys)]
    all_bins, all_counts = (keys % MAX_BIN).tolist(), counts.tolist()

    figures = zip(calls, longest.tolist(), longest_ends.tolist(), edges, edges[1:], strict=False)
    for (request, _), gap_ns, end_ns, first, stop in figures:
        request.max_gap_ns, request.max_gap_end_ns = gap_ns, end_ns
        request.gap_bins, request.gap_counts = all_bins[first:stop], all_counts[first:stop]
