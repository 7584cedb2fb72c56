"""Fills in a Summary from records in memory, for files."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from laggard.records.groups import grouped
from laggard.records.latency import PER_REQUEST, PHASES, gaps_ns, measure
from laggard.records.rows import TABLES, GpuSample, RankStep, Records, Request
from laggard.records.shapes import shape_of
from laggard.records.summary import (
    EVIDENCE,
    GPU_READINGS,
    LEVELS,
    MAX_FLOWS,
    SLOWEST,
    THROTTLE_COUNTERS,
    WHOLE_WITHIN_MS,
    Distribution,
    GpuSummary,
    Latency,
    RankSummary,
    Summary,
    TimeRange,
    failure_reason,
)

Measured = tuple[Request, dict[str, float | None]]


def summarize(everything: Records, time: TimeRange) -> Summary:
    """Rows must be in time order."""
    records = Records(
        **{name: [r for r in rows if time.holds(getattr(r, TABLES[name].time))] for name, rows in everything.tables()}
    )
    completed = [(request, measure(request)) for request in records.requests if request.outcome == "completed"]
    gaps = {(trace.end_ns, trace.id): gaps_ns(trace.chunk_ns) for trace in records.traces}
    exact_itl = all((request.end_ns, request.id) in gaps for request, _ in completed if request.gap_bins)
    summary = Summary(
        outcomes=Counter(request.outcome for request in records.requests),
        observers={request.observer for request in records.requests},
        sources={source for request in records.requests for source in request.sources},
        clocks={request.clock for request in records.requests},
        failures=Counter(
            failure_reason(each.http_status, each.finish_reason)
            for each in records.requests
            if each.outcome == "failed"
        ),
        flows=records.flows[:: len(records.flows) // MAX_FLOWS + 1],
        flow_count=len(records.flows),
        first_ns=min((request.start_ns for request in records.requests), default=None),
        last_ns=max((request.end_ns for request in records.requests), default=None),
        exact_itl=exact_itl,
        latency=_latency(completed, gaps if exact_itl else None),
        slowest=sorted((request for request, _ in completed), key=lambda r: r.start_ns - r.end_ns)[:SLOWEST],
        ranks=[_rank(rows) for rows in grouped(records.ranks, lambda row: (row.replica, row.rank)).values()],
        gpus=[_gpu(rows) for rows in grouped(records.gpus, lambda row: row.uuid).values()],
        gpu_events=Counter((event.uuid, event.kind, event.code) for event in records.gpu_events),
        verdicts=[(verdict, 1) for verdict in records.verdicts if verdict.outcome == "completed"],
        processes=_latest(records, "processes"),
        agents=_latest(records, "agents"),
        tables={name for name in EVIDENCE if getattr(records, name)},
    )
    for shape, members in grouped(completed, lambda pair: shape_of(pair[0])).items():
        summary.shapes[shape] = _latency(members, gaps if exact_itl else None)
    for drop in records.drops:
        summary.drops[drop.stage] += drop.count
    if e2e := summary.latency.get("e2e"):
        summary.mean_ms, summary.tail_ms = (_means(completed, from_ms) for from_ms in (0, e2e.at("p99")))
    return summary


def _means(requests: list[Measured], from_ms: float) -> dict[str, float]:
    chosen = [ms for _, ms in requests if (ms["e2e"] or 0) >= from_ms - 1e-9]
    chosen = [ms for ms in chosen if (ms["e2e"] or 0) - sum(ms[phase] or 0 for phase in PHASES) < WHOLE_WITHIN_MS]
    known = {name: [value for ms in chosen if (value := ms[name]) is not None] for name in ("e2e", *PHASES)}
    return {name: sum(values) / len(chosen) for name, values in known.items() if values}


def _distribution(values: Iterable[float | None], per_ms: float = 1) -> Distribution | None:
    known = np.array([value for value in values if value is not None], dtype=float) / per_ms
    if not known.size:
        return None
    return Distribution(known.size, np.quantile(known, list(LEVELS.values())).tolist(), float(known.max()))


def _latency(requests: list[Measured], gaps: dict[tuple[int, str], list[int]] | None) -> Latency:
    found = {metric: _distribution(ms[metric] for _, ms in requests) for metric in PER_REQUEST}
    if gaps is not None:
        found["itl"] = _distribution((gap for each, _ in requests for gap in gaps.get((each.end_ns, each.id), ())), 1e6)
    elif longest := found["max_gap"]:
        bins: Counter[int] = Counter()
        for request, _ in requests:
            bins.update(dict(zip(request.gap_bins, request.gap_counts, strict=True)))
        found["itl"] = Distribution.from_sketch(bins, longest.max_ms) if bins else None
    return {metric: distribution for metric, distribution in found.items() if distribution}


def _rank(rows: list[RankStep]) -> RankSummary:
    step, collective = (_distribution((getattr(r, name) for r in rows), 1e6) for name in ("step_ns", "collective_ns"))
    return RankSummary(rows[-1].replica, rows[-1].rank, rows[-1].gpu, len(rows), step, collective)


def _gpu(rows: list[GpuSample]) -> GpuSummary:
    def known(name: str) -> list[Any]:
        return [value for row in rows if (value := getattr(row, name)) is not None]

    def spread(values: list[float]) -> tuple[float | None, ...]:
        return (min(values), float(np.median(values)), max(values)) if values else (None, None, None)

    def rise(totals: list[int]) -> int | None:
        steady = len(totals) > 1 and totals[0] == min(totals) and totals[-1] == max(totals)
        return totals[-1] - totals[0] if steady else None

    masks, last = known("throttle_mask"), rows[-1]
    return GpuSummary(
        last.uuid,
        last.name,
        last.host,
        last.index,
        len(rows),
        readings={name: spread(known(name)) for name in GPU_READINGS},
        throttle_mask=int(np.bitwise_or.reduce(masks)) if masks else None,
        throttled_ns={name: rise(known(f"{name}_ns_total")) for name in THROTTLE_COUNTERS},
    )


def _latest(records: Records, table: str) -> list[Any]:
    groups = grouped(getattr(records, table), lambda row: TABLES[table].identity(row)[1:])
    return sorted((rows[-1] for rows in groups.values()), key=TABLES[table].identity)
