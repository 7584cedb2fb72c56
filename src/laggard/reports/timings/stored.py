"""Timings from the store."""

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.rows import OUTCOMES
from laggard.records.selection import Selection
from laggard.records.sketch import bin_ms
from laggard.records.summary import ALL_UP_TO, TimeRange
from laggard.records.times import PROCESS_SILENT
from laggard.records.verdicts import NEARLY_ALL_JUDGED
from laggard.reports.changes import setup_of
from laggard.reports.sample import reweighted
from laggard.reports.tail.contrast import MIN_SLOW
from laggard.reports.timings.table import (
    COLUMNS,
    LATENCIES,
    SIZES,
    Charged,
    Limits,
    Timings,
    Values,
    cause_times,
    gaps_of,
)
from laggard.store.database import Database
from laggard.store.queries.comparing import Sampler, charges
from laggard.store.queries.engines import lives
from laggard.store.queries.summary import dropped_requests

USUAL_BINS = 50  # In one request's sketch of its gaps.
SLOWEST_KEPT = 100


def stored_timings(database: Database, time: TimeRange, selection: Selection, limits: Limits) -> Timings:
    sampler = Sampler(database, time, selection)
    lots, ends_ns, *columns = sampler.requests(SIZES, LATENCIES, limits.requests)
    table = np.column_stack([floats(column) for column in columns]).reshape(-1, len(COLUMNS))
    timings = Timings(table, _gaps(sampler, lots, limits), sampler.outcomes, stretches=len(sampler.stretches))
    timings.dropped = dropped_requests(database, time)
    timings.setup = setup_of(lives(database, time) or lives(database, time.widened(PROCESS_SILENT, 0)), selection)
    # Rows may have arrived since they were counted.
    for outcome in OUTCOMES:
        if (found := int(timings.ended(outcome).sum())) > timings.outcomes.get(outcome, 0):
            timings.outcomes[outcome] = found
    timings.causes = cause_times(_charged(database, np.array(ends_ns, dtype=np.int64), timings))
    return timings


def _gaps(sampler: Sampler, lots: list[int], limits: Limits) -> Values:
    row_of = {lot: row for row, lot in enumerate(lots)}
    rows, ms, times, room = [], [], [], limits.gaps
    for lot, bins, counts in sampler.gaps(limits.gaps // USUAL_BINS):
        if lot in row_of and (room := room - len(bins)) >= 0:
            rows.append(row_of[lot])
            ms.append(floats(map(bin_ms, bins)))
            times.append(floats(counts))
    return gaps_of(rows, ms, times)


def _charged(database: Database, ends_ns: Array, timings: Timings) -> list[Charged]:
    """All verdicts, as for files. Of a large range, those on the slowest and on ever fewer of the faster."""
    e2e_ms = timings.column("e2e")
    timed = ~np.isnan(e2e_ms)
    if not timed.any():
        return []
    ends_ns, e2e_ms = ends_ns[timed], e2e_ms[timed]
    weights = np.ones(e2e_ms.size)
    if timings.total > ALL_UP_TO:
        weights = reweighted([e2e_ms], weights, SLOWEST_KEPT)
    wanted = {(int(ends_ns[n]), float(e2e_ms[n])): float(weights[n]) for n in np.flatnonzero(weights)}
    slowest = sorted(wanted, key=lambda key: -key[1])[: max(MIN_SLOW, e2e_ms.size // 100)]
    charged = [
        Charged(wanted.pop((end_ns, latency_ms)), latency_ms, causes, cause_ms)
        for end_ns, latency_ms, causes, cause_ms in charges(database, [end_ns for end_ns, _ in wanted])
        if (end_ns, latency_ms) in wanted
    ]
    # Those left in `wanted` have no verdict, and quicker requests must not stand in for them.
    return charged if sum(key not in wanted for key in slowest) >= NEARLY_ALL_JUDGED * len(slowest) else []
