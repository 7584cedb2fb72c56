"""The SQL of the Grafana panels about ranks, GPUs and Laggard's own health. The forms are those of `panels`."""

from laggard.records.metrics import GPU_READINGS, MAX_LINES
from laggard.records.throttle import REASONS
from laggard.store import estimators
from laggard.store.queries.fragments import IDLE_BIT, gpu_reading, rank_lags, straggler_losses
from laggard.store.queries.panels.requests import bucket, chosen, during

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


def stragglers() -> str:
    verdicts = f"{during('verdicts')} AND {chosen('replica')} AND outcome = 'completed'"
    return (
        f"SELECT {_RANK}, sum(lost_ms) / 1000 AS Value\nFROM {straggler_losses(verdicts)} WHERE is_noticed\n"
        f"GROUP BY series ORDER BY Value DESC LIMIT {MAX_LINES}"
    )


def lag_over_time() -> str:
    return _worst_lines(f"SELECT {bucket('began_ns')}, {_RANK}, avg(lag_s) AS Value\nFROM {rank_lags(_RANKS)}")


def steps_over_time() -> str:
    p99 = estimators.exact(0.99, "step_ns / 1e9")
    return _worst_lines(f"SELECT {bucket('start_ns')}, {_RANK}, {p99} AS Value\nFROM ranks WHERE {_RANKS}")


def gpus_over_time(field: str) -> str:
    name = "concat(host, ':', ifNull(toString(`index`), ''), ' ', uuid) AS series"
    points = f"SELECT {bucket('t_ns')}, {name}, {gpu_reading(field)} AS Value\nFROM gpus WHERE {during('gpus')}"
    return _worst_lines(points, lowest=GPU_READINGS[field].worst == "min")


def throttled_over_time() -> str:
    reasons = {name: bit for bit, name in REASONS.items() if bit != IDLE_BIT}
    return (
        f"SELECT {bucket('t_ns')}, series, uniqExact(uuid) AS Value\n"
        f"FROM gpus ARRAY JOIN {list(reasons)} AS series, {list(reasons.values())} AS bit\n"
        f"WHERE {during('gpus')} AND bitAnd(throttle_mask, bit) != 0\nGROUP BY time, series ORDER BY time"
    )


def gpu_events_over_time() -> str:
    name = "concat(uuid, ' ', kind, ' ', ifNull(toString(code), '')) AS series"
    return _worst_lines(
        f"SELECT {bucket('t_ns')}, {name}, count() AS Value FROM gpu_events WHERE {during('gpu_events')}"
    )


def drops_over_time() -> str:
    return (
        f"SELECT {bucket('t_ns')}, stage AS series, sum(`count`) / $__interval_s AS Value FROM drops\n"
        f"WHERE {during('drops')}\nGROUP BY time, series ORDER BY time"
    )


def agent_ages() -> str:
    age = "toUnixTimestamp64Milli($__toTime_ms) / 1000 - max(t_ns) / 1e9"
    return (
        f"SELECT agent AS series, {age} AS Value FROM agents\nWHERE {during('agents')}\n"
        f"GROUP BY series ORDER BY Value DESC LIMIT {MAX_LINES}"
    )
