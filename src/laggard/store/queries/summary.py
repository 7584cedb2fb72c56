"""Fills in a Summary from the store."""

from collections import Counter
from dataclasses import replace

from laggard.records.selection import Selection
from laggard.records.summary import (
    EVIDENCE,
    GPU_READINGS,
    SLOWEST,
    THROTTLE_COUNTERS,
    GpuSummary,
    RankSummary,
    Summary,
    TimeRange,
    failure_reason,
)
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.queries.flows import route_summaries
from laggard.store.queries.percentiles import add_percentiles, distribution, distribution_sql
from laggard.store.queries.running import count_running
from laggard.store.queries.verdict_samples import quick_sample, weighted_sample


def summarize(database: Database, time: TimeRange, selection: Selection = read.EVERYTHING) -> Summary:
    events = f"SELECT uuid, kind, code, count() FROM gpu_events WHERE {read.within('gpu_events')} GROUP BY ALL"
    summary = Summary()
    add_percentiles(database, time, selection, summary)  # First, since a batch's requests are stored last.
    _add_kinds(database, time, selection, summary)
    _add_failures(database, time, selection, summary)
    return replace(
        summary,
        running=count_running(database, time, selection),
        routes=route_summaries(database, time),
        slowest=read.slowest(database, time, "e2e", SLOWEST, selection=selection),
        verdicts=weighted_sample(database, time, selection),
        ranks=_ranks(database, time, selection),
        gpus=_gpus(database, time),
        gpu_events=Counter({(uuid, kind, code): n for uuid, kind, code, n in database.rows(events, **time._asdict())}),
        processes=read.latest(database, "processes", time, selection),
        agents=read.latest(database, "agents", time),
        drops=drops(database, time),
        dropped_requests=dropped_requests(database, time),
        tables={table for table in EVIDENCE if read.has_rows(database, table, time)},
    )


def summarize_tail(database: Database, time: TimeRange, selection: Selection) -> Summary:
    """Quickly, and only what the headline and the causes need."""
    summary = Summary()
    add_percentiles(database, time, selection, summary, ("ttft", "itl", "max_gap", "e2e"), quick=True, by_shape=False)
    if summary.outcomes["failed"] >= summary.outcomes.total() / 100:  # Fewer are not in the headline.
        _add_failures(database, time, selection, summary)
    return replace(
        summary,
        running=count_running(database, time, selection),
        verdicts=quick_sample(database, time, selection),
        processes=read.latest(database, "processes", time, selection),
        agents=read.latest(database, "agents", time),
    )


def _add_kinds(database: Database, time: TimeRange, selection: Selection, summary: Summary) -> None:
    where, parameters = read.chosen("requests", time, selection)
    for kinds, column in ((summary.sources, "arrayJoin(sources)"), (summary.clocks, "clock")):
        sql = f"SELECT DISTINCT {column} FROM requests WHERE {where}"
        kinds.update(kind for (kind,) in database.rows(sql, **parameters))


def _add_failures(database: Database, time: TimeRange, selection: Selection, summary: Summary) -> None:
    where, parameters = read.chosen("requests", time, selection)
    sql = f"SELECT http_status, finish_reason, count() FROM requests WHERE {where} AND outcome = 'failed' GROUP BY ALL"
    for status, reason, count in database.rows(sql, **parameters):
        summary.failures[failure_reason(status, reason)] += count


def drops(database: Database, time: TimeRange) -> Counter[str]:
    sql = f"SELECT stage, sum(`count`) FROM drops WHERE {read.within('drops')} GROUP BY stage"
    return Counter(dict(database.rows(sql, **time._asdict())))


def dropped_requests(database: Database, time: TimeRange) -> int:
    """Without those that the store's cap took: they were stored, and the rollups still count them."""
    sql = f"SELECT sum(ifNull(requests, 0)) FROM drops WHERE {read.within('drops')} AND stage != 'store'"
    return int(database.rows(sql, **time._asdict())[0][0])


def _ranks(database: Database, time: TimeRange, selection: Selection) -> list[RankSummary]:
    rows, (where, parameters) = read.size(database, "ranks", time), read.chosen("ranks", time, selection)
    sql = (
        f"SELECT replica, rank, argMax(gpu, start_ns), count(), {distribution_sql('step_ns / 1e6', rows)}, "
        f"{distribution_sql('collective_ns / 1e6', rows)} FROM ranks WHERE {where} "
        "GROUP BY replica, rank"
    )
    return [
        RankSummary(replica, rank, gpu, steps, distribution(step), distribution(collective))
        for replica, rank, gpu, steps, step, collective in database.rows(sql, **parameters)
    ]


def _gpus(database: Database, time: TimeRange) -> list[GpuSummary]:
    rows = read.size(database, "gpus", time)
    readings = ", ".join(
        f"(min({name}), if(count({name}) > 0, {estimators.several([0.5], name, rows)}[1], NULL), max({name}))"
        for name in GPU_READINGS
    )
    # Last less first. A counter starts again when the driver is reloaded, and then the rise is unknown.
    counters = ", ".join(
        f"if(count({total}) > 1 AND argMin({total}, t_ns) = min({total}) AND argMax({total}, t_ns) = max({total}), "
        f"max({total}) - min({total}), NULL)"
        for total in (f"{name}_ns_total" for name in THROTTLE_COUNTERS)
    )
    sql = (
        "SELECT uuid, argMax(name, t_ns), argMax(host, t_ns), argMax(`index`, t_ns), count(), "
        f"({readings}), groupBitOr(throttle_mask), ({counters}) FROM gpus WHERE {read.within('gpus')} GROUP BY uuid"
    )
    return [
        GpuSummary(
            uuid,
            name,
            host,
            index,
            samples,
            readings=dict(zip(GPU_READINGS, ranges, strict=True)),
            throttle_mask=mask,
            throttled_ns=dict(zip(THROTTLE_COUNTERS, rises, strict=True)),
        )
        for uuid, name, host, index, samples, ranges, mask, rises in database.rows(sql, **time._asdict())
    ]
