"""Ranks, GPUs and queues in buckets of time. Each query gives one row for each of them, with its buckets as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from laggard.records.hosts import MAX_SKEW_NS
from laggard.records.rows import TABLES
from laggard.records.selection import Selection
from laggard.records.summary import THROTTLE_COUNTERS, TimeRange
from laggard.records.throttle import BITS
from laggard.store import read
from laggard.store.conditions import evenly_spaced, within
from laggard.store.database import Database
from laggard.store.queries.fragments import IS_BUSY, rank_lags, schedulers, stage_of
from laggard.store.queries.hosts import Skew

_OF_REPLICAS = "(empty({replicas:Array(String)}) OR replica IN {replicas:Array(String)})"
_OF_GPUS = "(empty({uuids:Array(String)}) OR uuid IN {uuids:Array(String)})"


class Grid(NamedTuple):
    start_ns: int
    bucket_ns: int
    buckets: int

    @property
    def time(self) -> TimeRange:
        return TimeRange(self.start_ns, self.start_ns + self.buckets * self.bucket_ns)


class Scope(NamedTuple):
    grid: Grid
    time: TimeRange
    replicas: list[str]  # Empty for all.
    share: float  # Of each bucket's steps, how much to read.
    skews: Sequence[Skew] = ()


class Readings(NamedTuple):
    key: tuple[Any, ...]
    buckets: list[int]
    values: dict[str, list[Any]]


def gpu_extent(database: Database, time: TimeRange, uuids: Sequence[str]) -> read.Extent:
    return read.extent(database, "gpus", time, only=_OF_GPUS if uuids else "1", uuids=list(uuids))


def count_gpus(database: Database, time: TimeRange, uuids: Sequence[str]) -> int:
    readings = read.to_measure(database, "gpus", time).only(_OF_GPUS, uuids=list(uuids))
    return int(readings.column(database, "uniq(uuid)")[0])


def replicas_of(database: Database, time: TimeRange, selection: Selection) -> list[str]:
    return read.to_measure(database, "requests", time, selection).column(database, "DISTINCT replica", "ORDER BY ALL")


def steps(database: Database, scope: Scope) -> list[Readings]:
    """By replica and rank."""
    source = f"{_on_one_clock(scope, 'ranks')} WHERE {_sliced(scope)}"
    figures = {"step_ms": "avg(step_ns) / 1e6", "gpu": "argMax(gpu, start_ns)"}
    return _by_bucket(database, scope, source, "start_ns", "replica, rank", figures)


def lags(database: Database, scope: Scope) -> list[Readings]:
    """By replica and rank: its lag and its step times, added up."""
    source = rank_lags(_sliced(scope), _on_one_clock(scope, "ranks"), scope.time)
    figures = {"lag": "sum(lag_s)", "step": "sum(step_s)", "measured": "min(whole)"}
    return _by_bucket(database, scope, source, "began_ns", "replica, rank", figures)


def with_peers(database: Database, scope: Scope) -> set[tuple[str, int]]:
    """The replica and number of each rank that has a peer, whether or not its lag is measured."""
    source = f"{schedulers(_sliced(scope), _on_one_clock(scope, 'ranks'), scope.time)} ARRAY JOIN numbers AS rank"
    is_peer = f"other != rank AND {stage_of('other')} = {stage_of('rank')}"
    sql = f"SELECT DISTINCT replica, rank FROM {source} WHERE arrayExists(other -> {is_peer}, numbers)"
    return {(replica, rank) for replica, rank in database.rows(sql, **_parameters(scope))}


def gpus(database: Database, scope: Scope, uuids: Sequence[str]) -> list[Readings]:
    """By UUID, each bucket's worst reading."""
    # A counter shows throttling that fell between two readings.
    rises = (
        f"ifNull(max({name}_ns_total) > min({name}_ns_total), 0) * {BITS.get(name) or BITS[f'sw_{name}']}"
        for name in THROTTLE_COUNTERS
    )
    figures = {
        "sm_clock_mhz": f"minIf(sm_clock_mhz, {IS_BUSY})",
        "temperature_c": "max(temperature_c)",
        "power_w": "max(power_w)",
        "memory_gib": "max(memory_used_bytes) / pow(2, 30)",
        "mean_clock_mhz": f"avgIf(sm_clock_mhz, {IS_BUSY})",
        "read_mask": "groupBitOr(throttle_mask)",
        "counted_mask": " + ".join(rises),
        "about": "(any(host), any(name), any(`index`))",
    }
    source = f"{_on_one_clock(scope, 'gpus')} WHERE {within('gpus', scope.time)} AND {_OF_GPUS}"
    return _by_bucket(database, scope, source, "t_ns", "uuid", figures, uuids=list(uuids))


def gpu_events(database: Database, time: TimeRange) -> list[tuple[str, str, int | None]]:
    return read.chosen("gpu_events", time).query(database, "DISTINCT uuid, kind, code", "ORDER BY ALL")


def queues(database: Database, scope: Scope, table: str) -> list[Readings]:
    """By replica, from `gauges` or `steps`."""
    chosen = _sliced(scope) if table == "steps" else f"{within(table, scope.time)} AND {_OF_REPLICAS}"
    figures = {"waiting": "max(waiting)", "kv_percent": "100 * max(kv_usage)"}
    return _by_bucket(database, scope, f"{table} WHERE {chosen}", TABLES[table].time, "replica", figures)


def _on_one_clock(scope: Scope, table: str) -> str:
    """`ranks` or `gpus`, with each row's time on the clock of its engine's scheduler."""
    if not scope.skews:
        return table
    time = TABLES[table].time
    owner = {
        "ranks": "concat(replica, ' ', toString(rank)), {skewed_ranks:Array(String)}",
        "gpus": "toString(uuid), {skewed_gpus:Array(String)}",
    }[table]
    near = within(table, scope.time.widened(MAX_SKEW_NS, MAX_SKEW_NS))
    moved = f"{time} - transform({owner}, {{ahead_ns:Array(Int64)}}, toInt64(0))"
    return f"(SELECT * REPLACE ({moved} AS {time}) FROM (SELECT * FROM {table} WHERE {near}))"


def _sliced(scope: Scope) -> str:
    """The middle of each bucket, so that the index skips the rest."""
    grid, chosen = scope.grid, f"{within('ranks', scope.time)} AND {_OF_REPLICAS}"
    if scope.share >= 1:
        return chosen
    reach = round(grid.bucket_ns * scope.share / 2)
    starts = range(grid.start_ns + grid.bucket_ns // 2 - reach, grid.time.end_ns, grid.bucket_ns)
    return f"{chosen} AND {evenly_spaced('start_ns', starts, 2 * reach)}"


def _by_bucket(
    database: Database, scope: Scope, source: str, time: str, keys: str, figures: Mapping[str, str], **more: object
) -> list[Readings]:
    bucket = f"intDiv({time} - {scope.grid.start_ns:d}, {scope.grid.bucket_ns:d})"
    columns = ", ".join(f"{sql} AS figure{n}" for n, sql in enumerate(figures.values()))
    # In a tuple, since groupArray passes over a bare null.
    arrays = ", ".join(f"groupArray(tuple(figure{n})).1" for n in range(len(figures)))
    sql = (
        f"SELECT ({keys},), groupArray(bucket), {arrays} FROM "
        f"(SELECT {keys}, {bucket} AS bucket, {columns} FROM {source} GROUP BY {keys}, bucket) "
        f"GROUP BY {keys} ORDER BY {keys}"
    )
    return [
        Readings(tuple(key), buckets, dict(zip(figures, values, strict=True)))
        for key, buckets, *values in database.rows(sql, **_parameters(scope), **more)
    ]


def _parameters(scope: Scope) -> dict[str, object]:
    return {
        "replicas": scope.replicas,
        "skewed_ranks": [f"{each.replica} {each.rank}" for each in scope.skews],
        "skewed_gpus": [each.gpu for each in scope.skews],
        "ahead_ns": [each.usual_ns for each in scope.skews],
    }
