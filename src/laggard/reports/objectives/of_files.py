"""Judges an objective on files, a block of records at a time."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.blocks import RecordBlock
from laggard.records.answers.objectives import RangeResult
from laggard.records.counting import Misses, Percentiles, Sums, over_in_sketch
from laggard.records.groups import grouped
from laggard.records.latency import chunk_times, measure
from laggard.records.objectives import MAX_GROUPS, OTHER_GROUPS, Objective
from laggard.records.rows import Flow, Process, Records, Request
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import TimeRange, failure_reason
from laggard.reports.objectives.cause import blamed_metric, why_missed
from laggard.reports.objectives.misses import MissSample
from laggard.reports.objectives.running import group_of, with_running
from laggard.reports.objectives.verdict import judge
from laggard.reports.of_files.columns import Column, Scratch
from laggard.reports.of_files.runs import verdicts_on
from laggard.reports.of_files.summary import MAX_FAILURE_REASONS

MAX_KEPT_APART = 20 * MAX_GROUPS  # Which groups are the largest is known only at the end.


class ObjectiveTally:
    """Judges one objective. It keeps every value in `scratch`, since a ratio's limit is known only at the end."""

    def __init__(self, objective: Objective, scratch: Scratch) -> None:
        self._objective = objective
        # By group, then by outcome.
        self._groups = defaultdict[str, defaultdict[str, _Values]](lambda: defaultdict(lambda: _Values(scratch)))
        self._samples: defaultdict[str, MissSample] = defaultdict(lambda: MissSample(objective, scratch))
        self._failures: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._processes: list[Process] = []
        self._running: list[Request] = []
        self._span: TimeRange | None = None  # From the first request's end to the last one's.

    def add(self, block: RecordBlock, chosen: Records) -> None:
        """`block` holds the evidence on the `chosen` requests."""
        objective = self._objective
        if objective.of_flows:
            flows = [flow for flow in chosen.flows if objective.selection.route in ("", flow.route)]
            for (_, values), own in self._sorted(flows).items():
                values.add(floats(_flow_ms(flow, objective.metric) for flow in own), len(own))
            return
        self._running += chosen.running
        chunks, picked = chunk_times(chosen.traces), dict[str, list[Request]]()
        for (group, values), own in self._sorted(list(filter(objective.selection.holds, chosen.requests))).items():
            ms = floats(measure(request)[blamed_metric(objective)] for request in own)
            if objective.metric == "itl":
                values.add_gaps(own, chunks)
            else:
                values.add(ms, len(own))
            if own[0].outcome == "completed":
                picked[group] = self._samples[group].pick(own, ms)
            elif own[0].outcome == "failed":
                _note_failures(self._failures[group], own)
            elif objective.metric == "ttft":
                silent = (
                    each for each, first in zip(own, ms, strict=True) if np.isnan(first) and not each.output_tokens
                )
                values.waits.add(floats(measure(request)["e2e"] for request in silent))
        judged = verdicts_on(block, [request for own in picked.values() for request in own], lambda _: None)
        verdicts = {(verdict.end_ns, verdict.id): verdict for verdict in judged}
        for group in picked:
            self._samples[group].keep(verdicts)
        self._processes = block.processes

    def entries(self) -> list[RangeResult]:
        objective, sums, percentiles = self._objective, [], {}
        self._pool_the_smallest_groups()
        for group, outcomes in self._groups.items():
            if found := outcomes["completed"].percentiles(objective.level):
                percentiles[group] = found
            bad_from_ms = objective.bad_from_ms(found.median_ms if found else None)
            sums += [Sums(0, group, outcome, *values.sums(bad_from_ms)) for outcome, values in outcomes.items()]
        window_s = objective.over_ns and objective.over_ns // 10**9
        covered_s = round((self._span.end_ns - self._span.start_ns) / 1e9) if self._span else None
        results = judge(objective, with_running(objective, sums, percentiles, self._running), percentiles)
        entries: list[RangeResult] = [{**each, "window_s": window_s, "covered_s": covered_s} for each in results]
        for entry in entries:
            if entry["state"] == "missed":
                group = entry["group"]
                bad_from_ms = objective.bad_from_ms(percentiles[group].median_ms if group in percentiles else None)
                misses = Misses(self._samples[group].verdicts(bad_from_ms), self._failures[group], self._processes)
                if misses.verdicts and group != OTHER_GROUPS:
                    entry["judged_share"] = 1  # A request that has no verdict is given one.
                entry["why"] = why_missed(objective, entry, misses if group != OTHER_GROUPS else Misses())
        return entries

    def _sorted(self, rows: list[Any]) -> dict[tuple[str, "_Values"], list[Any]]:
        """By group and outcome. While there is room for more groups, the block's largest get it."""
        names = [group_of(row, self._objective.by) for row in rows]
        new = [name for name, _ in Counter(names).most_common() if name not in self._groups]
        left_out = set(new[max(0, MAX_KEPT_APART - len(self._groups)) :])
        kept = (OTHER_GROUPS if name in left_out else name for name in names)
        if ends_ns := [*(self._span or ()), *(row.end_ns for row in rows)]:
            self._span = TimeRange(min(ends_ns), max(ends_ns))
        pairs = grouped(zip(kept, rows, strict=True), lambda pair: (pair[0], pair[1].outcome))
        return {(name, self._groups[name][outcome]): [row for _, row in own] for (name, outcome), own in pairs.items()}

    def _pool_the_smallest_groups(self) -> None:
        sizes = {name: sum(each.requests for each in own.values()) for name, own in self._groups.items()}
        named = sorted(sizes.keys() - {OTHER_GROUPS}, key=lambda name: (-sizes[name], name))
        for name in named[MAX_GROUPS:]:
            for outcome, values in self._groups.pop(name).items():
                self._groups[OTHER_GROUPS][outcome].take_in(values)


class _Values:
    """Of one group and outcome. Gaps are exact if every request's chunks were kept, and otherwise sketched."""

    def __init__(self, scratch: Scratch) -> None:
        self.waits = Column(scratch)  # How long each request without a first token lasted.
        self._column = Column(scratch)
        self.requests, self._bins, self._exact = 0, Counter[int](), True

    def add(self, ms: Array, requests: int) -> None:
        self.requests += requests
        self._column.add(ms)

    def take_in(self, other: "_Values") -> None:
        self.requests += other.requests
        self._bins.update(other._bins)
        self._exact &= other._exact
        for mine, theirs in ((self._column, other._column), (self.waits, other.waits)):
            for piece in theirs.pieces():
                mine.add(piece)

    def add_gaps(self, requests: list[Request], chunks: dict[tuple[int, str], list[int]]) -> None:
        gaps = [np.empty(0)]
        for request in requests:
            times = chunks.get((request.end_ns, request.id))
            gaps.append(np.diff(times or []) / 1e6)
            self._bins.update(dict(zip(request.gap_bins, request.gap_counts, strict=True)))
            self._exact &= times is not None or not request.gap_bins
        self.add(np.concatenate(gaps), len(requests))

    def percentiles(self, level: float) -> Percentiles | None:
        if not self._exact:
            return Percentiles(*(ns / 1e6 for ns in quantiles_ns(self._bins, [0.5, level])))
        return Percentiles(*self._column.quantiles([0.5, level])) if self._column.count else None

    def sums(self, bad_from_ms: float) -> tuple[int, int, int, int]:
        if not self._exact:
            return self.requests, self._bins.total(), over_in_sketch(self._bins, bad_from_ms), 0
        over, unanswered = (
            sum(int(np.sum(ms >= bad_from_ms)) for ms in each.pieces()) for each in (self._column, self.waits)
        )
        return self.requests, self._column.count, over, unanswered


def _flow_ms(flow: Flow, metric: str) -> float | None:
    phase = metric.partition(".")[2]
    return (
        dict(zip(flow.phases, flow.phase_ms, strict=True)).get(phase) if phase else (flow.end_ns - flow.start_ns) / 1e6
    )


def _note_failures(failures: Counter[str], requests: list[Request]) -> None:
    for reason in (failure_reason(request.http_status, request.finish_reason) for request in requests):
        if reason in failures or len(failures) < MAX_FAILURE_REASONS:
            failures[reason] += 1
