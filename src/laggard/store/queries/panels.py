"""The SQL of the Grafana panels, with the macros of Grafana's ClickHouse data source.

A chart's query gives `time`, `series` and `Value`; bars and lists give the last two. Times are seconds.
"""

from collections.abc import Collection, Iterable

from laggard.records.latency import PHASES
from laggard.records.metrics import GPU_READINGS, MAX_LINES, MIN_SHAPE_REQUESTS
from laggard.records.rows import TABLES
from laggard.records.summary import LEVELS
from laggard.records.throttle import REASONS
from laggard.records.verdicts import NO_VERDICT
from laggard.store import estimators
from laggard.store.notes import ENGINE_CHANGES
from laggard.store.queries.fragments import (
    BY_CAUSE,
    IDLE_BIT,
    SHAPE_NAME,
    gpu_reading,
    judged_requests,
    rank_lags,
    straggler_losses,
)

MAX_ROWS = 100
MAX_CHOICES = 1000
_AS_NS = "toUnixTimestamp64Milli($__{}Time_ms) * 1000000".format


def during(table: str) -> str:
    """On the bare column, so that the index applies."""
    time = TABLES[table].time
    return f"{time} >= {_AS_NS('from')} AND {time} < {_AS_NS('to')}"


def bucket(time: str) -> str:
    return f"toDateTime(intDiv({time}, $__interval_s * 1000000000) * $__interval_s) AS time"


def chosen(name: str, condition: str = "{} = {}") -> str:
    """`1=1` when the variable is All."""
    return f"$__conditionalAll({condition.format(name, _variable(name))}, ${name})"


def _variable(name: str) -> str:
    """Grafana's `singlequote` lets a backslash through, with which a name could end its string."""
    return f"decodeURLComponent('${{{name}:percentencode}}')"


_CHOSEN = "\n  AND ".join((during("requests"), chosen("model"), chosen("replica")))
_COMPLETED = f"{_CHOSEN}\n  AND outcome = 'completed'"
_P99 = f"SELECT {estimators.exact(0.99, 'e2e_ms')} FROM requests WHERE {_COMPLETED}"
_WITH_TAIL = f"WITH ({_P99}) - 1e-9 AS from_ms"
_SOME_TIME = "sum(ms) > 0.01"  # Less is what rounding leaves of a difference.
_TIME = bucket("end_ns")
_ENOUGH = f"uniqUpTo({MIN_SHAPE_REQUESTS})(end_ns) >= {MIN_SHAPE_REQUESTS}"


def choices(column: str, table: str) -> str:
    rows = f"{table} WHERE {during(table)} AND {column} != ''"
    return f"SELECT DISTINCT {column} FROM {rows} ORDER BY {column} LIMIT {MAX_CHOICES}"


def _percentile(metric: str, level: str) -> str:
    if metric == "itl":
        return f"{estimators.from_sketch(LEVELS[level], 'bin', 'gaps')} / 1000"
    return f"{estimators.exact(LEVELS[level], f'{metric}_ms')} / 1000"


def _measured(metric: str) -> str:
    if metric == "itl":
        return f"FROM requests ARRAY JOIN gap_bins AS bin, gap_counts AS gaps\nWHERE {_COMPLETED}"
    return f"FROM requests\nWHERE {_COMPLETED} AND {metric}_ms IS NOT NULL"


def _as_series(columns: dict[str, str], rows: str) -> str:
    return (
        f"SELECT time, series, Value FROM (\nSELECT {_TIME}, [{', '.join(columns.values())}] AS figures\n"
        f"{rows}\nGROUP BY time\n) ARRAY JOIN {list(columns)} AS series, figures AS Value ORDER BY time"
    )


def count(outcome: str) -> str:
    return f"SELECT count() AS Value FROM requests\nWHERE {_CHOSEN} AND outcome = '{outcome}'"


def p99(metric: str) -> str:
    return f"SELECT {_percentile(metric, 'p99')} AS Value\n{_measured(metric)}\nHAVING count() > 0"


def percentiles_over_time(metric: str, levels: Iterable[str]) -> str:
    return _as_series({level.upper(): _percentile(metric, level) for level in levels}, _measured(metric))


_SPREAD = f"({_percentile('e2e', 'p99')}) / nullIf({_percentile('e2e', 'p50')}, 0)"
P99_OVER_P50 = f"SELECT {_SPREAD} AS Value\n{_measured('e2e')}\nHAVING count() > 0"
PHASES_OVER_TIME = (
    f"SELECT {_TIME}, series, {_percentile('phase', 'p99')} AS Value\n"
    f"FROM requests ARRAY JOIN {list(PHASES)} AS series, [{', '.join(f'{it}_ms' for it in PHASES)}] AS phase_ms\n"
    f"WHERE {_COMPLETED} AND phase_ms IS NOT NULL\nGROUP BY time, series ORDER BY time"
)
OUTCOMES_OVER_TIME = (
    f"SELECT {_TIME}, outcome AS series, count() / $__interval_s AS Value FROM requests\n"
    f"WHERE {_CHOSEN}\nGROUP BY time, series ORDER BY time"
)


def _time_by_cause(only_tail: bool) -> str:
    """Rows of `end_ns`, `cause` and `ms`. The time of the requests less that of the verdicts has no verdict."""
    from_ms = "from_ms" if only_tail else "0"
    judged, everyone = (f"{_COMPLETED}\n  AND {column} >= {from_ms}" for column in ("latency_ms", "e2e_ms"))
    return (
        f"(SELECT end_ns, toString(cause) AS cause, ms FROM verdicts {BY_CAUSE}\nWHERE {judged}\n"
        f"UNION ALL SELECT end_ns, '{NO_VERDICT}', -latency_ms FROM verdicts\nWHERE {judged}\n"
        f"UNION ALL SELECT end_ns, '{NO_VERDICT}', assumeNotNull(e2e_ms) FROM requests\nWHERE {everyone})"
    )


def causes_over_time(only_tail: bool) -> str:
    sql = (
        f"SELECT {_TIME}, cause AS series, sum(ms) / 1000 / $__interval_s AS Value\nFROM {_time_by_cause(only_tail)}\n"
        f"GROUP BY time, series HAVING {_SOME_TIME} ORDER BY time"
    )
    return f"{_WITH_TAIL}\n{sql}" if only_tail else sql


TAIL_SHARES = (
    f"{_WITH_TAIL}\nSELECT cause AS series, sum(ms) / sum(sum(ms)) OVER () AS Value\n"
    f"FROM {_time_by_cause(only_tail=True)}\nGROUP BY series HAVING {_SOME_TIME} ORDER BY Value DESC"
)
# Each culprit with its own part of a cause. Ranks and processes have the same names on every replica.
TAIL_CULPRITS = (
    f"{_WITH_TAIL}\nSELECT cause, culprit, replica, count() AS requests, sum(ms) / 1000 AS lost\n"
    f"FROM (SELECT * FROM verdicts WHERE {_COMPLETED}\n  AND latency_ms >= from_ms)\n"
    "ARRAY JOIN culprit_cause AS cause, culprit_is_behind AS is_behind, culprit_name AS culprit, culprit_ms AS ms\n"
    "WHERE NOT is_behind GROUP BY cause, culprit, replica ORDER BY lost DESC LIMIT 10"
)


def _ranked_shapes(figure: str, metric: str) -> str:
    return (
        f"SELECT {SHAPE_NAME} AS series, {figure} AS Value\n{_measured(metric)}\n"
        f"GROUP BY series HAVING {_ENOUGH} ORDER BY Value DESC"
    )


def p99_by_shape(metric: str) -> str:
    return _ranked_shapes(_percentile(metric, "p99"), metric)


def p99_by_shape_over_time(metric: str) -> str:
    return (
        f"SELECT {_TIME}, {SHAPE_NAME} AS series, {_percentile(metric, 'p99')} AS Value\n{_measured(metric)}\n"
        "GROUP BY time, series ORDER BY time"
    )


P99_OVER_P50_BY_SHAPE = _ranked_shapes(_SPREAD, "e2e")
REQUESTS_BY_SHAPE = (
    f"SELECT {SHAPE_NAME} AS series, count() AS Value\n{_measured('e2e')}\nGROUP BY series ORDER BY Value DESC"
)


def slower_than(limits_s: tuple[float, ...]) -> str:
    rates = {f"over {limit_s:g} s": f"countIf(e2e_ms > {limit_s * 1000:g}) / $__interval_s" for limit_s in limits_s}
    return _as_series(rates, _measured("e2e"))


def slowest() -> str:
    """Of every outcome, judged or not. `ended_ns` is text, since a browser would round so large a number."""
    rows = f"{_CHOSEN}\n  AND {chosen('tenant')}"
    facts = "id, end_ns, outcome, ttft_ms, max_gap_ms, tenant, prompt_tokens, output_tokens"
    judged = (
        f"SELECT {facts}, latency_ms, own_ms,\n  causes[1] AS cause, cause_ms[1] AS lost_ms, culprits[1] AS culprit\n"
        f"FROM verdicts WHERE {rows}\n  AND {chosen('cause', 'causes[1] = {1}')}\n"
        f"ORDER BY latency_ms DESC LIMIT {MAX_ROWS}"
    )
    longest = (
        f"SELECT {facts}, e2e_ms FROM requests WHERE {rows} AND e2e_ms IS NOT NULL\n"
        f"ORDER BY e2e_ms DESC LIMIT {MAX_ROWS}"
    )
    unjudged = (
        f"SELECT {facts}, e2e_ms, NULL, '{NO_VERDICT}' AS cause, NULL, '' FROM longest\n"
        f"WHERE {chosen('cause')}\n"
        "  AND (end_ns, id) GLOBAL NOT IN (\n"
        "    SELECT end_ns, id FROM verdicts WHERE end_ns GLOBAL IN (SELECT end_ns FROM longest))"
    )
    return (
        f"WITH longest AS ({longest})\n"
        "SELECT id, fromUnixTimestamp64Nano(end_ns) AS ended, outcome, latency_ms / 1000 AS latency,\n"
        "  ttft_ms / 1000 AS ttft, max_gap_ms / 1000 AS gap, own_ms / 1000 AS own, cause,\n"
        "  lost_ms / 1000 AS lost, culprit, tenant, prompt_tokens AS prompt,\n"
        "  output_tokens AS output, toString(end_ns) AS ended_ns\n"
        f"FROM (({judged})\nUNION ALL ({unjudged}))\nORDER BY latency_ms DESC LIMIT {MAX_ROWS}"
    )


# The objective in the dashboard's variables.
_ALLOWED = f"(1 - toFloat64({_variable('percent')}) / 100)"
_JUDGED = judged_requests(_CHOSEN, f"{_variable('metric')} = 'ttft'", f"toFloat64({_variable('limit_ms')})", _ALLOWED)
_BURN, _SPENT = f"avg(bad) / {_ALLOWED}", f"sum(sum(bad)) OVER (ORDER BY time) / sum(count()) OVER () / {_ALLOWED}"
_BY_TIME = "GROUP BY time ORDER BY time"
BUDGET_LEFT = f"SELECT 'in this range' AS series, 1 - {_BURN} AS Value FROM {_JUDGED}\nHAVING count() > 0"
BUDGET_OVER_TIME = f"SELECT {_TIME}, 'left' AS series, 1 - {_SPENT} AS Value\nFROM {_JUDGED}\n{_BY_TIME}"
BURN_OVER_TIME = f"SELECT {_TIME}, 'burn' AS series, {_BURN} AS Value\nFROM {_JUDGED}\n{_BY_TIME}"


_RANK = "concat(replica, ' rank ', toString(rank)) AS series"
_RANKS = f"{during('ranks')} AND {chosen('replica')}"


def _worst_lines(points: str, lowest: bool = False) -> str:
    """So that a chart of 512 GPUs can be read."""
    order = "min(Value)" if lowest else "max(Value) DESC"
    worst = f"SELECT series FROM points GROUP BY series ORDER BY {order}, series LIMIT {MAX_LINES}"
    return (
        f"WITH points AS (\n{points}\nGROUP BY time, series HAVING Value IS NOT NULL)\n"
        f"SELECT time, series, Value FROM points WHERE series IN ({worst}) ORDER BY time"
    )


def p99_by_replica_over_time(metric: str) -> str:
    figure = _percentile(metric, "p99")
    return _worst_lines(
        f"SELECT {_TIME}, concat(replica, ' ', model) AS series, {figure} AS Value\n{_measured(metric)}"
    )


def gpus_over_time(field: str) -> str:
    name = "concat(host, ':', ifNull(toString(`index`), ''), ' ', uuid) AS series"
    points = f"SELECT {bucket('t_ns')}, {name}, {gpu_reading(field)} AS Value\nFROM gpus WHERE {during('gpus')}"
    return _worst_lines(points, lowest=GPU_READINGS[field].worst == "min")


_BLAMING = f"{during('verdicts')} AND {chosen('replica')} AND outcome = 'completed'"
STRAGGLERS = (
    f"SELECT {_RANK}, sum(lost_ms) / 1000 AS Value\nFROM {straggler_losses(_BLAMING)} WHERE is_noticed\n"
    f"GROUP BY series ORDER BY Value DESC LIMIT {MAX_LINES}"
)
LAG_OVER_TIME = _worst_lines(f"SELECT {bucket('began_ns')}, {_RANK}, avg(lag_s) AS Value\nFROM {rank_lags(_RANKS)}")
_STEP_P99 = estimators.exact(0.99, "step_ns / 1e9")
STEPS_OVER_TIME = _worst_lines(f"SELECT {bucket('start_ns')}, {_RANK}, {_STEP_P99} AS Value\nFROM ranks WHERE {_RANKS}")

_THROTTLES = {name: bit for bit, name in REASONS.items() if bit != IDLE_BIT}
THROTTLED_OVER_TIME = (
    f"SELECT {bucket('t_ns')}, series, uniqExact(uuid) AS Value\n"
    f"FROM gpus ARRAY JOIN {list(_THROTTLES)} AS series, {list(_THROTTLES.values())} AS bit\n"
    f"WHERE {during('gpus')} AND bitAnd(throttle_mask, bit) != 0\nGROUP BY time, series ORDER BY time"
)
GPU_EVENTS_OVER_TIME = _worst_lines(
    f"SELECT {bucket('t_ns')}, concat(uuid, ' ', kind, ' ', ifNull(toString(code), '')) AS series, count() AS Value "
    f"FROM gpu_events WHERE {during('gpu_events')}"
)

DROPS_OVER_TIME = (
    f"SELECT {bucket('t_ns')}, stage AS series, sum(`count`) / $__interval_s AS Value FROM drops\n"
    f"WHERE {during('drops')}\nGROUP BY time, series ORDER BY time"
)
AGENT_AGES = (
    "SELECT agent AS series, toUnixTimestamp64Milli($__toTime_ms) / 1000 - max(t_ns) / 1e9 AS Value FROM agents\n"
    f"WHERE {during('agents')}\nGROUP BY series ORDER BY Value DESC LIMIT {MAX_LINES}"
)


def changes(variables: Collection[str]) -> str:
    """Grafana shows an annotation's text as HTML."""
    mark = "Tuple(t_ns Int64, until_ns Int64, model String, replicas Array(String), sentence String)"
    marks = f"SELECT arrayJoin(JSONExtract(value, 'Array({mark})')) AS mark FROM notes WHERE name = '{ENGINE_CHANGES}'"
    filters = {"model": "(mark.model = '' OR mark.model = {1})", "replica": "replica = {1}"}
    conditions = [
        f"mark.until_ns >= {_AS_NS('from')} AND mark.t_ns < {_AS_NS('to')}",
        *(chosen(name, condition) for name, condition in filters.items() if name in variables),
    ]
    return (
        "SELECT DISTINCT fromUnixTimestamp64Nano(mark.t_ns) AS time,\n"
        "  fromUnixTimestamp64Nano(mark.until_ns) AS timeEnd, encodeXMLComponent(mark.sentence) AS text\n"
        f"FROM ({marks}) ARRAY JOIN mark.replicas AS replica\n"
        f"WHERE {' AND '.join(conditions)} ORDER BY time"
    )
