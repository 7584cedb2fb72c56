"""What an application's span says, in the spellings of OpenTelemetry old and new, OpenLLMetry and OpenInference."""

import re
from collections.abc import Iterable
from functools import lru_cache

from laggard.records.outcomes import CLIENT_CLOSED
from laggard.records.rows import MAX_LABEL_CHARS, Outcome
from laggard.sources.app.tree import ENTRIES
from laggard.sources.spans import Span

# Each fact's attributes, the preferred one first. None of them may carry a prompt, a URL or a key.
_SPELLINGS = {
    "operation": ("gen_ai.operation.name", "llm.request.type", "openinference.span.kind", "traceloop.span.kind"),
    "provider": ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system"),
    "model": ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name", "embedding.model_name"),
    "response_id": ("gen_ai.response.id",),
    "prompt_tokens": ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt"),
    "output_tokens": ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"),
    "cached_tokens": (
        "gen_ai.usage.cache_read.input_tokens",
        "gen_ai.usage.cache_read_input_tokens",
        "llm.token_count.prompt_details.cache_read",
    ),
    "max_tokens": ("gen_ai.request.max_tokens",),
    "first_chunk_s": ("gen_ai.response.time_to_first_chunk",),
    "finish_reason": ("gen_ai.response.finish_reasons", "gen_ai.completion.0.finish_reason", "llm.finish_reason"),
    "error": ("error.type",),
    "host": ("server.address", "net.peer.name"),
    "port": ("server.port", "net.peer.port"),
    "method": ("http.request.method", "http.method"),
    "http_status": ("http.response.status_code", "http.status_code"),
    "request_bytes": ("http.request.body.size", "http.request_content_length"),
    "route": ("http.route",),
    "database": ("db.system.name", "db.system"),
}
ATTRIBUTES = frozenset(name for names in _SPELLINGS.values() for name in names)
EVENTS = frozenset(
    {
        *("first_token", "gen_ai.first_token", "llm.first_token", "gen_ai.content.chunk"),
        *("gen_ai.content.completion.chunk", "llm.content.completion.chunk"),  # OpenLLMetry's, new and old.
        *("First Token Stream Event", "ai.stream.firstChunk"),
    }
)

_GENERATING = frozenset({"chat", "completion", "llm", "generate"})
_EMBEDDING = frozenset({"embedding", "embeddings"})
_FETCHING = frozenset({"retrieval", "retriever", "rerank", "reranker", "tool", "memory"})
_ORGANISING = frozenset({"agent", "workflow", "task", "chain", "plan", "guardrail", "evaluator", "prompt"})
_RETRYING = frozenset({"retry", "retries", "retrying", "fallback", "fallbacks", "failover", "backoff"})
_CANCELLING = frozenset({"cancelled", "canceled", "abort", "aborted", "disconnect", "exit"})


@lru_cache(maxsize=1024)
def words(name: str) -> frozenset[str]:
    """`vectorSearch` and `vector_search` have the same ones. A path such as /v1/search has none."""
    return frozenset(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub(r"/\S*", "", name)))


def text(fact: str, *spans: Span) -> str:
    values = (span.attributes.get(name) for span in spans for name in _SPELLINGS[fact])
    return next((value[:MAX_LABEL_CHARS] for value in values if value and isinstance(value, str)), "")


def whole(fact: str, *spans: Span) -> int | None:
    return next((int(value) for value in _numbers(fact, spans)), None)


def first_chunk_ns(span: Span) -> int | None:
    times = [span.start_ns + round(seconds * 1e9) for seconds in _numbers("first_chunk_s", [span])]
    times += sorted(t_ns for name, t_ns in span.events.items() if name in EVENTS)
    return next((t_ns for t_ns in times if span.start_ns < t_ns <= span.end_ns), None)


def finish_reason(*spans: Span) -> str:
    """The first, where a list of them was sent as text."""
    reason = re.search(r"[\w.-]+", text("finish_reason", *spans))
    return reason[0] if reason else ""


def address(*spans: Span) -> str:
    for span in spans:
        if host := text("host", span):
            port = whole("port", span)
            host = f"[{host}]" if host.count(":") > 1 and not host.startswith("[") else host
            return (f"{host}:{port}" if port and not host.endswith(f":{port}") else host)[:MAX_LABEL_CHARS]
    return ""


def route_of(root: Span) -> str:
    return text("route", root) or root.name.partition("?")[0][:MAX_LABEL_CHARS]


def outcome(span: Span) -> Outcome:
    error, status = text("error", span), whole("http_status", span) or 0
    if words(error) & _CANCELLING or status == CLIENT_CLOSED:
        return "cancelled"
    # A server that answers 4xx has not failed, but its caller has.
    refused = status >= (500 if span.kind in ENTRIES else 400)
    return "failed" if span.failed or error or refused or finish_reason(span) == "error" else "completed"


def calls_model(span: Span) -> bool:
    operation = words(text("operation", span))
    if operation & (_FETCHING | _ORGANISING):
        return False
    if operation & (_GENERATING | _EMBEDDING):
        return True
    # Applications also note the model on the span of their own request.
    facts = [text("provider", span), text("model", span), whole("prompt_tokens", span), operation]
    return span.kind not in ENTRIES and sum(map(bool, facts)) >= 2


def embeds(span: Span) -> bool:
    return bool(words(text("operation", span)) & _EMBEDDING)


def fetches(span: Span) -> bool:
    """Whether it is a retrieval or a tool."""
    return bool(words(text("operation", span)) & _FETCHING)


def named_as_retry(span: Span) -> bool:
    return bool(words(span.name) & _RETRYING) and not calls_model(span)


def _numbers(fact: str, spans: Iterable[Span]) -> list[float]:
    """Some libraries send numbers as text."""
    values = [span.attributes[name] for span in spans for name in _SPELLINGS[fact] if name in span.attributes]
    return [float(text) for text in map(str, values) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?(e-[0-9]+)?", text)]
