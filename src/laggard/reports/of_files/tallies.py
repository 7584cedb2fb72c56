"""Adds up requests' latencies and GPUs' readings, in all and over time."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter, itemgetter

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.records.groups import grouped
from laggard.records.latency import METRICS, PER_REQUEST, PHASES, chunk_times, measure
from laggard.records.rows import INSTANTS, UNTIMED, GpuSample, Request, Trace
from laggard.records.shapes import Shape, shape_of
from laggard.records.summary import (
    GPU_READINGS,
    THROTTLE_COUNTERS,
    WHOLE_WITHIN_MS,
    Distribution,
    GpuSummary,
    Latency,
    Summary,
)
from laggard.reports.buckets import ANY_SIZE_S, bucket_size_s
from laggard.reports.figures import exact_gaps, gap_sketch
from laggard.reports.of_files.columns import Column, Scratch, Spill

_AVERAGED = ("e2e", *PHASES)
_SEEN_BY_A_CLIENT = ("start_ns", "end_ns", "first_chunk_ns", "max_gap_end_ns")
_OF_AN_ENGINE = (*(name for name in INSTANTS if name not in _SEEN_BY_A_CLIENT), "collective_ns")
_of_an_engine, _NOTHING = attrgetter(*_OF_AN_ENGINE), (None,) * len(_OF_AN_ENGINE)
_in_order = itemgetter(*PER_REQUEST)
# As in the store's timeline, each bucket shows its worst reading.
_WORSE = {"sm_clock_mhz": np.fmin, "temperature_c": np.fmax, "power_w": np.fmax}
REQUEST_BUCKETS, GPU_BUCKETS = 60, 150
DRAWN = ("e2e", "ttft")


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


def measure_all(completed: list[Request]) -> Array:
    """`measure` for many at once: a row of milliseconds for each name in PER_REQUEST. NaN is unmeasured."""
    table = np.full((len(PER_REQUEST), len(completed)), np.nan)
    rows = dict(zip(PER_REQUEST, table, strict=True))
    e2e = floats(each.end_ns - each.start_ns for each in completed)
    ttft = floats(None if each.first_chunk_ns is None else each.first_chunk_ns - each.start_ns for each in completed)
    ttft[(ttft < 0) | (ttft > e2e)] = np.nan
    later_tokens = floats(each.output_tokens for each in completed) - 1
    rows["e2e"][:], rows["ttft"][:] = e2e / 1e6, ttft / 1e6
    rows["tpot"][:] = (e2e - ttft) / np.where(later_tokens > 0, later_tokens, np.nan) / 1e6
    rows["max_gap"][:] = floats(each.max_gap_ns for each in completed) / 1e6
    # That is all there is to a row of a client's log, of which there may be millions.
    for place, each in enumerate(completed):
        if _of_an_engine(each) != _NOTHING or each.engine_ids or each.finish_reason == UNTIMED:
            table[:, place] = _in_order(measure(each))
    return table


class GpuTally:
    def __init__(self, scratch: Scratch, first: GpuSample) -> None:
        self.first_ns, self.last = first.t_ns, first
        self._samples = 0
        self._readings = {name: Column(scratch) for name in GPU_READINGS}
        self._throttle_mask: int | None = None
        self._counters: dict[str, list[int]] = {name: [] for name in THROTTLE_COUNTERS}
        self._drawn = Spill[Array](scratch)

    def add(self, rows: list[GpuSample]) -> None:
        def known(name: str) -> list[int]:
            return [value for row in rows if (value := getattr(row, name)) is not None]

        self.first_ns, self._samples = min(self.first_ns, rows[0].t_ns), self._samples + len(rows)
        self.last = rows[-1] if rows[-1].t_ns >= self.last.t_ns else self.last
        columns = {name: floats(getattr(row, name) for row in rows) for name in ("t_ns", *GPU_READINGS)}
        for name, column in self._readings.items():
            column.add(columns[name])
        self._drawn.add(np.array([columns[name] for name in ("t_ns", *_WORSE)]))
        for mask in set(known("throttle_mask")):
            self._throttle_mask = mask | (self._throttle_mask or 0)
        for name, kept in self._counters.items():
            # These say as much of its rise as all of them do.
            totals = kept + known(f"{name}_ns_total")
            kept[:] = totals if len(totals) < 4 else [totals[0], min(totals), max(totals), totals[-1]]

    def summary(self) -> GpuSummary:
        return GpuSummary(
            self.last.uuid,
            self.last.name,
            self.last.host,
            self.last.index,
            self._samples,
            readings={name: _spread(column) for name, column in self._readings.items()},
            throttle_mask=self._throttle_mask,
            throttled_ns={name: _rise(totals) for name, totals in self._counters.items()},
        )

    def points(self, bucket_ns: int) -> list[GpuPoint]:
        origin_ns = self.first_ns - self.first_ns % bucket_ns
        worst = np.full((len(_WORSE), (self.last.t_ns - origin_ns) // bucket_ns + 1), np.nan)
        for times, *readings in self._drawn:
            buckets = np.clip((times - origin_ns) // bucket_ns, 0, worst.shape[1] - 1).astype(int)
            for worse, row, values in zip(_WORSE.values(), worst, readings, strict=True):
                worse.at(row, buckets, values)
        points: list[GpuPoint] = []
        for bucket in np.flatnonzero(~np.isnan(worst).all(axis=0)).tolist():
            clock, heat, power = (None if np.isnan(value) else float(value) for value in worst[:, bucket])
            t_ns, uuid = origin_ns + bucket * bucket_ns, self.last.uuid
            points.append(GpuPoint(t_ns=t_ns, uuid=uuid, sm_clock_mhz=clock, temperature_c=heat, power_w=power))
        return points


def _spread(column: Column) -> tuple[float | None, ...]:
    if not column.count:
        return None, None, None
    return tuple(int(value) if value.is_integer() else value for value in column.quantiles([0, 0.5, 1]))


def _rise(totals: list[int]) -> int | None:
    steady = len(totals) > 1 and totals[0] == min(totals) and totals[-1] == max(totals)
    return totals[-1] - totals[0] if steady else None


def requests_over_time(pieces: Iterable[Array], scratch: Scratch) -> Timeline[RequestPoint]:
    """In the form of the collector's timelines. A piece holds the requests' ends, and then each figure of DRAWN."""
    edges = [int(edge) for ends, *_ in pieces for edge in (ends.min(), ends.max())] or [0]
    bucket_ns = bucket_size_s(min(edges), max(edges), REQUEST_BUCKETS, ANY_SIZE_S) * 10**9
    columns: defaultdict[int, list[Column]] = defaultdict(lambda: [Column(scratch) for _ in DRAWN])
    for ends, *figures in pieces:
        buckets = ends // bucket_ns
        for bucket in np.unique(buckets):
            for column, values in zip(columns[int(bucket)], figures, strict=True):
                column.add(values[buckets == bucket])
    points = [_point(bucket * bucket_ns, *own) for bucket, own in sorted(columns.items())]
    return {"bucket_s": bucket_ns / 1e9, "points": points}


def _point(t_ns: int, e2e: Column, ttft: Column) -> RequestPoint:
    e2e_p50, e2e_p99 = e2e.quantiles([0.5, 0.99]) if e2e.count else (None, None)
    ttft_p50, ttft_p99 = ttft.quantiles([0.5, 0.99]) if ttft.count else (None, None)
    return {
        "t_ns": t_ns,
        "requests": max(e2e.count, ttft.count),
        "e2e_p50_ms": e2e_p50,
        "e2e_p99_ms": e2e_p99,
        "ttft_p50_ms": ttft_p50,
        "ttft_p99_ms": ttft_p99,
    }


def gpus_over_time(gpus: list[GpuTally]) -> Timeline[GpuPoint]:
    first_ns, last_ns = min((gpu.first_ns for gpu in gpus), default=0), max((gpu.last.t_ns for gpu in gpus), default=0)
    bucket_ns = bucket_size_s(first_ns, last_ns, GPU_BUCKETS, ANY_SIZE_S) * 10**9
    return {"bucket_s": bucket_ns / 1e9, "points": [point for gpu in gpus for point in gpu.points(bucket_ns)]}
