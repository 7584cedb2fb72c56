"""Request percentiles: exact from raw rows where they can be, otherwise from the rollups."""

import math
from collections.abc import Sequence
from typing import Any

from laggard.records.latency import METRICS, PHASES
from laggard.records.selection import Selection
from laggard.records.summary import LEVELS, WHOLE_WITHIN_MS, Distribution, Summary, TimeRange
from laggard.store import read, rollups
from laggard.store.database import Database
from laggard.store.selection import in_rollups

EXACT_BELOW_ROWS = 10_000_000
QUICK_EXACT_BELOW_ROWS = 300_000  # For someone who waits for a page.
ONE_PASS_BELOW_ROWS = 1_000_000  # An exact percentile holds all its values, so larger ranges go a metric at a time.


def quantiles_sql(value: str, rows: int, levels: Sequence[float] = tuple(LEVELS.values())) -> str:
    """`quantile` samples and a t-digest misreads two modes, so neither is used."""
    listed = ", ".join(map(str, levels))
    if rows < EXACT_BELOW_ROWS:
        return f"quantilesExactInclusive({listed})({value})"
    return f"quantilesDD(0.01, {listed})({value})"


def distribution_sql(value: str, rows: int) -> str:
    return f"(count({value}), {quantiles_sql(value, rows)}, max({value}))"


def distribution(row: Any) -> Distribution | None:
    count, percentiles, most = row
    return Distribution(count, list(percentiles), most) if count else None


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
    # A filter does not make the raw rows quicker to read.
    rows = read.count(database, "requests", time, read.EVERYTHING if quick else selection)
    is_large = rows >= (QUICK_EXACT_BELOW_ROWS if quick else EXACT_BELOW_ROWS)
    if in_rollups(selection) and (is_large or rollups.raw_rows_expired(database, time)):
        summary.from_rollups = True
        counts = _from_rollups(database, rollups.covering(database, time, selection), metrics, summary, by_shape)
    else:
        counts = _from_raw_rows(database, time, selection, metrics, summary, by_shape) if rows else []
    for outcome, observer, count, first_ns, last_ns in counts:
        summary.outcomes[outcome] += count
        summary.observers.add(observer)
        summary.first_ns = min(summary.first_ns or first_ns, first_ns)
        summary.last_ns = max(summary.last_ns or last_ns, last_ns)
    if e2e := summary.latency.get("e2e"):
        # Rows may have arrived between the two queries.
        summary.outcomes["completed"] = max(summary.outcomes["completed"], e2e.count)
        if not summary.from_rollups and not is_large:
            summary.mean_ms, summary.tail_ms = mean_phases(database, time, selection, "e2e", (0, e2e.at("p99")))


def _grouping(by_shape: bool, keys: str = "") -> tuple[str, str]:
    """The columns `overall`, `prompt` and `output`, and the clause that groups by them and `keys`."""
    if not by_shape:
        return "1 AS overall, 0 AS prompt, 0 AS output", f"GROUP BY {keys}" if keys else ""
    shape = ", ".join(filter(None, ("prompt_bucket, output_bucket", keys)))
    columns = "grouping(prompt_bucket) AS overall, prompt_bucket AS prompt, output_bucket AS output"
    return columns, f"GROUP BY GROUPING SETS (({shape}), ({keys}))"


def _from_raw_rows(
    database: Database, time: TimeRange, selection: Selection, metrics: Sequence[str], summary: Summary, by_shape: bool
) -> list[Any]:
    where, parameters = read.chosen("requests", time, selection)
    counts = database.rows(
        f"SELECT outcome, observer, count(), min(start_ns), max(end_ns) FROM requests WHERE {where} GROUP BY ALL",
        **parameters,
    )
    rows = sum(count for _, _, count, _, _ in counts)
    summary.from_rollups = rows >= EXACT_BELOW_ROWS  # Not from there, but from sketches all the same.
    columns = {metric: distribution_sql(f"{metric}_ms", rows) for metric in metrics}
    columns["itl"] = "(sumMap(gap_bins, gap_counts), max(max_gap_ms))"
    groups, grouped = _grouping(by_shape)
    for some in [metrics] if rows < ONE_PASS_BELOW_ROWS else [[metric] for metric in metrics]:
        sql = (
            f"SELECT {groups}, {', '.join(columns[m] for m in some)} "
            f"FROM requests WHERE {where} AND outcome = 'completed' {grouped}"
        )
        for overall, prompt, output, *values in database.rows(sql, **parameters):
            for metric, value in zip(some, values, strict=True):
                if found := sketched(*value) if metric == "itl" else distribution(value):
                    (summary.latency if overall else summary.shapes.setdefault((prompt, output), {}))[metric] = found
    return counts


def _from_rollups(
    database: Database, rollup: rollups.Rollup, metrics: Sequence[str], summary: Summary, by_shape: bool
) -> list[Any]:
    groups, grouped = _grouping(by_shape, "metric, bin")
    # Twice as quick as sumMap.
    by_bin = (
        f"SELECT {groups}, metric, bin, sum(held) AS total, "
        f"max(max_ms) AS most FROM (SELECT * FROM {rollup.sql} WHERE outcome = 'completed' "
        "AND metric IN {metrics:Array(String)}) ARRAY JOIN bins.1 AS bin, bins.2 AS held "
        f"{grouped}"
    )
    sql = (
        "SELECT overall, prompt, output, metric, (groupArray(bin), groupArray(total)), max(most) "
        f"FROM ({by_bin}) GROUP BY ALL"
    )
    for overall, prompt, output, metric, bins, max_ms in database.rows(sql, metrics=list(metrics), **rollup.parameters):
        if found := sketched(bins, max_ms):
            (summary.latency if overall else summary.shapes.setdefault((prompt, output), {}))[metric] = found
    return database.rows(
        "SELECT outcome, observer, sum(samples), toInt64(min(period)) * 1000000000, "
        f"max(toInt64(period) + period_s) * 1000000000 FROM {rollup.sql} WHERE metric = 'e2e' GROUP BY ALL",
        **rollup.parameters,
    )


def sketched(bins: Any, max_ms: float) -> Distribution | None:
    return Distribution.from_sketch(dict(zip(*bins, strict=True)), max_ms) if bins[0] else None


def mean_phases(
    database: Database, time: TimeRange, selection: Selection, metric: str, from_ms: Sequence[float]
) -> list[dict[str, float]]:
    """For each bound, of the completed requests whose phases add up and whose `metric` is at least that."""
    names = ("e2e", *PHASES)
    above = [f"{metric}_ms >= {float(ms)} - 1e-9" for ms in from_ms]
    means = ", ".join(f"({', '.join(f'sumIf({name}_ms, {cut}) / countIf({cut})' for name in names)})" for cut in above)
    whole = f"e2e_ms - ({' + '.join(f'ifNull({phase}_ms, 0)' for phase in PHASES)}) < {WHOLE_WITHIN_MS}"
    where, parameters = read.chosen("requests", time, selection)
    sql = f"SELECT {means} FROM requests WHERE {where} AND outcome = 'completed' AND {whole}"
    return [
        {name: ms for name, ms in zip(names, row, strict=True) if ms is not None and not math.isnan(ms)}
        for row in database.rows(sql, **parameters)[0]
    ]
