"""Counts the requests that meet an objective, and those that miss it."""

import sys
from collections import Counter

from laggard.records.counting import SUGGESTED_METRICS, Misses, Percentiles, Sketched, Sums, counted
from laggard.records.objectives import MAX_DIAGNOSED, MAX_GROUPS, OTHER_GROUPS, Count, Objective
from laggard.records.selection import Selection
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import TimeRange, failure_reason
from laggard.records.times import HOUR
from laggard.store import estimators, read
from laggard.store.database import Database
from laggard.store.queries import rollups
from laggard.store.queries.objectives.rows import Scope, scope
from laggard.store.queries.rollups import PERIOD_NS
from laggard.store.selection import condition

ONE_BUCKET_NS = 2_500_000 * HOUR


def counts(database: Database, objective: Objective, time: TimeRange, bucket_ns: int) -> list[Count]:
    """By when requests ended, in buckets that start at multiples of `bucket_ns`. The largest group comes first."""
    rows = _scope(database, objective, time, bucket_ns)
    medians = _percentiles(database, objective, rows) if objective.is_ratio else {}
    return counted(objective, _sums(database, objective, rows, medians, bucket_ns))


def evidence(
    database: Database, objective: Objective, time: TimeRange, exact: bool = False
) -> tuple[list[Sums], dict[str, Percentiles]]:
    """What the counts are made from, and each group's percentiles. `exact` reads raw rows as far as a report does."""
    rows = _scope(database, objective, time, ONE_BUCKET_NS, exact)
    percentiles = _percentiles(database, objective, rows)
    return _sums(database, objective, rows, percentiles, ONE_BUCKET_NS), percentiles


def judged_span(database: Database, objective: Objective, time: TimeRange) -> TimeRange | None:
    """From the first request that can be judged to the last."""
    rows = scope(database, objective, time, ONE_BUCKET_NS)
    extents = (read.extent_in(database, part.source, part.t_ns, **rows.parameters) for part in rows.parts)
    ends = [t_ns for each in extents if each.rows for t_ns in (each.first_ns, each.last_ns)]
    return TimeRange(max(min(ends), time.start_ns), max(*ends, time.start_ns) + 1) if ends else None


def misses(database: Database, selection: Selection, time: TimeRange, metric: str, bad_from_ms: float) -> Misses:
    """`metric` is one of PER_REQUEST."""
    chosen, parameters = condition(selection)
    requests, parameters = f"FROM requests WHERE {read.within('requests')} AND {chosen}", parameters | time._asdict()
    slow = (
        f"SELECT end_ns, id {requests} AND outcome = 'completed' AND {metric}_ms >= {bad_from_ms!r} "
        f"ORDER BY intHash64(end_ns) LIMIT {MAX_DIAGNOSED}"
    )
    found = Misses(read.select(database, "verdicts", f"WHERE (end_ns, id) IN ({slow})", **parameters))
    sql = f"SELECT http_status, finish_reason, count() {requests} AND outcome = 'failed' GROUP BY 1, 2 ORDER BY 3 DESC"
    for status, reason, count in database.rows(f"{sql} LIMIT {MAX_GROUPS}", **parameters):
        found.failures[failure_reason(status, reason)] += count
    found.processes = read.latest(database, "processes", time)
    return found


def baseline(database: Database, time: TimeRange) -> tuple[list[Sketched], int]:
    """With the time from its first request to its last."""
    periods = rollups.covering(database, time, Selection()).sql
    largest = f"SELECT model FROM {periods} WHERE metric = 'e2e' GROUP BY 1 ORDER BY sum(samples) DESC"
    sql = (
        f"SELECT model, toString(toDate(period)), outcome, metric, sumMap(bins) FROM {periods} "
        f"WHERE metric IN {SUGGESTED_METRICS!r} AND model IN ({largest} LIMIT {MAX_GROUPS}) GROUP BY 1, 2, 3, 4"
    )
    days = [
        Sketched(model, day, outcome, metric, dict(zip(*bins, strict=True)))
        for model, day, outcome, metric, bins in database.rows(sql)
    ]
    [(span_ns,)] = database.rows(f"SELECT max({PERIOD_NS}) - min({PERIOD_NS}) FROM {periods}")
    return days, span_ns


def _scope(database: Database, objective: Objective, time: TimeRange, bucket_ns: int, exact: bool = False) -> Scope:
    """With the groups bounded."""
    rows = scope(database, objective, time, bucket_ns, exact)
    if not objective.by:
        return rows
    sizes: Counter[str] = Counter()
    for part in rows.parts:
        sql = f"SELECT {rows.group}, {part.requests} FROM {part.source} GROUP BY 1 ORDER BY 2 DESC, 1"
        sizes.update(dict(database.rows(f"{sql} LIMIT {MAX_GROUPS + 1}", **rows.parameters)))
    if len(sizes) <= MAX_GROUPS:
        return rows
    return rows._replace(
        group=f"if({rows.group} IN {{largest:Array(String)}}, {rows.group}, '{OTHER_GROUPS}')",
        parameters=rows.parameters | {"largest": [name for name, _ in sizes.most_common(MAX_GROUPS)]},
    )


def _sums(
    database: Database, objective: Objective, rows: Scope, percentiles: dict[str, Percentiles], bucket_ns: int
) -> list[Sums]:
    never = sys.float_info.max
    bad_from, parameters = repr(min(objective.bad_from_ms(), never)), rows.parameters | {"bucket": bucket_ns}
    if objective.is_ratio and percentiles:
        limits = [min(objective.bad_from_ms(each.median_ms), never) for each in percentiles.values()]
        bad_from = f"transform(toString({rows.group}), {{groups:Array(String)}}, {limits!r}, {never!r})"
        parameters["groups"] = list(percentiles)
    sums = []
    for part in rows.parts:
        sql = (
            f"WITH {bad_from} AS bad_from_ms SELECT intDiv({part.t_ns}, {{bucket:Int64}}) * {{bucket:Int64}}, "
            f"toString({rows.group}), outcome, {part.requests}, {part.measured}, {part.over}, {part.unanswered} "
            f"FROM {part.source} GROUP BY 1, 2, 3"
        )
        sums += [Sums(*row) for row in database.rows(sql, **parameters)]
    return sums


def _percentiles(database: Database, objective: Objective, rows: Scope) -> dict[str, Percentiles]:
    whole, levels = rows.whole, (0.5, objective.level)
    completed = f"FROM {whole.source} AND outcome = 'completed'"
    if whole.sketch:
        found = database.rows(
            f"SELECT toString({rows.group}), {whole.sketch} {completed} GROUP BY 1", **rows.parameters
        )
        sketches = {group: dict(zip(*bins, strict=True)) for group, bins in found if bins[0]}
        return {
            group: Percentiles(*(ns / 1e6 for ns in quantiles_ns(bins, levels))) for group, bins in sketches.items()
        }
    [(size,)] = database.rows(f"SELECT count() {completed}", **rows.parameters)
    sql = (
        f"SELECT toString({rows.group}), {estimators.several(levels, whole.value_ms, size)} {completed} "
        f"AND {whole.value_ms} IS NOT NULL GROUP BY 1"
    )
    return {group: Percentiles(*values) for group, values in database.rows(sql, **rows.parameters)}
