"""For engines on several hosts: how far the hosts' clocks are apart, and whose ranks have yet to arrive."""

from collections.abc import Sequence
from typing import NamedTuple

from laggard.records.hosts import MAX_SKEW_NS, spread_replicas
from laggard.records.rows import PROXY, Process
from laggard.records.summary import TimeRange
from laggard.store import read
from laggard.store.database import Database

PATIENCE_S = 30  # A verdict is stored once, so it waits this long for a host whose batches are late.
SAMPLED_STEPS = 16
LATEST_NS = 120 * 10**9  # Of a longer range, the part in which clocks are compared.
_OF_REPLICAS = "replica IN {replicas:Array(String)}"


class Skew(NamedTuple):
    """How far a rank's clock is ahead of its scheduler's, to within a step."""

    replica: str
    rank: int
    gpu: str
    usual_ns: int
    least_ns: int
    most_ns: int


def skews(database: Database, replicas: Sequence[str], time: TimeRange) -> list[Skew]:
    """From a few steps, spread over the end of the range. A rank that began each within its step is left out."""
    if not replicas:
        return []
    start_ns = max(time.start_ns, time.end_ns - LATEST_NS)
    # The hash keeps the sample from falling into step with anything periodic.
    steps = (
        f"SELECT replica, scheduler, step, start_ns AS began_ns, end_ns AS ended_ns FROM steps "
        f"WHERE start_ns >= {start_ns:d} AND start_ns < {time.end_ns:d} AND {_OF_REPLICAS} "
        f"ORDER BY notEmpty(join_ids) DESC, intHash32(step) LIMIT {SAMPLED_STEPS} BY replica"
    )
    ranks = f"SELECT replica, scheduler, step, rank, gpu, start_ns FROM ranks WHERE {read.within('ranks')}"
    sql = (
        "SELECT replica, rank, argMax(gpu, start_ns), quantileExactLow(0.5)(start_ns - began_ns), "
        "min(start_ns - ended_ns), max(start_ns - began_ns) "
        f"FROM ({ranks} AND {_OF_REPLICAS}) AS of_ranks JOIN ({steps}) AS of_steps USING (replica, scheduler, step) "
        f"WHERE abs(start_ns - began_ns) <= {MAX_SKEW_NS} GROUP BY replica, rank "
        "HAVING countIf(start_ns NOT BETWEEN began_ns AND ended_ns) > 0 ORDER BY replica, rank"
    )
    around = TimeRange(start_ns, time.end_ns).widened(MAX_SKEW_NS, MAX_SKEW_NS)
    return [Skew(*row) for row in database.rows(sql, replicas=list(replicas), **around._asdict())]


def on_every_clock(database: Database, processes: list[Process], time: TimeRange) -> TimeRange:
    """A range that holds what any host of these processes saw during `time`, which is on the scheduler's clock."""
    found = skews(database, spread_replicas(processes), time)
    return time.widened(-min([0, *(each.least_ns for each in found)]), max([0, *(each.most_ns for each in found)]))


def heard_until_ns(database: Database, now_s: int) -> dict[str, int]:
    """By replica, the start of the first step that was stored lately, and that only some ranks have told of."""
    recent = f"{(now_s - PATIENCE_S) * 10**9 - 2 * MAX_SKEW_NS:d}"
    sql = (
        f"SELECT replica FROM processes WHERE t_ns >= {recent} AND process != '{PROXY}' "
        "GROUP BY replica HAVING uniqExact(host) > 1"
    )
    if not (replicas := [replica for (replica,) in database.rows(sql)]):
        return {}
    chosen = f"start_ns >= {recent} AND {_OF_REPLICAS}"
    last = f"SELECT replica, scheduler, rank, argMax(step, start_ns) AS last FROM ranks WHERE {chosen} GROUP BY ALL"
    told = f"SELECT replica, scheduler, min(last) AS by_all, max(last) AS by_any FROM ({last}) GROUP BY ALL"
    steps = f"SELECT replica, scheduler, step, start_ns FROM steps WHERE {chosen} AND stored > {now_s - PATIENCE_S:d}"
    sql = (
        f"SELECT replica, min(start_ns) FROM ({steps}) AS of_steps JOIN ({told}) AS told USING (replica, scheduler) "
        "WHERE step > by_all AND step <= by_any GROUP BY replica"
    )
    return dict(database.rows(sql, replicas=replicas))
