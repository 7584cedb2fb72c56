"""The counters and histograms."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.causes import BY_NAME
from laggard.records import metrics as families
from laggard.records.groups import grouped
from laggard.records.latency import PHASES
from laggard.records.metrics import HEADLINE_METRICS, LAST_BUCKET, OTHER, Family
from laggard.records.rows import OUTCOMES
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.records.verdicts import OWN, UNEXPLAINED
from laggard.reports.visibility import DROP_STAGES
from laggard.store.database import Database
from laggard.store.queries import metrics as store
from laggard.store.queries import progress
from laggard.store.queries.fragments import SHAPE_NAME

MAX_MODELS = 8  # With histograms. Only a completed request earns a place, since a refused one may name anything.
MAX_COUNTED_MODELS = 64
MAX_RANKS = 1024
MAX_REPLICAS = 256
MAX_BAND_CAUSES = 200
MAX_HELD_S = 240  # For so long an engine's row is left out while a proxy's call that began before it is open.
CATCH_UP_S = 3600  # After a longer pause between scrapes, the rest is not counted.
LINGER_S = 3600

Series = tuple[Family, tuple[str, ...]]
# A counter's value, or a histogram's count up to each bucket and then its sum.
Totals = dict[Series, Array | float]
_Counted = Iterator[tuple[int, Series, Array | float]]


class _Passing(NamedTuple):
    most: int
    linger_s: int  # How long one stays after its last row.


# Families whose series come and go, as replicas do.
PASSING = {
    families.STRAGGLER_TIME: _Passing(MAX_RANKS, 0),
    families.TAIL_TIME: _Passing(MAX_BAND_CAUSES, LINGER_S),
    **dict.fromkeys(families.REPLICA_LATENCY.values(), _Passing(MAX_REPLICAS, LINGER_S)),
}
_CAUSES = (UNEXPLAINED, OWN, *BY_NAME)


class Counts:
    """The counters and histograms, counted from the rows that were stored since the collector began.

    The latest periods are counted again whenever their rows change, so a resent or revised request counts once.
    """

    def __init__(self, database: Database, start_s: int, histograms: Collection[str]) -> None:
        self._database, self._histograms = database, histograms
        self._start_s = self._settled_s = start_s
        self._again_from_ns = TimeRange().end_ns
        self.models, self._counted_models = store.Models(MAX_MODELS), store.Models(MAX_COUNTED_MODELS)
        self._closed: Totals = {}
        self._open_from_ns = 0  # It never goes back, though the store's clock may.
        self._periods: dict[int, Totals] = {}
        self._late = 0
        self._last_seen_s: dict[Series, int] = {}  # Of those that pass.
        self.totals: Totals = {}

    def read(self, now_s: int, ranks: Iterable[tuple[str, ...]]) -> None:
        """`ranks` are those that report now. If it raises, the next call makes up for it."""
        database, settled_s = self._database, self._database.settled_s()
        from_s = max(min(self._settled_s, settled_s), now_s - CATCH_UP_S)
        self._close_periods_before((from_s - store.LATE_S) * SECOND)
        held_from_ns = self._held_from(now_s)
        changed_ns = store.first_changed_ns(database, from_s)
        from_ns = max(min(self._again_from_ns, changed_ns or self._again_from_ns), self._open_from_ns)
        from_ns -= from_ns % store.PERIOD_NS
        periods: defaultdict[int, Totals] = defaultdict(dict)
        if from_ns + store.PERIOD_NS <= TimeRange().end_ns:
            stretch = store.Stretch(from_ns, self._start_s, held_from_ns)
            self.models = store.admit_models(database, stretch, self.models, only_completed=True)
            self._counted_models = store.admit_models(database, stretch, self._counted_models, only_completed=False)
            for period_ns, series, value in (*self._requests(stretch), *self._causes(stretch)):
                _add(periods[period_ns], {series: value})
        late, late_since = store.late_requests(database, from_s, settled_s)
        drops = store.drops(database, self._start_s, list(DROP_STAGES))

        self._periods = {start_ns: own for start_ns, own in self._periods.items() if start_ns < from_ns} | periods
        self._settled_s, self._again_from_ns, self._late = settled_s, held_from_ns, self._late + late
        # Prometheus sees a rise only from a value that it has scraped, so counters start at 0 where they can.
        current: Totals = dict.fromkeys(self._expected(ranks), 0.0)
        for totals in self._periods.values():
            _add(current, totals)
        self._forget(current, now_s)
        _add(current, self._closed)
        _add(current, {(families.DROPPED, (stage,)): count for stage, count in drops})
        _add(current, {(families.LATE, ()): self._late + late_since})
        for series, value in current.items():
            # Prometheus takes any fall for a restart. What a revision takes away, later requests make up for.
            self.totals[series] = np.maximum(self.totals.get(series, 0), value)

    def _close_periods_before(self, t_ns: int) -> None:
        self._open_from_ns = max(self._open_from_ns, t_ns)
        for start_ns in [each for each in self._periods if each + store.PERIOD_NS <= t_ns]:
            _add(self._closed, self._periods.pop(start_ns))

    def _held_from(self, now_s: int) -> int:
        if (open_ns := progress.first_open_at_a_proxy_ns(self._database, now_s * SECOND)) is None:
            return TimeRange().end_ns
        unjoined = (
            each.until_ns for each in progress.of_sources(self._database, now_s * SECOND) if each.kind == "join"
        )
        return max(min([open_ns, *unjoined]), (now_s - MAX_HELD_S) * SECOND)

    def _requests(self, stretch: store.Stretch) -> _Counted:
        for period, model, outcome, count in store.outcomes(self._database, stretch, self._counted_models):
            yield period, (families.REQUESTS, (model, outcome)), count
        for period, model, shape, metric, histogram in self._latencies(stretch, HEADLINE_METRICS, SHAPE_NAME):
            yield period, (families.LATENCY[metric], (model,)), histogram
            if metric == "e2e":
                yield period, (families.SHAPE_REQUESTS, (shape,)), float(histogram[-2])
            if "shape" in self._histograms:
                yield period, (families.SHAPE_LATENCY[metric], (shape,)), histogram
        if "replica" in self._histograms:
            for period, model, replica, metric, histogram in self._latencies(stretch, HEADLINE_METRICS, "replica"):
                yield period, (families.REPLICA_LATENCY[metric], (model, replica)), histogram
        if "phase" in self._histograms:
            for period, model, _, phase, histogram in self._latencies(stretch, PHASES, "''"):
                yield period, (families.PHASE, (model, phase)), histogram

    def _latencies(
        self, stretch: store.Stretch, metrics: Sequence[str], by: str
    ) -> Iterator[tuple[int, str, str, str, Array]]:
        rows = store.latencies(self._database, stretch, self.models, metrics, by)
        for period, model, name, metric, (buckets, counts), total_s in rows:
            below = np.cumsum(np.bincount(buckets, counts, LAST_BUCKET + 2))
            yield period, model, name, metric, np.append(below, total_s)

    def _causes(self, stretch: store.Stretch) -> _Counted:
        for period, model, cause, band, seconds in store.cause_times(self._database, stretch, self.models, _CAUSES):
            yield period, (families.CAUSE_TIME, (model, cause)), seconds
            yield period, (families.TAIL_TIME, (cause, str(band))), seconds
        for period, replica, rank, lost_s in store.straggler_times(self._database, stretch):
            yield period, (families.STRAGGLER_TIME, (replica, rank)), lost_s

    def _expected(self, ranks: Iterable[tuple[str, ...]]) -> Iterator[Series]:
        yield families.LATE, ()
        yield from ((families.DROPPED, (stage,)) for stage in (*DROP_STAGES, OTHER))
        yield from ((families.STRAGGLER_TIME, rank) for rank in ranks)
        for model in self._counted_models.names:
            yield from ((families.REQUESTS, (model, outcome)) for outcome in OUTCOMES if outcome != "running")
        yield from ((families.CAUSE_TIME, (model, cause)) for cause in _CAUSES for model in self.models.names)

    def _forget(self, fresh: Totals, now_s: int) -> None:
        """Of too many bands the slowest stay, since they hold the tail. Of too many replicas, the latest seen."""
        seen_s = self._last_seen_s | {series: now_s for series in fresh if series[0] in PASSING}
        self._last_seen_s = {}
        for family, own in grouped(seen_s, lambda series: series[0]).items():
            alive = [series for series in own if now_s - seen_s[series] <= PASSING[family].linger_s]
            alive.sort(key=lambda series: -int(series[1][1]) if family is families.TAIL_TIME else -seen_s[series])
            self._last_seen_s |= {series: seen_s[series] for series in alive[: PASSING[family].most]}
        for totals in (fresh, self._closed, self.totals):
            for series in [each for each in totals if each[0] in PASSING and each not in self._last_seen_s]:
                del totals[series]


def _add(totals: Totals, more: Totals) -> None:
    for series, value in more.items():
        totals[series] = totals.get(series, 0) + value
