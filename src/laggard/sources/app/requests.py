"""The row of one call to a model, as the application saw it."""

from laggard.records.rows import Request
from laggard.sources.app import conventions as says
from laggard.sources.app.calls import Call, CallSpans
from laggard.sources.app.tree import Tree


def request_of(call: Call, tree: Tree) -> Request:
    last = call[-1]
    span, sent = last.span, last.sends[-1]
    told = (*last.layers, sent)
    row = Request(
        id=says.text("response_id", *reversed(last.layers)) or last.layers[-1].span_id,
        start_ns=call[0].span.start_ns,
        end_ns=span.end_ns,
        outcome=says.outcome(span),
        observer="client",
        sources=["app"],
        replica=says.address(*reversed(last.layers), sent) or says.text("provider", *told),
        model=says.text("model", *reversed(last.layers)),
        trace_id=span.trace_id,
        parent_span_id=span.parent_id,
        span_ids=[each.span_id for attempt in call for each in tree.below(attempt.span)],
        http_status=says.whole("http_status", *told),
        request_bytes=says.whole("request_bytes", *told),
        prompt_tokens=says.whole("prompt_tokens", *told),
        output_tokens=says.whole("output_tokens", *told),
        cached_tokens=says.whole("cached_tokens", *told),
        max_tokens=says.whole("max_tokens", *told),
    )
    if row.outcome == "completed":
        row.finish_reason = says.finish_reason(*told)
    else:
        row.finish_reason = says.text("error", *told) or "error"
    if row.cached_tokens and row.prompt_tokens is not None and row.cached_tokens > row.prompt_tokens:
        row.prompt_tokens += row.cached_tokens  # Anthropic's count leaves the cached ones out.
    _note_attempts(row, call)
    row.first_chunk_ns = _first_chunk_ns(last, row.attempt_ns or row.start_ns)
    return row


def _note_attempts(row: Request, call: Call) -> None:
    sends = [(attempt, span) for attempt in call for span in attempt.sends]
    if len(sends) == 1:
        return
    (before, failed), last = sends[-2], call[-1]
    began_ns = last.sends[-1].start_ns if len(last.sends) > 1 else last.span.start_ns
    row.attempts, row.attempt_ns = len(sends), min(max(began_ns, last.span.start_ns), row.end_ns)
    told = (failed, *reversed(before.layers))
    address, model = says.address(*told), says.text("model", *told)
    only_the_model_changed = address == row.replica and model not in ("", row.model)
    row.failed_upstream = model if only_the_model_changed else address or model or says.text("provider", *told)


def _first_chunk_ns(attempt: CallSpans, since_ns: int) -> int | None:
    """Another service's spans are on another clock, and the user did not see what they saw."""
    times = [says.first_chunk_ns(span) for span in attempt.layers if span.service == attempt.span.service]
    return next((t_ns for t_ns in times if t_ns is not None and since_ns <= t_ns <= attempt.span.end_ns), None)
