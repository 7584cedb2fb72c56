"""What the alert rules ask about requests, ranks and GPUs."""

from typing import NamedTuple

from laggard.records.objectives import Objective
from laggard.records.rows import GpuEvent
from laggard.records.selection import Selection
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, HOUR, MINUTE, SECOND
from laggard.store import read
from laggard.store.conditions import condition, stretches, within
from laggard.store.database import Database
from laggard.store.queries.fragments import BLAMES_A_RANK, bucket_of, straggler_losses
from laggard.store.queries.rollups import PERIOD_NS
from laggard.store.read import Rows
from laggard.store.rolling import unrolled

MAX_STRETCHES = 4
SLOWEST = 20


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


def played_back(time: TimeRange) -> Rows:
    """A process is described every 10 s, and a recording is played faster than it happened."""
    return Rows("processes", f"recording != '' AND t_ns >= {time.start_ns - MINUTE:d}")


def newly_stored(database: Database, objective: Objective, since_ns: int, late_ns: int) -> list[TimeRange]:
    """When the objective's live requests ended that were stored after `since_ns`, and over `late_ns` late."""
    unsettled_s = database.now_s() - database.settled_s() + 1
    table, (chosen, parameters) = "flows" if objective.of_flows else "requests", condition(objective.selection)
    sql = (
        f"SELECT DISTINCT {bucket_of('end_ns', 10 * SECOND)} FROM {table}_rows "
        f"WHERE stored >= {since_ns // SECOND - unsettled_s:d} AND end_ns >= {since_ns - DAY:d} AND {chosen} "
        f"AND toInt64(stored) - intDiv(end_ns, {SECOND}) >= {late_ns // SECOND:d} AND NOT imported AND NOT deleted"
    )
    ends_ns = [t_ns for (t_ns,) in database.rows(sql, **parameters)]
    return [TimeRange(*each) for each in stretches(ends_ns, 10 * SECOND, most=MAX_STRETCHES)]


def slowest(database: Database, time: TimeRange, selection: Selection, metric: str) -> list[SlowRequest]:
    live = f"NOT imported AND sources != ['client'] AND replica NOT IN ({played_back(time).sql('replica')})"
    order = f"ORDER BY ifNull({metric}_ms, if(outcome = 'completed', 0, e2e_ms)) DESC LIMIT {SLOWEST}"
    rows = read.chosen("requests", time, selection).query(database, f"id, end_ns, toBool({live})", order)
    return [SlowRequest(*row) for row in rows]


def work(database: Database, time: TimeRange, bucket_ns: int, throttled: str) -> list[Work]:
    """In time order. `throttled` names the cause that stands for a throttled GPU."""
    bucket, chosen = bucket_of("end_ns", bucket_ns), f"{within('verdicts', time)} AND from_steps"
    sql = f"SELECT {bucket}, replica, sum(own_ms), max({BLAMES_A_RANK}) FROM verdicts WHERE {chosen}"
    totals = database.rows(f"{sql} GROUP BY 1, 2 ORDER BY 1")
    found = {(t_ns, replica): Work(t_ns, replica, own_ms, []) for t_ns, replica, own_ms, _ in totals}
    if not any(blames_a_rank for *_, blames_a_rank in totals):
        return list(found.values())
    sql = f"""
        SELECT {bucket}, replica, rank, max(gpu), uniqExact(id), sum(lost_ms),
            sumIf(lost_ms, has([cause, behind], {{throttled:String}})), max(lost_ms), min(end_ns),
            max(end_ns - toInt64(latency_ms * 1e6))
        FROM {straggler_losses(chosen)} GROUP BY 1, 2, 3"""
    for t_ns, replica, *loss in database.rows(sql, throttled=throttled):
        if (t_ns, replica) in found:  # Or it was stored between the two questions.
            found[t_ns, replica].losses.append(RankLoss(*loss))
    return list(found.values())


def tails(database: Database, time: TimeRange, bucket_ns: int) -> list[Tail]:
    """Of completed requests, from the rollups. Buckets are whole minutes."""
    table = unrolled(database, time).current("rollup_minute" if bucket_ns % HOUR else "rollup_hour")
    sql = (
        f"SELECT {bucket_of(PERIOD_NS, bucket_ns)}, model, metric, sum(samples), sumMap(bins) FROM {table} "
        f"WHERE {PERIOD_NS} >= {time.start_ns:d} AND {PERIOD_NS} < {time.end_ns:d} "
        "AND outcome = 'completed' AND metric IN ('ttft', 'e2e') GROUP BY 1, 2, 3 ORDER BY 1"
    )
    found = []
    for t_ns, model, metric, requests, bins in database.rows(sql):
        p90_ns, p99_ns = quantiles_ns(dict(zip(*bins, strict=True)), (0.9, 0.99))
        found.append(Tail(t_ns, model, metric, requests, p90_ns / 1e6, p99_ns / 1e6))
    return found


def gpu_faults(database: Database, time: TimeRange) -> list[GpuEvent]:
    """The last of each kind and code on each GPU, among those stored in that time. One may have waited in a spool."""
    lately = f"stored >= {time.start_ns // SECOND:d} AND t_ns >= {time.start_ns - DAY:d}"
    faults = Rows("gpu_events", f"{lately} AND kind != 'ecc_corrected' AND NOT imported")
    if not faults.in_table("gpu_events_rows").query(database, "1", "LIMIT 1"):
        return []
    live = faults.only(f"uuid NOT IN ({played_back(time).sql('gpu')})")
    return live.records(database, "ORDER BY t_ns DESC LIMIT 1 BY uuid, kind, code")[::-1]


def gpus_read(database: Database, time: TimeRange) -> set[str]:
    return set(read.chosen("gpus", time).column(database, "DISTINCT uuid"))
