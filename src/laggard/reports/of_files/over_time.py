"""Timelines of files, in the form in which the collector gives its own."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.reports.buckets import ANY_SIZE_S, bucket_size_s
from laggard.reports.of_files.columns import Column, Scratch
from laggard.reports.of_files.gpus import GpuTally

REQUEST_BUCKETS, GPU_BUCKETS = 60, 150
DRAWN = ("e2e", "ttft")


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
