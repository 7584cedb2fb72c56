"""Ranks, GPUs and queues in buckets of time. Each query gives one row for each of them, with its buckets as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from laggard.records.hosts import MAX_SKEW_NS
from laggard.records.rows import TABLES
from laggard.records.summary import THROTTLE_COUNTERS, TimeRange
from laggard.records.throttle import BITS
from laggard.store import read
from laggard.store.database import Database
from laggard.store.hosts import Skew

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


class Extent(NamedTuple):
    rows: int
    first_ns: int
    last_ns: int
    gpus: int


class Readings(NamedTuple):
    key: tuple[Any, ...]
    buckets: list[int]
    values: dict[str, list[Any]]


def extent(database: Database, table: str, time: TimeRange, uuids: Sequence[str] = ()) -> Extent | None:
    column, bounds = TABLES[table].time, time._asdict()
    rows = f"FROM {table} WHERE {read.within(table)}"
    if table == "gpus":
        sql = f"SELECT count(), min(t_ns), max(t_ns), uniq(uuid) {rows} AND {_OF_GPUS}"
    else:  # These are stored in time order, so the index answers all three.
        ends = (f"(SELECT {column} {rows} ORDER BY {column} {way} LIMIT 1)" for way in ("ASC", "DESC"))
        sql = f"SELECT (SELECT count() {rows}), {', '.join(ends)}, 0"
    found = Extent(*database.rows(sql, uuids=list(uuids), **bounds)[0])
    return found if found.rows else None


def steps(database: Database, scope: Scope) -> list[Readings]:
    """By replica and rank."""
    figures = {"step_ms": "avg(step_ns) / 1e6", "gpu": "argMax(gpu, start_ns)"}
    return _by_bucket(
        database, scope, f"{_on_one_clock(scope, 'ranks')} WHERE {_sliced(scope)}", "start_ns", "replica, rank", figures
    )


def lags(database: Database, scope: Scope, peers: Mapping[str, int]) -> list[Readings]:
    """By replica and rank: how much longer it worked than the mean of its peers in the same steps.

    `peers` has the number of ranks in a pipeline stage, for each replica that has several stages.
    """
    stage = "intDiv(rank, transform(replica, {staged:Array(String)}, {widths:Array(Int64)}, toInt64(1e9)))"
    # Where one collective is sampled, whoever waited least in it came last.
    work = "assumeNotNull(if(whole, step_ns - collective_ns, -sampled_collective_ns))"
    each_step = (
        f"SELECT replica, min(start_ns) AS began_ns, collective_ns IS NOT NULL AS whole, sum({work}) AS total, "
        f"count() AS size, max(step_ns) AS took, groupArray(rank) AS numbers, groupArray({work}) AS works "
        f"FROM {_on_one_clock(scope, 'ranks')} WHERE {_sliced(scope)} AND step_ns > 0 "
        f"AND (whole OR sampled_collective_ns IS NOT NULL) "
        f"GROUP BY replica, scheduler, step, whole{f', {stage}' if peers else ''} HAVING size > 1"
    )
    source = f"({each_step}) ARRAY JOIN numbers AS rank, works AS work"
    figures = {"lag": "sum(work - (total - work) / (size - 1))", "step": "sum(took)", "measured": "min(whole)"}
    stages = {"staged": list(peers), "widths": list(peers.values())}
    return _by_bucket(database, scope, source, "began_ns", "replica, rank", figures, **stages)


def gpus(database: Database, scope: Scope, uuids: Sequence[str]) -> list[Readings]:
    """By UUID, each bucket's worst reading. An idle GPU drops its clock and slows nobody, so that clock is left out."""
    busy = f"bitAnd(ifNull(throttle_mask, 0), {BITS['idle']}) = 0"
    # A counter shows throttling that fell between two readings.
    rises = (
        f"ifNull(max({name}_ns_total) > min({name}_ns_total), 0) * {BITS.get(name) or BITS[f'sw_{name}']}"
        for name in THROTTLE_COUNTERS
    )
    figures = {
        "sm_clock_mhz": f"minIf(sm_clock_mhz, {busy})",
        "temperature_c": "max(temperature_c)",
        "power_w": "max(power_w)",
        "memory_gib": "max(memory_used_bytes) / pow(2, 30)",
        "mean_clock_mhz": f"avgIf(sm_clock_mhz, {busy})",
        "read_mask": "groupBitOr(throttle_mask)",
        "counted_mask": " + ".join(rises),
        "about": "(any(host), any(name), any(`index`))",
    }
    source = f"{_on_one_clock(scope, 'gpus')} WHERE {read.within('gpus')} AND {_OF_GPUS}"
    return _by_bucket(database, scope, source, "t_ns", "uuid", figures, uuids=list(uuids))


def gpu_events(database: Database, time: TimeRange) -> list[tuple[str, str, int | None]]:
    sql = f"SELECT DISTINCT uuid, kind, code FROM gpu_events WHERE {read.within('gpu_events')} ORDER BY ALL"
    return database.rows(sql, **time._asdict())


def queues(database: Database, scope: Scope, table: str) -> list[Readings]:
    """By replica, from `gauges` or `steps`."""
    chosen = _sliced(scope) if table == "steps" else f"{read.within(table)} AND {_OF_REPLICAS}"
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
    near = f"{time} - {MAX_SKEW_NS} < {{end_ns:Int64}} AND {time} >= {{start_ns:Int64}} - {MAX_SKEW_NS}"
    moved = f"{time} - transform({owner}, {{ahead_ns:Array(Int64)}}, toInt64(0))"
    return f"(SELECT * REPLACE ({moved} AS {time}) FROM (SELECT * FROM {table} WHERE {near}))"


def _sliced(scope: Scope) -> str:
    """The middle of each bucket, as ranges, so that the index skips the rest."""
    grid, chosen = scope.grid, f"{read.within('ranks')} AND {_OF_REPLICAS}"
    if scope.share >= 1:
        return chosen
    reach = round(grid.bucket_ns * scope.share / 2)
    middles = range(grid.start_ns + grid.bucket_ns // 2, grid.time.end_ns, grid.bucket_ns)
    return f"{chosen} AND ({' OR '.join(f'start_ns BETWEEN {t - reach} AND {t + reach}' for t in middles)})"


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
    more["skewed_ranks"] = [f"{each.replica} {each.rank}" for each in scope.skews]
    more["skewed_gpus"], more["ahead_ns"] = [each.gpu for each in scope.skews], [each.usual_ns for each in scope.skews]
    return [
        Readings(tuple(key), buckets, dict(zip(figures, values, strict=True)))
        for key, buckets, *values in database.rows(sql, replicas=scope.replicas, **scope.time._asdict(), **more)
    ]
