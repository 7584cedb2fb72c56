"""The counters and histograms of /metrics, counted from the rows that were stored since the collector began."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.causes import BY_NAME
from laggard.records import metrics as families
from laggard.records.metrics import BAND_STRIDE, LAST_BUCKET, OTHER, Family
from laggard.records.rows import OUTCOMES
from laggard.records.shapes import shape_name
from laggard.records.verdicts import OWN, UNEXPLAINED
from laggard.reports.visibility import DROP_STAGES
from laggard.store import metrics as store
from laggard.store.database import Database

MAX_MODELS = 8  # With histograms. Only a completed request earns a place, since a refused one may name anything.
MAX_COUNTED_MODELS = 64
MAX_RANKS = 1024
SETTLE_S = 30  # A row is stamped before it can be read, so the newest are read again until they are this old.
CATCH_UP_S = 3600  # After a longer pause between scrapes, the rest is not counted.
BANDS = range((LAST_BUCKET + 1) // BAND_STRIDE + 1)

Series = tuple[Family, tuple[str, ...]]
# A counter's value, or a histogram's count in each bucket and then its sum.
Totals = dict[Series, Array | float]
_Counted = Iterator[tuple[bool, Series, Array | float]]

_CAUSES = (UNEXPLAINED, OWN, *BY_NAME)


class Counts:
    def __init__(self, database: Database, start_s: int) -> None:
        self._database = database
        self._from_s = self._read_s = start_s
        self._models, self._counted_models = store.Models(MAX_MODELS), store.Models(MAX_COUNTED_MODELS)
        self._settled: Totals = {}
        self.totals: Totals = {}

    def read(self, now_s: int, ranks: Iterable[tuple[str, ...]]) -> None:
        """`ranks` are those that report now. If it raises, the next call makes up for it."""
        if self._read_s < now_s - CATCH_UP_S:
            self._settled, self._from_s = dict(self.totals), now_s - CATCH_UP_S
        stretch = store.Stretch(self._from_s, max(self._from_s, now_s - SETTLE_S))
        self._models = store.admit_models(self._database, stretch, self._models, only_completed=True)
        self._counted_models = store.admit_models(self._database, stretch, self._counted_models, only_completed=False)
        counted = [*self._requests(stretch), *self._causes(stretch), *self._others(stretch)]
        # Prometheus sees a rise only from a value that it has scraped, so counters start at 0 where they can.
        fresh: Totals = defaultdict(float, dict.fromkeys(self._expected(ranks), 0.0))
        for settled, series, value in counted:
            fresh[series] = fresh[series] + (0 if settled else value)
            if settled:
                self._settled[series] = self._settled.get(series, 0) + value
        self._forget_ranks(fresh)
        for series, value in fresh.items():
            # Sums in another order differ in their last digit, and Prometheus takes any fall for a restart.
            self.totals[series] = np.maximum(self.totals.get(series, 0), self._settled.get(series, 0) + value)
        self._from_s, self._read_s = stretch.settled_s, now_s

    def _requests(self, stretch: store.Stretch) -> _Counted:
        for settled, model, outcome, count in store.outcomes(self._database, stretch, self._counted_models):
            yield settled, (families.REQUESTS, (model, outcome)), count
        for settled, count in store.late_requests(self._database, stretch):
            yield settled, (families.LATE, ()), count
        for settled, model, shape, metric, buckets, total_s in store.latencies(self._database, stretch, self._models):
            histogram = np.append(np.bincount(buckets[0], buckets[1], LAST_BUCKET + 2), total_s)
            if metric in families.LATENCY:
                yield settled, (families.LATENCY[metric], (model,)), histogram
                yield settled, (families.SHAPE_LATENCY[metric], (shape_name(shape),)), histogram
            else:
                yield settled, (families.PHASE, (model, metric)), histogram

    def _causes(self, stretch: store.Stretch) -> _Counted:
        for settled, model, cause, band, seconds in store.cause_times(self._database, stretch, self._models, _CAUSES):
            yield settled, (families.CAUSE_TIME, (model, cause)), seconds
            yield settled, (families.TAIL_TIME, (cause, str(band))), seconds

    def _others(self, stretch: store.Stretch) -> _Counted:
        for settled, replica, rank, lost_s in store.straggler_times(self._database, stretch):
            yield settled, (families.STRAGGLER_TIME, (replica, rank)), lost_s
        for settled, stage, count in store.drops(self._database, stretch, list(DROP_STAGES)):
            yield settled, (families.DROPPED, (stage,)), count

    def _expected(self, ranks: Iterable[tuple[str, ...]]) -> Iterator[Series]:
        yield families.LATE, ()
        yield from ((families.DROPPED, (stage,)) for stage in (*DROP_STAGES, OTHER))
        yield from ((families.STRAGGLER_TIME, rank) for rank in ranks)
        for model in self._counted_models.names:
            yield from ((families.REQUESTS, (model, outcome)) for outcome in OUTCOMES if outcome != "running")
        for cause in _CAUSES if self._models.names else ():
            yield from ((families.CAUSE_TIME, (model, cause)) for model in self._models.names)
            yield from ((families.TAIL_TIME, (cause, str(band))) for band in BANDS)

    def _forget_ranks(self, fresh: Totals) -> None:
        """Replicas come and go. A rank stays while it reports or is blamed."""
        kept = set([series for series in fresh if series[0] is families.STRAGGLER_TIME][:MAX_RANKS])
        for totals in (fresh, self._settled, self.totals):
            for series in [each for each in totals if each[0] is families.STRAGGLER_TIME and each not in kept]:
                del totals[series]
