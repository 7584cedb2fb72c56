"""Which requests were slow, where one request's time went, and what surrounded it."""

from collections.abc import Sequence
from typing import Literal

from laggard.records.answers.request import (
    Batch,
    GapsBySize,
    GapsInTime,
    RequestInContext,
    SlowList,
    SlowRequest,
    Stretch,
    TypicalRequest,
)
from laggard.records.latency import gaps_ns
from laggard.records.legs import has_legs, lacks_decode_leg, own_rows
from laggard.records.rows import Request, Verdict
from laggard.records.selection import Selection
from laggard.records.sketch import bin_ms, quantiles_ns
from laggard.records.summary import TimeRange
from laggard.records.verdicts import OWN, Charge, charges_of
from laggard.reports import batch
from laggard.reports.figures import gap_sketch
from laggard.reports.requests import describe_request, describe_trace
from laggard.store import read
from laggard.store.database import Database
from laggard.store.queries import slow

MAX_STEPS, MAX_JOINS = 5000, 50_000  # Past either, the batch is shown for a part of the request.
MAX_READ_STEPS = 12_000  # Steps may crowd into that part, and are read from the full one before it.
MAX_GAPS = 600


def slow_list(database: Database, time: TimeRange, selection: Selection, asked: slow.Listing) -> SlowList:
    total, ranked = (slow.running if asked.outcome == "running" else slow.ranked)(database, time, selection, asked)
    requests = [request for request, _ in ranked]
    traces, verdicts = (read.attached(database, table, requests) for table in ("traces", "verdicts"))

    def listed(request: Request, lost_ms: float | None) -> SlowRequest:
        trace, verdict = traces.get((request.end_ns, request.id)), verdicts.get((request.end_ns, request.id))
        return {**describe_request(request, verdict), "kept": trace and trace.reason, "cause_ms": lost_ms}

    return {"requests": [listed(*each) for each in ranked], "total": total}


def in_context(database: Database, request: Request) -> RequestInContext:
    """One request with its stretches, its gaps, a typical one of its shape and the batch around it."""
    trace, verdict = read.trace_and_verdict(database, request)
    charges, before = charges_of(verdict) if verdict else [], None
    around, token_ns = None, list[int]()
    if not lacks_decode_leg(request):
        served = own_rows(request)[-1] if has_legs(request) else request
        around, token_ns = _around(database, served, verdict, _blaming(charges, False), request.start_ns)
    if has_legs(request) and (leg := slow.prefill_leg(database, request)):
        origin_ns = request.start_ns + leg.end_ns - (request.prefill_end_ns or leg.end_ns)  # On that leg's own clock.
        before, _ = _around(database, leg, None, _blaming(charges, True), origin_ns)
    if trace and len(trace.chunk_ns) > 1:
        gaps: GapsInTime | GapsBySize | None = gaps_in_time(request, trace.chunk_ns, "trace")
    elif len(token_ns) > 1:
        gaps = gaps_in_time(request, token_ns, "steps")
    else:
        gaps = gaps_by_size(request)
    return {
        **describe_trace(request, None, verdict),
        "kept": trace.reason if trace else None,
        "stretches": stretches(request, verdict) if verdict else [],
        "gaps": gaps,
        "typical": _typical(database, request),
        "batch": around,
        "prefill_batch": before,
    }


def _blaming(charges: list[Charge], on_prefill: bool) -> list[Charge]:
    """With only the culprits on one leg."""
    return [
        {**each, "culprits": [it for it in each.get("culprits", ()) if ("leg" in it) == on_prefill]} for each in charges
    ]


def _typical(database: Database, request: Request) -> TypicalRequest | None:
    if not (found := slow.typical(database, request)):
        return None
    median, count = found
    gap_ms = quantiles_ns(gap_sketch([median]), [0.5])[0] / 1e6 if median.gap_bins else None
    return {**describe_trace(median, None, None), "median_of": count, "gap_ms": gap_ms}


def _around(
    database: Database, request: Request, verdict: Verdict | None, charges: list[Charge], origin_ns: int
) -> tuple[Batch | None, list[int]]:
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
    described = batch.describe_batch(request, members, charges, window, origin_ns)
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


def stretches(request: Request, verdict: Verdict) -> list[Stretch]:
    """Up to the first token, the longest gap and the rest, each with its `spans` in ms and its `parts` by cause.

    The rest lies on both sides of the gap, and is one stretch because the verdict does not say how its parts divide.
    """
    left = dict(zip(verdict.causes, verdict.cause_ms, strict=True))
    found, rest = [], [0.0, verdict.latency_ms]

    def take(name: str, start_ms: float, end_ms: float, cause_ms: Sequence[float]) -> None:
        parts = dict(zip(verdict.causes, cause_ms, strict=True))
        found.append(_stretch(name, [(start_ms, end_ms)], parts))
        left.update({cause: max(0.0, left[cause] - ms) for cause, ms in parts.items()})

    if verdict.ttft_ms:
        take("ttft", 0, verdict.ttft_ms, verdict.cause_ttft_ms)
        rest[0] = verdict.ttft_ms
    if request.max_gap_end_ns and verdict.max_gap_ms:
        end_ms = (request.max_gap_end_ns - request.start_ns) / 1e6
        start_ms = end_ms - verdict.max_gap_ms
        if rest[0] - 1e-3 <= start_ms and end_ms <= rest[1]:
            take("max_gap", start_ms, end_ms, verdict.cause_gap_ms)
            rest[1:1] = [start_ms, end_ms]
    if spans := [(start, end) for start, end in zip(rest[::2], rest[1::2], strict=True) if end - start > 1e-3]:
        found.append(_stretch("rest" if found else "e2e", spans, left))
    return found


def _stretch(name: str, spans: list[tuple[float, float]], parts: dict[str, float]) -> Stretch:
    ms, caused_ms = sum(end - start for start, end in spans), sum(parts.values())
    # Each figure is judged by itself, so what the others leave of the whole may be a little more than the rest.
    fits = min(1.0, ms / caused_ms) if caused_ms else 1.0
    parts = {OWN: ms - caused_ms * fits} | {cause: part * fits for cause, part in parts.items()}
    shown = {cause: round(part, 3) for cause, part in parts.items() if part >= 1e-3}
    return {"stretch": name, "spans": spans, "ms": ms, "parts": shown}


def gaps_in_time(request: Request, token_ns: Sequence[int], source: Literal["trace", "steps"]) -> GapsInTime:
    """Each gap, at the moment it ended. Of many, the longest of every few in a row."""
    gaps = list(zip(gaps_ns(token_ns), token_ns[1:], strict=True))
    every = -(-len(gaps) // MAX_GAPS)
    shown = [max(gaps[first : first + every]) for first in range(0, len(gaps), every)]
    return {
        "source": source,
        "longest_of": every,
        "at_ms": [(t_ns - request.start_ns) / 1e6 for _, t_ns in shown],
        "gap_ms": [gap / 1e6 for gap, _ in shown],
    }


def gaps_by_size(request: Request) -> GapsBySize | None:
    """From its sketch, which keeps no order."""
    if not request.gap_bins:
        return None
    return {"source": "sketch", "gap_ms": list(map(bin_ms, request.gap_bins)), "counts": request.gap_counts}
