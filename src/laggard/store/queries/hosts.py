"""For engines on several hosts: how far the hosts' clocks are apart."""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from laggard.records.hosts import MAX_SKEW_NS, Ahead, clock_ahead, spread_replicas
from laggard.records.rows import Process
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.store import read
from laggard.store.database import Database

SAMPLED_STEPS = 16
LATEST_NS = 120 * 10**9  # Of a longer range, the part in which clocks are compared.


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
    time = time._replace(start_ns=max(time.start_ns, time.end_ns - LATEST_NS))
    own, key = "replica IN {replicas:Array(String)}", "replica, scheduler, step"
    # The hash keeps the sample from falling into step with anything periodic.
    some = f"ORDER BY notEmpty(join_prefill) DESC, intHash32(step) LIMIT {SAMPLED_STEPS} BY replica"
    steps = read.chosen("steps", time).only(own).sql(f"{key}, start_ns AS began_ns, end_ns AS ended_ns", some)
    ranks = read.chosen("ranks", time.widened(MAX_SKEW_NS, MAX_SKEW_NS)).only(own).sql(f"{key}, rank, gpu, start_ns")
    sql = (
        "SELECT replica, rank, gpu, start_ns, began_ns, ended_ns "
        f"FROM ({ranks}) AS of_ranks JOIN ({steps}) AS of_steps USING ({key}) ORDER BY replica, rank, start_ns"
    )
    bounds: dict[tuple[str, int], list[Ahead]] = {}
    gpus = {}
    for replica, rank, gpu, *times_ns in database.rows(sql, replicas=list(replicas)):
        if ahead := clock_ahead(*times_ns):
            bounds.setdefault((replica, rank), []).append(ahead)
            gpus[replica, rank] = gpu
    found = []
    for (replica, rank), of_steps in bounds.items():
        if not all(ahead.may_be_zero for ahead in of_steps):
            least, most = zip(*of_steps, strict=True)
            found.append(Skew(replica, rank, gpus[replica, rank], median_low(most), min(least), max(most)))
    return found


def on_every_clock(database: Database, processes: list[Process], time: TimeRange) -> TimeRange:
    """A range that holds what any host of these processes saw during `time`, which is on the scheduler's clock."""
    found = skews(database, spread_replicas(processes), time)
    margins_ns = -min([0, *(each.least_ns for each in found)]), max([0, *(each.most_ns for each in found)])
    # In whole seconds, so that the range hardly depends on which steps were compared.
    return time.widened(*(-(-ns // SECOND) * SECOND for ns in margins_ns))
