"""Fills in a Summary. Its percentiles are exact from raw rows where they can be, and otherwise from the rollups."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

from laggard.records.latency import METRICS, PHASES
from laggard.records.selection import Selection
from laggard.records.sketch import MAX_BIN
from laggard.records.summary import (
    EVIDENCE,
    GPU_READINGS,
    SLOWEST,
    THROTTLE_COUNTERS,
    WHOLE_WITHIN_MS,
    Distribution,
    GpuSummary,
    RankSummary,
    Summary,
    TimeRange,
    failure_reason,
)
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.estimators import distribution, distribution_sql
from laggard.store.queries import engines, rollups
from laggard.store.queries.flows import route_summaries
from laggard.store.queries.slow import still_running
from laggard.store.queries.verdicts import just_before, quick_sample, weighted_sample
from laggard.store.read import Rows

ONE_PASS_BELOW_ROWS = 1_000_000  # An exact percentile holds all its values, so larger ranges go a metric at a time.


def add_percentiles(
    database: Database,
    time: TimeRange,
    selection: Selection,
    summary: Summary,
    metrics: Sequence[str] = METRICS,
    quick: bool = False,
    by_shape: bool = True,
) -> None:
    """With the counts of outcomes, and with the mean phases if `metrics` has `e2e` and the range is not large."""
    requests = read.chosen("requests", time, selection)
    # A filter does not make the raw rows quicker to read.
    rows = read.size(database, "requests", time, read.EVERYTHING if quick else selection)
    is_large = rows >= rollups.too_many_raw_rows(quick)
    if rollups.must_answer(database, time, selection, is_large):
        summary.from_rollups = True
        counts = _from_rollups(database, time, selection, metrics, summary, by_shape)
    else:
        counts = _from_raw_rows(database, requests, metrics, summary, by_shape) if rows else []
    for outcome, observer, count, first_ns, last_ns in counts:
        summary.outcomes[outcome] += count
        summary.observers.add(observer)
        summary.first_ns = min(summary.first_ns or first_ns, first_ns)
        summary.last_ns = max(summary.last_ns or last_ns, last_ns)
    if e2e := summary.latency.get("e2e"):
        # Rows may have arrived between the two queries.
        summary.outcomes["completed"] = max(summary.outcomes["completed"], e2e.count)
        if not summary.from_rollups and not is_large:
            summary.mean_ms, summary.tail_ms = _mean_phases(database, requests, e2e.at("p99"))


def _grouping(by_shape: bool, keys: str = "") -> tuple[str, str]:
    """The columns `overall`, `prompt` and `output`, and the clause that groups by them and `keys`."""
    if not by_shape:
        return "1 AS overall, 0 AS prompt, 0 AS output", f"GROUP BY {keys}" if keys else ""
    shape = ", ".join(filter(None, ("prompt_bucket, output_bucket", keys)))
    columns = "grouping(prompt_bucket) AS overall, prompt_bucket AS prompt, output_bucket AS output"
    return columns, f"GROUP BY GROUPING SETS (({shape}), ({keys}))"


def _from_raw_rows(
    database: Database, requests: Rows, metrics: Sequence[str], summary: Summary, by_shape: bool
) -> list[Any]:
    counts = requests.query(database, "outcome, observer, count(), min(start_ns), max(end_ns)", "GROUP BY ALL")
    rows = sum(count for _, _, count, _, _ in counts)
    summary.from_rollups = rows >= estimators.EXACT_BELOW_ROWS  # The raw rows are then sketched, as rollups are.
    columns = {metric: distribution_sql(f"{metric}_ms", rows) for metric in metrics}
    columns["itl"] = f"({_sparse(_dense('gap_bins', 'gap_counts'))}, max(max_gap_ms))"
    groups, grouped = _grouping(by_shape)
    passes = [metrics]
    if rows >= ONE_PASS_BELOW_ROWS:
        measured = ", ".join(f"count({'max_gap' if metric == 'itl' else metric}_ms)" for metric in metrics)
        passes = [[metric] for metric in compress(metrics, requests.query(database, measured)[0])]
    for some in passes:
        figures = ", ".join([groups, *(columns[metric] for metric in some)])
        for overall, prompt, output, *values in requests.completed().query(database, figures, grouped):
            for metric, value in zip(some, values, strict=True):
                if found := _sketched(*value) if metric == "itl" else distribution(value):
                    (summary.latency if overall else summary.shapes.setdefault((prompt, output), {}))[metric] = found
    return counts


def _dense(keys: str, counts: str) -> str:
    """Sums sketches into an array with a place for every bin, which is much quicker than `sumMap`."""
    return f"sumResampleArray(0, {MAX_BIN + 1}, 1)({counts}, {keys})"


def _sparse(dense: str) -> str:
    return f"(arrayFilter((bin, n) -> n > 0, range(length({dense})), {dense}), arrayFilter(n -> n > 0, {dense}))"


def _from_rollups(
    database: Database, time: TimeRange, selection: Selection, metrics: Sequence[str], summary: Summary, by_shape: bool
) -> list[Any]:
    rollup = rollups.covering(database, time, selection)
    # The rows of `e2e` count the outcomes, but their bins may not be wanted.
    wanted = (f"if(done AND metric IN {list(metrics)}, {column}, [])" for column in ("keys", "counts"))
    of_shapes = (
        "SELECT prompt_bucket, output_bucket, metric, outcome, observer, outcome = 'completed' AS done, "
        f"{_dense(*wanted)} AS each, max(max_ms) AS most, "
        "(outcome, observer, sum(samples), min(first_s) * 1000000000, max(below_s) * 1000000000) AS counted "
        f"FROM {rollups.sketches(database, rollup, selection)} "
        f"WHERE metric IN {[*metrics, 'e2e']} AND (done OR metric = 'e2e') "
        "GROUP BY prompt_bucket, output_bucket, metric, outcome, observer"
    )
    groups, grouped = _grouping(by_shape, "metric")
    summed = (
        f"SELECT {groups}, metric, sumForEachIf(each, done) AS total, maxIf(most, done) AS top, "
        f"groupArrayIf(counted, metric = 'e2e') AS outcomes FROM ({of_shapes}) {grouped}"
    )
    sql = f"SELECT overall, prompt, output, metric, {_sparse('total')}, top, outcomes FROM ({summed})"
    counts: list[Any] = []
    for overall, prompt, output, metric, bins, max_ms, outcomes in database.rows(sql, **rollup.rows.parameters):
        if overall:
            counts += outcomes
        if metric in metrics and (found := _sketched(bins, max_ms)):
            (summary.latency if overall else summary.shapes.setdefault((prompt, output), {}))[metric] = found
    return counts


def _sketched(bins: Any, max_ms: float) -> Distribution | None:
    return Distribution.from_sketch(dict(zip(*bins, strict=True)), max_ms) if bins[0] else None


def _mean_phases(database: Database, requests: Rows, p99_ms: float) -> list[dict[str, float]]:
    """Of the completed requests whose phases add up: of all, and of those at or above the P99."""
    names = ("e2e", *PHASES)
    above = [f"e2e_ms >= {float(ms)} - 1e-9" for ms in (0, p99_ms)]
    means = ", ".join(f"({', '.join(f'sumIf({name}_ms, {cut}) / countIf({cut})' for name in names)})" for cut in above)
    whole = f"e2e_ms - ({' + '.join(f'ifNull({phase}_ms, 0)' for phase in PHASES)}) < {WHOLE_WITHIN_MS}"
    return [
        {name: ms for name, ms in zip(names, row, strict=True) if ms is not None and not math.isnan(ms)}
        for row in requests.completed().only(whole).query(database, means)[0]
    ]


def summarize(database: Database, time: TimeRange, selection: Selection = read.EVERYTHING) -> Summary:
    summary, requests = Summary(), read.chosen("requests", time, selection)
    add_percentiles(database, time, selection, summary)  # First, since a batch's requests are stored last.
    with_copies = read.to_measure(database, "requests", time, selection).only("NOT deleted")
    summary.sources.update(with_copies.column(database, "DISTINCT arrayJoin(sources)"))
    summary.clocks.update(with_copies.column(database, "DISTINCT clock"))
    if summary.outcomes["failed"]:
        summary.failures = failures(database, requests)
    summary.routes = route_summaries(database, time)
    summary.slowest = read.slowest(database, time, "e2e", SLOWEST, selection=selection)
    summary.verdicts = weighted_sample(database, time, selection)
    summary.ranks, summary.gpus = _ranks(database, time, selection), _gpus(database, time)
    events = read.chosen("gpu_events", time).query(database, "uuid, kind, code, count()", "GROUP BY ALL")
    summary.gpu_events = Counter({(uuid, kind, code): count for uuid, kind, code, count in events})
    summary.drops, summary.dropped_requests = drops(database, time), dropped_requests(database, time)
    _add_surroundings(database, time, selection, summary)
    add_load(database, time, selection, summary)
    return summary


def summarize_tail(database: Database, time: TimeRange, selection: Selection) -> Summary:
    """Quickly, and only what the headline and the causes need."""
    summary = Summary()
    add_percentiles(database, time, selection, summary, ("ttft", "itl", "max_gap", "e2e"), quick=True, by_shape=False)
    if summary.outcomes["failed"] >= summary.outcomes.total() / 100:  # Fewer are not in the headline.
        summary.failures = failures(database, read.chosen("requests", time, selection))
    summary.verdicts = quick_sample(database, time, selection)
    _add_surroundings(database, time, selection, summary)
    return summary


def add_load(database: Database, time: TimeRange, selection: Selection, summary: Summary) -> None:
    summary.served = engines.served(database, time, selection).get(0, summary.served)
    summary.work = [own[0] for own in engines.work(database, time, selection)]


def _add_surroundings(database: Database, time: TimeRange, selection: Selection, summary: Summary) -> None:
    summary.processes = engines.described(database, time, selection)
    summary.earlier = just_before(database, time, selection)
    summary.tables = {table for table in EVIDENCE if read.chosen(table, time).query(database, "1", "LIMIT 1")}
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
