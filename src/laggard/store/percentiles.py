"""Request percentiles: exact from raw rows where they can be, otherwise from the rollups."""

import math
from collections.abc import Sequence
from typing import Any

from laggard.records.latency import PER_REQUEST, PHASES
from laggard.records.summary import LEVELS, WHOLE_WITHIN_MS, Distribution, Summary, TimeRange
from laggard.store.database import Database
from laggard.store.read import within

EXACT_BELOW_ROWS = 10_000_000
ONE_PASS_BELOW_ROWS = 1_000_000  # An exact percentile holds all its values, so larger ranges go a metric at a time.
SETTLED_S = 60  # A batch reaches the raw table and its rollups at different moments; newer rows are not compared.
HOURS_FROM_NS = 48 * 3600 * 10**9

_COMPLETED = f"{within('requests')} AND outcome = 'completed'"
_SHAPE = "grouping(prompt_bucket), prompt_bucket, output_bucket"
_PERIOD = "toInt64(period) >= {first:Int64} AND toInt64(period) < {below:Int64}"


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


def add_percentiles(database: Database, time: TimeRange, summary: Summary) -> None:
    counts = database.rows(
        f"SELECT outcome, observer, count(), min(start_ns), max(end_ns) FROM requests WHERE {within('requests')} "
        "GROUP BY outcome, observer",
        **time._asdict(),
    )
    rows = sum(count for _, _, count, _, _ in counts)
    summary.from_rollups = rows >= EXACT_BELOW_ROWS or _raw_rows_expired(database, time)
    if summary.from_rollups:
        counts = _from_rollups(database, time, summary)
    elif rows:
        _from_raw_rows(database, time, rows, summary)
    for outcome, observer, count, first_ns, last_ns in counts:
        summary.outcomes[outcome] += count
        summary.observers.add(observer)
        summary.first_ns = min(summary.first_ns or first_ns, first_ns)
        summary.last_ns = max(summary.last_ns or last_ns, last_ns)
    if e2e := summary.latency.get("e2e"):
        # Rows may have arrived between the two queries.
        summary.outcomes["completed"] = max(summary.outcomes["completed"], e2e.count)
        if not summary.from_rollups:
            summary.mean_ms, summary.tail_ms = (_means(database, time, from_ms) for from_ms in (0, e2e.at("p99")))


def _table_and_unit(database: Database, time: TimeRange) -> tuple[str, int]:
    """Hours serve long ranges, and those whose minutes have expired."""
    hours = _periods(time, 3600, outward=True)
    sql = "SELECT sum(samples), toInt64(min(period)), toInt64(max(period)) FROM {} WHERE metric = 'e2e' AND {}"
    [(by_hour, first, last)] = database.rows(sql.format("rollup_hour", _PERIOD), **hours)
    if (last - first) * 10**9 < HOURS_FROM_NS:
        [(by_minute, _, _)] = database.rows(sql.format("rollup_minute", _PERIOD), **hours)
        if by_minute >= by_hour:
            return "rollup_minute", 60
    return "rollup_hour", 3600


def _periods(time: TimeRange, unit_s: int, outward: bool) -> dict[str, int]:
    """The whole periods that cover the range, or that lie inside it, in epoch seconds."""
    unit_ns = unit_s * 10**9
    first = time.start_ns // unit_ns if outward else -(-time.start_ns // unit_ns)
    below = -(-time.end_ns // unit_ns) if outward else time.end_ns // unit_ns
    return {"first": first * unit_s, "below": below * unit_s}


def _raw_rows_expired(database: Database, time: TimeRange) -> bool:
    for table, unit_s in (("rollup_minute", 60), ("rollup_hour", 3600)):
        inside = _periods(time, unit_s, outward=False)
        settled = f"metric = 'e2e' AND stored < now() - {SETTLED_S}"
        [(rolled_up, below)] = database.rows(
            f"SELECT sum(samples), toInt64(max(period)) + {unit_s} FROM {table} WHERE {settled} AND {_PERIOD}", **inside
        )
        if rolled_up:
            sql = f"SELECT count() FROM requests WHERE {within('requests')}"
            if database.rows(sql, start_ns=inside["first"] * 10**9, end_ns=below * 10**9)[0][0] < rolled_up:
                return True
    return False


def _from_raw_rows(database: Database, time: TimeRange, rows: int, summary: Summary) -> None:
    columns = {metric: distribution_sql(f"{metric}_ms", rows) for metric in PER_REQUEST}
    columns["itl"] = "(sumMap(gap_bins, gap_counts), max(max_gap_ms))"
    for metrics in [list(columns)] if rows < ONE_PASS_BELOW_ROWS else [[metric] for metric in columns]:
        sql = (
            f"SELECT {_SHAPE}, {', '.join(columns[metric] for metric in metrics)} FROM requests WHERE {_COMPLETED} "
            "GROUP BY GROUPING SETS ((prompt_bucket, output_bucket), ())"
        )
        for overall, prompt, output, *values in database.rows(sql, **time._asdict()):
            for metric, value in zip(metrics, values, strict=True):
                if found := _sketched(*value) if metric == "itl" else distribution(value):
                    (summary.latency if overall else summary.shapes.setdefault((prompt, output), {}))[metric] = found


def _from_rollups(database: Database, time: TimeRange, summary: Summary) -> list[Any]:
    table, unit_s = _table_and_unit(database, time)
    periods = _periods(time, unit_s, outward=True)
    sql = (
        f"SELECT {_SHAPE}, metric, sumMap(bins), max(max_ms) FROM {table} WHERE {_PERIOD} AND outcome = 'completed' "
        "GROUP BY GROUPING SETS ((metric, prompt_bucket, output_bucket), (metric))"
    )
    for overall, prompt, output, metric, bins, max_ms in database.rows(sql, **periods):
        if found := _sketched(bins, max_ms):
            (summary.latency if overall else summary.shapes.setdefault((prompt, output), {}))[metric] = found
    return database.rows(
        "SELECT outcome, observer, sum(samples), toInt64(min(period)) * 1000000000, "
        f"(toInt64(max(period)) + {unit_s}) * 1000000000 FROM {table} WHERE {_PERIOD} AND metric = 'e2e' "
        "GROUP BY outcome, observer",
        **periods,
    )


def _sketched(bins: Any, max_ms: float) -> Distribution | None:
    return Distribution.from_sketch(dict(zip(*bins, strict=True)), max_ms) if bins[0] else None


def _means(database: Database, time: TimeRange, from_ms: float) -> dict[str, float]:
    names = ("e2e", *PHASES)
    means = ", ".join(f"sum({name}_ms) / count()" for name in names)
    whole = f"e2e_ms - ({' + '.join(f'ifNull({phase}_ms, 0)' for phase in PHASES)}) < {WHOLE_WITHIN_MS}"
    sql = f"SELECT {means} FROM requests WHERE {_COMPLETED} AND {whole} AND e2e_ms >= {{from_ms:Float64}} - 1e-9"
    [row] = database.rows(sql, from_ms=from_ms, **time._asdict())
    return {name: ms for name, ms in zip(names, row, strict=True) if ms is not None and not math.isnan(ms)}
