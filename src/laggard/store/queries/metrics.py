"""Reads what was stored lately, for /metrics. The store keeps each row once, so no way in can count it twice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from laggard.records.metrics import BAND_STRIDE, GPU_READINGS, OTHER, PERCENTILES, WINDOW_S
from laggard.records.rows import TABLES
from laggard.store import estimators
from laggard.store.database import Database
from laggard.store.queries.fragments import BY_CAUSE, gpu_reading, rank_lags, straggler_losses
from laggard.store.read import Rows

LATE_S = 300  # What is stored longer than this after it happened is history, such as an import.
LATE_DROPS_S = 86_400  # Drops come from a spool after an outage, and are news then.
PERIOD_NS = 10 * 10**9
AGENTS_KEPT_S = 3600
BACKLOG_S = 3600


class Stretch(NamedTuple):
    """Rows that ended from `from_ns` on, and were stored from `stored_from_s` on.

    The first column of a count is the period in which they ended. An engine's own row that ended from `held_from_ns` on
    is left out, since a proxy may yet tell that its call took longer.
    """

    from_ns: int
    stored_from_s: int
    held_from_ns: int


class Models(NamedTuple):
    """The first `limit` names seen. A row must get the same label each time that it is read."""

    limit: int
    names: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"if(model IN {{models:Array(String)}}, model, '{OTHER}')"

    @property
    def labelled(self) -> str:
        """While there is room, a row with a new name waits for the next reading, which admits the name."""
        return "1" if len(self.names) >= self.limit else "model IN {models:Array(String)}"


def admit_models(database: Database, stretch: Stretch, models: Models, only_completed: bool) -> Models:
    """The busiest first."""
    if len(models.names) >= models.limit:
        return models
    chosen = _completed("requests", stretch) if only_completed else _counted("requests", stretch)
    unlabelled = Rows("requests", chosen).only(f"NOT {models.labelled}", models=list(models.names))
    busiest = f"GROUP BY model ORDER BY count() DESC, model LIMIT {models.limit - len(models.names):d}"
    new = unlabelled.column(database, "model", busiest)
    return models._replace(names=(*models.names, *new))


def outcomes(database: Database, stretch: Stretch, models: Models) -> list[Any]:
    source = f"requests WHERE {_counted('requests', stretch)} AND {models.labelled}"
    return _count(database, f"{models.label}, outcome, count()", source, models=list(models.names))


def first_changed_ns(database: Database, stored_from_s: int) -> int | None:
    """The earliest end among the requests and verdicts that were added, revised or withdrawn since then."""
    firsts = (
        f"(SELECT minOrNull(end_ns) FROM {table}_rows WHERE {_current(table, stored_from_s)})"
        for table in ("requests", "verdicts")
    )
    return min((t_ns for t_ns in database.rows(f"SELECT {', '.join(firsts)}")[0] if t_ns is not None), default=None)


def late_requests(database: Database, stored_from_s: int, settled_s: int) -> tuple[int, int]:
    """Those stored before `settled_s`, and since. A request that a late view has only revised is not among them."""
    late = f"stored >= {stored_from_s:d} AND NOT {_timely('end_ns', LATE_S)} AND (NOT joined OR length(sources) = 1)"
    [counts] = database.rows(
        f"SELECT countIf(stored < {settled_s:d}), countIf(stored >= {settled_s:d}) FROM requests WHERE {late}"
    )
    return counts[0], counts[1]


def _values(metrics: Sequence[str], chosen: str) -> str:
    """A source with a row for each of a request's metrics, and each bin of its gaps: `metric`, `ms` and `times`."""
    plain = [metric for metric in metrics if metric != "itl"]
    facts, columns = "end_ns, model, replica, prompt_bucket, output_bucket", ", ".join(f"{it}_ms" for it in plain)
    rows = (
        f"SELECT {facts}, metric, assumeNotNull(value) AS ms, toInt64(1) AS times FROM requests "
        f"ARRAY JOIN {plain} AS metric, [{columns}] AS value WHERE {chosen} AND value IS NOT NULL"
    )
    gaps = (
        f" UNION ALL SELECT {facts}, 'itl', {estimators.sketch_bin_ms('bin')}, gaps FROM requests "
        f"ARRAY JOIN gap_bins AS bin, gap_counts AS gaps WHERE {chosen}"
    )
    return f"({rows}{gaps if 'itl' in metrics else ''})"


def latencies(database: Database, stretch: Stretch, models: Models, metrics: Sequence[str], by: str) -> list[Any]:
    """By model, `by` and metric: the buckets with their counts, and the sum in seconds."""
    source = _values(metrics, f"{_completed('requests', stretch)} AND {models.labelled}")
    figures = f"sumMap([{estimators.prometheus_bucket('ms')}], [times]), sum(ms * times) / 1000"
    return _count(database, f"{models.label}, {by}, metric, {figures}", source, models=list(models.names))


def percentiles(database: Database, now_s: int, models: Models, metrics: Sequence[str], by: str) -> list[Any]:
    """Of the requests that completed lately: `by`, the metric, and PERCENTILES in seconds. The slowest come first."""
    chosen = f"{_current('requests', now_s - WINDOW_S)} AND outcome = 'completed' AND {models.labelled}"
    levels = ", ".join(f"{estimators.exact_of_counted(level, 'ms', 'times')} / 1000" for level in PERCENTILES.values())
    sql = f"SELECT {by}, metric, [{levels}] AS levels FROM {_values(metrics, chosen)} GROUP BY ALL"
    return database.rows(f"{sql} ORDER BY levels[-1] DESC", models=list(models.names))


def cause_times(database: Database, stretch: Stretch, models: Models, causes: Sequence[str]) -> list[Any]:
    """Seconds by model, cause and band. The first of `causes` stands for any that is not among them."""
    cause = "if(cause IN {causes:Array(String)}, cause, {causes:Array(String)}[1])"
    band = f"intDiv({estimators.prometheus_bucket('latency_ms')}, {BAND_STRIDE})"
    columns = f"{models.label}, {cause}, {band}, sum(ms) / 1000"
    source = f"verdicts {BY_CAUSE} WHERE {_completed('verdicts', stretch)} AND {models.labelled}"
    return _count(database, columns, source, models=list(models.names), causes=list(causes))


def straggler_times(database: Database, stretch: Stretch) -> list[Any]:
    source = f"{straggler_losses(_completed('verdicts', stretch))} WHERE is_noticed"
    return _count(database, "replica, toString(rank), sum(lost_ms) / 1000", source)


def drops(database: Database, stored_from_s: int, stages: Sequence[str]) -> list[Any]:
    columns = f"if(stage IN {{stages:Array(String)}}, stage, '{OTHER}'), sum(`count`)"
    sql = f"SELECT {columns} FROM drops WHERE {_current('drops', stored_from_s, LATE_DROPS_S)} GROUP BY 1"
    return database.rows(sql, stages=list(stages))


def ranks(database: Database, now_s: int, limit: int) -> list[Any]:
    """How many there are; replica, rank, GPU, PERCENTILES and lag. Those that lag most come first."""
    recent = _current("ranks", now_s - WINDOW_S)
    levels = ", ".join(estimators.exact(level, "step_ns / 1e9") for level in PERCENTILES.values())
    steps = f"SELECT replica, rank, argMax(gpu, start_ns) AS gpu, [{levels}] AS steps FROM ranks WHERE {recent}"
    lags = f"SELECT replica, rank, toNullable(avg(lag_s)) AS lag FROM {rank_lags(recent)}"
    return database.rows(
        f"SELECT count() OVER (), replica, toString(rank), gpu, steps, lag FROM ({steps} GROUP BY ALL) AS steps_of "
        f"LEFT JOIN ({lags} GROUP BY ALL) AS lags_of USING (replica, rank) "
        f"ORDER BY lag DESC, replica, rank LIMIT {limit:d}"
    )


def gpus(database: Database, now_s: int, limit: int) -> list[Any]:
    """How many there are; UUID, host and index; GPU_READINGS; every throttle reason seen."""
    names = "uuid, argMax(host, t_ns), ifNull(toString(argMax(`index`, t_ns)), '')"
    return database.rows(
        f"SELECT count() OVER (), ({names}), [{', '.join(map(gpu_reading, GPU_READINGS))}], groupBitOr(throttle_mask) "
        f"FROM gpus WHERE {_current('gpus', now_s - WINDOW_S)} GROUP BY uuid ORDER BY uuid LIMIT {limit:d}"
    )


def gpu_events(database: Database, now_s: int, limit: int) -> list[Any]:
    return database.rows(
        "SELECT uuid, kind, ifNull(toString(code), ''), count() FROM gpu_events "
        f"WHERE {_current('gpu_events', now_s - WINDOW_S)} GROUP BY ALL ORDER BY ALL LIMIT {limit:d}"
    )


def agents(database: Database, now_s: int, limit: int) -> list[Any]:
    """How many there are; name and age in seconds. The longest silent come first."""
    return database.rows(
        f"SELECT count() OVER (), agent, greatest(0, {now_s:d} - toInt64(max(stored))) AS age FROM agents "
        f"WHERE stored >= {now_s - AGENTS_KEPT_S:d} AND NOT imported "
        f"GROUP BY agent ORDER BY age DESC, agent LIMIT {limit:d}"
    )


def verdict_backlog(database: Database, now_s: int) -> int:
    recent = f"end_ns >= {(now_s - BACKLOG_S) * 10**9:d}"
    due = f"SELECT count() FROM requests WHERE {recent} AND e2e_ms IS NOT NULL"
    [(requests, verdicts)] = database.rows(f"SELECT ({due}), (SELECT count() FROM verdicts WHERE {recent})")
    return max(0, int(requests - verdicts))


def _count(database: Database, columns: str, source: str, **parameters: object) -> list[Any]:
    return database.rows(f"SELECT end_ns - end_ns % {PERIOD_NS}, {columns} FROM {source} GROUP BY ALL", **parameters)


def _counted(table: str, stretch: Stretch) -> str:
    chosen = f"end_ns >= {stretch.from_ns:d} AND {_current(table, stretch.stored_from_s)}"
    is_held = f"end_ns >= {stretch.held_from_ns:d} AND sources = ['recorder']"
    return f"{chosen} AND NOT ({is_held})" if table == "requests" else chosen


def _completed(table: str, stretch: Stretch) -> str:
    return f"{_counted(table, stretch)} AND outcome = 'completed'"


def _current(table: str, stored_from_s: int, late_s: int = LATE_S) -> str:
    """The second term follows from the others, and lets the index skip what is old."""
    time = TABLES[table].time
    return f"stored >= {stored_from_s:d} AND {time} >= {(stored_from_s - late_s) * 10**9:d} AND {_timely(time, late_s)}"


def _timely(time: str, late_s: int) -> str:
    return f"({time} >= (toInt64(stored) - {late_s:d}) * 1000000000)"
