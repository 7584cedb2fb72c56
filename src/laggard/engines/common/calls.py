"""One call to the API server, and the sequences that it became in the engine."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from laggard.engines.common.hooks import Plugin
from laggard.records.engines import FRONT_END
from laggard.records.rows import Outcome
from laggard.sdk import Request


class Call(ABC):
    """Each engine's plugin has a subclass, which knows that engine's objects."""

    def __init__(self, request: Request, scope: dict[str, Any] | None = None) -> None:
        self.request, self.scope = request, scope
        self.over = self.hung_up = self.errored = self.streamed = False
        # The engine's state of each unfinished sequence. Each holds its prompt, and beam search makes thousands.
        self._states: dict[str, Any] = {}
        self._sequences = self._finished_tokens = self.sent_tokens = 0

    @staticmethod
    @abstractmethod
    def is_served_by(app: Any) -> bool:
        """Other ASGI apps may live in an engine's process, such as a metrics server."""

    @staticmethod
    @abstractmethod
    def model_of(app: Any) -> str: ...

    @staticmethod
    def settings_of(app: Any) -> dict[str, Any] | None:
        """By flag: those that only the front end knows."""
        return None

    @staticmethod
    @abstractmethod
    def tokens_of(state: Any) -> int:
        """The output tokens of one sequence so far."""

    def read(self, body: dict[str, Any]) -> None:
        """The call's JSON, before the engine has looked at it."""
        if not self.request.tenant and type(user := body.get("user")) is str:
            self.request.tenant = user

    def link(self, engine_id: str, state: Any) -> None:
        """The call became this sequence. `state` is the engine's own record of it."""
        self._sequences += 1
        self._states[engine_id] = state
        self.request.link(engine_id)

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
        self._finished_tokens += self.tokens_of(self._states.pop(engine_id))

    def tokens_so_far(self) -> int:
        """The engine merges all waiting output into the chunk that it is about to send, so no chunk needs parsing."""
        tokens = self._finished_tokens
        for state in self._states.values():
            tokens += self.tokens_of(state)
        return tokens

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
            delivered = whole and not self.errored and self.sent_tokens >= (request.output_tokens or 1)
            return "completed" if delivered else "cancelled"
        if self.errored or (request.http_status or 0) >= 400:
            return "failed"
        if request.finish_reason == "abort":
            return "cancelled"
        return "failed" if unfinished else "completed"


current_call: ContextVar[Call | None] = ContextVar("laggard_call", default=None)
EngineCall = TypeVar("EngineCall", bound=Call)


class Calls(Generic[EngineCall]):
    """The call that each of the engine's unfinished sequences belongs to."""

    def __init__(self, plugin: Plugin, call_class: type[EngineCall]) -> None:
        self._plugin, self._call_class = plugin, call_class
        self.by_id: dict[str, EngineCall] = {}

    def open(self, engine_id: str, known: Collection[str]) -> EngineCall | None:
        """For a new sequence. `known` has the ids that the engine has not forgotten."""
        if len(self.by_id) > 2 * len(known) + 1000:  # This version ends sequences in a way that no hook sees.
            for gone in self.by_id.keys() - known:
                self.finish(gone, "")
        call = current_call.get()
        if not isinstance(call, self._call_class) or call.over:
            # No watched route sent it: the offline API, gRPC, or a response left to run in the background.
            recorder = self._plugin.recorder(FRONT_END)
            if not recorder.on:
                return None
            call = self._call_class(recorder.request(engine_id))
        self.by_id[engine_id] = call
        return call

    def finish(self, engine_id: str, reason: str) -> None:
        if call := self.by_id.pop(engine_id, None):
            call.finished(engine_id, reason)
