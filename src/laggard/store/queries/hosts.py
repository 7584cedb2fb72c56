"""For engines on several hosts: how far the hosts' clocks are apart."""

from collections.abc import Sequence
from typing import NamedTuple

from laggard.records.hosts import MAX_SKEW_NS, spread_replicas
from laggard.records.rows import PROXY, Process
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.store import read
from laggard.store.database import Database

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
    margins_ns = -min([0, *(each.least_ns for each in found)]), max([0, *(each.most_ns for each in found)])
    # In whole seconds, so that the range hardly depends on which steps were compared.
    return time.widened(*(-(-ns // SECOND) * SECOND for ns in margins_ns))


def spread_since(database: Database, stored_s: int) -> list[str]:
    """The replicas whose processes name more than one host."""
    described = f"FROM processes_rows WHERE stored >= {stored_s:d} AND process != '{PROXY}'"
    return [
        name for (name,) in database.rows(f"SELECT replica {described} GROUP BY replica HAVING uniqExact(host) > 1")
    ]
