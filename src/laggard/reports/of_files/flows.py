"""Adds up the flows of files by route, in bounded memory."""

import heapq
import zlib
from collections.abc import Iterator

from laggard.diagnosis.arrays import floats
from laggard.records.flows import (
    SAMPLED_FLOWS,
    budget_ms,
    is_over,
    is_over_total,
    named_routes,
    phases_over,
    spent_ms,
    total_ms,
)
from laggard.records.groups import grouped
from laggard.records.ids import int_hash64
from laggard.records.rows import Flow
from laggard.records.summary import LEVELS, FlowSamples, OtherRoutes, PhaseSummary, RouteSummary
from laggard.reports.of_files.columns import Column, Scratch, Spill
from laggard.runtime.codec import from_lines, to_lines
from laggard.runtime.config.flow_rules import REPORTED_PHASES
from laggard.runtime.temporary import temporary_database

Name = tuple[str, str]  # Service and route.


class FlowTally:
    """Flows wait in `scratch`, since only at the end is it known which routes are the worst."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._waiting = scratch, Spill[bytes](scratch)

    def add(self, flows: list[Flow]) -> None:
        if flows:
            self._waiting.add(to_lines(flows))

    def routes(self) -> list[RouteSummary]:
        named, others = self._worst_routes()
        tallies: dict[Name | None, _Route] = {name: _Route(RouteSummary(*name), self._scratch) for name in named}
        if others.routes:
            tallies[None] = _Route(RouteSummary(others=others), self._scratch)

        def by_route() -> Iterator[tuple[_Route, list[Flow]]]:
            for flows in self._blocks():
                groups = grouped(flows, lambda flow: tallies.get((flow.service, flow.route)) or tallies[None])
                yield from groups.items()

        for tally, flows in by_route():
            tally.count(flows)
        for tally in tallies.values():
            tally.work_out_percentiles()
        for tally, flows in by_route():
            tally.sample(flows, SAMPLED_FLOWS // len(tallies))
        return [tally.summary for tally in tallies.values()]

    def _blocks(self) -> Iterator[list[Flow]]:
        return (from_lines(Flow, lines) for lines in self._waiting)

    def _worst_routes(self) -> tuple[list[Name], OtherRoutes]:
        """By flows that failed or went over budget, and then by the slowest. There may be a route for each flow."""
        with temporary_database() as database:
            database.execute("CREATE TABLE flows (service TEXT, route TEXT, failed, is_over, total_ms)")
            database.executemany(
                "INSERT INTO flows VALUES (?, ?, ?, ?, ?)",
                (
                    (flow.service, flow.route, flow.outcome == "failed", is_over(flow), total_ms(flow))
                    for flows in self._blocks()
                    for flow in flows
                ),
            )
            database.execute(
                "CREATE TABLE routes AS SELECT service, route, sum(failed OR is_over) AS bad, "
                "max(is_over) AS any_over, max(total_ms) AS slowest_ms FROM flows GROUP BY service, route"
            )
            routes, over = database.execute("SELECT count(), ifnull(sum(any_over), 0) FROM routes").fetchone()
            worst = database.execute(
                "SELECT service, route, any_over FROM routes "
                "ORDER BY bad DESC, slowest_ms DESC, service, route LIMIT ?",
                (named_routes(routes),),
            ).fetchall()
        others = OtherRoutes(routes - len(worst), over - sum(any_over for _, _, any_over in worst))
        return [(service, route) for service, route, _ in worst], others


class _Route:
    def __init__(self, summary: RouteSummary, scratch: Scratch) -> None:
        self.summary = summary
        self._completed_ms, self._unfinished_ms = Column(scratch), Column(scratch)
        self._phase_ms = {name: Column(scratch) for name in REPORTED_PHASES}
        self._latest: dict[str | None, Flow] = {}  # By phase, and under None of all flows.
        self._slowest = -1.0, 0, ""

    def count(self, flows: list[Flow]) -> None:
        summary = self.summary
        summary.outcomes.update(flow.outcome for flow in flows)
        summary.failed_or_over += sum(flow.outcome == "failed" or is_over(flow) for flow in flows)
        if any(ms is not None for flow in flows for ms in (flow.total_budget_ms, *flow.budget_ms)):
            summary.over_budget = (summary.over_budget or 0) + sum(map(is_over, flows))
        summary.budget_ms = self._latest_of(None, flows).total_budget_ms
        self._slowest = max(self._slowest, *((total_ms(flow), flow.end_ns, flow.id) for flow in flows))
        summary.slowest_trace = self._slowest[-1]
        self._completed_ms.add(floats(total_ms(flow) for flow in flows if flow.outcome == "completed"))
        self._unfinished_ms.add(floats(total_ms(flow) for flow in flows if flow.outcome != "completed"))
        for name in REPORTED_PHASES:
            if own := [flow for flow in flows if name in flow.phases]:
                self._count_phase(name, own)

    def _count_phase(self, name: str, flows: list[Flow]) -> None:
        phase = self.summary.phases.setdefault(name, PhaseSummary())
        phase.budget_ms = budget_ms(self._latest_of(name, flows), name)
        if any(budget_ms(flow, name) is not None for flow in flows):
            phase.over_budget = (phase.over_budget or 0) + sum(name in phases_over(flow) for flow in flows)
        overspent_ms = [spent_ms(flow, name) for flow in flows if is_over_total(flow) or name in phases_over(flow)]
        phase.overspent += len(overspent_ms)
        phase.overspent_ms += sum(overspent_ms)
        self._phase_ms[name].add(floats(spent_ms(flow, name) for flow in flows if flow.outcome == "completed"))

    def _latest_of(self, phase: str | None, flows: list[Flow]) -> Flow:
        self._latest[phase] = max(self._latest.get(phase, flows[0]), *flows, key=lambda flow: flow.end_ns)
        return self._latest[phase]

    def work_out_percentiles(self) -> None:
        summary = self.summary
        summary.latency = self._completed_ms.distribution()
        [summary.p99_ms] = (self._completed_ms if summary.latency else self._unfinished_ms).quantiles([LEVELS["p99"]])
        summary.phases = {name: summary.phases[name] for name in REPORTED_PHASES if name in summary.phases}
        for name, phase in summary.phases.items():
            phase.latency = self._phase_ms[name].distribution()

    def sample(self, flows: list[Flow], size: int) -> None:
        summary = self.summary
        usual = [flow for flow in flows if flow.outcome == "completed" or not summary.latency]
        tail = [flow for flow in usual if total_ms(flow) >= summary.p99_ms - 1e-9]
        new = FlowSamples(usual, tail, list(filter(is_over, flows)))
        for kept, more in zip(summary.samples, new, strict=True):
            kept += more
            if len(kept) > size:
                kept[:] = heapq.nsmallest(size, kept, key=_lot)


def _lot(flow: Flow) -> int:
    return int_hash64(flow.end_ns ^ zlib.crc32(flow.id.encode()))
