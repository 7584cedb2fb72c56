"""Which requests were slow, and what surrounded one of them."""

from laggard.records.answers.request import (
    Batch,
    GapsBySize,
    GapsInTime,
    RequestInContext,
    SlowList,
    SlowRequest,
    TypicalRequest,
)
from laggard.records.rows import Request, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.verdicts import DIVIDED, charges_of
from laggard.reports import batch, waterfall
from laggard.reports.requests import describe_request, describe_trace
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries import slow

MAX_STEPS, MAX_JOINS = 5000, 50_000  # Past either, the batch is shown for a part of the request.
MAX_READ_STEPS = 12_000  # Steps may crowd into that part, and are read from the full one before it.


def slow_list(
    database: Database, time: TimeRange, selection: Selection, outcome: str, metric: str, cause: str, limit: int
) -> SlowList:
    if outcome == "running":
        requests = slow.running(database, time, selection, limit)
    elif cause:
        requests = slow.most_delayed(database, time, selection, outcome, metric, cause, limit)
    else:
        requests = read.slowest(database, time, metric, limit, outcome, selection)
    traces, verdicts = (read.attached(database, table, requests) for table in ("traces", "verdicts"))

    def listed(request: Request) -> SlowRequest:
        trace, verdict = traces.get((request.end_ns, request.id)), verdicts.get((request.end_ns, request.id))
        cause_ms = None
        if verdict and cause in verdict.causes:
            _, by_cause = DIVIDED[metric]
            cause_ms = getattr(verdict, by_cause)[verdict.causes.index(cause)]
        return {**describe_request(request, verdict), "kept": trace and trace.reason, "cause_ms": cause_ms}

    return {"requests": list(map(listed, requests))}


def in_context(database: Database, request: Request) -> RequestInContext:
    """One request with its stretches, its gaps, a typical one of its shape and the batch around it."""
    trace, verdict = (
        read.attached(database, table, [request]).get((request.end_ns, request.id)) for table in ("traces", "verdicts")
    )
    around, token_ns = _around(database, request, verdict)
    if trace and len(trace.chunk_ns) > 1:
        gaps: GapsInTime | GapsBySize | None = waterfall.gaps_in_time(request, trace.chunk_ns, "trace")
    elif len(token_ns) > 1:
        gaps = waterfall.gaps_in_time(request, token_ns, "steps")
    else:
        gaps = waterfall.gaps_by_size(request)
    return {
        **describe_trace(request, None, verdict),
        "kept": trace and trace.reason,
        "stretches": waterfall.stretches(request, verdict) if verdict else [],
        "gaps": gaps,
        "typical": _typical(database, request),
        "batch": around,
    }


def _typical(database: Database, request: Request) -> TypicalRequest | None:
    if not (found := slow.typical(database, request)):
        return None
    median, count = found
    return {**describe_trace(median, None, None), "median_of": count, "gap_ms": waterfall.median_gap_ms(median)}


def _around(database: Database, request: Request, verdict: Verdict | None) -> tuple[Batch | None, list[int]]:
    """Also the times of its tokens, if steps show them all."""
    if request.clock == "none":
        return None, []
    life = window = TimeRange(request.start_ns, request.end_ns)
    steps, token_ns = [], []
    if served := slow.scheduler_of(database, request):
        scheduler, count, joins = served
        window = _worst_part(request, verdict, min(1, MAX_STEPS / count, MAX_JOINS / max(joins, 1)))
        steps = slow.steps(database, request.replica, scheduler, window, MAX_READ_STEPS)
        if len(steps) == MAX_READ_STEPS:
            window = window._replace(end_ns=max(window.start_ns, min(window.end_ns, steps[-1].end_ns)))
    others = slow.neighbours(database, request, window, by_model=not steps)
    members = batch.from_steps(request, others, steps) if steps else batch.from_overlap(request, others)
    unbroken = bool(steps) and steps[-1].step - steps[0].step == len(steps) - 1
    if unbroken and window == life and len(request.sequences) == 1:
        token_ns = batch.token_times(request, members, steps)
    described = batch.describe_batch(request, members, charges_of(verdict) if verdict else [], window)
    return {
        **described,
        "from_steps": bool(steps),
        "whole": window == life,
        "steps_lost": bool(steps) and not unbroken,
        "capped": len(others) >= slow.MAX_NEIGHBOURS,
    }, token_ns


def _worst_part(request: Request, verdict: Verdict | None, share: float) -> TimeRange:
    """Around its longest gap if it lost more there than before its first token; otherwise from its start."""
    if share >= 1:
        return TimeRange(request.start_ns, request.end_ns)
    length_ns, start_ns = round((request.end_ns - request.start_ns) * share), request.start_ns
    if verdict and request.max_gap_end_ns and sum(verdict.cause_gap_ms) > sum(verdict.cause_ttft_ms):
        middle_ns = request.max_gap_end_ns - (request.max_gap_ns or 0) // 2
        start_ns = max(start_ns, min(middle_ns - length_ns // 2, request.end_ns - length_ns))
    return TimeRange(start_ns, start_ns + length_ns)
