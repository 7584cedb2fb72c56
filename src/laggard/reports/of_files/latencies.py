"""Adds up the latencies of completed requests, overall and by shape."""

from collections import Counter, defaultdict

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.groups import grouped
from laggard.records.latency import METRICS, PER_REQUEST, PHASES, chunk_times
from laggard.records.rows import Request, Trace
from laggard.records.shapes import Shape, shape_of
from laggard.records.summary import WHOLE_WITHIN_MS, Distribution, Latency, Summary
from laggard.reports.figures import exact_gaps, gap_sketch
from laggard.reports.of_files.columns import Column, Scratch, Spill
from laggard.reports.of_files.measuring import measure_all
from laggard.reports.of_files.over_time import DRAWN

_AVERAGED = ("e2e", *PHASES)


class LatencyTally:
    def __init__(self, scratch: Scratch) -> None:
        self.by_end = Spill[Array](scratch)  # For `requests_over_time`.
        # These two are by shape, and under None of all requests.
        self._columns = defaultdict[Shape | None, dict[str, Column]](
            lambda: {name: Column(scratch) for name in METRICS}
        )
        self._gap_bins = defaultdict[Shape | None, Counter[int]](Counter)
        self._whole = Spill[Array](scratch)  # A row of _AVERAGED for each request whose phases add up.
        self._exact_itl = True

    def add(self, requests: list[Request], traces: list[Trace]) -> None:
        if not requests:
            return
        ms, chunks = dict(zip(PER_REQUEST, measure_all(requests), strict=True)), chunk_times(traces)
        for name, values in ms.items():
            self._columns[None][name].add(values)
        shapes = list(map(shape_of, requests))
        for shape, places in grouped(range(len(requests)), shapes.__getitem__).items():
            members = np.array(places)
            for name, values in ms.items():
                self._columns[shape][name].add(values[members])
            self._add_gaps(shape, [requests[place] for place in places], chunks)
        averaged = np.column_stack([ms[name] for name in _AVERAGED])
        self._whole.add(averaged[averaged[:, 0] - np.nansum(averaged[:, 1:], axis=1) < WHOLE_WITHIN_MS])
        self.by_end.add(np.array([floats(each.end_ns for each in requests), *(ms[name] for name in DRAWN)]))

    def _add_gaps(self, shape: Shape, requests: list[Request], chunks: dict[tuple[int, str], list[int]]) -> None:
        gaps, bins = exact_gaps(requests, chunks), gap_sketch(requests)
        self._exact_itl &= gaps is not None
        for key in (shape, None):
            self._gap_bins[key].update(bins)
            if gaps and self._exact_itl:
                self._columns[key]["itl"].add(np.concatenate(gaps))

    def fill_in(self, summary: Summary) -> None:
        summary.exact_itl, summary.latency = self._exact_itl, self._latency(None)
        summary.shapes = {shape: self._latency(shape) for shape in self._columns if shape is not None}
        if e2e := summary.latency.get("e2e"):
            summary.mean_ms, summary.tail_ms = self._means(0), self._means(e2e.at("p99"))

    def _latency(self, shape: Shape | None) -> Latency:
        found = {name: each for name, column in self._columns[shape].items() if (each := column.distribution())}
        if self._gap_bins[shape] and not self._exact_itl:
            found["itl"] = Distribution.from_sketch(self._gap_bins[shape], found["max_gap"].max_ms)
        return found

    def _means(self, from_ms: float) -> dict[str, float]:
        count, sums, known = 0, np.zeros(len(_AVERAGED)), np.zeros(len(_AVERAGED))
        for piece in self._whole:
            chosen = piece[piece[:, 0] >= from_ms - 1e-9]
            count += len(chosen)
            sums += np.nansum(chosen, axis=0)
            known += np.sum(~np.isnan(chosen), axis=0)
        return {name: float(ms / count) for name, ms, seen in zip(_AVERAGED, sums, known, strict=True) if seen}
