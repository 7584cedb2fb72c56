"""Fills in a Summary from files, a block of records at a time, and reports on it and on each run."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from laggard.diagnosis.arrays import floats
from laggard.diagnosis.blocks import ColumnRecords, RecordBlock
from laggard.diagnosis.columns import Columns, in_time_order, latency_ns
from laggard.records.answers.files import FilesRead
from laggard.records.answers.objectives import ReportedResult
from laggard.records.answers.report import Report
from laggard.records.groups import grouped
from laggard.records.objectives import Objective
from laggard.records.outcomes import lost_requests, not_ended
from laggard.records.rows import TABLES, UNTIMED, RankStep, Records, Request, Trace, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import (
    ALL_UP_TO,
    EVIDENCE,
    SLOWEST,
    RankSummary,
    Summary,
    TimeRange,
    failure_reason,
)
from laggard.reports.changes import changes_in
from laggard.reports.fixing import FindFix
from laggard.reports.of_files.columns import Column, Scratch
from laggard.reports.of_files.engines import LifeTally, LoadTally
from laggard.reports.of_files.flows import FlowTally
from laggard.reports.of_files.tallies import GpuTally, LatencyTally
from laggard.reports.report import build_report, warn_first
from laggard.reports.sample import Weights, compact, thinned

MAX_FAILURE_REASONS = 1000  # A log may word each failure differently.


def summarize(records: Records, time: TimeRange) -> Summary:
    """Rows must be in time order."""
    with Scratch() as scratch:
        tally = SummaryTally(scratch)
        tally.add(ColumnRecords.of(within(records, time)), {})
        return tally.summary()


def within(records: Records, time: TimeRange) -> Records:
    return Records(
        **{name: [r for r in rows if time.holds(getattr(r, TABLES[name].time))] for name, rows in records.tables()}
    )


def selected(records: Records, selection: Selection) -> Records:
    """Only a replica narrows rows that are not about a request, as in the store."""
    requests, running = (list(filter(selection.holds, rows)) for rows in (records.requests, records.running))
    kept = {(request.end_ns, request.id) for request in requests}
    return replace(
        records,
        requests=requests,
        running=running,
        traces=[trace for trace in records.traces if (trace.end_ns, trace.id) in kept],
        ranks=[rank for rank in records.ranks if selection.replica in ("", rank.replica)],
        processes=[process for process in records.processes if selection.replica in ("", process.replica)],
    )


class SummaryTally:
    """It keeps counts and samples in memory, and every latency in `scratch`."""

    def __init__(self, scratch: Scratch, most_verdicts: int = ALL_UP_TO, over_time: bool = False) -> None:
        self.gpus: dict[str, GpuTally] = {}
        self.latency = LatencyTally(scratch, over_time)
        self._scratch, self._summary = scratch, Summary()
        self._ranks: defaultdict[tuple[str, int], _RankTally] = defaultdict(lambda: _RankTally(scratch))
        self._last_verdicts = 0  # Where those of the last block that had any begin.
        self._most_verdicts, self._flows = most_verdicts, FlowTally(scratch)
        self._lives, self._load = LifeTally(), LoadTally()

    def add(self, rows: ColumnRecords, weights: Weights) -> None:
        """A verdict that is not in `weights` stands for one request."""
        summary, records = self._summary, rows.others
        self._add_requests(rows.requests, records.traces)
        self._flows.add(records.flows)
        self._lives.add(records.processes)
        self._load.add(rows.requests, records)
        summary.running += len(not_ended(records.running, rows.records.requests)) if records.running else 0
        for uuid, own in grouped(records.gpus, lambda row: row.uuid).items():
            self.gpus.setdefault(uuid, GpuTally(self._scratch, own[0])).add(own)
        if records.verdicts:
            if len(summary.verdicts) > self._most_verdicts:
                summary.verdicts = thinned(summary.verdicts, self._most_verdicts)
            self._last_verdicts = len(summary.verdicts)
        summary.verdicts += [
            (compact(each), weights.get((each.end_ns, each.id), 1))
            for each in records.verdicts
            if each.outcome == "completed"
        ]
        for rank, steps in grouped(records.ranks, lambda row: (row.replica, row.rank)).items():
            self._ranks[rank].add(steps)
        summary.gpu_events.update((event.uuid, event.kind, event.code) for event in records.gpu_events)
        summary.processes = latest(summary.processes + records.processes, "processes")
        summary.agents = latest(summary.agents + records.agents, "agents")
        summary.tables |= {name for name in EVIDENCE if getattr(records, name)}
        for drop in records.drops:
            summary.drops[drop.stage] += drop.count
        summary.dropped_requests += lost_requests(records.drops)

    def let_last_verdicts_stand_for(self, more_requests: int) -> None:
        last = self._summary.verdicts[self._last_verdicts :]
        scale = 1 + more_requests / max(sum(weight for _, weight in last), 1)
        self._summary.verdicts[self._last_verdicts :] = [(verdict, round(weight * scale)) for verdict, weight in last]

    def summary(self) -> Summary:
        self.latency.fill_in(self._summary)
        self._summary.gpus = [gpu.summary() for gpu in self.gpus.values()]
        self._summary.ranks = [tally.summary(*rank) for rank, tally in self._ranks.items()]
        self._summary.routes = self._flows.routes()
        self._summary.served, self._summary.work = self._load.served, self._load.work()
        self._summary.changes = changes_in(self._lives.lives(), TimeRange(), Selection())
        return self._summary

    def _add_requests(self, requests: Columns[Request], traces: list[Trace]) -> None:
        if not requests:
            return
        summary = self._summary
        summary.outcomes.update(requests.tally("outcome"))
        summary.observers.update(requests.tally("observer"))
        summary.sources.update(*requests.tally(_sources))
        summary.clocks.update(requests.tally("clock"))
        failed = requests.take(requests.equal("outcome", "failed"))
        reasons = Counter(map(failure_reason, failed.objects("http_status"), failed.objects("finish_reason")))
        for reason, count in reasons.items():
            has_room = reason in summary.failures or len(summary.failures) < MAX_FAILURE_REASONS
            summary.failures[reason if has_room else "other"] += count
        first_ns = int(requests.ints("start_ns").min())
        summary.first_ns = first_ns if summary.first_ns is None else min(first_ns, summary.first_ns)
        summary.last_ns = max(summary.last_ns or 0, int(requests.ints("end_ns").max()))
        completed = requests.take(requests.equal("outcome", "completed"))
        timed = completed.take(~completed.equal("finish_reason", UNTIMED))
        so_far_ns = [each.end_ns - each.start_ns for each in summary.slowest]
        least_ns = min(np.sort(np.append(latency_ns(timed), so_far_ns))[-SLOWEST:], default=0)
        summary.slowest = slowest(
            summary.slowest + list(in_time_order(timed.take(latency_ns(timed) >= least_ns))), SLOWEST
        )
        self.latency.add(completed, traces)


def _sources(request: Request) -> tuple[str, ...]:
    return tuple(request.sources)


def slowest(requests: list[Request], count: int) -> list[Request]:
    return heapq.nsmallest(count, requests, key=lambda request: request.start_ns - request.end_ns)


class _RankTally:
    def __init__(self, scratch: Scratch) -> None:
        self._steps, self._gpu = 0, ""
        self._step_ms, self._collective_ms = Column(scratch), Column(scratch)

    def add(self, rows: list[RankStep]) -> None:
        self._steps, self._gpu = self._steps + len(rows), rows[-1].gpu
        self._step_ms.add(floats(row.step_ns for row in rows) / 1e6)
        self._collective_ms.add(floats(row.collective_ns for row in rows) / 1e6)

    def summary(self, replica: str, rank: int) -> RankSummary:
        step, collective = self._step_ms.distribution(), self._collective_ms.distribution()
        return RankSummary(replica, rank, self._gpu, self._steps, step, collective)


def latest(rows: list[Any], table: str) -> list[Any]:
    """The last row of each agent or process, oldest first."""
    groups = grouped(rows, lambda row: TABLES[table].identity(row)[1:])
    return sorted((own[-1] for own in groups.values()), key=TABLES[table].identity)


def verdicts_on(block: RecordBlock, requests: list[Request], progress: Callable[[str], None]) -> list[Verdict]:
    """In the order in which the requests ended. A verdict that came with the files stands, whatever its version."""
    verdicts, unjudged = block.stored_verdicts(requests)
    if unjudged:
        for verdict in block.diagnose(unjudged):
            verdicts.append(verdict)
            progress(f"diagnosing: {len(verdicts):,} of {len(requests):,} requests")
    return sorted(verdicts, key=lambda verdict: (verdict.end_ns, verdict.id))


def report_of_files(
    pooled: Summary,
    runs: dict[str, Summary],
    files: FilesRead,
    chosen_run: str | None,
    objectives: Sequence[ReportedResult] = (),
    asked: Sequence[Objective] = (),
    find_fix: FindFix | None = None,
) -> Report:
    base = build_report(pooled, objectives=objectives, asked=asked, find_fix=find_fix)
    report: Report = {**base, "runs": [], **files, "run": chosen_run}
    if len(runs) > 1:
        outside = pooled.outcomes.total() - sum(run.outcomes.total() for run in runs.values())
        besides = f" and {outside:,} requests of no run" if outside else ""
        warn_first(report, f"This pools {len(runs)} runs{besides}.")
        report["load"] = None  # The time between runs is no part of any.
        report["runs"] = [{"name": name, **build_report(run)} for name, run in runs.items()]
    return report
