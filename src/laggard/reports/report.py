"""How bad is the tail, where, and why."""

from collections.abc import Sequence

from laggard.records.answers.figures import Latencies
from laggard.records.answers.health import Behind
from laggard.records.answers.objectives import ReportedResult
from laggard.records.answers.report import (
    BaseReport,
    Gpu,
    Headed,
    Headline,
    Incident,
    Reading,
    ReportBody,
    TailAnalysis,
)
from laggard.records.latency import METRICS
from laggard.records.objectives import Objective
from laggard.records.shapes import shape_bounds
from laggard.records.summary import GpuSummary, Latency, Summary
from laggard.records.throttle import throttle_reasons
from laggard.reports.figures import figures
from laggard.reports.fixing import FindFix, settled_headline
from laggard.reports.flows import describe_flows
from laggard.reports.hit import who_was_hit
from laggard.reports.load import describe_load
from laggard.reports.requests import describe_request
from laggard.reports.tail.causes import describe_tail
from laggard.reports.visibility import not_visible

MAX_FAILURES = 5


def build_report(
    summary: Summary,
    behind: Sequence[Behind] = (),
    objectives: Sequence[ReportedResult] = (),
    alerts: Sequence[Incident] = (),
    asked: Sequence[Objective] = (),
    find_fix: FindFix | None = None,
    tail: TailAnalysis | None = None,
) -> BaseReport:
    """`objectives` are the results of those that were `asked`. Without `find_fix`, advice stays in words."""
    verdicts = {(verdict.end_ns, verdict.id): verdict for verdict, _ in summary.verdicts}
    report: ReportBody = {
        "requests": summary.outcomes["completed"],
        "failed": summary.outcomes["failed"],
        "cancelled": summary.outcomes["cancelled"],
        "running": summary.running,
        "failures": dict(sorted(summary.failures.items(), key=lambda pair: (-pair[1], pair[0]))[:MAX_FAILURES]),
        "first_ns": summary.first_ns if summary.clocks <= {"epoch"} else None,
        "last_ns": summary.last_ns if summary.clocks <= {"epoch"} else None,
        "sources": sorted(summary.sources),
        "models": sorted({process.model for process in summary.processes if process.model}),
        "objectives": list(objectives),
        "alerts": list(alerts),
        "changes": summary.changes,
        "load": describe_load(summary.served, summary.work, summary.processes),
        "recording": " ".join(sorted({process.recording for process in summary.processes} - {""})) or None,
        "percentiles": "sketch" if summary.from_rollups else "exact",
        "itl_percentiles": "sketch" if "itl" in summary.latency and not summary.exact_itl else "exact",
        "network": {"client": "client-side", "server": "server-side"}.get("+".join(summary.observers), "mixed")
        if summary.observers
        else None,
        "latency_ms": _latency(summary.latency),
        "mean_ms": {name: round(ms, 3) for name, ms in summary.mean_ms.items()},
        "tail_mean_ms": {name: round(ms, 3) for name, ms in summary.tail_ms.items()},
        "shapes": [
            {**shape_bounds(shape), "requests": metrics["e2e"].count, "latency_ms": _latency(metrics)}
            for shape, metrics in sorted(summary.shapes.items())
            if "e2e" in metrics
        ],
        **(tail or describe_tail(summary)),
        "flows": describe_flows(summary.routes),
        "ranks": [
            {
                "replica": rank.replica,
                "rank": rank.rank,
                "gpu": rank.gpu or None,
                "steps": rank.steps,
                "step_ms": figures(rank.step) if rank.step else None,
                "collective_ms": figures(rank.collective) if rank.collective else None,
            }
            for rank in sorted(summary.ranks, key=lambda rank: (rank.replica, rank.rank))
        ],
        "gpus": [_gpu(gpu, summary) for gpu in sorted(summary.gpus, key=lambda g: (g.host, g.index or 0, g.uuid))],
        "slowest": [
            describe_request(request, verdicts.get((request.end_ns, request.id))) for request in summary.slowest
        ],
        "behind": list(behind),
        "dropped": dict(sorted(summary.drops.items())),
        "dropped_requests": summary.dropped_requests,
        "not_visible": not_visible(summary),
    }
    opening = settled_headline(report, asked, find_fix)
    return {**_headed(opening), **report, "hit": who_was_hit(report, opening, summary.verdicts, asked)}


def _headed(headline: Headline) -> Headed:
    finding, fix = headline["finding"], headline["fix"]
    return {"summary": f"{finding} Fix: {fix}" if fix else finding, "headline": headline}


def reword_finding(report: Headed, finding: str) -> None:
    """For a report that has no requests to speak of."""
    report.update(_headed({**report["headline"], "missed": finding, "finding": finding}))


def warn_first(report: Headed, sentence: str) -> None:
    old = report["headline"]
    warning = f"{sentence} {old['warning'] or ''}".strip()
    report.update(_headed({**old, "warning": warning, "finding": f"{sentence} {old['finding']}"}))


def _latency(latency: Latency) -> Latencies:
    return {metric: figures(latency[metric]) for metric in METRICS if metric in latency}


def _gpu(gpu: GpuSummary, summary: Summary) -> Gpu:
    events = [(kind, code, count) for (uuid, kind, code), count in summary.gpu_events.items() if uuid == gpu.uuid]
    events.sort(key=str)
    # A counter shows throttling that fell between two readings.
    throttling = throttle_reasons(gpu.throttle_mask) or [name for name, ns in gpu.throttled_ns.items() if ns]
    return {
        "uuid": gpu.uuid,
        "name": gpu.name,
        "host": gpu.host,
        "index": gpu.index,
        "ranks": sorted({rank.rank for rank in summary.ranks if rank.gpu == gpu.uuid}),
        "samples": gpu.samples,
        "sm_clock_mhz": _reading(*gpu.readings["sm_clock_mhz"]),
        "memory_clock_mhz": _reading(*gpu.readings["memory_clock_mhz"]),
        "temperature_c": _reading(*gpu.readings["temperature_c"]),
        "power_w": _reading(*gpu.readings["power_w"]),
        "power_limit_w": _reading(*gpu.readings["power_limit_w"]),
        "utilization_percent": _reading(*gpu.readings["utilization_percent"]),
        "memory_used_bytes": _reading(*gpu.readings["memory_used_bytes"]),
        "throttle_reasons": None if gpu.throttle_mask is None else throttle_reasons(gpu.throttle_mask),
        "throttled_ms": {name: None if ns is None else ns / 1e6 for name, ns in gpu.throttled_ns.items()},
        "events": [{"kind": kind, "code": code, "count": count} for kind, code, count in events],
        "trouble": [f"{kind} {code}" if code else kind for kind, code, _ in events] + throttling,
    }


def _reading(least: float | None, median: float | None, most: float | None) -> Reading | None:
    if least is None or median is None or most is None:
        return None
    return {"min": least, "p50": round(median, 3), "max": most}
