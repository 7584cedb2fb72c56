"""TensorRT-LLM: vLLM's span, with only TTFT, end to end and queue, and a counter for an id."""

from laggard.records.rows import Request
from laggard.sources.engines import gen_ai, vllm
from laggard.sources.engines.base import RequestSpans, SpanReader

_KV_TRANSFER = "gen_ai.latency.kv_cache_transfer_time"
_HANDED_ON = "not_finished"  # The finish reason of a context-only request.


def _is_root(tree: RequestSpans) -> bool:
    root = tree.root
    counted = isinstance(root.attributes.get(gen_ai.REQUEST_ID), int)
    listed_as_json = root.text(gen_ai.FINISH_REASONS).startswith("[")
    return root.name == vllm.SPAN_NAME and (counted or listed_as_json or _KV_TRANSFER in root.attributes)


def _read(tree: RequestSpans) -> Request:
    request = gen_ai.timed(tree, tree.root.text(gen_ai.REQUEST_ID))
    if request.finish_reason == _HANDED_ON:
        request.leg = "prefill"
    elif tree.root.number(_KV_TRANSFER):
        request.leg = "decode"
    return request


ENGINE = SpanReader(_is_root, _read, gen_ai.ATTRIBUTES | {_KV_TRANSFER}, name="tensorrt-llm")
