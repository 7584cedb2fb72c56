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
        # vLLM's RequestState of each unfinished sequence. Each holds its prompt, and beam search makes thousands.
        self._states: dict[str, Any] = {}
        self._counts_prompt: set[str] = set()
        self._sequences = self._finished_tokens = self._sent_tokens = 0

    def add(self, engine_request: Any, request_state: Any) -> None:
        request, engine_id, external_id = self.request, engine_request.request_id, engine_request.external_req_id
        if not self._sequences:
            request.id = self._response_id(external_id)
        # As in the API's `usage`, a prompt counts once for its `n` sequences or its beams.
        if not request_state.request_index and not (self._sequences and "-beam-" in external_id):
            self._counts_prompt.add(engine_id)
            request.prompt_tokens = (request.prompt_tokens or 0) + request_state.prompt_len
        self._sequences += 1
        self._states[engine_id] = request_state
        request.model, request.max_tokens = request_state.lora_name or "", request_state.max_tokens_param
        request.link(engine_id)

    def _response_id(self, external_id: str) -> str:
        if self.scope is None:
            return external_id
        metadata = self.scope.get("state", {}).get("request_metadata")
        return str(getattr(metadata, "request_id", None) or _PROMPT_INDEX.sub("", external_id))

    def finished(self, engine_id: str, reason: str) -> None:
        if self.over:
            return
        self._release(engine_id)
        self.request.finish_reason = reason
        self.errored |= reason == "error"
        if not self._states and reason not in ("abort", "error"):
            self.request.phase("network")
        if not self._states and self.scope is None:
            self.end()

    def _release(self, engine_id: str) -> None:
        state = self._states.pop(engine_id)
        self._finished_tokens += _tokens_of(state)
        if engine_id in self._counts_prompt and not state.is_prefilling:
            self.request.cached_tokens = (self.request.cached_tokens or 0) + state.num_cached_tokens

    def unsent_tokens(self) -> int:
        """vLLM merges all waiting output into the chunk that it is about to send, so no chunk needs parsing."""
        return self._finished_tokens + sum(map(_tokens_of, self._states.values())) - self._sent_tokens

    def sent(self, tokens: int) -> None:
        self._sent_tokens += tokens
        self.request.chunk(tokens)

    @property
    def first_chunk_due(self) -> bool:
        return not self._sent_tokens

    def responded(self) -> None:
        """The response is complete. A background response is only a receipt, and the call ends with its sequences."""
        if self._states and self.request.http_status == 200 and not (self.hung_up or self.streamed or self.errored):
            self.scope = None
        else:
            self.end()

    def end(self, raised: Outcome | None = None) -> None:
        if self.over:
            return
        self.over, unfinished = True, list(self._states)
        try:
            for engine_id in unfinished:
                self._release(engine_id)
            self.request.output_tokens = self._finished_tokens if self._sequences else None
        finally:
            self.request.end(raised or self._outcome(bool(unfinished)))
            # The scope leads back here; a cycle would leave the prompt to the garbage collector.
            self._states, self.scope = {}, None

    def _outcome(self, unfinished: bool) -> Outcome:
        request = self.request
        whole = bool(self._sequences) and not unfinished and request.finish_reason != "abort"
        if self.hung_up:
            # Clients often close on reading [DONE], before the response has formally ended.
            delivered = whole and not self.errored and self._sent_tokens >= (request.output_tokens or 1)
            return "completed" if delivered else "cancelled"
        if self.errored or (request.http_status or 0) >= 400:
            return "failed"
        if request.finish_reason == "abort":
            return "cancelled"
        return "failed" if unfinished else "completed"


def _tokens_of(request_state: Any) -> int:
    detokenizer = request_state.detokenizer  # An embedding has none.
    return 0 if detokenizer is None else int(detokenizer.num_output_tokens())


current_call: ContextVar[Call | None] = ContextVar("laggard_call", default=None)
