"""Picks the requests to diagnose when there are too many: all of the slowest, and ever fewer of the faster."""

from collections.abc import Sequence

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.groups import grouped
from laggard.records.rows import RUN, Request, Verdict

Weights = dict[tuple[int, str], int]  # By end and id: how many requests each stands for.

ALL_UP_TO = 20_000
SLOWEST_KEPT = 200  # By each figure. Of the next as many every second is kept, then every fourth of twice as many.
_GROWTH = 32  # At most this many are kept for each of the slowest, by three figures, among millions.


def pick(requests: list[Request], earlier: int) -> list[tuple[Request, int]]:
    """Each with how many requests it stands for. `earlier` counts those of the blocks before."""
    if earlier + len(requests) <= ALL_UP_TO:
        return [(request, 1) for request in requests]
    picked = []
    runs = grouped(requests, lambda request: request.labels.get(RUN)).values()
    # Each run is sampled alone, so that it keeps its own tail.
    for own in runs:
        figures = [
            floats(each.end_ns - each.start_ns for each in own),
            floats((first := each.first_chunk_ns or each.first_token_ns) and first - each.start_ns for each in own),
            floats(each.max_gap_ns for each in own),
        ]
        weights = reweighted(figures, np.ones(len(own)), SLOWEST_KEPT // min(len(runs), 10))
        picked += [(own[index], int(weights[index])) for index in np.flatnonzero(weights)]
    return picked


def thinned(verdicts: list[tuple[Verdict, int]], most: int) -> list[tuple[Verdict, int]]:
    """The samples of many blocks, sampled again."""
    names = ("latency_ms", "ttft_ms", "max_gap_ms")
    figures = [floats(getattr(verdict, name) for verdict, _ in verdicts) for name in names]
    weights = reweighted(figures, floats(weight for _, weight in verdicts), most // _GROWTH)
    return [(verdicts[index][0], int(weights[index])) for index in np.flatnonzero(weights)]


def reweighted(figures: Sequence[Array], weights: Array, slowest_kept: int) -> Array:
    """New weights with the same sum, most of them 0."""
    rank = np.full(weights.size, weights.sum())
    for figure in figures:
        order = np.argsort(-figure, kind="stable")[: np.count_nonzero(~np.isnan(figure))]
        rank[order] = np.minimum(rank[order], np.cumsum(weights[order]))
    strides = 2 ** np.ceil(np.log2(np.maximum(rank / slowest_kept, 1)))
    by_latency, new = np.argsort(figures[0], kind="stable"), np.zeros(weights.size)
    for stride in np.unique(strides):
        members = by_latency[strides[by_latency] == stride]
        upto = np.cumsum(weights[members])
        edges = np.linspace(0, upto[-1], int(np.ceil(upto[-1] / stride)) + 1).round()
        np.add.at(new, members[np.searchsorted(upto, (edges[:-1] + edges[1:]) / 2)], np.diff(edges))
    return new
