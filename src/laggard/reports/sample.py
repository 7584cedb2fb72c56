"""Picks the requests to diagnose when there are too many: all of the slowest, and ever fewer of the faster."""

import sys
from collections.abc import Sequence

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.groups import grouped
from laggard.records.rows import RUN, Request, Verdict
from laggard.records.summary import ALL_UP_TO
from laggard.records.verdicts import culprit_columns
from laggard.reports.figures import quantiles
from laggard.reports.wording import SLOWEST_TOLD

Weights = dict[tuple[int, str], int]  # By end and id: how many requests each stands for.

SLOWEST_KEPT = 200  # By each figure. Of the next as many every second is kept, then every fourth of twice as many.
ALIKE_WITHIN = 0.1  # Two blocks' P50 and P99 of each figure.
MAX_PASSED_OVER = 9  # Blocks in a row.
_GROWTH = 32  # At most this many are kept for each of the slowest, by three figures, among millions.


class Sampler:
    """Picks from one block of completed requests after another."""

    def __init__(self, may_pass_over: bool = True) -> None:
        """Passing over blocks pays for a log, where diagnosing one costs as much as reading it."""
        self.seen, self._may_pass_over = 0, may_pass_over
        self._slowest_ns: list[float] = []
        self._last_levels: Array | None = None  # Of the last block that was picked from.
        self._passed_over = 0

    def pick(self, requests: list[Request]) -> list[tuple[Request, int]] | None:
        """Each with how many requests it stands for. None: the last picks may stand for this block too."""
        self.seen += len(requests)
        if self.seen <= ALL_UP_TO or not requests:
            self._slowest_ns += [each.end_ns - each.start_ns for each in requests]
            return [(request, 1) for request in requests]
        runs = grouped(requests, lambda request: request.labels.get(RUN))
        if runs.keys() != {None}:
            self._last_levels = None
        elif self._may_pass_over and self._is_like_the_last(_figures(requests)):
            return None
        # What a later block adds is thinned again in the end, so it may be thin already.
        kept = max(SLOWEST_KEPT * len(requests) // self.seen // len(runs), SLOWEST_KEPT // 10)
        # Each run is sampled alone, so that it keeps its own tail.
        return [pair for own in runs.values() for pair in tail_and_sample(own, kept)]

    def _is_like_the_last(self, figures: list[Array]) -> bool:
        """Diagnosis costs as much as reading, however few are picked, since each is judged among all of its block."""
        slowest_ns = np.sort(figures[0])[-SLOWEST_TOLD:].tolist()
        self._slowest_ns = sorted(self._slowest_ns + slowest_ns)[-SLOWEST_TOLD:]
        levels = np.array([quantiles(np.nan_to_num(figure), [0.5, 0.99]) for figure in figures])
        if (
            self._last_levels is not None
            and np.allclose(levels, self._last_levels, rtol=ALIKE_WITHIN)
            and slowest_ns[-1] < self._slowest_ns[0]
            and self._passed_over < MAX_PASSED_OVER
        ):
            self._passed_over += 1
            return True
        self._last_levels, self._passed_over = levels, 0
        return False


def tail_and_sample(requests: list[Request], slowest_kept: int) -> list[tuple[Request, int]]:
    weights = reweighted(_figures(requests), np.ones(len(requests)), slowest_kept)
    return [(requests[index], int(weights[index])) for index in np.flatnonzero(weights)]


def _figures(requests: list[Request]) -> list[Array]:
    return [
        floats(each.end_ns - each.start_ns for each in requests),
        floats((first := each.first_chunk_ns or each.first_token_ns) and first - each.start_ns for each in requests),
        floats(each.max_gap_ns for each in requests),
    ]


def compact(verdict: Verdict) -> Verdict:
    """For one that is kept. Read from a file, each has its own copy of every name, which is a third of its size."""
    for name in ("outcome", "replica", "model", "route", "tenant"):
        setattr(verdict, name, sys.intern(getattr(verdict, name)))
    for names in (verdict.causes, verdict.cause_basis, *culprit_columns(verdict)):
        names[:] = [sys.intern(name) if isinstance(name, str) else name for name in names]
    return verdict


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
