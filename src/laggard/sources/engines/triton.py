"""Triton: `InferRequest`, under it a span for each model, and under that `compute`. The times are events."""

from laggard.records.rows import Request
from laggard.sources.engines.base import RequestSpans, SpanReader, new_request
from laggard.sources.spans import Span

_MODEL, _REQUEST_ID = "triton.model_name", "triton.request_id"
_BYTES = ("http.request.body.size", "http.request_content_length", "rpc.request.size")
_QUEUE_START = "QUEUE_START"
_START, _END = "COMPUTE_START", "COMPUTE_END"
_INPUT_END, _OUTPUT_START = "COMPUTE_INPUT_END", "COMPUTE_OUTPUT_START"
_SEND_START = ("HTTP_SEND_START", "GRPC_SEND_START")


def _is_part(span: Span) -> bool:
    return _MODEL in span.attributes or _START in span.events


def _model(tree: RequestSpans) -> Span | None:
    """Of an ensemble, the outermost."""
    return next((span for span in (tree.root, *tree.below) if _MODEL in span.attributes), None)


def _read(tree: RequestSpans) -> Request | None:
    root, model = tree.root, _model(tree)
    if model is None:  # Triton sets no status, so a call that reached no model would pass for a fast one.
        return None
    request = new_request(tree, model.text(_REQUEST_ID))
    request.model = model.text(_MODEL)
    if model.failed:
        request.outcome = "failed"
    sizes = (span.count(*_BYTES) for span in (root, model, tree.caller) if span)
    request.request_bytes = next((size for size in sizes if size is not None), None)
    _mark(request, [root, *tree.below])
    sent_ns = next((root.events[name] for name in _SEND_START if name in root.events), None)
    # A model that streams begins to send before it has finished.
    if sent_ns is not None and request.last_token_ns is not None and request.last_token_ns <= sent_ns <= root.end_ns:
        request.frontend_done_ns = sent_ns
    return request


def _mark(request: Request, spans: list[Span]) -> None:
    """An ensemble is marked by the step that held it longest. The steps after that one count as post-processing."""
    queued_ns = {span.span_id: span.events.get(_QUEUE_START) for span in spans}
    models = {span.span_id: span.text(_MODEL) for span in spans}
    steps = [span for span in spans if _START in span.events]
    if not steps:
        return
    longest = max(steps, key=lambda step: step.end_ns - (queued_ns.get(step.parent_id) or step.start_ns))
    request.queued_ns, request.first_scheduled_ns = queued_ns.get(longest.parent_id), longest.events[_START]
    if (step := models.get(longest.parent_id)) and step != request.model:
        request.ensemble_step = step
    request.inputs_ready_ns = longest.events.get(_INPUT_END)
    request.outputs_ready_ns = longest.events.get(_OUTPUT_START)
    request.last_token_ns = max((step.events[_END] for step in steps if _END in step.events), default=None)


ENGINE = SpanReader(
    lambda tree: tree.root.name == "InferRequest",
    _read,
    frozenset({_MODEL, _REQUEST_ID, *_BYTES}),
    frozenset({_QUEUE_START, _START, _INPUT_END, _OUTPUT_START, _END, *_SEND_START}),
    is_part=_is_part,
    is_whole=lambda tree: _model(tree) is not None,
    name="triton",
)
