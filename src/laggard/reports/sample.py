"""Picks the requests to diagnose when there are too many: all of the slowest, and ever fewer of the faster."""

import sys
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.blocks import ColumnRecords, RecordBlock, run_of
from laggard.diagnosis.columns import Columns, in_time_order, latency_ns, since_start_ns
from laggard.records.rows import Request, Verdict
from laggard.records.summary import ALL_UP_TO
from laggard.records.verdicts import culprit_columns
from laggard.reports.figures import quantiles
from laggard.reports.wording import SLOWEST_TOLD

Weights = dict[tuple[int, str], int]  # By end and id: how many requests each stands for.

SLOWEST_KEPT = 200  # By each figure. Then 1 in 2 of the next 200 is kept, 1 in 4 of the next 400, and so on.
ALIKE_WITHIN = 0.1  # Two blocks' P50 and P99 of each figure.
MAX_PASSED_OVER = 9  # Blocks in a row.
_GROWTH = 32  # The most by which a sample of millions, by three figures, exceeds its `slowest_kept`.


class Sampler:
    """Picks from one block of completed requests after another."""

    def __init__(self, may_pass_over: bool = True) -> None:
        """Passing over blocks pays for a log, where diagnosing one costs more than reading it."""
        self.seen, self._may_pass_over = 0, may_pass_over
        self._slowest_ns: Array = np.empty(0)
        self._last_levels: Array | None = None  # Of the last block that was picked from.
        self._passed_over = 0
        # Blocks that were passed over, each with its requests that are among the slowest so far.
        self._put_off: list[tuple[ColumnRecords, Columns[Request]]] = []

    def pick(self, block: RecordBlock, requests: Columns[Request]) -> list[tuple[Request, int]] | None:
        """Each with how many requests it stands for. None: the last picks may stand for this block too."""
        self.seen += len(requests)
        bar_ns = min(self._slowest_ns, default=0)
        self._slowest_ns = np.sort(np.append(self._slowest_ns, latency_ns(requests)))[-SLOWEST_TOLD:]
        if self.seen <= ALL_UP_TO or not requests:
            return [(request, 1) for request in in_time_order(requests)]
        if (runs := requests.grouped(run_of)).keys() != {None}:
            self._last_levels = None
        elif self._may_pass_over and self._is_like_the_last(requests, bar_ns):
            # Most of the slowest so far are outdone later, so their verdicts wait for the end.
            self._put_off.append((ColumnRecords(block.rows.requests, block.rows.others), requests))
            self._keep_the_slowest()
            return None
        # What a later block adds is thinned again in the end, so it may be thin already.
        kept = max(SLOWEST_KEPT * len(requests) // self.seen // len(runs), SLOWEST_KEPT // 10)
        # Each run is sampled alone, so that it keeps its own tail.
        return [pair for own in runs.values() for pair in tail_and_sample(own, kept)]

    def verdicts_put_off(self) -> Iterator[Verdict]:
        """On those of the slowest of all whose blocks were passed over."""
        self._keep_the_slowest()
        while self._put_off:
            rows, own = self._put_off.pop()
            slowest = sorted(own, key=lambda each: (each.start_ns - each.end_ns, each.end_ns))[:SLOWEST_TOLD]
            yield from RecordBlock.alone(rows).diagnose(slowest)

    def _keep_the_slowest(self) -> None:
        left = [(rows, own.take(latency_ns(own) >= self._slowest_ns[0])) for rows, own in self._put_off]
        self._put_off = sorted(filter(itemgetter(1), left), key=lambda pair: -latency_ns(pair[1]).max())[:SLOWEST_TOLD]

    def _is_like_the_last(self, requests: Columns[Request], bar_ns: float) -> bool:
        """Diagnosis costs the same however few are picked, since each is judged among all of its block.

        `bar_ns` is the least of the slowest before it. A short upset moves no percentile, but goes far beyond that.
        """
        levels = np.array([quantiles(np.nan_to_num(figure), [0.5, 0.99]) for figure in _figures(requests)])
        beyond_bar, beyond_p99 = (np.maximum(latency_ns(requests) - ns, 0).sum() for ns in (bar_ns, levels[0, 1]))
        # Rows that are objects take too much memory to put off, so a block of them with a new slowest is judged now.
        is_due = beyond_bar > ALIKE_WITHIN * beyond_p99 if requests.makes_rows else latency_ns(requests).max() >= bar_ns
        if (
            self._last_levels is not None
            and np.allclose(levels, self._last_levels, rtol=ALIKE_WITHIN)
            and not is_due
            and self._passed_over < MAX_PASSED_OVER
        ):
            self._passed_over += 1
            return True
        self._last_levels, self._passed_over = levels, 0
        return False


def tail_and_sample(requests: Columns[Request], slowest_kept: int) -> list[tuple[Request, int]]:
    by_end, weights = np.argsort(requests.ints("end_ns"), kind="stable"), np.zeros(len(requests), int)
    weights[by_end] = reweighted([each[by_end] for each in _figures(requests)], np.ones(by_end.size), slowest_kept)
    pairs = zip(requests.take(weights > 0), weights[weights > 0].tolist(), strict=True)
    return sorted(pairs, key=lambda pair: (pair[0].end_ns, pair[0].id))


def _figures(requests: Columns[Request]) -> list[Array]:
    first_chunk = since_start_ns(requests, "first_chunk_ns")
    ttft = np.where(np.isnan(first_chunk), since_start_ns(requests, "first_token_ns"), first_chunk)
    return [latency_ns(requests), ttft, requests.floats("max_gap_ns")]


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
