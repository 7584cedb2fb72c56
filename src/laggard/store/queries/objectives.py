"""Counts the requests that meet an objective, and those that miss it.

They are read from raw rows, and from rollups where those have expired or are too many.
"""

import sys
from collections import Counter
from typing import NamedTuple

from laggard.records.counting import SUGGESTED_METRICS, Misses, Percentiles, Sketched, Sums, counted
from laggard.records.objectives import MAX_DIAGNOSED, MAX_GROUPS, OTHER_GROUPS, Count, Objective
from laggard.records.selection import LABEL_PREFIX, Selection
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.store import estimators, read
from laggard.store.conditions import condition, in_rollups, within
from laggard.store.database import Database
from laggard.store.queries import rollups
from laggard.store.queries.engines import described
from laggard.store.queries.fragments import SHAPE_NAME, UNANSWERED, bucket_of, is_over
from laggard.store.queries.rollups import PERIOD_NS
from laggard.store.queries.summary import failures
from laggard.store.queries.verdicts import USUAL_NS, even_sample
from laggard.store.read import Rows

ONE_BUCKET_NS = 2_500_000 * HOUR


class _Part(NamedTuple):
    """One table's part of a range. The rest is SQL, which reads a column `bad_from_ms`."""

    rows: Rows
    t_ns: str
    requests: str
    sums: str  # `measured`, `over` and `unanswered`, as in Sums.
    value_ms: str = ""  # This or the next gives percentiles.
    sketch: str = ""


class _Scope(NamedTuple):
    parts: list[_Part]
    whole: _Part  # All of the range from one table.
    group: str
    parameters: dict[str, object]  # Those of `group`.


def counts(database: Database, objective: Objective, time: TimeRange, bucket_ns: int) -> list[Count]:
    """By when requests ended, in buckets that start at multiples of `bucket_ns`. The largest group comes first."""
    scope = _scope(database, objective, time, bucket_ns)
    medians = _percentiles(database, objective, scope) if objective.is_ratio else {}
    return counted(objective, _sums(database, objective, scope, medians, bucket_ns))


def evidence(
    database: Database, objective: Objective, time: TimeRange, exact: bool = False
) -> tuple[list[Sums], dict[str, Percentiles]]:
    """What the counts are made from, and each group's percentiles. `exact` reads raw rows as far as a report does."""
    scope = _scope(database, objective, time, ONE_BUCKET_NS, exact)
    percentiles = _percentiles(database, objective, scope)
    return _sums(database, objective, scope, percentiles, ONE_BUCKET_NS), percentiles


def judged_span(database: Database, objective: Objective, time: TimeRange) -> TimeRange | None:
    """From the first request that can be judged to the last."""
    parts, _ = _parts(database, objective, time, ONE_BUCKET_NS)
    extents = (part.rows.extent(database, part.t_ns) for part in parts)
    ends = [t_ns for each in extents if each.rows for t_ns in (each.first_ns, each.last_ns)]
    return TimeRange(max(min(ends), time.start_ns), max(*ends, time.start_ns) + 1) if ends else None


def misses(database: Database, selection: Selection, time: TimeRange, metric: str, bad_from_ms: float) -> Misses:
    """`metric` is one of PER_REQUEST."""
    requests = read.chosen("requests", time, selection)
    slow = requests.completed().only(is_over(f"{metric}_ms", repr(bad_from_ms)))
    sample = slow.sql("end_ns, id", f"ORDER BY intHash64(end_ns) LIMIT {MAX_DIAGNOSED}")
    verdicts = Rows("verdicts", f"(end_ns, id) IN ({sample})", slow.parameters).records(database)
    failed = failures(database, requests, f"ORDER BY 3 DESC LIMIT {MAX_GROUPS}")
    sampled = min(slow.count(database), MAX_DIAGNOSED)
    judged_share = round(min(1, len(verdicts) / sampled), 4) if sampled else None
    # Whoever crowded the engine may be of another tenant, route or shape.
    usual = even_sample(database, time.widened(USUAL_NS, 0), Selection(selection.model, selection.replica))
    return Misses(verdicts, failed, described(database, time), judged_share, usual)


def baseline(database: Database, time: TimeRange) -> tuple[list[Sketched], int]:
    """With the time from its first request to its last."""
    periods = rollups.covering(database, time, Selection()).rows
    largest = periods.only("metric = 'e2e'").sql("model", f"GROUP BY 1 ORDER BY sum(samples) DESC LIMIT {MAX_GROUPS}")
    wanted = periods.only(f"metric IN {SUGGESTED_METRICS!r} AND model IN ({largest})")
    rows = wanted.query(database, "model, toString(toDate(period)), outcome, metric, sumMap(bins)", "GROUP BY ALL")
    days = [Sketched._make((*key, dict(zip(*bins, strict=True)))) for *key, bins in rows]
    _, first_ns, last_ns = periods.extent(database, PERIOD_NS)
    return days, last_ns - first_ns


def _scope(database: Database, objective: Objective, time: TimeRange, bucket_ns: int, exact: bool = False) -> _Scope:
    """With the groups bounded."""
    parts, whole = _parts(database, objective, time, bucket_ns, exact)
    if not objective.by:
        return _Scope(parts, whole, "''", {})
    group = SHAPE_NAME if objective.by == "shape" else f"toString({objective.by})"
    if objective.by.startswith(LABEL_PREFIX):
        group = "labels[{by:String}]"
    parameters: dict[str, object] = {"by": objective.by.removeprefix(LABEL_PREFIX)}
    largest, sizes = f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {MAX_GROUPS + 1}", Counter[str]()
    for part in parts:
        sizes.update(dict(part.rows.given(**parameters).query(database, f"{group}, {part.requests}", largest)))
    if len(sizes) > MAX_GROUPS:
        group = f"if({group} IN {{largest:Array(String)}}, {group}, '{OTHER_GROUPS}')"
        parameters["largest"] = [name for name, _ in sizes.most_common(MAX_GROUPS)]
    return _Scope(parts, whole, group, parameters)


def _parts(
    database: Database, objective: Objective, time: TimeRange, bucket_ns: int, exact: bool = False
) -> tuple[list[_Part], _Part]:
    """The parts of the range, and all of it from one table."""
    raw, needs_raw = _raw(objective, time), objective.by == "tenant" or objective.by.startswith(LABEL_PREFIX)
    rolls_up = in_rollups(objective.selection) and not (objective.of_flows or needs_raw)
    if not rolls_up or (raw_from_ns := rollups.raw_from_ns(database, time, quick=not exact)) <= time.start_ns:
        return [raw], raw
    periods = rollups.covering(database, time, objective.selection, by_minute=bucket_ns % HOUR != 0)
    rolled = _rolled_up(objective.metric, periods.rows)
    earlier, later = rolled.rows.only(f"{PERIOD_NS} < {raw_from_ns:d}"), raw.rows.only(f"end_ns >= {raw_from_ns:d}")
    return [rolled._replace(rows=earlier), raw._replace(rows=later)], rolled


def _raw(objective: Objective, time: TimeRange) -> _Part:
    table, metric = "flows" if objective.of_flows else "requests", objective.metric
    rows = Rows(table, *condition(objective.selection)).only(within(table, time))
    if metric == "itl":
        over = estimators.sketch_count_from("bad_from_ms", "gap_bins", "gap_counts")
        sums = f"sum(arraySum(gap_counts)), sum({over}), 0"
        return _Part(rows, "end_ns", "count()", sums, sketch="sumMap(gap_bins, gap_counts)")
    ms = "(end_ns - start_ns) / 1e6" if objective.of_flows else f"{metric}_ms"
    if phase := metric.partition(".")[2]:
        ms = f"if(has(phases, '{phase}'), phase_ms[indexOf(phases, '{phase}')], NULL)"
    unanswered = f"countIf({UNANSWERED})" if metric == "ttft" else "0"
    return _Part(rows, "end_ns", "count()", f"count({ms}), countIf({is_over(ms)}), {unanswered}", ms)


def _rolled_up(metric: str, periods: Rows) -> _Part:
    own, over = f"metric = '{metric}'", estimators.sketch_count_from("bad_from_ms", "bins.1", "bins.2")
    measured = f"sumIf(samples, {own})"
    # They do not say which requests had a first token, so this is the least that can be true.
    unanswered = f"greatest(sumIf({over}, metric = 'e2e') - {measured}, 0)" if metric == "ttft" else "0"
    rows, sums = periods.only(f"metric IN ('{metric}', 'e2e')"), f"{measured}, sumIf({over}, {own}), {unanswered}"
    return _Part(rows, PERIOD_NS, "sumIf(samples, metric = 'e2e')", sums, sketch=f"sumMapIf(bins, {own})")


def _sums(
    database: Database, objective: Objective, scope: _Scope, percentiles: dict[str, Percentiles], bucket_ns: int
) -> list[Sums]:
    never = sys.float_info.max
    bad_from, parameters = repr(min(objective.bad_from_ms(), never)), scope.parameters
    if objective.is_ratio and percentiles:
        limits = [min(objective.bad_from_ms(each.median_ms), never) for each in percentiles.values()]
        bad_from = f"transform({scope.group}, {{groups:Array(String)}}, {limits!r}, {never!r})"
        parameters = parameters | {"groups": list(percentiles)}
    sums = []
    for part in scope.parts:
        columns = f"{bucket_of(part.t_ns, bucket_ns)}, {scope.group}, outcome, {part.requests}, {part.sums}"
        sql = f"WITH {bad_from} AS bad_from_ms {part.rows.sql(columns, 'GROUP BY 1, 2, 3')}"
        sums += [Sums(*row) for row in database.rows(sql, **part.rows.parameters, **parameters)]
    return sums


def _percentiles(database: Database, objective: Objective, scope: _Scope) -> dict[str, Percentiles]:
    whole, levels = scope.whole, (0.5, objective.level)
    completed = whole.rows.completed().given(**scope.parameters)
    if whole.sketch:
        found = completed.query(database, f"{scope.group}, {whole.sketch}", "GROUP BY 1")
        in_ns = {group: quantiles_ns(dict(zip(*bins, strict=True)), levels) for group, bins in found if bins[0]}
        return {group: Percentiles(median / 1e6, level / 1e6) for group, (median, level) in in_ns.items()}
    figures = estimators.several(levels, whole.value_ms, completed.count(database))
    found = completed.only(f"{whole.value_ms} IS NOT NULL").query(database, f"{scope.group}, {figures}", "GROUP BY 1")
    return {group: Percentiles(*values) for group, values in found}
