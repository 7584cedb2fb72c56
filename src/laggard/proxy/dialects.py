"""What the bodies of OpenAI's and Anthropic's APIs say of a call. No text of a prompt or an answer is kept."""

import re
from typing import Any

import msgspec

MAX_COUNT = 2**31 - 1
MAX_CHOICES = 1024
_WORD = re.compile(r"[\w.-]{1,40}")
_OPENAI_OUTPUT = ("content", "reasoning_content", "reasoning", "tool_calls", "function_call", "refusal", "audio")
_ANTHROPIC_OUTPUT = ("text", "thinking", "partial_json")
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")
_ANTHROPIC_CACHE = ("cache_read_input_tokens", "cache_creation_input_tokens")
_USAGE = ("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens", *_ANTHROPIC_CACHE)
_LLAMA_TIMINGS = ("prompt_n", "cache_n", "predicted_n")
ENGINES_BY_SERVER = {"llama.cpp": "llama.cpp"}  # By the header. The others name only their HTTP library there.


class RequestFields(msgspec.Struct):
    """Every field takes any type, so that one odd value does not hide the rest."""

    model: Any = None
    user: Any = None
    stream: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    max_tokens: Any = None

    @property
    def limit(self) -> int | None:
        return _first(*map(_count, (self.max_completion_tokens, self.max_output_tokens, self.max_tokens)))


class Said(msgspec.Struct):
    """A whole response, or one event of a stream."""

    id: Any = None
    model: Any = None
    type: Any = None
    choices: Any = None
    delta: Any = None
    usage: Any = None
    timings: Any = None
    system_fingerprint: Any = None
    error: Any = None
    object: Any = None
    status: Any = None
    incomplete_details: Any = None
    stop_reason: Any = None
    response: Any = None
    message: Any = None


class Answer:
    """What is known of a response so far."""

    def __init__(self) -> None:
        self.id = self.model = self.finish_reason = self.engine = ""
        self.errored = self.terminated = self.recognised = False
        self._choice_finished: dict[int | None, bool] = {}
        self._counts: dict[str, int] = {}

    @property
    def all_generated(self) -> bool:
        """Only usage and the closing event can still come."""
        return self.terminated or (bool(self.finish_reason) and all(self._choice_finished.values()))

    @property
    def prompt_tokens(self) -> int | None:
        counts = self._counts
        if "prompt_tokens" in counts:
            return counts["prompt_tokens"]
        # Anthropic and llama.cpp leave cached tokens out of the prompt's count.
        for fresh, cached in (("input_tokens", _ANTHROPIC_CACHE), ("prompt_n", ("cache_n",))):
            if fresh in counts:
                return counts[fresh] + sum(counts.get(name, 0) for name in cached)
        return None

    @property
    def output_tokens(self) -> int | None:
        return _first(*map(self._counts.get, ("completion_tokens", "output_tokens", "predicted_n")))

    @property
    def cached_tokens(self) -> int | None:
        return _first(*map(self._counts.get, ("cached_tokens", "cache_read_input_tokens", "cache_n")))

    def take(self, said: Said) -> bool:
        """Whether it carries output."""
        if type(said.choices) is list:
            self.recognised = True
            self._describe(said)
            return self._take_choices(said.choices)
        kind = text(said.type)
        if kind.startswith("response."):
            return self._take_responses_event(kind, said)
        if kind.startswith(("message_", "content_block_")):
            return self._take_anthropic_event(kind, said)
        self._describe(said)
        return False

    def _describe(self, said: Said) -> None:
        self.id, self.model = self.id or text(said.id), self.model or text(said.model)
        if said.error or "error" in (said.type, said.object) or said.status == "failed":
            self.errored = True
        if text(said.system_fingerprint).startswith("vllm-"):
            self.engine = "vllm"
        if said.usage or said.timings:
            self._take_usage(said)
        if said.stop_reason:
            self._finished(said.stop_reason)
        elif said.status in ("completed", "incomplete"):
            self._finished(_table(said.incomplete_details).get("reason") or said.status)

    def _take_usage(self, said: Said) -> None:
        usage, timings = _table(said.usage), _table(said.timings)
        if "predicted_n" in timings:  # A gateway in between replaces the Server header, and passes this on.
            self.engine = "llama.cpp"
        details = _table(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        for table, names in ((usage, _USAGE), (timings, _LLAMA_TIMINGS), (details, ("cached_tokens",))):
            self._counts |= {name: count for name in names if (count := _count(table.get(name))) is not None}

    def _take_choices(self, choices: list[Any]) -> bool:
        output = False
        for choice in map(_table, choices):
            output |= bool(choice.get("text")) or any(map(_table(choice.get("delta")).get, _OPENAI_OUTPUT))
            index, reason = _count(choice.get("index")), choice.get("finish_reason")
            if reason:
                self._finished(reason)
                self.engine = "sglang" if "matched_stop" in choice else self.engine
            if (index or 0) < MAX_CHOICES and not self._choice_finished.get(index):
                self._choice_finished[index] = bool(reason)
        return output

    def _take_responses_event(self, kind: str, said: Said) -> bool:
        self.recognised = True
        self.terminated |= kind in _RESPONSE_ENDS
        self.errored |= kind in ("response.failed", "response.error")
        if said.response:
            self._describe(msgspec.convert(_table(said.response), Said))
        return kind.endswith(".delta") and bool(said.delta)

    def _take_anthropic_event(self, kind: str, said: Said) -> bool:
        self.recognised, delta = True, _table(said.delta)
        if kind == "message_start":
            self._describe(msgspec.convert(_table(said.message), Said))
            self._counts.pop("output_tokens", None)  # Only a placeholder.
        elif kind == "message_delta":
            self._take_usage(said)
            self._finished(delta.get("stop_reason"))
        self.terminated |= kind == "message_stop"
        return kind == "content_block_delta" and any(map(delta.get, _ANTHROPIC_OUTPUT))

    def _finished(self, reason: object) -> None:
        if reason:
            self.finish_reason = text(reason) if _WORD.fullmatch(text(reason)) else "other"
            self.errored |= reason == "error"


def text(value: object) -> str:
    return value if type(value) is str else ""


def _table(value: object) -> dict[str, Any]:
    return value if type(value) is dict else {}


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= MAX_COUNT else None


def _first(*counts: int | None) -> int | None:
    return next((count for count in counts if count is not None), None)
