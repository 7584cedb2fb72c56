"""vLLM: one `llm_request` span for each sequence that finishes."""

import re

from laggard.records.rows import Request
from laggard.sources.engines import gen_ai
from laggard.sources.engines.base import RequestSpans, SpanReader
from laggard.sources.spans import Kind

SPAN_NAME = "llm_request"
# Some releases name the sequences of a call with n > 1 `0_id`, `1_id`.
_CHILD = re.compile(r"\d+_(?=[a-z]+[-_])")
# These calls take a list of prompts, and add each one's index. A chat's id may end in digits of its own.
_WITH_PROMPT_INDEX = re.compile(
    r"((?:cmpl|embd|pool(?:ing)?|classify|score|rerank|generative-scoring|decision)-.+)-\d+"
)
_WITH_ROUND = re.compile(r"(resp_.+)_\d+")  # The Responses API numbers its rounds of tool use, from the first.


def _is_root(tree: RequestSpans) -> bool:
    """A pipeline may have renamed it."""
    root = tree.root
    renamed = root.kind == Kind.SERVER and gen_ai.REQUEST_ID in root.attributes and gen_ai.QUEUE in root.attributes
    return root.name == SPAN_NAME or renamed


def _response_id(sequence_id: str) -> str:
    child = _CHILD.match(sequence_id)
    call_id = sequence_id[child.end() :] if child else sequence_id
    prompt = _WITH_PROMPT_INDEX.fullmatch(call_id) or _WITH_ROUND.fullmatch(call_id)
    return prompt[1] if prompt else call_id


def _read(tree: RequestSpans) -> Request:
    sequence_id = tree.root.text(gen_ai.REQUEST_ID)
    request = gen_ai.timed(tree, _response_id(sequence_id))
    request.engine_ids = [sequence_id] if sequence_id else []
    return request


ENGINE = SpanReader(_is_root, _read, gen_ai.ATTRIBUTES, name="vllm")
