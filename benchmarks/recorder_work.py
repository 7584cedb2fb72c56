"""The work that `benchmarks.recorder` times, in a process that has this source or the release's.

It first imports the modules that its arguments name. Each line of its input then names an entry of `WORK`, which it
answers with the CPU µs of all its threads.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from types import SimpleNamespace

from laggard.engines.vllm import frontend, scheduler

if IS_RELEASE := not hasattr(scheduler, "plugin"):
    from laggard.engines.vllm.hooks import state as plugin
else:
    from laggard.engines.vllm.plugin import plugin

PHASES = ("queue", "prefill", "decode", "network")
REQUESTS, CALLS, CHUNKS = 1500, 100, 128
BATCH = 256
STEPS, STEP_US = 200, 10_000  # 2 s of them, of which one lists every member.
names = (f"cmpl-{number:032x}-0-0a1b2c3d" for number in count())


def cpu_us(work: Callable[[], object], times: int, flush: Callable[[], object]) -> float:
    gc.collect()  # Or a collection would go through what was made beforehand.
    start = time.process_time_ns()
    for _ in range(times):
        work()
    flush()
    return (time.process_time_ns() - start) / times / 1000


def drain() -> None:
    channel = plugin.recorder("engine")._channel
    while channel._queue or channel.opening or channel._unsent:
        time.sleep(0.21)


def one_request(recorder) -> None:
    with recorder.request(
        "cmpl-9b1deb4d3b7d4bad", route="/v1/completions", tenant="acme", prompt_tokens=512
    ) as request:
        for phase in PHASES:
            request.phase(phase)
        request.output_tokens = 128


def long_requests(recorder) -> None:
    """They are still open at the next flush, as a generation is, so the agent hears of each twice."""
    begun = [
        recorder.request("cmpl-9b1deb4d3b7d4bad", route="/v1/completions", tenant="acme", prompt_tokens=512)
        for _ in range(REQUESTS)
    ]
    drain()
    for request in begun:
        for phase in PHASES:
            request.phase(phase)
        request.output_tokens = 128
        request.end()


class Processor:
    """This and the classes below have vLLM's interfaces, and none of its work."""

    def __init__(self) -> None:
        self.request_states = {}

    def add_request(self, request) -> None:
        self.request_states[request.request_id] = request.state

    def _finish_request(self, state) -> None:
        del self.request_states[state.request_id]

    def _update_stats_from_finished(self, state, reason) -> None:
        pass

    abort_requests = propagate_error = _update_stats_from_finished


class Detokenizer:
    tokens = 0

    def num_output_tokens(self) -> int:
        return self.tokens


class Body:
    async def json(self) -> dict:
        return {"prompt": "Hello", "user": "acme"}


class App:
    state = SimpleNamespace(engine_client=None)
    params = SimpleNamespace(temperature=0.7, top_k=0, top_p=1, min_p=0, seed=None, repetition_penalty=1)
    vars(params).update(dict.fromkeys(("presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids")))
    vars(params).update(dict.fromkeys(("bad_words", "structured_outputs", "logprobs", "prompt_logprobs")))

    def __init__(self, processor: Processor, body: Body, chunks: int) -> None:
        self._processor, self._body, self._chunks = processor, body, chunks

    async def __call__(self, scope, receive, send) -> None:
        await receive()
        await self._body.json()
        name, detokenizer = next(names), Detokenizer()
        state = SimpleNamespace(request_id=name, detokenizer=detokenizer, prompt_len=512, max_tokens_param=CHUNKS)
        state.request_index = state.num_cached_tokens = 0
        state.parent_req = state.lora_name = state.queue = None
        state.stream_interval, state.is_prefilling = 1, False
        asked = SimpleNamespace(request_id=name, external_req_id=name, sampling_params=self.params, state=state)
        self._processor.add_request(asked)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        await asyncio.sleep(0)
        for detokenizer.tokens in range(1, self._chunks + 1):
            await send({"type": "http.response.body", "body": b'data: {"id":"cmpl-9b1deb4d"}\n\n', "more_body": True})
        self._processor._finish_request(state)
        self._processor._update_stats_from_finished(state, "length")
        await send({"type": "http.response.body", "body": b"", "more_body": False})


def serve_calls(app: App) -> None:
    async def receive() -> dict:
        return {"type": "http.request", "body": b"{}"}

    async def send(message: dict) -> None:
        pass

    async def serve_all() -> None:
        headers = [(name, b"x") for name in (b"host", b"accept", b"user-agent", b"content-type", b"content-length")]
        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": headers}
        await asyncio.gather(*(app(dict(scope), receive, send) for _ in range(CALLS)))

    asyncio.run(serve_all())


def call_us(chunks: int) -> float:
    hooked, bare = HookedApp(HookedProcessor(), HookedBody(), chunks), App(Processor(), Body(), chunks)
    return (cpu_us(partial(serve_calls, hooked), 5, drain) - cpu_us(partial(serve_calls, bare), 5, drain)) / CALLS


class Scheduler:
    """It hands out steps made beforehand."""

    def __init__(self) -> None:
        self.requests = {}
        self.kv_cache_manager = SimpleNamespace(usage=0.5)

    def add_request(self, request) -> None:
        pass

    def schedule(self, output):
        return output

    def update_from_output(self, output, result):
        return result

    def get_request_counts(self) -> tuple[int, int]:
        return BATCH, 0


HookedApp, HookedProcessor, HookedBody, HookedScheduler = (
    type(bare.__name__, (bare,), {}) for bare in (App, Processor, Body, Scheduler)
)


class Output:
    __slots__ = ("request_id",)

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id


def planned_steps(hooked: bool, turnover: int) -> Callable[[], None]:
    """Each step, `turnover` requests leave and as many join. Half of those read their prompt in two steps."""
    members, plan, reading = [next(names) for _ in range(BATCH)], [], []
    decoding = SimpleNamespace(num_computed_tokens=600, num_prompt_tokens=512, num_tokens=600)
    read = SimpleNamespace(num_computed_tokens=1024, num_prompt_tokens=1024, num_tokens=1024)
    half_read = SimpleNamespace(num_computed_tokens=512, num_prompt_tokens=1024, num_tokens=1024)
    outputs, states = {name: Output(name) for name in members}, {}
    for _ in range(STEPS):
        gone, new = members[:turnover], [next(names) for _ in range(turnover)]
        members = members[turnover:] + new
        outputs |= {name: Output(name) for name in new}
        prompts = dict.fromkeys(reading + new, read) | dict.fromkeys(reading := new[turnover // 2 :], half_read)
        tokens = dict.fromkeys(members, 1) | dict.fromkeys(prompts, 512)
        output = SimpleNamespace(num_scheduled_tokens=tokens, finished_req_ids=set(gone), preempted_req_ids=set())
        result = {0: SimpleNamespace(outputs=[outputs[name] for name in members if name not in reading])}
        plan.append((output, result, dict.fromkeys(states, decoding) | prompts, [outputs[name] for name in new]))
        states = prompts
    engine, rank = (HookedScheduler if hooked else Scheduler)(), plugin.recorder("engine").rank(0)
    begin, end = (rank._begin, rank._end) if IS_RELEASE else (rank.begin, rank.end)
    engine.requests.update(dict.fromkeys(outputs, decoding))
    steps = iter(plan)

    def step() -> None:
        output, result, changes, arrivals = next(steps)
        engine.requests.update(changes)
        for request in arrivals:
            engine.add_request(request)
        engine.schedule(output)
        if hooked:
            begin("s", 1)
            end()
        engine.update_from_output(output, result)

    return step


def step_us(turnover: int) -> float:
    with_hooks, without = (planned_steps(hooked, turnover) for hooked in (True, False))
    return cpu_us(with_hooks, STEPS, drain) - cpu_us(without, STEPS, drain)


def longest_stall_us() -> float:
    """The longest hold on the GIL, in the hooks or in sending. Sleep between the steps leaves the caches cold."""
    holds, step, channel = [], planned_steps(True, 2), plugin.recorder("engine")._channel

    def held(work: Callable[[], object]) -> object:
        began = time.thread_time_ns()
        result = work()
        holds.append(time.thread_time_ns() - began)
        return result

    channel._next_line = partial(held, channel._next_line)
    gc.collect()
    for _ in range(STEPS):
        held(step)
        time.sleep(STEP_US / 1e6)
    drain()
    del channel._next_line
    return max(holds) / 1000


WORK = {
    "long request": lambda: cpu_us(partial(long_requests, plugin.recorder("engine")), 1, drain) / REQUESTS,
    "short request": lambda: cpu_us(partial(one_request, plugin.recorder("engine")), REQUESTS, drain),
    "call of one chunk": partial(call_us, 1),
    "whole call": partial(call_us, CHUNKS),
    "steady step": partial(step_us, 0),
    "step with churn": partial(step_us, 2),
    "longest stall": longest_stall_us,
}


def hook() -> None:
    sys.modules.update(
        {
            "vllm.v1.engine.output_processor": SimpleNamespace(OutputProcessor=HookedProcessor),
            "vllm.v1.engine.detokenizer": SimpleNamespace(IncrementalDetokenizer=Detokenizer),
            "fastapi": SimpleNamespace(FastAPI=HookedApp),
            "starlette.requests": SimpleNamespace(Request=HookedBody),
        }
    )
    frontend.install()
    scheduler.hook(HookedScheduler)


if __name__ == "__main__":
    for module in sys.argv[1:]:
        __import__(module)
    hook()
    for line in sys.stdin:
        us = WORK[line.strip()]()
        if plugin.recorder("engine").dropped or plugin.faults:
            sys.exit("records were dropped, so these figures would flatter the recorder")
        print(us, flush=True)
