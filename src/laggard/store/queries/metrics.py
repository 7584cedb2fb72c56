"""Reads what was stored lately, for /metrics. The store keeps each row once, so no way in can count it twice."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from laggard.records.metrics import BAND_STRIDE, GPU_READINGS, OTHER, PERCENTILES, WINDOW_S
from laggard.records.rows import TABLES
from laggard.store import estimators, notes
from laggard.store.database import Database
from laggard.store.queries.fragments import BY_CAUSE, gpu_reading, rank_lags, straggler_losses
from laggard.store.read import Rows

LATE_S = 300  # What is stored longer than this after it happened is history, such as an import.
LATE_DROPS_S = 86_400  # Drops come from a spool after an outage, and are news then.
PERIOD_NS = 10 * 10**9
AGENTS_KEPT_S = 3600
BACKLOG_S = 3600
_PERIOD = f"end_ns - end_ns % {PERIOD_NS}"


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


def _by_metric(keys: Sequence[str], figures: Mapping[str, str], chosen: str) -> str:
    """A row for each group of requests and each metric that it has: the keys, `metric` and that one's `figure`.

    A figure may use `gaps`, the group's bins and counts, and `gaps_ms`, the values that those bins stand for.
    """
    names = [f"key{n}" for n in range(len(keys))]
    counts = ("length(gaps.1)" if metric == "itl" else f"count({metric}_ms)" for metric in figures)
    of_groups = (
        "WITH sumMap(gap_bins, gap_counts) AS gaps, "
        f"arrayMap(bin -> {estimators.sketch_bin_ms('bin')}, gaps.1) AS gaps_ms "
        f"SELECT {', '.join(map('{} AS {}'.format, keys, names))}, [{', '.join(figures.values())}] AS figures, "
        f"[{', '.join(counts)}] AS counts FROM requests WHERE {chosen} GROUP BY {', '.join(names)}"
    )
    return (
        f"SELECT {', '.join(names)}, metric, figure FROM ({of_groups}) "
        f"ARRAY JOIN {list(figures)} AS metric, figures AS figure, counts AS measured WHERE measured > 0"
    )


def latencies(database: Database, stretch: Stretch, models: Models, metrics: Sequence[str], by: str) -> list[Any]:
    """By period, model, `by` and metric: buckets and their counts, and the sum in seconds. A bucket may repeat."""

    def histogram(metric: str) -> str:
        if metric == "itl":
            buckets = f"arrayMap(ms -> {estimators.prometheus_bucket('ms')}, gaps_ms)"
            return f"(({buckets}, gaps.2), arrayDotProduct(gaps_ms, gaps.2) / 1000)"
        bucket = estimators.prometheus_bucket(ms := f"ifNull({metric}_ms, 0)")
        return f"(sumMapIf([{bucket}], [toInt64(1)], {metric}_ms IS NOT NULL), sum({ms}) / 1000)"

    chosen = f"{_completed('requests', stretch)} AND {models.labelled}"
    sql = _by_metric((_PERIOD, models.label, by), {metric: histogram(metric) for metric in metrics}, chosen)
    return [(*keys, *figure) for *keys, figure in database.rows(sql, models=list(models.names))]


def percentiles(database: Database, now_s: int, models: Models, metrics: Sequence[str], by: Sequence[str]) -> list[Any]:
    """Of the requests that completed lately: `by`, the metric, and PERCENTILES in ms. The slowest come first."""
    chosen = f"{_current('requests', now_s - WINDOW_S)} AND outcome = 'completed' AND {models.labelled}"
    levels = list(PERCENTILES.values())
    of_gaps = estimators.several_of_counted(levels, "gaps_ms", "gaps.2")
    figures = {it: of_gaps if it == "itl" else estimators.several(levels, f"{it}_ms", rows=0) for it in metrics}
    return database.rows(f"{_by_metric(by, figures, chosen)} ORDER BY figure[-1] DESC", models=list(models.names))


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
    """It counts only from the first request that may lack a verdict, since a busy hour takes seconds to read."""
    unjudged = f"stored >= {notes.second(database, notes.JUDGED):d} AND end_ns >= {(now_s - BACKLOG_S) * 10**9:d}"
    [first_ns] = Rows("requests_rows", unjudged).column(database, "minOrNull(end_ns)")
    if first_ns is None:
        return 0
    recent = f"end_ns >= {first_ns:d}"
    due = f"SELECT count() FROM requests WHERE {recent} AND e2e_ms IS NOT NULL"
    [(requests, verdicts)] = database.rows(f"SELECT ({due}), (SELECT count() FROM verdicts WHERE {recent})")
    return max(0, int(requests - verdicts))


def _count(database: Database, columns: str, source: str, **parameters: object) -> list[Any]:
    return database.rows(f"SELECT {_PERIOD}, {columns} FROM {source} GROUP BY ALL", **parameters)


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
