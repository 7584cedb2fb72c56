"""The PromQL of the panels. A panel's expressions are given by their legend."""

from collections.abc import Collection, Iterable

from laggard.records import metrics as families
from laggard.records.metrics import (
    BAND_STRIDE,
    HOUR,
    MAX_LINES,
    MIN_SHAPE_REQUESTS,
    MINUTE,
    PER_DECADE,
    REPLICA,
    Family,
)
from laggard.records.summary import LEVELS
from laggard.records.verdicts import ENOUGH_JUDGED

Queries = dict[str, str]

_MODEL, _REPLICA = 'model=~"$model"', f'{REPLICA}=~"$replica"'
_RANK, _GPU = "{{" + REPLICA + "}} rank {{rank}}", "{{host}}:{{index}} {{gpu}}"
_OBJECTIVE = "{{objective}} {{group}}"
# `@ end()` makes a chart's every point see the whole range.
_LATELY, _IN_RANGE = "rate({}[$__rate_interval])".format, "increase({}[$__range] @ end())".format


MODELS = f"label_values({families.REQUESTS}, model)"
REPLICAS_WITH_RANKS = f"label_values({families.RANK_STEP}, {REPLICA})"


def _quantile(level: str, counts: str) -> str:
    """With no requests it has no value, in place of NaN."""
    return f"(histogram_quantile({LEVELS[level]}, sum by (le) ({counts})) >= 0)"


def _buckets(metric: str) -> str:
    return f"{families.LATENCY[metric]}_bucket{{{_MODEL}}}"


def count(outcome: str) -> Queries:
    requests = f'{families.REQUESTS}{{{_MODEL}, outcome="{outcome}"}}'
    return {outcome: f"round(sum({_IN_RANGE(requests)}))"}


def p99(metric: str) -> Queries:
    return {"P99": _quantile("p99", _IN_RANGE(_buckets(metric)))}


def percentiles_over_time(metric: str, levels: Iterable[str]) -> Queries:
    return {level.upper(): _quantile(level, _LATELY(_buckets(metric))) for level in levels}


def _worst_lately(gauge: str) -> str:
    """A gauge stands for a minute, and a long range's point for many."""
    return f"max_over_time({gauge}[$__rate_interval])"


def p99_by_replica_over_time(metric: str) -> Queries:
    gauge = f'{families.REPLICA_PERCENTILE}{{{_MODEL}, metric="{metric}", percentile="p99"}}'
    worst = f"topk({MAX_LINES}, max_over_time({gauge}[$__range] @ end()))"
    return {"{{" + REPLICA + "}} {{model}}": f"{_worst_lately(gauge)} and {worst}"}


_E2E_BUCKETS = _IN_RANGE(_buckets("e2e"))
P99_OVER_P50 = {"P99/P50": f"{_quantile('p99', _E2E_BUCKETS)} / {_quantile('p50', _E2E_BUCKETS)}"}
_PHASE_P99 = f'{families.PHASE_PERCENTILE}{{{_MODEL}, percentile="p99"}}'
PHASES_OVER_TIME = {"{{phase}}": f"max by (phase) ({_worst_lately(_PHASE_P99)})"}
OUTCOMES_OVER_TIME = {"{{outcome}}": f"sum by (outcome) ({_LATELY(f'{families.REQUESTS}{{{_MODEL}}}')})"}

_E2E = families.LATENCY["e2e"].name
_P99_S = f"scalar({_quantile('p99', _IN_RANGE(f'{_E2E}_bucket'))})"
_BAND_EDGES = f"max by (band) (max_over_time({families.BAND_EDGE}[$__range] @ end()))"  # A band may have gone since.


def _in_tail(seconds: str) -> str:
    """Of the bands above the range's P99, and of the band that holds it, the part that lies above it."""
    band = f"{10 ** (BAND_STRIDE / PER_DECADE):.5g}"
    above = f"clamp(ln({_BAND_EDGES} / {_P99_S}) / scalar(ln(vector({band}))), 0, 1)"
    return f"sum by (cause) ({seconds} * on (band) group_left () ({above} > 0))"


def tail_shares() -> Queries:
    """None where the verdicts hold too little of the time that the slowest 1% must have taken."""
    seconds = _in_tail(_IN_RANGE(families.TAIL_TIME))
    judged_s = f"sum({_IN_RANGE(families.TAIL_TIME)} and on (band) ({_BAND_EDGES} >= {_P99_S}))"
    least_s = f"sum({_IN_RANGE(f'{_E2E}_count')}) / 100 * {_P99_S}"
    shares = f"{seconds} / scalar(sum({seconds})) > 0"
    return {"{{cause}}": f"sort_desc(({shares}) and on () ({judged_s} >= {ENOUGH_JUDGED} * {least_s}))"}


def causes_over_time(only_tail: bool) -> Queries:
    of_all = f"sum by (cause) ({_LATELY(f'{families.CAUSE_TIME}{{{_MODEL}}}')})"
    return {"{{cause}}": f"{_in_tail(_LATELY(families.TAIL_TIME)) if only_tail else of_all} > 0"}


def _shape_gauge(metric: str, level: str, window: str) -> str:
    return f'{families.SHAPE_PERCENTILE}{{metric="{metric}", percentile="{level}", window="{window}"}}'


def _of_shapes(metric: str, level: str) -> str:
    return f"max by (shape) ({_shape_gauge(metric, level, HOUR)})"


def _ranked_shapes(figure: str) -> Queries:
    requests = f"sum by (shape) (increase({families.SHAPE_REQUESTS}[{HOUR}]))"
    return {"{{shape}}": f"sort_desc({figure} and {requests} >= {MIN_SHAPE_REQUESTS})"}


def p99_by_shape(metric: str) -> Queries:
    return _ranked_shapes(_of_shapes(metric, "p99"))


def p99_by_shape_over_time(metric: str) -> Queries:
    return {"{{shape}}": f"max by (shape) ({_worst_lately(_shape_gauge(metric, 'p99', MINUTE))})"}


P99_OVER_P50_BY_SHAPE = _ranked_shapes(f"{_of_shapes('e2e', 'p99')} / {_of_shapes('e2e', 'p50')}")
REQUESTS_BY_SHAPE = {"{{shape}}": f"sort_desc(round(sum by (shape) ({_IN_RANGE(families.SHAPE_REQUESTS)})) > 0)"}


def slower_than(limits_s: tuple[float, ...]) -> Queries:
    """Each limit must be a bucket's edge, as every power of ten is."""

    def within(edge: object) -> str:
        buckets = f'{families.LATENCY["e2e"]}_bucket{{{_MODEL}, le="{edge}"}}'
        return f"sum({_LATELY(buckets)})"

    return {f"over {limit_s:g} s": f"{within('+Inf')} - {within(float(limit_s))}" for limit_s in limits_s}


def _worst_lines(gauge: str | Family, lowest: bool = False) -> str:
    """The same lines all along the chart, which a bare `topk` would not keep."""
    pick, extreme = ("bottomk", "min") if lowest else ("topk", "max")
    return f"{gauge} and {pick}({MAX_LINES}, {extreme}_over_time({gauge}[$__range] @ end()))"


def gpus_over_time(field: str) -> Queries:
    reading = families.GPU_READINGS[field]
    return {_GPU: _worst_lines(reading.family, lowest=reading.worst == "min")}


_LOST = f"sum by ({REPLICA}, rank) ({_IN_RANGE(f'{families.STRAGGLER_TIME}{{{_REPLICA}}}')})"
STRAGGLERS = {_RANK: f"sort_desc(topk({MAX_LINES}, {_LOST} > 0))"}
LAG_OVER_TIME = {_RANK: _worst_lines(f"{families.RANK_LAG}{{{_REPLICA}}}")}
STEPS_OVER_TIME = {_RANK: _worst_lines(f'{families.RANK_STEP}{{{_REPLICA}, percentile="p99"}}')}
THROTTLED_OVER_TIME = {"{{reason}}": f"count by (reason) ({families.GPU_REASON})"}
GPU_EVENTS_OVER_TIME = {"{{gpu}} {{kind}} {{code}}": _worst_lines(families.GPU_EVENTS)}

BUDGET_LEFT = {_OBJECTIVE: f"sort(bottomk({MAX_LINES}, {families.BUDGET_LEFT}))"}
BUDGET_OVER_TIME = {_OBJECTIVE: _worst_lines(families.BUDGET_LEFT, lowest=True)}
BURN_OVER_TIME = {f"{_OBJECTIVE} ({{{{window}}}})": _worst_lines(families.BURN_RATE)}
MISSED_OVER_TIME = {"{{objective}}": f"sum by (objective) (1 - {families.OBJECTIVE_MET})"}

DROPS_OVER_TIME = {"{{stage}}": f"sum by (stage) ({_LATELY(families.DROPPED)}) > 0"}
AGENT_AGES = {"{{agent}}": f"sort_desc(topk({MAX_LINES}, {families.AGENT_AGE}))"}
BACKLOG_OVER_TIME = {"waiting": f"sum({families.BACKLOG})"}


def changes(variables: Collection[str]) -> str:
    """Milliseconds. A change's sentence alters as its rollout grows, and the last one is that which grew oldest."""
    chosen = '{model=~"$model|"}' if "model" in variables else ""
    t_s, age_s = (
        f"max_over_time({it}{chosen}[$__range] @ end())" for it in (families.CHANGE_TIME, families.CHANGE_AGE)
    )
    return f"{t_s} * 1000 and topk by (id) (1, {age_s})"
