"""One call to the API server, and the sequences that it became in the engine."""

import re
from contextvars import ContextVar
from typing import Any

from laggard.records.rows import Outcome
from laggard.sdk import Request

_PROMPT_INDEX = re.compile(r"-\d{1,4}$")


class Call:
    def __init__(self, request: Request, scope: dict[str, Any] | None = None) -> None:
        self.request, self.scope = request, scope
        self.over = self.hung_up = self.errored = self.streamed = False
        self._states: list[Any] = []  # vLLM's RequestState of each sequence.
        self._counters: list[Any] = []
        self._prompts: list[Any] = []
        self._unfinished = self._sent_tokens = 0

    def add(self, engine_request: Any, request_state: Any) -> None:
        request = self.request
        if not self._states:
            request.id = self._response_id(engine_request.external_req_id)
        self._states.append(request_state)
        self._unfinished += 1
        if request_state.detokenizer is not None:
            self._counters.append(request_state.detokenizer.num_output_tokens)
            request.max_tokens = request_state.max_tokens_param
        # As in the API's `usage`, the `n` sequences of one prompt count it once.
        if not request_state.request_index:
            self._prompts.append(request_state)
            request.prompt_tokens = (request.prompt_tokens or 0) + request_state.prompt_len
        request.model = request_state.lora_name or ""
        request.link(engine_request.request_id)

    def _response_id(self, external_id: str) -> str:
        if self.scope is None:
            return external_id
        metadata = self.scope.get("state", {}).get("request_metadata")
        return str(getattr(metadata, "request_id", None) or _PROMPT_INDEX.sub("", external_id))

    def finished(self, reason: str) -> None:
        self._unfinished -= 1
        if self.over:
            return
        self.request.finish_reason = reason
        self.errored |= reason == "error"
        if not self._unfinished and reason not in ("abort", "error"):
            self.request.phase("network")
        if not self._unfinished and self.scope is None:
            self.end()

    def tokens(self) -> int:
        counters = self._counters
        return int(counters[0]()) if len(counters) == 1 else sum(count() for count in counters)

    def unsent_tokens(self) -> int:
        """vLLM merges all waiting output into the chunk that it is about to send, so no chunk needs parsing."""
        return self.tokens() - self._sent_tokens

    def sent(self, tokens: int) -> None:
        self._sent_tokens += tokens
        self.request.chunk(tokens)

    @property
    def first_chunk_due(self) -> bool:
        return not self._sent_tokens

    def end(self, raised: Outcome | None = None) -> None:
        if self.over:
            return
        self.over, request = True, self.request
        try:
            if self._states:
                request.output_tokens = self.tokens()
                if not any(each.is_prefilling for each in self._prompts):
                    request.cached_tokens = sum(each.num_cached_tokens for each in self._prompts)
        finally:
            request.end(raised or self._outcome())
            # The scope leads back here; a cycle would leave the prompt to the garbage collector.
            self._states, self._counters, self._prompts, self.scope = [], [], [], None

    def _outcome(self) -> Outcome:
        request = self.request
        whole = bool(self._states) and not self._unfinished and request.finish_reason != "abort"
        if self.hung_up:
            # Clients often close on reading [DONE], before the response has formally ended.
            delivered = whole and not self.errored and self._sent_tokens >= (request.output_tokens or 1)
            return "completed" if delivered else "cancelled"
        if self.errored or (request.http_status or 0) >= 400:
            return "failed"
        if request.finish_reason == "abort":
            return "cancelled"
        return "failed" if self._unfinished else "completed"


current_call: ContextVar[Call | None] = ContextVar("laggard_call", default=None)
