"""An API server: FastAPI's entry and vLLM's output processor, which Laggard hooks, with a small route between them."""

import contextvars
import json
import random
import types
import zlib
from collections.abc import Callable, Coroutine, Iterator
from copy import copy

from fastapi import FastAPI
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest

from lab.sim.gpu import STOP_TOKEN, TOKEN
from lab.sim.plan import TENANT_HEADER, Call, Result, Run
from lab.sim.processes import Process

PARSE_S, TOKENIZE_S, CHUNK_S = 6e-4, 4e-7, 2e-5


@types.coroutine
def _next_output() -> Iterator[None]:
    yield


class FrontEnd:
    def __init__(
        self, config, process: Process, submit: Callable[[Call, EngineCoreRequest], None], run: Run, rng: random.Random
    ) -> None:
        self.process, self._submit, self._run, self._rng = process, submit, run, rng
        self.calls: dict[str, Call] = {}  # By the engine's id.
        self._open: dict[str, tuple[contextvars.Context, Coroutine]] = {}
        self._app = app = FastAPI()
        app.middleware_stack = self._route
        with process:
            self._outputs = OutputProcessor(
                None, log_stats=False, stream_interval=config.scheduler_config.stream_interval
            )
            app.state.vllm_config = config
            app.state.engine_client = types.SimpleNamespace(vllm_config=config, output_processor=self._outputs)
            self._begin("", {"type": "lifespan"}, None)

    def arrive(self, call: Call) -> None:
        result = self._run.results[call.id] = Result(call)

        async def send(message: dict) -> None:
            if message.get("body"):
                result.chunks.append(self.process.now)

        headers = [(b"x-request-id", call.id.encode()), (TENANT_HEADER.encode(), call.tenant.encode())]
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": headers, "call": call}
        scope["state"] = {"request_metadata": types.SimpleNamespace(request_id=call.id)}
        with self.process:
            self._begin(call.id, scope, send)

    def hear(self, outputs: list) -> None:
        with self.process:
            self._outputs.process_outputs(outputs)
            for name in dict.fromkeys(self.calls[output.request_id].id for output in outputs):
                self._resume(name)

    def _begin(self, name: str, scope: dict, send: Callable | None) -> None:
        self._open[name] = contextvars.Context(), self._app(scope, None, send)
        self._resume(name)

    def _resume(self, name: str) -> None:
        context, coroutine = self._open[name]
        try:
            context.run(coroutine.send, None)
        except StopIteration:
            del self._open[name]

    async def _route(self, scope: dict, _receive: None, send: Callable) -> None:
        if not (call := scope.get("call")):
            return
        self.process.now += (PARSE_S + TOKENIZE_S * call.prompt) * self._rng.lognormvariate(0, 0.2)
        collector = RequestOutputCollector(RequestOutputKind.DELTA, call.id)
        for request, parent, index in _sequences(call):
            self.calls[request.request_id] = call
            self._outputs.add_request(request, None, parent, index, collector)
            self._submit(call, request)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        finished = False
        while not finished:
            await _next_output()
            if output := collector.get_nowait():
                self.process.now += CHUNK_S
                await send({"type": "http.response.body", "body": b"data: {}\n\n", "more_body": True})
                finished = output.finished
        await send({"type": "http.response.body"})


def _sequences(call: Call) -> Iterator[tuple[EngineCoreRequest, ParentRequest | None, int]]:
    schema = StructuredOutputsParams(json=json.dumps({"title": call.schema})) if call.schema else None
    parameters = SamplingParams(
        max_tokens=call.output,
        stop_token_ids=[STOP_TOKEN],
        output_kind=RequestOutputKind.DELTA,
        structured_outputs=schema,
        **call.sampling,
    )
    adapter = LoRARequest(call.adapter, 1 + zlib.crc32(call.adapter.encode()), call.adapter) if call.adapter else None
    request = EngineCoreRequest(
        f"{call.id}-5e9", [TOKEN] * call.prompt, None, parameters, None, call.at, adapter, None, call.group
    )
    request.external_req_id = call.id
    if parameters.n == 1:
        yield request, None, 0
        return
    parent = ParentRequest(request)
    for index in range(parameters.n):
        child = copy(request)
        child.request_id, child.sampling_params = parent.get_child_info(index)
        yield child, parent, index
