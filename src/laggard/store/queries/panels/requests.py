"""The SQL of the Grafana panels about requests, with the macros of Grafana's ClickHouse data source.

A chart's query gives `time`, `series` and `Value`; bars and lists give the last two. Times are seconds.
"""

from collections.abc import Iterable

from laggard.records.latency import PHASES
from laggard.records.metrics import MIN_SHAPE_REQUESTS
from laggard.records.rows import TABLES
from laggard.records.summary import LEVELS
from laggard.records.verdicts import NO_VERDICT
from laggard.store import estimators
from laggard.store.queries.fragments import BY_CAUSE, SHAPE_NAME

MAX_ROWS = 100
MAX_CHOICES = 1000


def during(table: str) -> str:
    """On the bare column, so that the index applies."""
    time, as_ns = TABLES[table].time, "toUnixTimestamp64Milli($__{}Time_ms) * 1000000".format
    return f"{time} >= {as_ns('from')} AND {time} < {as_ns('to')}"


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


def p99_over_p50(metric: str) -> str:
    ratio = f"({_percentile(metric, 'p99')}) / nullIf({_percentile(metric, 'p50')}, 0)"
    return f"SELECT {ratio} AS Value\n{_measured(metric)}\nHAVING count() > 0"


def percentiles_over_time(metric: str, levels: Iterable[str]) -> str:
    return _as_series({level.upper(): _percentile(metric, level) for level in levels}, _measured(metric))


def phases_over_time() -> str:
    columns = ", ".join(f"{phase}_ms" for phase in PHASES)
    return (
        f"SELECT {_TIME}, series, {_percentile('phase', 'p99')} AS Value\n"
        f"FROM requests ARRAY JOIN {list(PHASES)} AS series, [{columns}] AS phase_ms\n"
        f"WHERE {_COMPLETED} AND phase_ms IS NOT NULL\nGROUP BY time, series ORDER BY time"
    )


def outcomes_over_time() -> str:
    return (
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


def tail_shares() -> str:
    return (
        f"{_WITH_TAIL}\nSELECT cause AS series, sum(ms) / sum(sum(ms)) OVER () AS Value\n"
        f"FROM {_time_by_cause(only_tail=True)}\nGROUP BY series HAVING {_SOME_TIME} ORDER BY Value DESC"
    )


def causes_over_time(only_tail: bool) -> str:
    sql = (
        f"SELECT {_TIME}, cause AS series, sum(ms) / 1000 / $__interval_s AS Value\nFROM {_time_by_cause(only_tail)}\n"
        f"GROUP BY time, series HAVING {_SOME_TIME} ORDER BY time"
    )
    return f"{_WITH_TAIL}\n{sql}" if only_tail else sql


def tail_culprits() -> str:
    """Each culprit with its own part of a cause. Ranks and processes have the same names on every replica."""
    return (
        f"{_WITH_TAIL}\nSELECT cause, culprit, replica, count() AS requests, sum(ms) / 1000 AS lost\n"
        f"FROM (SELECT * FROM verdicts WHERE {_COMPLETED}\n  AND latency_ms >= from_ms)\n"
        "ARRAY JOIN culprit_cause AS cause, culprit_is_behind AS is_behind, culprit_name AS culprit, culprit_ms AS ms\n"
        "WHERE NOT is_behind GROUP BY cause, culprit, replica ORDER BY lost DESC LIMIT 10"
    )


def p99_by_shape(metric: str) -> str:
    return (
        f"SELECT {SHAPE_NAME} AS series, {_percentile(metric, 'p99')} AS Value\n{_measured(metric)}\n"
        f"GROUP BY series HAVING {_ENOUGH} ORDER BY Value DESC"
    )


def p99_by_shape_over_time(metric: str) -> str:
    return (
        f"SELECT {_TIME}, {SHAPE_NAME} AS series, {_percentile(metric, 'p99')} AS Value\n{_measured(metric)}\n"
        "GROUP BY time, series ORDER BY time"
    )


def requests_by_shape() -> str:
    return f"SELECT {SHAPE_NAME} AS series, count() AS Value\n{_measured('e2e')}\nGROUP BY series ORDER BY Value DESC"


def p99_over_p50_by_shape() -> str:
    ratio = f"({_percentile('e2e', 'p99')}) / nullIf({_percentile('e2e', 'p50')}, 0)"
    return (
        f"SELECT {SHAPE_NAME} AS series, {ratio} AS Value\n{_measured('e2e')}\n"
        f"GROUP BY series HAVING {_ENOUGH} ORDER BY Value DESC"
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


def _judged() -> str:
    """A row for each request that counts for the objective in the variables, by the rule of `records/counting.py`."""
    return (
        f"(WITH {_variable('metric')} = 'ttft' AS of_ttft, toFloat64({_variable('limit_ms')}) AS limit_ms,\n"
        "  if(of_ttft, ttft_ms, e2e_ms) AS ms,\n"
        "  outcome = 'cancelled' AND ms IS NULL AND ifNull(output_tokens, 0) = 0 AND e2e_ms >= limit_ms AS unanswered\n"
        "SELECT end_ns, outcome = 'failed' OR ifNull(ms >= limit_ms OR unanswered, 0) AS bad FROM requests\n"
        f"WHERE {_CHOSEN}\n  AND (bad OR ms IS NOT NULL AND (outcome = 'completed' OR of_ttft)))"
    )


_ALLOWED = f"(1 - toFloat64({_variable('percent')}) / 100)"


def budget_left() -> str:
    return f"SELECT 'in this range' AS series, 1 - avg(bad) / {_ALLOWED} AS Value FROM {_judged()}\nHAVING count() > 0"


def budget_over_time() -> str:
    spent = f"sum(sum(bad)) OVER (ORDER BY time) / sum(count()) OVER () / {_ALLOWED}"
    return f"SELECT {_TIME}, 'left' AS series, 1 - {spent} AS Value\nFROM {_judged()}\nGROUP BY time ORDER BY time"


def burn_over_time() -> str:
    burn = f"avg(bad) / {_ALLOWED}"
    return f"SELECT {_TIME}, 'burn' AS series, {burn} AS Value\nFROM {_judged()}\nGROUP BY time ORDER BY time"
