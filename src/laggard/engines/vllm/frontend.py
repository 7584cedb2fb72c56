"""The API server's inside: which sequences a call became, and how each finished."""

import re
from typing import Any

from laggard.engines.common import asgi
from laggard.engines.common.calls import Call, Calls
from laggard.engines.common.hooks import attribute, find, require_plain
from laggard.engines.vllm.legs import note_leg
from laggard.engines.vllm.plugin import model_name, plugin
from laggard.records.engines import FRONT_END, VLLM
from laggard.sdk import Request

_PROMPT_INDEX = re.compile(r"-\d{1,4}$")


class VllmCall(Call):
    def __init__(self, request: Request, scope: dict[str, Any] | None = None) -> None:
        super().__init__(request, scope)
        self._counts_prompt: set[str] = set()

    @staticmethod
    def is_served_by(app: Any) -> bool:
        return hasattr(app.state, "engine_client")

    @staticmethod
    def model_of(app: Any) -> str:
        return model_name(getattr(app.state, "vllm_config", None))

    @staticmethod
    def settings_of(app: Any) -> dict[str, Any]:
        parsers = {
            "tool_parser": attribute(app.state, "args.tool_call_parser"),
            "reasoning_parser": attribute(app.state, "vllm_config.structured_outputs_config.reasoning_parser"),
        }
        values = {setting: True for setting, parser in parsers.items() if parser}
        values["groups"] = attribute(app.state, "vllm_config.parallel_config.data_parallel_size")
        return {VLLM.flag(setting): value for setting, value in values.items()}

    @staticmethod
    def tokens_of(state: Any) -> int:
        detokenizer = state.detokenizer  # An embedding has none.
        return 0 if detokenizer is None else int(detokenizer.num_output_tokens())

    def read(self, body: dict[str, Any]) -> None:
        """A leg that is refused never gets as far as `add`."""
        super().read(body)
        if not self._sequences:
            note_leg(self.request, body.get("kv_transfer_params"))

    def add(self, engine_request: Any, request_state: Any) -> None:
        request, engine_id, external_id = self.request, engine_request.request_id, engine_request.external_req_id
        if not self._sequences:
            request.id = self._response_id(external_id)
            if params := getattr(engine_request, "sampling_params", None):
                try:
                    extra = getattr(params, "extra_args", None) or {}
                    note_leg(request, extra.get("kv_transfer_params"), engine_id)
                    request.sampling, request.logprobs = _sampling(params)
                    request.n = request_state.parent_req.n if request_state.parent_req else 1
                    request.stream_interval = request_state.stream_interval
                except Exception as error:  # The request is still worth having.
                    plugin.failed(error)
        # As in the API's `usage`, a prompt counts once for its `n` sequences or its beams.
        if not request_state.request_index and not (self._sequences and "-beam-" in external_id):
            self._counts_prompt.add(engine_id)
            request.prompt_tokens = (request.prompt_tokens or 0) + request_state.prompt_len
        request.model = request.adapter = request_state.lora_name or ""
        request.max_tokens = request_state.max_tokens_param
        self.link(engine_id, request_state)

    def _response_id(self, external_id: str) -> str:
        if self.scope is None:
            return external_id
        metadata = self.scope.get("state", {}).get("request_metadata")
        return str(getattr(metadata, "request_id", None) or _PROMPT_INDEX.sub("", external_id))

    def _release(self, engine_id: str) -> None:
        state = self._states[engine_id]
        super()._release(engine_id)
        if engine_id in self._counts_prompt and not state.is_prefilling:
            self.request.cached_tokens = (self.request.cached_tokens or 0) + state.num_cached_tokens


def _sampling(params: Any) -> tuple[list[str], int | None]:
    """A row's `sampling` and `logprobs`. For a greedy request vLLM has already switched off top-k and the like."""
    logprobs = getattr(params, "num_logprobs", params.logprobs)
    asked = {
        "random": params.temperature > 0,
        "top_k": params.top_k > 0,
        "top_p": params.top_p < 1,
        "min_p": params.min_p > 0,
        "seed": params.seed is not None and params.temperature > 0,
        "penalties": params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1,
        "token_filter": params.logit_bias or params.allowed_token_ids or params.bad_words,
        "structured": params.structured_outputs is not None,
        "logprobs": logprobs is not None,
        "prompt_logprobs": params.prompt_logprobs is not None,
    }
    return [name for name, is_asked in asked.items() if is_asked], None if logprobs == -1 else logprobs


_calls = Calls(plugin, VllmCall)


def install() -> None:
    hooked = ("add_request", "abort_requests", "propagate_error", "_update_stats_from_finished")
    processor = find("vllm.v1.engine.output_processor", "OutputProcessor", *hooked)
    require_plain(processor, *hooked)
    # Without it all decode would pass for prefill, and a build from source has no version to refuse it by.
    find("vllm.v1.engine.detokenizer", "IncrementalDetokenizer", "num_output_tokens")
    app, request = find("fastapi", "FastAPI", "__call__"), find("starlette.requests", "Request", "json")
    hook(processor)
    asgi.hook(plugin, VllmCall, app, request)


def hook(processor: Any) -> None:
    plugin.wrap(processor, "add_request", after=_added)
    plugin.wrap(processor, "_update_stats_from_finished", before=_finished)
    plugin.wrap(processor, "abort_requests", after=_aborted)
    plugin.wrap(processor, "propagate_error", before=_engine_died)
    if hasattr(processor, "_finish_request"):
        plugin.wrap(processor, "_finish_request", before=_forgotten)


def _added(_value: None, _result: None, processor: Any, engine_request: Any, *_: Any) -> None:
    engine_id, states = engine_request.request_id, processor.request_states
    if engine_id not in states:  # The end of a streamed input whose output had all been sent.
        _calls.finish(engine_id, "")
        return
    if engine_id not in _calls.by_id and (call := _calls.open(engine_id, states)):
        call.add(engine_request, states[engine_id])


def _finished(_processor: Any, request_state: Any, reason: Any, *_: Any) -> None:
    _calls.finish(request_state.request_id, str(reason))


def _forgotten(_processor: Any, request_state: Any, *_: Any) -> None:
    """A sequence that the engine refuses, as while paused, gets an exception for its output and no finish reason."""
    if isinstance(getattr(request_state.queue, "output", None), Exception):
        _calls.finish(request_state.request_id, "error")


def _aborted(_value: None, engine_ids: list[str], *_: Any) -> None:
    for engine_id in engine_ids:
        _calls.finish(engine_id, "abort")


def _engine_died(processor: Any, *_: Any) -> None:
    plugin.recorder(FRONT_END).crashed()  # It will shut down in good order, and exit with status 0.
    for engine_id in list(processor.request_states):
        _calls.finish(engine_id, "error")
