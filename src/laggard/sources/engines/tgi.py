"""Text Generation Inference: the handler's span, with durations as Rust prints them. It times no first token."""

import re

from laggard.records.rows import Request
from laggard.sources.engines.base import RequestSpans, SpanReader, after, new_request, within_ns
from laggard.sources.spans import Span

_VALIDATION, _QUEUE, _INFERENCE, _PER_TOKEN = "validation_time", "queue_time", "inference_time", "time_per_token"
_SECONDS = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}
_DURATION = re.compile(rf"(\d+(?:\.\d+)?)({'|'.join(_SECONDS)})")


def _duration_ns(span: Span, key: str) -> int | None:
    match = _DURATION.fullmatch(span.text(key))
    return within_ns(span, float(match[1]) * _SECONDS[match[2]]) if match else None


def _is_root(tree: RequestSpans) -> bool:
    return all(_DURATION.fullmatch(tree.root.text(key)) for key in (_QUEUE, _INFERENCE))


def _read(tree: RequestSpans) -> Request:
    root, request = tree.root, new_request(tree, "")
    inference_ns, per_token_ns = _duration_ns(root, _INFERENCE), _duration_ns(root, _PER_TOKEN)
    request.queued_ns = after(root.start_ns, _duration_ns(root, _VALIDATION))
    request.first_scheduled_ns = after(request.queued_ns, _duration_ns(root, _QUEUE))
    request.last_token_ns = after(request.first_scheduled_ns, inference_ns)
    if inference_ns and per_token_ns:  # TGI got the second by dividing the first by the count.
        request.output_tokens = round(inference_ns / per_token_ns)
    return request


ENGINE = SpanReader(_is_root, _read, frozenset({_VALIDATION, _QUEUE, _INFERENCE, _PER_TOKEN}), name="tgi")
