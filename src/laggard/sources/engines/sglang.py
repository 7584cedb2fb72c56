"""SGLang: a root for each request, under it a span for each thread, and under those the stages.

The tokenizer's process sends the root, and each scheduler its own thread, on timers of their own.
"""

import re
from dataclasses import replace

from laggard.records.latency import note_chunks
from laggard.records.rows import Leg, Request
from laggard.sources.engines import gen_ai
from laggard.sources.engines.base import RequestSpans, SpanReader
from laggard.sources.spans import Span

_RID = "rid"
_ROOM = "bootstrap_room"  # The two legs of a disaggregated request have their own ids, and share this.
_THREAD = "thread_label"
_STEP_STAGE, _STEP = "decode_loop", "decode_ct"
_STATUS = "status_code"  # On the thread that refused the request.
_DISPATCHED = "gen_ai.latency.time_in_model_inference"  # Absent unless the request was sent to a scheduler.
_ROOT_NAME = re.compile(r"(?:(\w*) )?Req(?: .*)?")
_WHOLE_REQUEST = (None, "", "unified", "null")
_LEGS: dict[str | None, Leg] = {"prefill": "prefill", "decode": "decode"}
_HEX = re.compile(r"0x[0-9a-f]{1,16}")
_SCHEDULER_STAGE = re.compile(
    r"(prefill|decode)_(prepare|bootstrap|waiting|forward|loop|transferred|transfer_kv_cache)|chunked_prefill"
)


def _unwrapped(spans: list[Span]) -> list[Span]:
    """Older releases put a `Bootstrap Room` span between the caller and the root. This takes it out."""
    callers = {s.span_id: s.parent_id for s in spans if _ROOM in s.attributes and s.name.startswith("Bootstrap Room")}
    return [
        replace(span, parent_id=callers[span.parent_id]) if span.parent_id in callers else span
        for span in spans
        if span.span_id not in callers
    ]


def _is_root(tree: RequestSpans) -> bool:
    return bool(tree.root.text(_RID, gen_ai.REQUEST_ID) and _ROOT_NAME.fullmatch(tree.root.name))


def _is_part(span: Span) -> bool:
    return _THREAD in span.attributes or bool(_SCHEDULER_STAGE.fullmatch(span.name))


def _is_whole(tree: RequestSpans) -> bool:
    return _was_scheduled(tree) or _read(tree) is None


def _was_scheduled(tree: RequestSpans) -> bool:
    return any(_SCHEDULER_STAGE.fullmatch(span.name) for span in tree.below)


def _read(tree: RequestSpans) -> Request | None:
    root = tree.root
    role = name[1] if (name := _ROOT_NAME.fullmatch(root.name)) else None
    if role not in (*_WHOLE_REQUEST, *_LEGS):  # A router's or an encoder's share of a request.
        return None
    request = gen_ai.described(tree, root.text(gen_ai.REQUEST_ID, _RID))
    status = max((span.count(_STATUS) or 0 for span in tree.below), default=0)
    # Token counts come with the scheduler's answer. Older releases set no GenAI attribute at all.
    if gen_ai.E2E in root.attributes and request.prompt_tokens is None and not request.finish_reason:
        if not (_DISPATCHED in root.attributes or _was_scheduled(tree) or any(s.failed for s in (root, *tree.below))):
            return None  # The stand-in for a call with n > 1, whose samples have roots of their own.
        request.outcome = "failed" if root.failed else "cancelled"
    if 400 <= status < 600:
        request.outcome, request.http_status = "failed", status
    if role in _LEGS:
        room = root.text(_ROOM)  # The plugin gives it in decimal.
        request.leg, request.leg_key = _LEGS[role], str(int(room, 16)) if _HEX.fullmatch(room) else room
    _mark(request, tree.below, "decode_waiting" if role == "decode" else "prefill_waiting")
    return request


def _mark(request: Request, spans: list[Span], queue_stage: str) -> None:
    # Each rank repeats the stages, and so does a retraction.
    first = {span.name: span for span in sorted(spans, key=lambda span: -span.end_ns)}
    if queue := first.get(queue_stage):
        request.queued_ns, request.first_scheduled_ns = queue.start_ns, queue.end_ns
    prefill, decode = first.get("prefill_forward"), first.get("decode_forward")
    # An abort closes the open stage too, so that its end is no token.
    if request.outcome != "completed" and request.first_chunk_ns is None:
        return
    request.first_token_ns = prefill.end_ns if prefill else request.first_chunk_ns
    if request.first_token_ns is None or request.outcome != "completed":
        return
    one_step = prefill is not None and request.output_tokens in (0, 1)
    request.last_token_ns = request.first_token_ns if one_step else decode.end_ns if decode else request.end_ns
    if loop := first.get(_STEP_STAGE):
        steps = [span for span in spans if span.name == _STEP_STAGE and span.parent_id == loop.parent_id]
        _note_gaps(request, request.first_token_ns, steps)


def _note_gaps(request: Request, first_token_ns: int, steps: list[Span]) -> None:
    """An exporter drops spans when it falls behind, and a lost step would read as a stall."""
    steps = sorted(steps, key=lambda step: step.end_ns)
    if [step.count(_STEP) for step in steps] == list(range(len(steps))) and first_token_ns <= steps[0].end_ns:
        seen_ns = request.first_chunk_ns
        note_chunks(request, [first_token_ns, *(step.end_ns for step in steps)])
        request.first_chunk_ns = seen_ns


ENGINE = SpanReader(
    _is_root,
    _read,
    gen_ai.ATTRIBUTES | {_RID, _ROOM, _THREAD, _STEP, _STATUS, _DISPATCHED},
    is_part=_is_part,
    is_whole=_is_whole,
    prepare=_unwrapped,
    name="sglang",
)
