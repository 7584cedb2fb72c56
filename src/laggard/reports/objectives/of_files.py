"""Judges an objective on files, a block of records at a time."""

import heapq
from collections import Counter, defaultdict
from itertools import compress
from typing import Any

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.blocks import RecordBlock
from laggard.records.answers.objectives import RangeResult
from laggard.records.counting import Misses, Percentiles, Sums, over_in_sketch
from laggard.records.flows import total_ms
from laggard.records.groups import grouped
from laggard.records.ids import int_hash64
from laggard.records.latency import chunk_times, measure
from laggard.records.objectives import MAX_DIAGNOSED, MAX_GROUPS, OTHER_GROUPS, Objective
from laggard.records.rows import TABLES, Flow, Process, Records, Request, Verdict
from laggard.records.selection import Selection
from laggard.records.sketch import quantiles_ns
from laggard.records.summary import TimeRange, failure_reason
from laggard.reports.figures import exact_gaps, gap_sketch
from laggard.reports.objectives.verdict import blamed_metric, group_of, in_range, judge, limit_of, why_missed
from laggard.reports.of_files.columns import Column, Scratch, Spill
from laggard.reports.of_files.summary import MAX_FAILURE_REASONS, verdicts_on

MAX_KEPT_APART = 20 * MAX_GROUPS  # Which groups are the largest is known only at the end.
LEEWAY = 1.25  # A ratio's limit follows from the final median, which may be this many times a block's, or the inverse.


class ObjectiveTally:
    """Judges one objective. It keeps every value in `scratch`, since a ratio's limit is known only at the end."""

    def __init__(self, objective: Objective, scratch: Scratch) -> None:
        self._objective = objective
        # By group, then by outcome.
        self._groups = defaultdict[str, defaultdict[str, _Values]](lambda: defaultdict(lambda: _Values(scratch)))
        self._samples: defaultdict[str, MissSample] = defaultdict(lambda: MissSample(objective, scratch))
        self._failures: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._processes: list[Process] = []
        self._usual: list[Verdict] = []  # Those with the lowest lots, in the blocks that have bad requests.
        self._running: list[Request] = []
        self._span: TimeRange | None = None  # From the first request's end to the last one's.

    def add(self, block: RecordBlock, chosen: Records) -> None:
        """`block` holds the evidence on the `chosen` requests."""
        objective = self._objective
        if objective.of_flows:
            flows = [flow for flow in chosen.flows if objective.selection.route in ("", flow.route)]
            for (_, values), own in self._grouped(flows).items():
                values.add(floats(_flow_ms(flow, objective.metric) for flow in own), len(own))
            return
        self._running += chosen.running
        chunks, picked = chunk_times(chosen.traces), dict[str, list[Request]]()
        for (group, values), own in self._grouped(list(filter(objective.selection.holds, chosen.requests))).items():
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
                silent = (each for each in compress(own, np.isnan(ms)) if not each.output_tokens)
                values.waits.add(floats(measure(request)["e2e"] for request in silent))
        wanted = [request for own in picked.values() for request in own]
        usual = self._usual_among(chosen.requests) if wanted else []
        once = {(request.end_ns, request.id): request for request in wanted + usual}
        judged = verdicts_on(block, list(once.values()), lambda _: None)
        verdicts = {(verdict.end_ns, verdict.id): verdict for verdict in judged}
        self._usual += [verdicts[key] for each in usual if (key := (each.end_ns, each.id)) in verdicts]
        self._usual = heapq.nsmallest(MAX_DIAGNOSED, self._usual, key=_lot)
        for group in picked:
            self._samples[group].keep(verdicts)
        self._processes = block.processes

    def entries(self) -> list[RangeResult]:
        objective, sums, percentiles = self._objective, [], {}
        self._pool_the_smallest_groups()
        for group, outcomes in self._groups.items():
            if found := outcomes["completed"].percentiles(objective.level):
                percentiles[group] = found
            bad_from_ms = limit_of(objective, percentiles, group)
            sums += [Sums(0, group, outcome, *values.sums(bad_from_ms)) for outcome, values in outcomes.items()]
        entries = in_range(objective, judge(objective, sums, percentiles, self._running), self._span)
        for entry in entries:
            if entry["state"] == "missed":
                group, misses = entry["group"], Misses()
                if group != OTHER_GROUPS:
                    verdicts = self._samples[group].verdicts(limit_of(objective, percentiles, group))
                    judged_share = 1 if verdicts else None  # A request that has no verdict is given one.
                    misses = Misses(verdicts, self._failures[group], self._processes, judged_share, self._usual)
                entry["judged_share"] = misses.judged_share
                entry["why"] = why_missed(objective, entry, misses)
        return entries

    def _usual_among(self, requests: list[Request]) -> list[Request]:
        selection = Selection(self._objective.selection.model, self._objective.selection.replica)
        own = (each for each in requests if each.outcome == "completed" and selection.holds(each))
        known: list[Request | Verdict] = [*self._usual, *own]
        return [each for each in heapq.nsmallest(MAX_DIAGNOSED, known, key=_lot) if isinstance(each, Request)]

    def _grouped(self, rows: list[Any]) -> dict[tuple[str, "_Values"], list[Any]]:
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
        gaps = exact_gaps(requests, chunks)
        self._exact &= gaps is not None
        self._bins.update(gap_sketch(requests))
        self.add(np.concatenate(gaps or [np.empty(0)]), len(requests))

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


def _lot(row: Request | Verdict) -> int:
    """A repeatable random number. Keeping the rows with the lowest gives an even sample."""
    return int_hash64(row.end_ns)


def _flow_ms(flow: Flow, metric: str) -> float | None:
    phase = metric.partition(".")[2]
    return dict(zip(flow.phases, flow.phase_ms, strict=True)).get(phase) if phase else total_ms(flow)


def _note_failures(failures: Counter[str], requests: list[Request]) -> None:
    for reason in (failure_reason(request.http_status, request.finish_reason) for request in requests):
        if reason in failures or len(failures) < MAX_FAILURE_REASONS:
            failures[reason] += 1


class MissSample:
    """Of one group's requests that broke the limit, the MAX_DIAGNOSED with the lowest lots, as in the store."""

    def __init__(self, objective: Objective, scratch: Scratch) -> None:
        self._objective = objective
        self._lowest_lots: list[int] = []
        self._picked_ms: dict[tuple[int, str], float] = {}
        self._kept = Spill[list[tuple[Verdict, float]]](scratch)  # Each with the figure that the limit is on.

    def pick(self, completed: list[Request], ms: Array) -> list[Request]:
        """Those of a block that may be in the sample. Give their verdicts to `keep` before the next block."""
        if np.isnan(ms).all():
            return []
        bad_from_ms = self._objective.bad_from_ms(float(np.nanmedian(ms)))
        leeway = LEEWAY if self._objective.is_ratio else 1
        near = np.flatnonzero(ms >= bad_from_ms / leeway).tolist()
        lots = {place: int_hash64(completed[place].end_ns) for place in near}
        bad_lots = [lot for place, lot in lots.items() if ms[place] >= bad_from_ms * leeway]
        self._lowest_lots = heapq.nsmallest(MAX_DIAGNOSED, self._lowest_lots + bad_lots)
        if len(self._lowest_lots) == MAX_DIAGNOSED:
            near = [place for place in near if lots[place] <= self._lowest_lots[-1]]
        self._picked_ms = {(completed[place].end_ns, completed[place].id): float(ms[place]) for place in near}
        return [completed[place] for place in near]

    def keep(self, verdicts: dict[tuple[int, str], Verdict]) -> None:
        if kept := [(verdicts[key], ms) for key, ms in self._picked_ms.items() if key in verdicts]:
            self._kept.add(kept)
        self._picked_ms = {}

    def verdicts(self, bad_from_ms: float) -> list[Verdict]:
        bad = (verdict for kept in self._kept for verdict, ms in kept if ms >= bad_from_ms)
        lowest = heapq.nsmallest(MAX_DIAGNOSED, bad, key=_lot)
        return sorted(lowest, key=TABLES["verdicts"].identity)
