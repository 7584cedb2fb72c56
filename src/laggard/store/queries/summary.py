"""Fills in a Summary from the store."""

from collections import Counter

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
from laggard.store.estimators import distribution, distribution_sql
from laggard.store.queries.flows import route_summaries
from laggard.store.queries.percentiles import add_percentiles
from laggard.store.queries.running import still_running
from laggard.store.queries.verdict_samples import quick_sample, weighted_sample
from laggard.store.read import Rows


def summarize(database: Database, time: TimeRange, selection: Selection = read.EVERYTHING) -> Summary:
    summary, requests = Summary(), read.chosen("requests", time, selection)
    add_percentiles(database, time, selection, summary)  # First, since a batch's requests are stored last.
    summary.sources.update(requests.column(database, "DISTINCT arrayJoin(sources)"))
    summary.clocks.update(requests.column(database, "DISTINCT clock"))
    summary.failures = failures(database, requests)
    summary.routes = route_summaries(database, time)
    summary.slowest = read.slowest(database, time, "e2e", SLOWEST, selection=selection)
    summary.verdicts = weighted_sample(database, time, selection)
    summary.ranks, summary.gpus = _ranks(database, time, selection), _gpus(database, time)
    events = read.chosen("gpu_events", time).query(database, "uuid, kind, code, count()", "GROUP BY ALL")
    summary.gpu_events = Counter({(uuid, kind, code): count for uuid, kind, code, count in events})
    summary.drops, summary.dropped_requests = drops(database, time), dropped_requests(database, time)
    summary.tables = {table for table in EVIDENCE if read.chosen(table, time).query(database, "1", "LIMIT 1")}
    _add_senders(database, time, selection, summary)
    return summary


def summarize_tail(database: Database, time: TimeRange, selection: Selection) -> Summary:
    """Quickly, and only what the headline and the causes need."""
    summary = Summary()
    add_percentiles(database, time, selection, summary, ("ttft", "itl", "max_gap", "e2e"), quick=True, by_shape=False)
    if summary.outcomes["failed"] >= summary.outcomes.total() / 100:  # Fewer are not in the headline.
        summary.failures = failures(database, read.chosen("requests", time, selection))
    summary.verdicts = quick_sample(database, time, selection)
    _add_senders(database, time, selection, summary)
    return summary


def _add_senders(database: Database, time: TimeRange, selection: Selection, summary: Summary) -> None:
    summary.processes = read.latest(database, "processes", time, selection)
    summary.agents = read.latest(database, "agents", time)
    # An agent counts all its running requests but lists only the oldest, so a selection can count only those.
    counted = sum(agent.running for agent in summary.agents) if selection == read.EVERYTHING else 0
    summary.running = counted or len(still_running(database, time, selection))


def failures(database: Database, requests: Rows, clauses: str = "") -> Counter[str]:
    """By `failure_reason`."""
    failed, found = requests.only("outcome = 'failed'"), Counter[str]()
    for status, reason, n in failed.query(database, "http_status, finish_reason, count()", f"GROUP BY 1, 2 {clauses}"):
        found[failure_reason(status, reason)] += n
    return found


def drops(database: Database, time: TimeRange) -> Counter[str]:
    return Counter(dict(read.chosen("drops", time).query(database, "stage, sum(`count`)", "GROUP BY stage")))


def dropped_requests(database: Database, time: TimeRange) -> int:
    """Without those that the store's cap took: they were stored, and the rollups still count them."""
    return int(read.chosen("drops", time).only("stage != 'store'").column(database, "sum(ifNull(requests, 0))")[0])


def _ranks(database: Database, time: TimeRange, selection: Selection) -> list[RankSummary]:
    size, rows = read.size(database, "ranks", time), read.chosen("ranks", time, selection)
    times = ", ".join(distribution_sql(f"{name}_ns / 1e6", size) for name in ("step", "collective"))
    found = rows.query(database, f"replica, rank, argMax(gpu, start_ns), count(), {times}", "GROUP BY replica, rank")
    return [
        RankSummary(replica, rank, gpu, steps, distribution(step), distribution(collective))
        for replica, rank, gpu, steps, step, collective in found
    ]


def _gpus(database: Database, time: TimeRange) -> list[GpuSummary]:
    size, rows = read.size(database, "gpus", time), read.chosen("gpus", time)
    readings = ", ".join(
        f"(min({name}), if(count({name}) > 0, {estimators.several([0.5], name, size)}[1], NULL), max({name}))"
        for name in GPU_READINGS
    )
    # Last less first. A counter starts again when the driver is reloaded, and then the rise is unknown.
    counters = ", ".join(
        f"if(count({total}) > 1 AND argMin({total}, t_ns) = min({total}) AND argMax({total}, t_ns) = max({total}), "
        f"max({total}) - min({total}), NULL)"
        for total in (f"{name}_ns_total" for name in THROTTLE_COUNTERS)
    )
    names = "uuid, argMax(name, t_ns), argMax(host, t_ns), argMax(`index`, t_ns), count()"
    columns = f"{names}, ({readings}), groupBitOr(throttle_mask), ({counters})"
    found = []
    for uuid, name, host, index, samples, ranges, mask, rises in rows.query(database, columns, "GROUP BY uuid"):
        by_name = dict(zip(GPU_READINGS, ranges, strict=True))
        throttled_ns = dict(zip(THROTTLE_COUNTERS, rises, strict=True))
        found.append(GpuSummary(uuid, name, host, index, samples, by_name, mask, throttled_ns))
    return found
