"""What the alert rules ask about requests, ranks and GPUs."""

from typing import NamedTuple

from laggard.records.objectives import Objective
from laggard.records.rows import GpuEvent
from laggard.records.selection import Selection
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, HOUR, SECOND
from laggard.store import read
from laggard.store.changes import stretches
from laggard.store.database import Database
from laggard.store.queries.fragments import BLAMES_A_RANK, straggler_losses
from laggard.store.queries.rollups import PERIOD_NS
from laggard.store.rolling import unrolled
from laggard.store.selection import condition

MAX_STRETCHES = 4
SLOWEST = 20
# A process is described every 10 s, and a recording is played faster than it happened.
PLAYED_BACK = "processes WHERE recording != '' AND t_ns >= {start_ns:Int64} - 60000000000"


class SlowRequest(NamedTuple):
    id: str
    end_ns: int
    live: bool  # Neither imported nor played back.


class RankLoss(NamedTuple):
    """What one rank cost the requests that ended in one stretch of time."""

    rank: int
    gpu: str
    requests: int
    lost_ms: float
    throttled_ms: float  # Of that, while its GPU's clock was down.
    most_ms: float  # By a single request.
    first_end_ns: int
    last_start_ns: int


class Work(NamedTuple):
    """A replica's requests that ended in one stretch of time."""

    t_ns: int
    replica: str
    own_ms: float
    losses: list[RankLoss]


class Tail(NamedTuple):
    t_ns: int
    model: str
    metric: str
    requests: int
    p90_ms: float
    p99_ms: float


def newly_stored(database: Database, objective: Objective, since_ns: int, late_ns: int) -> list[TimeRange]:
    """When the objective's live requests ended that were stored after `since_ns`, and over `late_ns` late."""
    unsettled_s = database.now_s() - database.settled_s() + 1
    table, (chosen, parameters) = "flows" if objective.of_flows else "requests", condition(objective.selection)
    sql = (
        f"SELECT DISTINCT intDiv(end_ns, {10 * SECOND}) * {10 * SECOND} FROM {table}_rows "
        f"WHERE stored >= {since_ns // SECOND - unsettled_s:d} AND end_ns >= {since_ns - DAY:d} AND {chosen} "
        f"AND toInt64(stored) - intDiv(end_ns, {SECOND}) >= {late_ns // SECOND:d} AND NOT imported AND NOT deleted"
    )
    ends_ns = [t_ns for (t_ns,) in database.rows(sql, **parameters)]
    return [TimeRange(*each) for each in stretches(ends_ns, 10 * SECOND, most=MAX_STRETCHES)]


def slowest(database: Database, time: TimeRange, selection: Selection, metric: str) -> list[SlowRequest]:
    chosen, parameters = condition(selection)
    live = f"NOT imported AND sources != ['client'] AND replica NOT IN (SELECT replica FROM {PLAYED_BACK})"
    sql = (
        f"SELECT id, end_ns, {live} FROM requests WHERE {read.within('requests')} AND {chosen} "
        f"ORDER BY ifNull({metric}_ms, if(outcome = 'completed', 0, e2e_ms)) DESC LIMIT {SLOWEST}"
    )
    return [SlowRequest(id, end, bool(live)) for id, end, live in database.rows(sql, **parameters, **time._asdict())]


def work(database: Database, time: TimeRange, bucket_ns: int, throttled: str) -> list[Work]:
    """In time order. `throttled` names the cause that stands for a throttled GPU."""
    parameters = {**time._asdict(), "bucket": bucket_ns, "throttled": throttled}
    bucket, chosen = "intDiv(end_ns, {bucket:Int64}) * {bucket:Int64}", f"{read.within('verdicts')} AND from_steps"
    sql = f"SELECT {bucket}, replica, sum(own_ms), max({BLAMES_A_RANK}) FROM verdicts WHERE {chosen}"
    totals = database.rows(f"{sql} GROUP BY 1, 2 ORDER BY 1", **parameters)
    found = {(t_ns, replica): Work(t_ns, replica, own_ms, []) for t_ns, replica, own_ms, _ in totals}
    if not any(blames_a_rank for *_, blames_a_rank in totals):
        return list(found.values())
    sql = f"""
        SELECT {bucket}, replica, rank, max(gpu), uniqExact(id), sum(lost_ms),
            sumIf(lost_ms, has([cause, behind], {{throttled:String}})), max(lost_ms), min(end_ns),
            max(end_ns - toInt64(latency_ms * 1e6))
        FROM {straggler_losses(chosen)} GROUP BY 1, 2, 3"""
    for t_ns, replica, *loss in database.rows(sql, **parameters):
        if (t_ns, replica) in found:  # Or it was stored between the two questions.
            found[t_ns, replica].losses.append(RankLoss(*loss))
    return list(found.values())


def tails(database: Database, time: TimeRange, bucket_ns: int) -> list[Tail]:
    """Of completed requests, from the rollups. Buckets are whole minutes."""
    table = "rollup_minute" if bucket_ns % HOUR else "rollup_hour"
    sql = (
        f"SELECT intDiv({PERIOD_NS}, {{bucket:Int64}}) * {{bucket:Int64}}, model, metric, sum(samples), sumMap(bins) "
        f"FROM {unrolled(database, time).current(table)} "
        f"WHERE {PERIOD_NS} >= {{start_ns:Int64}} AND {PERIOD_NS} < {{end_ns:Int64}} "
        "AND outcome = 'completed' AND metric IN ('ttft', 'e2e') GROUP BY 1, 2, 3 ORDER BY 1"
    )
    found = []
    for t_ns, model, metric, requests, bins in database.rows(sql, bucket=bucket_ns, **time._asdict()):
        p90_ns, p99_ns = quantiles_ns(dict(zip(*bins, strict=True)), (0.9, 0.99))
        found.append(Tail(t_ns, model, metric, requests, p90_ns / 1e6, p99_ns / 1e6))
    return found


def gpu_faults(database: Database, time: TimeRange) -> list[GpuEvent]:
    """The last of each kind and code on each GPU, among those stored in that time. One may have waited in a spool."""
    clauses = (
        f"WHERE stored >= {time.start_ns // SECOND:d} AND t_ns >= {time.start_ns - DAY:d} "
        "AND kind != 'ecc_corrected' AND NOT imported"
    )
    if not database.rows(f"SELECT 1 FROM gpu_events_rows {clauses} LIMIT 1"):
        return []
    clauses += f" AND uuid NOT IN (SELECT gpu FROM {PLAYED_BACK}) ORDER BY t_ns DESC LIMIT 1 BY uuid, kind, code"
    return read.select(database, "gpu_events", clauses, **time._asdict())[::-1]


def gpus_read(database: Database, time: TimeRange) -> set[str]:
    sql = f"SELECT DISTINCT uuid FROM gpus WHERE {read.within('gpus')}"
    return {uuid for (uuid,) in database.rows(sql, **time._asdict())}
