"""OpenTelemetry's GenAI attributes, old and new, and the latencies that engines add to them.

As an engine, this is any server that has no reader of its own.
"""

import re

from laggard.records.rows import Outcome, Request
from laggard.sources.engines.base import RequestSpans, SpanReader, after, before, new_request, within_ns
from laggard.sources.spans import Kind, Span

REQUEST_ID = "gen_ai.request.id"
FINISH_REASONS = "gen_ai.response.finish_reasons"
TTFT = "gen_ai.latency.time_to_first_token"
E2E = "gen_ai.latency.e2e"
QUEUE = "gen_ai.latency.time_in_queue"
_PREFILL = "gen_ai.latency.time_in_model_prefill"
_DECODE = "gen_ai.latency.time_in_model_decode"
_LATENCIES = (TTFT, E2E, QUEUE, _PREFILL, _DECODE)
_FIRST_CHUNK = (TTFT, "gen_ai.response.time_to_first_chunk", "gen_ai.server.time_to_first_token")
_IDS = ("gen_ai.response.id", REQUEST_ID)
_MODEL = ("gen_ai.response.model", "gen_ai.request.model")
_PROMPT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
_OUTPUT_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
_CACHED_TOKENS = ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cached_tokens")
_MAX_TOKENS = "gen_ai.request.max_tokens"
_OPERATION = "gen_ai.operation.name"
_ERROR = "error.type"
_OF_A_MODEL = (*_MODEL, *_PROMPT_TOKENS, *_OUTPUT_TOKENS, *_FIRST_CHUNK, _OPERATION)
_NO_MODEL_CALLS = ("create_agent", "invoke_agent", "invoke_workflow", "execute_tool", "retrieval")
_OUTCOMES: dict[str, Outcome] = {"abort": "cancelled", "cancelled": "cancelled", "error": "failed", "timeout": "failed"}

ATTRIBUTES = frozenset({*_OF_A_MODEL, *_LATENCIES, *_IDS, *_CACHED_TOKENS, FINISH_REASONS, _MAX_TOKENS, _ERROR})


def described(tree: RequestSpans, request_id: str) -> Request:
    """The row with all that the root's attributes say, but for the scheduler's marks."""
    root, request = tree.root, new_request(tree, request_id)
    request.model = root.text(*_MODEL)
    request.prompt_tokens, request.output_tokens = root.count(*_PROMPT_TOKENS), root.count(*_OUTPUT_TOKENS)
    request.cached_tokens, request.max_tokens = root.count(*_CACHED_TOKENS), root.count(_MAX_TOKENS)
    # SGLang and TensorRT-LLM send the list as a JSON string.
    if reason := re.search(r"[\w-]+", root.text(FINISH_REASONS)):
        request.finish_reason = reason[0]
    failed = root.failed or _ERROR in root.attributes
    request.outcome = _OUTCOMES.get(request.finish_reason, "failed" if failed else "completed")
    # A span is closed a little after the end that it reports.
    if e2e_ns := _latency_ns(root, E2E):
        request.end_ns = root.start_ns + e2e_ns
    # Engines send a TTFT of 0, or the time of their answer, for a request that gave no token.
    first_ns = after(root.start_ns, _latency_ns(root, *_FIRST_CHUNK) or None)
    if first_ns is not None and first_ns <= request.end_ns and request.output_tokens != 0:
        request.first_chunk_ns = first_ns
    return request


def timed(tree: RequestSpans, request_id: str) -> Request:
    """`described`, with the marks that follow from the engine's latencies."""
    root, request = tree.root, described(tree, request_id)
    if _PREFILL in root.attributes or _DECODE in root.attributes:
        _mark_back_from_first_token(request, root)
    else:
        _mark_from_arrival(request, root)
    return request


def _mark_back_from_first_token(request: Request, root: Span) -> None:
    """The scheduler's durations come with no origin, and TTFT and end to end are the front end's.

    The front end saw neither token before it was made, so the marks go as late as those two allow.
    """
    decode_ns = _latency_ns(root, _DECODE)
    bounds = [t for t in (request.first_chunk_ns, before(request.end_ns, decode_ns)) if t is not None]
    request.first_token_ns = min(bounds, default=None)
    request.last_token_ns = after(request.first_token_ns, decode_ns)
    request.first_scheduled_ns = before(request.first_token_ns, _latency_ns(root, _PREFILL))
    request.queued_ns = before(request.first_scheduled_ns, _latency_ns(root, QUEUE))


def _mark_from_arrival(request: Request, root: Span) -> None:
    """Queue, TTFT and end to end are all the scheduler's, and all count from the span's start."""
    if (queue_ns := _latency_ns(root, QUEUE)) is not None:
        request.queued_ns, request.first_scheduled_ns = root.start_ns, root.start_ns + queue_ns
    if TTFT in root.attributes and request.first_chunk_ns is not None:
        request.first_token_ns = request.first_chunk_ns
        request.last_token_ns = request.end_ns if _latency_ns(root, E2E) else None


def _latency_ns(span: Span, *keys: str) -> int | None:
    return within_ns(span, span.number(*keys))


def _is_root(tree: RequestSpans) -> bool:
    """With children and no latencies of its own, it is a gateway or an application."""
    root = tree.root
    if root.kind != Kind.SERVER or root.text(_OPERATION) in _NO_MODEL_CALLS:
        return False
    return bool(root.text(*_LATENCIES) or (root.text(*_OF_A_MODEL) and not tree.below))


ENGINE = SpanReader(_is_root, lambda tree: timed(tree, tree.root.text(*_IDS)), ATTRIBUTES)
