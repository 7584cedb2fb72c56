"""How latency was spread at each time, and what the slowest requests then lost their time to."""

import math
from collections import Counter
from typing import NamedTuple

from laggard.records.answers.timelines import SlowestPoint, TailTimeline
from laggard.records.selection import Selection
from laggard.records.sketch import GAMMA, bin_ms
from laggard.records.summary import Distribution, TimeRange
from laggard.reports.buckets import bucket_size_s
from laggard.reports.figures import figures
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries import rollups, series
from laggard.store.queries.series import Bucket, Slowest
from laggard.store.queries.verdicts import every_verdict, thinned
from laggard.store.read import Rows
from laggard.store.rolling import HOUR_S, MINUTE_S

MIN_COLUMNS, MAX_COLUMNS = 30, 100
ROWS_PER_COLUMN = 6
MAX_BANDS = 28
SAMPLE_ROWS = 400_000


def tail_timeline(database: Database, time: TimeRange, selection: Selection, metric: str) -> TailTimeline:
    every, sample = every_verdict(time, selection), thinned(database, time, selection, SAMPLE_ROWS)
    bucket_s, buckets = _buckets(database, time, selection, metric, is_large=sample.weight > 1)
    edges = _band_edges(buckets)
    return {
        "bucket_s": bucket_s,
        "edges_ms": [GAMMA**edge / 1e6 for edge in edges],
        "points": [
            {"t_ns": t_ns, **figures(Distribution.from_sketch(bins, max_ms)), "counts": _counts(bins, edges)}
            for t_ns, bins, max_ms in buckets
        ],
        "slowest": _slowest(database, every, sample, metric, bucket_s, buckets),
        "sampled_one_in": sample.weight,
    }


def _buckets(
    database: Database, time: TimeRange, selection: Selection, metric: str, is_large: bool
) -> tuple[int, list[Bucket]]:
    """Of all completed requests, judged or not."""
    if is_large:  # The rollups cannot fill buckets that are shorter than a minute.
        _, first_ns, last_ns = read.extent(database, "requests", time)
        is_large = bucket_size_s(first_ns, last_ns, MAX_COLUMNS) >= MINUTE_S
    if rollups.must_answer(database, time, selection, is_large):
        return _from_rollups(database, time, selection, metric)
    rows = read.chosen("requests", time, selection).completed()
    count, first_ns, last_ns = read.extent(database, "requests", time, selection, "outcome = 'completed'")
    bucket_s = bucket_size_s(first_ns, last_ns, min(MAX_COLUMNS, max(MIN_COLUMNS, count // ROWS_PER_COLUMN)))
    return bucket_s, series.sketches(database, rows, f"{metric}_ms", bucket_s)


def _slowest(
    database: Database, every: Rows, sample: Rows, metric: str, bucket_s: int, buckets: list[Bucket]
) -> list[SlowestPoint]:
    """Where every request has a verdict, those give the tail. Elsewhere the sketch of all requests does."""
    judged = series.judged(database, every, metric, bucket_s)
    partial = {each.t_ns: _tail(each) for each in buckets if judged.get(each.t_ns, 0) < sum(each.bins.values())}
    whole = {t_ns: ms for t_ns, ms in series.p99s(database, sample, metric, bucket_s).items() if t_ns not in partial}
    found = series.slowest_by_cause(database, sample, metric, bucket_s, whole)
    found |= dict.fromkeys(partial, Slowest(0, 0, {}))
    from_ms = {t_ns: tail.from_ms for t_ns, tail in partial.items() if t_ns in judged}
    found |= series.slowest_by_cause(database, every, metric, bucket_s, from_ms)
    return [_means(t_ns, found[t_ns], partial.get(t_ns)) for t_ns in sorted(found)]


class _Tail(NamedTuple):
    from_ms: float
    requests: int
    total_ms: float


def _tail(bucket: Bucket) -> _Tail:
    """From the bin that holds the P99 upwards."""
    wanted = math.ceil(sum(bucket.bins.values()) / 100)
    key, requests, total_ms = 0, 0, 0.0
    for key in sorted(bucket.bins, reverse=True):
        requests += bucket.bins[key]
        total_ms += bucket.bins[key] * min(bin_ms(key), bucket.max_ms)
        if requests >= wanted:
            break
    return _Tail(GAMMA ** (key - 1) / 1e6 if key else 0.0, requests, total_ms)


def _means(t_ns: int, judged: Slowest, of_all: _Tail | None) -> SlowestPoint:
    requests, unjudged_ms = judged.requests, 0.0
    if of_all and of_all.requests > judged.requests:
        requests, unjudged_ms = of_all.requests, max(0, of_all.total_ms - judged.total_ms)
    return {
        "t_ns": t_ns,
        "own_ms": max(0, judged.total_ms - sum(judged.cause_ms.values())) / requests,
        "cause_ms": {cause: ms / requests for cause, ms in judged.cause_ms.items()},
        "unjudged_ms": unjudged_ms / requests,
    }


def _from_rollups(database: Database, time: TimeRange, selection: Selection, metric: str) -> tuple[int, list[Bucket]]:
    rollup = rollups.covering(database, time, selection)
    periods = rollups.periods_in(database, rollup)
    if bucket_size_s(periods.first_ns, periods.last_ns, MAX_COLUMNS) < HOUR_S:
        rollup = rollups.covering(database, time, selection, by_minute=True)
        periods = rollups.periods_in(database, rollup)
    bucket_s = max(bucket_size_s(periods.first_ns, periods.last_ns, MAX_COLUMNS), periods.longest_s)
    return bucket_s, series.rolled_up_sketches(database, rollup, metric, bucket_s)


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
