"""The API server's inside: which sequences a call became, and how each finished."""

from typing import Any

from laggard.engines.vllm import asgi
from laggard.engines.vllm.calls import Call, current_call
from laggard.engines.vllm.hooks import find, require_plain, state, wrap
from laggard.records.endings import CRASHED

_calls: dict[str, Call] = {}  # By engine id. An entry goes when vLLM forgets that sequence.


def install() -> None:
    hooked = ("add_request", "abort_requests", "propagate_error", "_update_stats_from_finished")
    processor = find("vllm.v1.engine.output_processor", "OutputProcessor", *hooked)
    require_plain(processor, *hooked)
    app, request = find("fastapi", "FastAPI", "__call__"), find("starlette.requests", "Request", "json")
    hook(processor)
    asgi.hook(app, request)


def hook(processor: Any) -> None:
    wrap(processor, "add_request", after=_added)
    wrap(processor, "_update_stats_from_finished", before=_finished)
    wrap(processor, "abort_requests", after=_aborted)
    wrap(processor, "propagate_error", before=_engine_died)
    if hasattr(processor, "_finish_request"):
        wrap(processor, "_finish_request", before=_forgotten)


def _added(_value: None, _result: None, processor: Any, engine_request: Any, *_: Any) -> None:
    engine_id, states = engine_request.request_id, processor.request_states
    if engine_id not in states:  # The end of a streamed input whose output had all been sent.
        _finish(engine_id, "")
        return
    if engine_id in _calls:
        return
    if len(_calls) > 2 * len(states) + 1000:  # This vLLM ends sequences in a way that no hook sees.
        for gone in _calls.keys() - states.keys():
            _finish(gone, "")
    call = current_call.get()
    if call is None or call.over:
        # No watched route sent it: the offline API, gRPC, or a response left to run in the background.
        recorder = state.recorder("api")
        if not recorder.on:
            return
        call = Call(recorder.request(engine_id))
    _calls[engine_id] = call
    call.add(engine_request, states[engine_id])


def _finish(engine_id: str, reason: str) -> None:
    if call := _calls.pop(engine_id, None):
        call.finished(engine_id, reason)


def _finished(_processor: Any, request_state: Any, reason: Any, *_: Any) -> None:
    _finish(request_state.request_id, str(reason))


def _forgotten(_processor: Any, request_state: Any, *_: Any) -> None:
    """A sequence that the engine refuses, as while paused, gets an exception for its output and no finish reason."""
    if isinstance(getattr(request_state.queue, "output", None), Exception):
        _finish(request_state.request_id, "error")


def _aborted(_value: None, engine_ids: list[str], *_: Any) -> None:
    for engine_id in engine_ids:
        _finish(engine_id, "abort")


def _engine_died(processor: Any, *_: Any) -> None:
    state.channel("api").describe(goodbye=CRASHED)  # It will shut down in good order, and exit with status 0.
    for engine_id in list(processor.request_states):
        _finish(engine_id, "error")
