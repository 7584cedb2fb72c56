"""Judges an objective on files, a block of records at a time."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records import Json
from laggard.records.counting import Misses, Percentiles, Sums, over_in_sketch
from laggard.records.groups import grouped
from laggard.records.latency import measure
from laggard.records.objectives import MAX_DIAGNOSED, MAX_GROUPS, OTHER_GROUPS, Objective
from laggard.records.rows import Flow, Records, Request
from laggard.records.selection import LABEL_PREFIX
from laggard.records.shapes import shape_name, shape_of
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import failure_reason
from laggard.reports.columns import Column, Pieces, Scratch
from laggard.reports.files import MAX_FAILURE_REASONS
from laggard.reports.objectives_cause import blamed_metric, why_missed
from laggard.reports.objectives_verdict import judge
from laggard.reports.runs import verdicts_on


class ObjectiveTally:
    """It keeps every value in `scratch`, since a ratio's limit is known only at the end."""

    def __init__(self, objective: Objective, scratch: Scratch) -> None:
        self._objective, self._scratch = objective, scratch
        self._groups: dict[str, defaultdict[str, _Values]] = {}  # By group, then by outcome.
        self._misses: defaultdict[str, Misses] = defaultdict(Misses)

    def add(self, block: Records, chosen: Records) -> None:
        """`block` holds the evidence on the `chosen` requests."""
        objective = self._objective
        if objective.of_flows:
            flows = [flow for flow in chosen.flows if objective.selection.route in ("", flow.route)]
            for (_, values), own in self._sorted(flows).items():
                values.add(floats(_flow_ms(flow, objective.metric) for flow in own), len(own))
            return
        chunks = {(trace.end_ns, trace.id): trace.chunk_ns for trace in chosen.traces}
        for (group, values), own in self._sorted(list(filter(objective.selection.holds, chosen.requests))).items():
            ms = floats(measure(request)[blamed_metric(objective)] for request in own)
            if objective.metric == "itl":
                values.add_gaps(own, chunks)
            else:
                values.add(ms, len(own))
            if own[0].outcome == "completed":
                self._diagnose(self._misses[group], block, own, ms)
            elif own[0].outcome == "failed":
                _note_failures(self._misses[group].failures, own)
            elif objective.metric == "ttft":
                silent = (
                    each for each, first in zip(own, ms, strict=True) if np.isnan(first) and not each.output_tokens
                )
                values.waits.add(floats(measure(request)["e2e"] for request in silent))

    def entries(self) -> list[Json]:
        objective, sums, percentiles = self._objective, [], {}
        for group, outcomes in self._groups.items():
            if found := outcomes["completed"].percentiles(objective.level):
                percentiles[group] = found
            bad_from_ms = objective.bad_from_ms(found.median_ms if found else None)
            sums += [Sums(0, group, outcome, *values.sums(bad_from_ms)) for outcome, values in outcomes.items()]
        entries = judge(objective, sums, percentiles)
        for entry in entries:
            if entry["state"] == "missed":
                entry["why"] = why_missed(objective, entry, self._misses[entry["group"]])
        return entries

    def _sorted(self, rows: list[Any]) -> dict[tuple[str, "_Values"], list[Any]]:
        """By group and outcome. While there is room for more groups, the block's largest get it."""
        names = [_group(row, self._objective.by) for row in rows]
        for name, _ in Counter(names).most_common():
            has_room = name in self._groups or len(self._groups) < MAX_GROUPS
            self._groups.setdefault(name if has_room else OTHER_GROUPS, defaultdict(lambda: _Values(self._scratch)))
        kept = (name if name in self._groups else OTHER_GROUPS for name in names)
        pairs = grouped(zip(kept, rows, strict=True), lambda pair: (pair[0], pair[1].outcome))
        return {(name, self._groups[name][outcome]): [row for _, row in own] for (name, outcome), own in pairs.items()}

    def _diagnose(self, misses: Misses, block: Records, requests: list[Request], ms: Array) -> None:
        """Only a sample of those that broke the limit. For a ratio, the block's median stands in for the final one."""
        if np.isnan(ms).all():
            return
        objective, most = self._objective, max(MAX_DIAGNOSED // len(self._groups), 20)
        slow = np.flatnonzero(ms >= objective.bad_from_ms(float(np.nanmedian(ms))))
        picked = [requests[index] for index in slow[:: math.ceil(slow.size / most) or 1]]
        misses.verdicts += verdicts_on(block, picked, lambda _: None)
        misses.verdicts = misses.verdicts[:: math.ceil(len(misses.verdicts) / (10 * most)) or 1]
        misses.processes = block.processes or misses.processes


class _Values:
    """Of one group and outcome. Gaps are exact if every request's chunks were kept, and otherwise sketched."""

    def __init__(self, scratch: Scratch) -> None:
        self.waits = Pieces(scratch)  # How long each request without a first token lasted.
        self._column, self._pieces = Column(scratch), Pieces(scratch)
        self._requests, self._bins, self._exact = 0, Counter[int](), True

    def add(self, ms: Array, requests: int) -> None:
        self._requests += requests
        self._column.add(ms)
        self._pieces.add(ms)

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
            return self._requests, self._bins.total(), over_in_sketch(self._bins, bad_from_ms), 0
        over, unanswered = (sum(int(np.sum(ms >= bad_from_ms)) for ms in each) for each in (self._pieces, self.waits))
        return self._requests, self._column.count, over, unanswered


def _group(row: Any, by: str) -> str:
    if by.startswith(LABEL_PREFIX):
        return str(row.labels.get(by.removeprefix(LABEL_PREFIX), ""))
    return shape_name(shape_of(row)) if by == "shape" else getattr(row, by) if by else ""


def _flow_ms(flow: Flow, metric: str) -> float | None:
    phase = metric.partition(".")[2]
    return (
        dict(zip(flow.phases, flow.phase_ms, strict=True)).get(phase) if phase else (flow.end_ns - flow.start_ns) / 1e6
    )


def _note_failures(failures: Counter[str], requests: list[Request]) -> None:
    for reason in (failure_reason(request.http_status, request.finish_reason) for request in requests):
        if reason in failures or len(failures) < MAX_FAILURE_REASONS:
            failures[reason] += 1
