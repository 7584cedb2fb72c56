"""One request, as a reader wants it."""

from laggard.diagnosis import story
from laggard.records.answers.request import Chunks, MainCause, PhaseSpan, RequestFacts, TracedRequest
from laggard.records.latency import gaps_ns, measure, spans
from laggard.records.legs import own_rows
from laggard.records.rows import Request, Trace, Verdict
from laggard.records.verdicts import OWN_WORK, charges_of, culprit_name


def describe_request(request: Request, verdict: Verdict | None) -> RequestFacts:
    return {
        "id": request.id,
        "outcome": request.outcome,
        "start_ns": request.start_ns,
        "end_ns": request.end_ns,
        "observer": request.observer,
        "model": request.model or None,
        "replica": request.replica or None,
        "route": request.route or None,
        "tenant": request.tenant or None,
        "labels": request.labels,
        "gpus": request.gpus,
        "trace_id": request.trace_id or None,
        "finish_reason": request.finish_reason or None,
        "http_status": request.http_status,
        "request_bytes": request.request_bytes,
        "prompt_tokens": request.prompt_tokens,
        "output_tokens": request.output_tokens,
        "cached_tokens": request.cached_tokens,
        "preemptions": request.preemptions,
        "attempts": request.attempts,
        "sources": request.sources,
        "latency_ms": measure(request),
        "main_cause": _main_cause(verdict) if verdict else None,
    }


def _main_cause(verdict: Verdict) -> MainCause:
    """`own work` if that was the largest part."""
    if not verdict.causes or verdict.own_ms >= verdict.cause_ms[0]:
        return {"cause": OWN_WORK, "ms": verdict.own_ms, "culprit": None}
    charge = charges_of(verdict)[0]
    culprit = next(map(culprit_name, charge.get("culprits", ())), None)
    return {"cause": charge["cause"], "ms": charge["ms"], "culprit": culprit}


def describe_trace(request: Request, trace: Trace | None, verdict: Verdict | None) -> TracedRequest:
    """Every request has spans; only a kept trace has chunks."""
    return {
        **describe_request(request, verdict),
        "verdict": story.explain(verdict) if verdict else None,
        "spans": _spans(request, request.start_ns),
        "legs": [
            {"leg": leg.leg, "id": leg.id, "replica": leg.replica or None, "spans": _spans(leg, request.start_ns)}
            for leg in own_rows(request)
        ],
        "trace": _chunks(trace, request.start_ns) if trace else None,
    }


def _spans(request: Request, origin_ns: int) -> list[PhaseSpan]:
    return [
        {"phase": phase, "start_ms": (start_ns - origin_ns) / 1e6, "ms": (end_ns - start_ns) / 1e6}
        for phase, start_ns, end_ns in spans(request)
    ]


def _chunks(trace: Trace, start_ns: int) -> Chunks:
    return {
        "reason": trace.reason,
        "streamed": trace.streamed,
        "chunk_ms": [(t_ns - start_ns) / 1e6 for t_ns in trace.chunk_ns],
        "gap_ms": [gap / 1e6 for gap in gaps_ns(trace.chunk_ns)],
        "chunk_tokens": trace.chunk_tokens,
    }
