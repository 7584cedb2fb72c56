"""One request, as a reader wants it."""

from laggard.diagnosis import story
from laggard.records import Json
from laggard.records.latency import gaps_ns, measure, spans
from laggard.records.rows import Request, Trace, Verdict
from laggard.records.verdicts import OWN_WORK

_AS_STORED = (
    *("id", "outcome", "start_ns", "end_ns", "observer", "model", "replica", "route", "tenant", "labels", "gpus"),
    *("trace_id", "finish_reason", "http_status", "request_bytes", "prompt_tokens", "output_tokens"),
    *("cached_tokens", "preemptions", "attempts", "sources"),
)


def describe_request(request: Request, verdict: Verdict | None) -> Json:
    stored = {name: None if (value := getattr(request, name)) == "" else value for name in _AS_STORED}
    return stored | {"latency_ms": measure(request), "main_cause": verdict and _main_cause(verdict)}


def _main_cause(verdict: Verdict) -> Json:
    """`own work` if that was the largest part."""
    if not verdict.causes or verdict.own_ms >= verdict.cause_ms[0]:
        return {"cause": OWN_WORK, "ms": verdict.own_ms, "culprit": None}
    return {"cause": verdict.causes[0], "ms": verdict.cause_ms[0], "culprit": verdict.culprits[0] or None}


def describe_trace(request: Request, trace: Trace | None, verdict: Verdict | None) -> Json:
    """Times are milliseconds from the request's start. Every request has spans; only a kept trace has chunks."""

    def since_start(t_ns: int) -> float:
        return (t_ns - request.start_ns) / 1e6

    return describe_request(request, verdict) | {
        "verdict": verdict and story.explain(verdict),
        "spans": [
            {"phase": phase, "start_ms": since_start(start_ns), "ms": (end_ns - start_ns) / 1e6}
            for phase, start_ns, end_ns in spans(request)
        ],
        "trace": trace
        and {
            "reason": trace.reason,
            "streamed": trace.streamed,
            "chunk_ms": [since_start(t_ns) for t_ns in trace.chunk_ns],
            "gap_ms": [gap / 1e6 for gap in gaps_ns(trace.chunk_ns)],
            "chunk_tokens": trace.chunk_tokens,
        },
    }
