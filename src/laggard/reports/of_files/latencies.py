"""Adds up the latencies of completed requests, overall and by shape."""

from collections import Counter, defaultdict
from operator import attrgetter

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.groups import grouped
from laggard.records.latency import METRICS, PER_REQUEST, PHASES, chunk_times
from laggard.records.rows import Request, Trace
from laggard.records.shapes import Shape, shape_of
from laggard.records.summary import WHOLE_WITHIN_MS, Distribution, Latency, Summary
from laggard.reports.of_files.columns import Column, Pieces, Scratch
from laggard.reports.of_files.measuring import measure_all
from laggard.reports.of_files.over_time import DRAWN

_AVERAGED = ("e2e", *PHASES)


class LatencyTally:
    def __init__(self, scratch: Scratch) -> None:
        self.by_end = Pieces(scratch)  # For `requests_over_time`.
        self._all = _Metrics(scratch)
        self._shapes: defaultdict[Shape, _Metrics] = defaultdict(lambda: _Metrics(scratch))
        self._whole = Pieces(scratch)  # A row of _AVERAGED for each request whose phases add up.
        self._exact_itl = True

    def add(self, requests: list[Request], traces: list[Trace]) -> None:
        columns = dict(zip(PER_REQUEST, measure_all(requests), strict=True))
        chunks = chunk_times(traces)
        shapes = list(map(shape_of, requests))
        for shape, places in grouped(range(len(requests)), shapes.__getitem__).items():
            gaps, bins = [np.empty(0)], Counter[int]()
            for request in filter(attrgetter("gap_bins"), map(requests.__getitem__, places)):
                bins.update(dict(zip(request.gap_bins, request.gap_counts, strict=True)))
                times = chunks.get((request.end_ns, request.id))
                gaps.append(np.diff(times or ()) / 1e6)
                self._exact_itl &= times is not None
            members, itl = np.array(places), {"itl": np.concatenate(gaps)}
            self._shapes[shape].add({name: values[members] for name, values in columns.items()} | itl, bins)
            self._all.add(itl, bins)
        self._all.add(columns, Counter())
        averaged = np.column_stack([columns[name] for name in _AVERAGED])
        self._whole.add(averaged[averaged[:, 0] - np.nansum(averaged[:, 1:], axis=1) < WHOLE_WITHIN_MS])
        self.by_end.add(np.array([floats(each.end_ns for each in requests), *(columns[name] for name in DRAWN)]))

    def fill_in(self, summary: Summary) -> None:
        summary.exact_itl = self._exact_itl
        summary.latency = self._all.latency(self._exact_itl)
        summary.shapes = {shape: metrics.latency(self._exact_itl) for shape, metrics in self._shapes.items()}
        if e2e := summary.latency.get("e2e"):
            summary.mean_ms, summary.tail_ms = self._means(0), self._means(e2e.at("p99"))

    def _means(self, from_ms: float) -> dict[str, float]:
        count, sums, known = 0, np.zeros(len(_AVERAGED)), np.zeros(len(_AVERAGED))
        for piece in self._whole:
            chosen = piece[piece[:, 0] >= from_ms - 1e-9]
            count += len(chosen)
            sums += np.nansum(chosen, axis=0)
            known += np.sum(~np.isnan(chosen), axis=0)
        return {name: float(ms / count) for name, ms, seen in zip(_AVERAGED, sums, known, strict=True) if seen}


class _Metrics:
    def __init__(self, scratch: Scratch) -> None:
        self._columns = {name: Column(scratch) for name in METRICS}
        self._gap_bins: Counter[int] = Counter()

    def add(self, values: dict[str, Array], gap_bins: Counter[int]) -> None:
        for name, own in values.items():
            self._columns[name].add(own)
        self._gap_bins.update(gap_bins)

    def latency(self, exact_itl: bool) -> Latency:
        found = {name: column.distribution() for name, column in self._columns.items() if column.count}
        if not exact_itl:
            found.pop("itl", None)
            if self._gap_bins:
                found["itl"] = Distribution.from_sketch(self._gap_bins, found["max_gap"].max_ms)
        return found
