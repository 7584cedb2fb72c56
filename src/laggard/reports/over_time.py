"""Timelines of files, in the form in which the collector gives its own."""

from typing import Any

from laggard.diagnosis.arrays import floats
from laggard.records.groups import grouped
from laggard.records.rows import Verdict
from laggard.reports.contrast import weighted_quantile
from laggard.reports.gpu_tally import GpuTally

Json = dict[str, Any]

REQUEST_BUCKETS, GPU_BUCKETS = 60, 150


def requests_over_time(verdicts: list[tuple[Verdict, int]]) -> Json:
    ends = [verdict.end_ns for verdict, _ in verdicts] or [0]
    bucket_ns = _bucket_ns(max(ends) - min(ends), REQUEST_BUCKETS)
    points = []
    for bucket, members in sorted(grouped(verdicts, lambda pair: pair[0].end_ns // bucket_ns).items()):
        point: Json = {"t_ns": bucket * bucket_ns, "requests": sum(weight for _, weight in members)}
        for metric, name in (("e2e", "latency_ms"), ("ttft", "ttft_ms")):
            known = [(ms, weight) for verdict, weight in members if (ms := getattr(verdict, name))]
            values, weights = floats(ms for ms, _ in known), floats(weight for _, weight in known)
            for level, share in (("p50", 0.5), ("p99", 0.99)):
                point[f"{metric}_{level}_ms"] = weighted_quantile(values, weights, share) if known else None
        points.append(point)
    return {"bucket_s": bucket_ns / 1e9, "points": points}


def gpus_over_time(gpus: list[GpuTally]) -> Json:
    span_ns = max((gpu.last.t_ns for gpu in gpus), default=0) - min((gpu.first_ns for gpu in gpus), default=0)
    bucket_ns = _bucket_ns(span_ns, GPU_BUCKETS)
    return {"bucket_s": bucket_ns / 1e9, "points": [point for gpu in gpus for point in gpu.points(bucket_ns)]}


def _bucket_ns(span_ns: int, buckets: int) -> int:
    """Whole seconds."""
    return (span_ns // (buckets * 10**9) + 1) * 10**9
