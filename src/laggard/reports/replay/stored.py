"""A sample for a replay, from the store."""

from laggard.diagnosis.replay.sample import MAX_EFFORT, MAX_REQUESTS, Sample, SampleBuilder
from laggard.diagnosis.replay.steps import STRETCH_NS, StepSampler, kept_stretches, stride_for
from laggard.diagnosis.replay.traffic import FIELDS
from laggard.records.evidence import described_range
from laggard.records.rows import Records
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database


def stored_sample(
    database: Database,
    time: TimeRange,
    selection: Selection,
    most: int = MAX_REQUESTS,
    most_effort: int = MAX_EFFORT,
    most_steps: int | None = None,
) -> Sample:
    """Of the latest `most` requests."""
    builder, requests = SampleBuilder(time.end_ns, most, most_effort), read.chosen("requests", time, selection)
    if cut := requests.column(database, "end_ns", f"ORDER BY end_ns DESC LIMIT 1 OFFSET {most:d}"):
        earlier = read.to_measure(database, "requests", time._replace(end_ns=cut[0] + 1), selection)
        builder.earlier = earlier.only("NOT deleted").count(database)
        time = time._replace(start_ns=cut[0] + 1)
    said = read.chosen("processes", described_range(time), selection)
    builder.describe(said.records(database, "ORDER BY t_ns LIMIT 1 BY replica, pid, toString(settings)"))
    page, in_order = time, f"ORDER BY end_ns LIMIT {read.PAGE_ROWS} WITH TIES"
    while rows := read.chosen("requests", page, selection).partial_requests(database, FIELDS, in_order):
        builder.add(Records(requests=sorted(rows, key=lambda each: (each.end_ns, each.id))))
        page = page._replace(start_ns=rows[-1].end_ns + 1)
    for replica in builder.busiest():
        builder.samplers[replica] = _steps(database, time, replica, most_steps)
    return builder.sample()


def _steps(database: Database, time: TimeRange, replica: str, most: int | None) -> StepSampler:
    stretch, steps = f"intDiv(start_ns, {STRETCH_NS})", read.chosen("steps", time).of_replica(replica)
    counts = dict(steps.query(database, f"{stretch} AS stretch, count()", "GROUP BY stretch"))
    stride = stride_for(counts, most)
    kept, sampler = kept_stretches(counts, stride), StepSampler(stride)
    if kept:
        chosen = f"{stretch} IN ({', '.join(map(str, kept))})"
        ranks = read.chosen("ranks", time).of_replica(replica).only(f"rank = 0 AND {chosen}")
        sampler.add(steps.only(chosen).records(database, "ORDER BY start_ns, step"), ranks.records(database))
    return sampler
