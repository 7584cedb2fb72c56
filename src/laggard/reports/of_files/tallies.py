"""Adds up requests' latencies and GPUs' readings, in all and over time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.columns import Columns
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.records.groups import grouped
from laggard.records.latency import METRICS, PHASES, chunk_times
from laggard.records.rows import INSTANTS, GpuSample, Request, Trace
from laggard.records.shapes import OUTPUT_EDGES, PAYLOAD_EDGES, PROMPT_EDGES, Shape, shape_of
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
from laggard.runtime.measuring import NULL, measure_all

_AVERAGED = ("e2e", *PHASES)
_SEEN_BY_A_CLIENT = ("start_ns", "end_ns", "first_chunk_ns", "max_gap_end_ns")
_OF_AN_ENGINE = (*(name for name in INSTANTS if name not in _SEEN_BY_A_CLIENT), "collective_ns")
_SIZES = {"prompt_tokens": PROMPT_EDGES, "output_tokens": OUTPUT_EDGES, "request_bytes": PAYLOAD_EDGES}
# As in the store's timeline, each bucket shows its worst reading.
_WORSE = {"sm_clock_mhz": np.fmin, "temperature_c": np.fmax, "power_w": np.fmax}
REQUEST_BUCKETS, GPU_BUCKETS = 60, 150
DRAWN = ("e2e", "ttft")


class LatencyTally:
    def __init__(self, scratch: Scratch, over_time: bool) -> None:
        self.by_end = Spill[Array](scratch) if over_time else None  # For `requests_over_time`.
        # These two are by shape, and under None of all requests.
        self._columns = defaultdict[Shape | None, dict[str, Column]](
            lambda: {name: Column(scratch) for name in METRICS}
        )
        self._gap_bins = defaultdict[Shape | None, Counter[int]](Counter)
        self._whole = Spill[dict[str, Array]](scratch)  # _AVERAGED, of the requests whose phases add up.
        self._exact_itl = True

    def add(self, requests: Columns[Request], traces: list[Trace]) -> None:
        if not requests:
            return
        ms = measure_all(requests, with_phases=_have_phases(requests))
        chunks, with_gaps = chunk_times(traces), requests.counts("gap_bins") > 0
        for name, values in ms.items():
            self._columns[None][name].add(values)
        for shape, members in _by_shape(requests):
            for name, values in ms.items():
                self._columns[shape][name].add(values[members])
        for shape, own in grouped(requests.take(with_gaps), shape_of).items():
            self._add_gaps(shape, own, chunks)
        is_whole = ms["e2e"] - sum(np.nan_to_num(ms[name]) for name in PHASES if name in ms) < WHOLE_WITHIN_MS
        self._whole.add({name: ms[name][is_whole] for name in _AVERAGED if name in ms})
        if self.by_end is not None:
            self.by_end.add(np.array([requests.ints("end_ns"), *(ms[name] for name in DRAWN)], dtype=float))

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
        count, sums = 0, defaultdict[str, float](float)
        for piece in self._whole:
            chosen = piece["e2e"] >= from_ms - 1e-9
            count += int(chosen.sum())
            for name, ms in piece.items():
                if not np.isnan(ms[chosen]).all():
                    sums[name] += float(np.nansum(ms[chosen]))
        return {name: sums[name] / count for name in _AVERAGED if name in sums}


def _have_phases(requests: Columns[Request]) -> bool:
    """The millions of rows of a client's log have none."""
    return any(requests.ints(name).max() > NULL for name in _OF_AN_ENGINE)


def _by_shape(requests: Columns[Request]) -> Iterator[tuple[Shape, Array]]:
    """With the places of its requests. Those whose sizes lie between the same edges have the same shape."""
    sizes, kinds = {name: requests.floats(name) for name in _SIZES}, np.zeros(len(requests), np.uint16)
    for name, edges in _SIZES.items():
        kinds *= len(edges) + 1
        for edge in edges:
            kinds += sizes[name] >= edge
    order = np.argsort(kinds, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        known: dict[str, Any] = {name: own[members[0]] for name, own in sizes.items() if own[members[0]] >= 0}
        yield shape_of(Request("", 0, 0, **known)), members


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
        buckets = ends.astype(int) // bucket_ns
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
