"""What the alert rules ask about the schedulers of a replica: which of them step, and when they were paused."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from laggard.records.batches import FULL_EVERY_NS
from laggard.records.engines import SCHEDULER
from laggard.records.evidence import described_range
from laggard.records.groups import grouped
from laggard.records.summary import TimeRange
from laggard.records.times import PROCESS_SILENT
from laggard.store import read
from laggard.store.conditions import within_any
from laggard.store.database import Database

# A scheduler can spin on empty steps. One with members lists them at least every 2 s.
HAS_MEMBERS = "notEmpty(join_prefill)"
MAX_SCHEDULERS = 256
MEMBERS_NS = 4 * FULL_EVERY_NS  # More than one listing, since steps may be stored ahead of the open requests.


class Paused(NamedTuple):
    replica: str
    rank: int | None  # Known where the scheduler's process is its own worker.
    time: TimeRange  # One that goes on ends when its process would count as silent.
    is_over: bool = True


class LiveProcess(NamedTuple):
    process: str
    rank: int | None
    started_ns: int | None


@dataclass(frozen=True)
class Scheduler:
    """One life of one scheduler."""

    id: str
    first_ns: int
    last_ns: int  # The end of its last step, and the next of its last with members.
    stepped_ns: int
    last_step: int
    holds: int | None = None  # Running and waiting, at its last step.
    least_waiting: int | None = None  # In the steps that began lately.
    members: frozenset[str] = frozenset()  # Of its last seconds of work.
    ranks: tuple[int, ...] = ()


def pauses(database: Database, time: TimeRange, replicas: Collection[str]) -> list[Paused]:
    own = read.chosen("processes", described_range(time)).only("replica IN {names:Array(String)}", names=list(replicas))
    if not (names := own.only("paused").column(database, "DISTINCT process")):
        return []
    columns = "replica, host, pid, process, rank, t_ns, toBool(paused AND ended = '')"
    rows = own.only("process IN {processes:Array(String)}", processes=names).query(database, columns, "ORDER BY t_ns")
    found = []
    for (replica, *_), of_process in grouped(rows, lambda row: tuple(row[:4])).items():
        from_ns = None
        for *_, rank, t_ns, paused in of_process:
            if from_ns is not None and not paused:
                found.append(Paused(replica, rank, TimeRange(from_ns, t_ns)))
            from_ns = (from_ns or t_ns) if paused else None
        if from_ns is not None:
            found.append(Paused(replica, rank, TimeRange(from_ns, t_ns + PROCESS_SILENT), is_over=False))
    return found


def live_processes(database: Database, time: TimeRange, replica: str) -> list[LiveProcess]:
    """Those that were described as lately as any of the replica's."""
    columns = "max(t_ns), process, argMax(rank, t_ns), max(started_ns)"
    clauses = "GROUP BY process, host, pid HAVING argMax(ended, t_ns) = ''"
    rows = read.chosen("processes", time).of_replica(replica).query(database, columns, clauses)
    latest_ns = max((t_ns for t_ns, *_ in rows), default=0)
    return [LiveProcess(*row) for t_ns, *row in rows if latest_ns - t_ns <= PROCESS_SILENT]


def partly_quiet(database: Database, time: TimeRange, quiet_ns: int) -> list[str]:
    """The replicas with more schedulers than stepped lately, and a request that is long open and was in no step."""
    old = read.with_copies("running", time).only(f"NOT imported AND end_ns - start_ns >= {quiet_ns:d}")
    if not (open_ns := dict(old.query(database, "replica, max(end_ns)", "GROUP BY replica"))):
        return []
    processes = read.chosen("processes", time).only(f"process = '{SCHEDULER}' AND ended = ''")
    counts = dict(processes.query(database, "replica, uniqExact(host, ifNull(pid, 0))", "GROUP BY replica"))
    columns = f"replica, maxIf(end_ns, {HAS_MEMBERS})"
    rows = read.chosen("steps", time).query(database, columns, "GROUP BY replica, scheduler")
    names = [
        replica
        for replica, own in grouped(rows, lambda row: row[0]).items()
        if replica in open_ns
        and 0 < sum(open_ns[replica] - t_ns < quiet_ns for _, t_ns in own) < max(len(own), counts.get(replica, 0))
    ]
    if not names:
        return []
    # An idle engine beside long generations is usual, and a closer look reads an hour of steps.
    old, steps = (each.only("replica IN {names:Array(String)}") for each in (old, read.chosen("steps", time)))
    sequence = "arrayJoin(if(empty(engine_ids), [id], engine_ids))"
    seen = old.sql(f"replica, {sequence} AS sequence, end_ns AS open_ns, toInt64(0) AS listed_ns")
    listed = steps.sql("replica, arrayJoin(join_ids), toInt64(0), end_ns")
    left_out = f"GROUP BY replica, sequence HAVING max(open_ns) - max(listed_ns) >= {quiet_ns:d}"
    both = read.Rows(f"({seen} UNION ALL {listed})").given(names=names)
    return both.column(database, "DISTINCT replica", left_out)


def schedulers(database: Database, time: TimeRange, replica: str, lately_ns: int) -> list[Scheduler]:
    steps, ranks = (read.chosen(table, time).of_replica(replica) for table in ("steps", "ranks"))
    # A tuple keeps argMax from passing over a null.
    columns = f"""maxIf(start_ns, {HAS_MEMBERS}), scheduler, min(start_ns), max(end_ns), maxIf(end_ns, {HAS_MEMBERS}),
        max(step), argMax(tuple(running + waiting), step).1, minOrNullIf(waiting, start_ns >= {lately_ns:d})"""
    rows = steps.query(database, columns, f"GROUP BY scheduler ORDER BY max(end_ns) DESC LIMIT {MAX_SCHEDULERS}")
    last_work = within_any("start_ns", [(t_ns - MEMBERS_NS, t_ns + FULL_EVERY_NS) for t_ns, *_ in rows if t_ns])
    members, numbers = (
        dict(table.only(last_work).query(database, f"scheduler, {column}", "GROUP BY scheduler"))
        for table, column in ((steps, "groupUniqArrayArray(join_ids)"), (ranks, "arraySort(groupUniqArray(rank))"))
    )
    return [
        replace(Scheduler(name, *row), members=frozenset(members.get(name, ())), ranks=tuple(numbers.get(name, ())))
        for _, name, *row in rows
    ]
