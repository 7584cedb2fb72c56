"""The tokenizer manager, which is SGLang's API server: which sequences a call became, and how each finished."""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from laggard.engines.common import asgi
from laggard.engines.common.calls import Call, Calls
from laggard.engines.common.hooks import attribute, find, require_plain
from laggard.engines.sglang.plugin import config, only_fills_the_cache, plugin
from laggard.records.engines import FRONT_END

MODULE = "sglang.srt.managers.tokenizer_manager"
_HTTP_SERVER = "sglang.srt.entrypoints.http_server"  # Imported after the plugins, if at all.
_HEALTH_CHECK = "HEALTH_CHECK"  # How the ids of its own probes begin.
_NO_PEER = "2.2.2.2"  # The bootstrap host of a leg that has no other.
_ANY_TOP_K = 1 << 30


@dataclass(slots=True)
class _Sequence:
    counts_prompt: bool
    tokens: int = 0


class SglangCall(Call):
    _is_named = False

    @staticmethod
    def is_served_by(app: Any) -> bool:
        return hasattr(app.state, "openai_serving_completion") and not _is_warming_up()

    @staticmethod
    def model_of(app: Any) -> str:
        return str(config("serving.served_model_name"))

    @staticmethod
    def tokens_of(state: _Sequence) -> int:
        return state.tokens

    def add(self, tokenized: Any, asked: Any) -> None:
        request, params = self.request, tokenized.sampling_params
        only_caches = only_fills_the_cache(params)
        counts_prompt = only_caches or params.n == 1
        if counts_prompt and tokenized.input_ids is not None:
            request.prompt_tokens = (request.prompt_tokens or 0) + len(tokenized.input_ids)
        if not self._is_named and not only_caches:
            self._is_named, request.id, request.max_tokens = True, tokenized.rid, params.max_new_tokens
            request.model = request.adapter = getattr(asked, "lora_path", None) or ""
            if hasattr(tokenized, "return_logprob"):  # An embedding has none.
                try:
                    self._note_options(tokenized)
                except Exception as error:  # The request is still worth having.
                    plugin.failed(error)
        self.link(tokenized.rid, _Sequence(counts_prompt))

    def _note_options(self, tokenized: Any) -> None:
        request, params, leg = self.request, tokenized.sampling_params, config("disagg.disaggregation_mode")
        if leg != "null" and tokenized.bootstrap_room is not None and tokenized.bootstrap_host != _NO_PEER:
            request.leg(leg, str(tokenized.bootstrap_room))
        is_random = params.top_k != 1  # SGLang makes a temperature of 0 into that.
        asked = {
            "random": is_random,
            "top_k": 1 < params.top_k < _ANY_TOP_K,
            "top_p": is_random and params.top_p < 1,
            "min_p": is_random and params.min_p > 0,
            "seed": is_random and params.sampling_seed is not None,
            "penalties": params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1,
            "token_filter": params.logit_bias,
            "structured": params.json_schema or params.regex or params.ebnf or params.structural_tag,
            "logprobs": tokenized.return_logprob,
            "prompt_logprobs": tokenized.return_logprob and tokenized.logprob_start_len >= 0,
        }
        request.n, request.sampling = params.n, [name for name, is_asked in asked.items() if is_asked]
        request.logprobs = tokenized.top_logprobs_num if tokenized.return_logprob else None
        request.stream_interval = params.stream_interval or config("serving.stream_interval")

    def heard(self, engine_id: str, tokens: int, stats: Any) -> None:
        """Only some outputs have `stats`. After a retraction they count the cache again, so the first is kept."""
        if sequence := self._states.get(engine_id):
            sequence.tokens = tokens
            if stats and sequence.counts_prompt:
                sequence.counts_prompt = False
                self.request.cached_tokens = (self.request.cached_tokens or 0) + stats.cached_tokens


_calls = Calls(plugin, SglangCall)


def install() -> None:
    plain = ("_dispatch_to_scheduler", "_handle_abort_req")
    manager = find(MODULE, "TokenizerManager", "_handle_batch_output", *plain)
    require_plain(manager, *plain)
    plugin.wrap(manager, "__init__", after=_created)
    plugin.wrap(manager, "_dispatch_to_scheduler", before=_dispatched)
    # It may let a response go out before it returns, so its outputs are read first.
    plugin.wrap(manager, "_handle_batch_output", before=_heard)
    plugin.wrap(manager, "_handle_abort_req", before=_aborted)


def _is_warming_up() -> bool:
    """The HTTP server sends itself a slow first request, and fails its health checks until that is done."""
    server = sys.modules.get(_HTTP_SERVER)
    return bool(attribute(server, "_global_state.tokenizer_manager.server_status.name") == "Starting")


def _created(*_: Any) -> None:
    plugin.recorder(FRONT_END).describe(model=SglangCall.model_of(None))
    if _HTTP_SERVER in sys.modules:
        _hook_http_server()


@cache
def _hook_http_server() -> None:
    """SGLang parses bodies with a class of its own."""
    asgi.hook(plugin, SglangCall, find("fastapi", "FastAPI", "__call__"), find(_HTTP_SERVER, "ORJSONRequest", "json"))


def _dispatched(manager: Any, message: Any, *_: Any) -> None:
    if hasattr(message, "abort_all") and (call := _calls.by_id.get(message.rid)) and call.hung_up:
        call.end()  # Its handler returns only after a clean-up task that sleeps for 2 s.
    for tokenized in getattr(message, "batch", None) or [message]:
        if not hasattr(tokenized, "sampling_params") or tokenized.rid.startswith(_HEALTH_CHECK) or _is_warming_up():
            continue
        if _HTTP_SERVER in sys.modules:  # The offline engine's loop stands still between calls.
            plugin.recorder(FRONT_END).watch_loop()
        if call := _calls.open(tokenized.rid, manager.rid_to_state):
            call.add(tokenized, attribute(manager.rid_to_state.get(tokenized.rid), "obj"))


def _heard(_manager: Any, output: Any, *_: Any) -> None:
    nothing = [0] * len(output.rids)
    counts, stats = getattr(output, "completion_tokens", nothing), output.request_stats or nothing
    for engine_id, tokens, its_stats, reason in zip(output.rids, counts, stats, output.finished_reasons, strict=True):
        if call := _calls.by_id.get(engine_id):
            call.heard(engine_id, tokens, its_stats)
            if reason:
                _calls.finish(engine_id, _finish_reason(reason))


def _aborted(_manager: Any, abort: Any, *_: Any) -> None:
    _calls.finish(abort.rid, _finish_reason(abort.finished_reason or {"type": "abort"}))


def _finish_reason(reason: dict[str, Any]) -> str:
    """SGLang also calls it an abort when it refuses a request, or gives up on one."""
    return "error" if (reason.get("status_code") or 0) >= 400 else str(reason["type"])
