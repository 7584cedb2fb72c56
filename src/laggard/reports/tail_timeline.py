"""How latency was spread at each time, and what the slowest requests then lost their time to."""

from collections import Counter

from laggard.records import Json
from laggard.records.selection import Selection
from laggard.records.sketch import GAMMA
from laggard.records.summary import Distribution, TimeRange
from laggard.reports.figures import figures
from laggard.reports.stored import bucket_size_s
from laggard.store import rollups, tail_series
from laggard.store.database import Database
from laggard.store.digests import HOUR_S
from laggard.store.selection import in_rollups
from laggard.store.tail_series import Bucket
from laggard.store.verdict_samples import Rows, thinned

MIN_COLUMNS, MAX_COLUMNS = 30, 100
ROWS_PER_COLUMN = 6
MAX_BANDS = 28
SAMPLE_ROWS = 400_000


def tail_timeline(database: Database, time: TimeRange, selection: Selection, metric: str) -> Json:
    """A point's `counts` lie between the `edges_ms`. `slowest` has the means of each bucket's slowest 1%."""
    verdicts = thinned(database, time, selection, SAMPLE_ROWS)
    if in_rollups(selection) and rollups.raw_rows_expired(database, time):
        bucket_s, buckets = _from_rollups(database, time, selection, metric)
    else:
        bucket_s, buckets = _from_rows(database, *tail_series.requests_or_sample(time, selection, metric, verdicts))
    edges = _band_edges(buckets)
    slowest = tail_series.slowest_by_cause(database, verdicts, metric, bucket_s)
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
        "sampled_one_in": verdicts.weight,
    }


def _from_rows(database: Database, rows: Rows, column: str) -> tuple[int, list[Bucket]]:
    count, first_ns, last_ns = tail_series.extent(database, rows)
    bucket_s = bucket_size_s(first_ns, last_ns, min(MAX_COLUMNS, max(MIN_COLUMNS, count // ROWS_PER_COLUMN)))
    return bucket_s, tail_series.sketches(database, rows, column, bucket_s)


def _from_rollups(database: Database, time: TimeRange, selection: Selection, metric: str) -> tuple[int, list[Bucket]]:
    rollup = rollups.covering(database, time, selection)
    if bucket_size_s(*rollups.extent(database, rollup)[:2], MAX_COLUMNS) < HOUR_S:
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
