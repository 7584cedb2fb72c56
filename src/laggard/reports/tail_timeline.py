"""How latency was spread at each time, and what the slowest requests then lost their time to."""

from collections import Counter
from typing import Any

from laggard.records.selection import Selection
from laggard.records.sketch import GAMMA
from laggard.records.summary import Distribution, TimeRange
from laggard.reports.figures import figures
from laggard.reports.stored import bucket_size_s
from laggard.store import read, rollups, tail_series
from laggard.store.database import Database
from laggard.store.percentiles import QUICK_EXACT_BELOW_ROWS
from laggard.store.selection import in_rollups
from laggard.store.tail_series import Bucket
from laggard.store.verdict_samples import COLUMNS

Json = dict[str, Any]

METRICS = tuple(COLUMNS)
MAX_COLUMNS = 100
MAX_BANDS = 28


def tail_timeline(database: Database, time: TimeRange, selection: Selection, metric: str) -> Json:
    """A point's `counts` lie between the `edges_ms`. `slowest` has the means of each bucket's slowest 1%."""
    bucket_s, buckets = _sketches(database, time, selection, metric)
    edges = _band_edges(buckets)
    slowest, one_in = tail_series.slowest_by_cause(database, time, selection, metric, bucket_s)
    return {
        "bucket_s": bucket_s,
        "edges_ms": [GAMMA**edge / 1e6 for edge in edges],
        "points": [
            {"t_ns": t_ns, **figures(Distribution.from_sketch(bins, max_ms)), "counts": _counts(bins, edges)}
            for t_ns, bins, max_ms in buckets
        ],
        "slowest": [
            {"t_ns": t_ns, "own_ms": max(0, total_ms - sum(cause_ms.values())), "cause_ms": cause_ms}
            for t_ns, total_ms, cause_ms in slowest
        ],
        "slowest_from_one_in": one_in,
    }


def _sketches(database: Database, time: TimeRange, selection: Selection, metric: str) -> tuple[int, list[Bucket]]:
    """Raw rows are quicker to read than the minutes' rollups, so those serve only where raw rows have expired."""
    rows, first_ns, last_ns = read.extent(database, "requests", time, selection)
    bucket_s = bucket_size_s(first_ns, last_ns, MAX_COLUMNS)
    by_hour = bucket_s >= rollups.HOUR_S and rows >= QUICK_EXACT_BELOW_ROWS
    if not in_rollups(selection) or not (by_hour or rollups.raw_rows_expired(database, time)):
        return bucket_s, tail_series.sketches(database, time, selection, metric, bucket_s)
    rollup = rollups.covering(database, time, selection)
    if bucket_size_s(*rollups.extent(database, rollup)[:2], MAX_COLUMNS) < rollups.HOUR_S:
        rollup = rollups.covering(database, time, selection, by_minute=True)
    first_ns, last_ns, period_s = rollups.extent(database, rollup)
    bucket_s = max(bucket_size_s(first_ns, last_ns, MAX_COLUMNS), period_s)
    return bucket_s, tail_series.rolled_up_sketches(database, rollup, metric, bucket_s)


def _band_edges(buckets: list[Bucket]) -> range:
    """In bins, so evenly spaced on a log scale. What was too short to measure joins the lowest band."""
    if not (used := {key for bucket in buckets for key in bucket.bins if key}):
        return range(2)
    low, high = min(used) - 1, max(used)
    step = -(-(high - low) // MAX_BANDS)
    return range(low, high + step, step)


def _counts(bins: dict[int, int], edges: range) -> list[int]:
    bands: Counter[int] = Counter()
    for key, count in bins.items():
        bands[max(0, (key - 1 - edges.start) // edges.step)] += count
    return [bands[band] for band in range(len(edges) - 1)]
