"""The rows that an objective is judged on: raw ones, and rollups where those have expired or are too many."""

from typing import NamedTuple

from laggard.records.objectives import Objective
from laggard.records.selection import LABEL_PREFIX
from laggard.records.summary import TimeRange
from laggard.records.times import HOUR
from laggard.store import estimators
from laggard.store.database import Database
from laggard.store.queries import rollups
from laggard.store.queries.fragments import SHAPE_NAME
from laggard.store.queries.rollups import PERIOD_NS
from laggard.store.read import within
from laggard.store.selection import condition, in_rollups


class Rows(NamedTuple):
    """SQL for one table's part of a range. The sums read a column `bad_from_ms`."""

    source: str  # What follows FROM, ending in a condition.
    t_ns: str
    requests: str
    measured: str
    over: str
    unanswered: str
    value_ms: str = ""  # This or the next gives percentiles.
    sketch: str = ""


class Scope(NamedTuple):
    parts: list[Rows]
    whole: Rows  # All of the range from one table.
    group: str
    parameters: dict[str, object]


def scope(database: Database, objective: Objective, time: TimeRange, bucket_ns: int, exact: bool = False) -> Scope:
    chosen, parameters = condition(objective.selection)
    parameters |= {**time._asdict(), "by": objective.by.removeprefix(LABEL_PREFIX)}
    by_label = objective.by.startswith(LABEL_PREFIX)
    group = "labels[{by:String}]" if by_label else {"": "''", "shape": SHAPE_NAME}.get(objective.by, objective.by)
    raw = _flows(objective.metric, chosen) if objective.of_flows else _requests(objective.metric, chosen)
    rolls_up = in_rollups(objective.selection) and not (objective.of_flows or by_label or objective.by == "tenant")
    if not rolls_up or (raw_from_ns := rollups.raw_from_ns(database, time, quick=not exact)) <= time.start_ns:
        return Scope([raw], raw, group, parameters)
    periods = rollups.covering(database, time, objective.selection, by_minute=bucket_ns % HOUR != 0)
    rolled, parameters = _rollups(objective.metric, periods.sql), parameters | periods.parameters
    parts = [
        rolled._replace(source=f"{rolled.source} AND {PERIOD_NS} < {raw_from_ns:d}"),
        raw._replace(source=f"{raw.source} AND end_ns >= {raw_from_ns:d}"),
    ]
    return Scope(parts, rolled, group, parameters)


def _of_values(source: str, value_ms: str, unanswered: str = "0") -> Rows:
    return Rows(
        source, "end_ns", "count()", f"count({value_ms})", f"countIf({value_ms} >= bad_from_ms)", unanswered, value_ms
    )


def _requests(metric: str, chosen: str) -> Rows:
    source = f"requests WHERE {within('requests')} AND {chosen}"
    if metric == "itl":
        over = f"sum({estimators.sketch_count_from('bad_from_ms', 'gap_bins', 'gap_counts')})"
        sketch = "sumMap(gap_bins, gap_counts)"
        return Rows(source, "end_ns", "count()", "sum(arraySum(gap_counts))", over, "0", sketch=sketch)
    unanswered = "countIf(ttft_ms IS NULL AND ifNull(output_tokens, 0) = 0 AND e2e_ms >= bad_from_ms)"
    return _of_values(source, f"{metric}_ms", unanswered if metric == "ttft" else "0")


def _flows(metric: str, chosen: str) -> Rows:
    phase = metric.partition(".")[2]
    of_phase = f"if(has(phases, '{phase}'), phase_ms[indexOf(phases, '{phase}')], NULL)"
    source = f"flows WHERE {within('flows')} AND {chosen}"
    return _of_values(source, of_phase if phase else "(end_ns - start_ns) / 1e6")


def _rollups(metric: str, periods: str) -> Rows:
    own, over = f"metric = '{metric}'", estimators.sketch_count_from("bad_from_ms", "bins.1", "bins.2")
    measured = f"sumIf(samples, {own})"
    # They do not say which requests had a first token, so this is the least that can be true.
    unanswered = f"greatest(sumIf({over}, metric = 'e2e') - {measured}, 0)" if metric == "ttft" else "0"
    source = f"{periods} WHERE metric IN ('{metric}', 'e2e')"
    sums = "sumIf(samples, metric = 'e2e')", measured, f"sumIf({over}, {own})", unanswered
    return Rows(source, PERIOD_NS, *sums, sketch=f"sumMapIf(bins, {own})")
