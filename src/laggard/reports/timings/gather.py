"""Gathers timings from files, a block at a time, in bounded memory."""

from collections import Counter

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.latency import chunk_times, measure
from laggard.records.rows import OUTCOMES, Request, Trace
from laggard.records.sketch import bin_ms
from laggard.reports.figures import exact_gaps
from laggard.reports.timings.table import COLUMNS, LATENCIES, SIZES, Limits, Timings, Values, gaps_of


class TimingsBuilder:
    """Each request gets a random number, its lot, and the lowest stay. Every nth could follow a round robin."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._random = limits, np.random.default_rng(0)
        self._outcomes: Counter[str] = Counter()
        self._table, self._gaps = np.empty((0, len(COLUMNS))), gaps_of([], [], [])
        self._lots, self._order_ns = np.empty(0), np.empty(0, dtype=np.int64)
        self._rows_below = self._gaps_below = 1.0

    def add(self, requests: list[Request], traces: list[Trace]) -> None:
        self._outcomes.update(request.outcome for request in requests)
        lots = self._random.random(len(requests))
        kept = [request for request, lot in zip(requests, lots, strict=True) if lot < self._rows_below]
        if not kept:
            return
        lots = lots[lots < self._rows_below]
        new = _gaps({len(self._table) + n: each for n, each in enumerate(kept) if lots[n] < self._gaps_below}, traces)
        self._gaps = Values(*map(np.concatenate, zip(self._gaps, new, strict=True)))
        self._table = np.concatenate([self._table, np.array([_row(request) for request in kept], dtype=float)])
        self._lots = np.concatenate([self._lots, lots])
        # Without a clock, the ends were laid out so that the file's neighbours stay neighbours.
        order_ns = [each.end_ns if each.clock == "none" else each.start_ns for each in kept]
        self._order_ns = np.concatenate([self._order_ns, order_ns])
        self._rows_below = _bar(self._lots, self._limits.requests, self._rows_below)
        self._gaps_below = min(self._rows_below, _bar(self._lots[self._gaps.row], self._limits.gaps, self._gaps_below))
        self._keep(np.flatnonzero(self._lots < self._rows_below))

    def timings(self) -> Timings:
        self._keep(np.argsort(self._order_ns, kind="stable"))
        return Timings(self._table, self._gaps, dict(self._outcomes))

    def _keep(self, rows: Array) -> None:
        places = np.zeros(len(self._table), dtype=int)
        places[rows] = np.arange(rows.size)
        stays = self._lots[self._gaps.row] < self._gaps_below
        self._gaps = Values(places[self._gaps.row[stays]], self._gaps.ms[stays], self._gaps.times[stays])
        self._table, self._lots, self._order_ns = self._table[rows], self._lots[rows], self._order_ns[rows]


def _bar(lots: Array, most: int, bar: float) -> float:
    return float(np.partition(lots, most)[most]) if lots.size > most else bar


def _row(request: Request) -> list[float | None]:
    ms = measure(request) if request.outcome == "completed" else {}
    start_ms = None if request.clock == "none" else request.start_ns / 1e6
    sizes = [getattr(request, name) for name in SIZES]
    return [start_ms, OUTCOMES.index(request.outcome), *sizes, *map(ms.get, LATENCIES)]


def _gaps(by_row: dict[int, Request], traces: list[Trace]) -> Values:
    with_gaps = {row: each for row, each in by_row.items() if each.outcome == "completed" and each.gap_bins}
    requests = with_gaps.values()
    if (ms := exact_gaps(requests, chunk_times(traces))) is not None:
        return gaps_of(list(with_gaps), ms, [np.ones(each.size) for each in ms])
    ms = [floats(map(bin_ms, each.gap_bins)) for each in requests]
    return gaps_of(list(with_gaps), ms, [floats(each.gap_counts) for each in requests])
