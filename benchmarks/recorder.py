"""What recording costs the engine: CPU of all threads, encoding and sending included, beside OpenTelemetry's SDK."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from types import SimpleNamespace

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_span_in_context

from benchmarks.figures import against, spread
from laggard.engines.vllm import scheduler
from laggard.engines.vllm.plugin import plugin
from laggard.records.wire import SOCKET_ENV
from laggard.sdk import Recorder

ROUNDS = 9
PHASES = ("queue", "prefill", "decode", "network")
BATCH = 256
STEPS, STEP_US = 200, 10_000  # 2 s of them, of which one lists every member.
_names = (f"cmpl-{number:032x}-0-0a1b2c3d" for number in count())


def cpu_us(work: Callable[[], None], times: int, flush: Callable[[], object]) -> float:
    start = time.process_time_ns()
    for _ in range(times):
        work()
    flush()
    return (time.process_time_ns() - start) / times / 1000


def drain(recorder: Recorder) -> None:
    while recorder._channel._queue or recorder._channel.opening or recorder._channel._unsent:
        time.sleep(0.06)


def one_request(recorder: Recorder) -> None:
    with recorder.request(
        "cmpl-9b1deb4d3b7d4bad", route="/v1/completions", tenant="acme", prompt_tokens=512
    ) as request:
        for phase in PHASES:
            request.phase(phase)
        request.output_tokens = 128


def long_requests(recorder: Recorder, requests: int) -> None:
    """They are still open at the next flush, as a generation is, so the agent hears of each twice."""
    begun = [
        recorder.request("cmpl-9b1deb4d3b7d4bad", route="/v1/completions", tenant="acme", prompt_tokens=512)
        for _ in range(requests)
    ]
    drain(recorder)
    for request in begun:
        for phase in PHASES:
            request.phase(phase)
        request.output_tokens = 128
        request.end()


def one_trace(tracer) -> None:
    attributes = {"id": "cmpl-9b1deb4d3b7d4bad", "route": "/v1/completions", "tenant": "acme", "prompt_tokens": 512}
    root = tracer.start_span("request", attributes=attributes)
    for phase in PHASES:
        tracer.start_span(phase, set_span_in_context(root)).end()
    root.set_attribute("output_tokens", 128)
    root.end()


def one_step_span(tracer, members: list[str]) -> None:
    span = tracer.start_span("step")
    for member in members:
        span.add_event("scheduled", {"id": member, "tokens": 1})
    span.end()


class Scheduler:
    """vLLM's interface with none of its work: it hands out steps made beforehand."""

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


class Hooked(Scheduler):
    pass


class Output:
    __slots__ = ("request_id",)

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id


def planned_steps(engine: Scheduler, turnover: int, rank=None) -> Callable[[], None]:
    """Each step, `turnover` requests leave and as many join. Half of those read their prompt in two steps."""
    members, plan, reading = [next(_names) for _ in range(BATCH)], [], []
    decoding = SimpleNamespace(num_computed_tokens=600, num_prompt_tokens=512, num_tokens=600)
    read = SimpleNamespace(num_computed_tokens=1024, num_prompt_tokens=1024, num_tokens=1024)
    half_read = SimpleNamespace(num_computed_tokens=512, num_prompt_tokens=1024, num_tokens=1024)
    outputs, states = {name: Output(name) for name in members}, {}
    for _ in range(STEPS):
        gone, new = members[:turnover], [next(_names) for _ in range(turnover)]
        members = members[turnover:] + new
        outputs |= {name: Output(name) for name in new}
        prompts = dict.fromkeys(reading + new, read) | dict.fromkeys(reading := new[turnover // 2 :], half_read)
        tokens = dict.fromkeys(members, 1) | dict.fromkeys(prompts, 512)
        output = SimpleNamespace(num_scheduled_tokens=tokens, finished_req_ids=set(gone), preempted_req_ids=set())
        result = {0: SimpleNamespace(outputs=[outputs[name] for name in members if name not in reading])}
        plan.append((output, result, dict.fromkeys(states, decoding) | prompts, [outputs[name] for name in new]))
        states = prompts
    engine.requests.clear()
    engine.requests.update(dict.fromkeys(outputs, decoding))
    if rank:
        engine._laggard.steps._lose_track()
    steps = iter(plan)

    def step() -> None:
        output, result, changes, arrivals = next(steps)
        engine.requests.update(changes)
        for request in arrivals:
            engine.add_request(request)
        engine.schedule(output)
        if rank:
            rank.begin("s", 1)
            rank.end()
        engine.update_from_output(output, result)

    return step


def paced(step: Callable[[], None], channel) -> tuple[float, float]:
    """With 10 ms between steps, which leaves the caches cold: CPU µs a step, and the longest hold on the GIL."""
    holds, encode = [], channel._next_line

    def held(work: Callable[[], object]) -> object:
        began = time.thread_time_ns()
        result = work()
        holds.append(time.thread_time_ns() - began)
        return result

    channel._next_line = partial(held, encode)
    us = cpu_us(lambda: (held(step), time.sleep(STEP_US / 1e6)), STEPS, lambda: time.sleep(0.06))
    del channel._next_line
    return us, max(holds) / 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ[SOCKET_ENV] = f"{scratch}/agent.sock"
        command = [sys.executable, "-m", "benchmarks.sink", os.environ[SOCKET_ENV]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sink:
            try:
                measure(int(sink.stdout.readline()))
            finally:
                sink.kill()


def measure(port: int) -> None:
    provider = TracerProvider(shutdown_on_exit=False, span_limits=SpanLimits(max_events=BATCH))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"http://127.0.0.1:{port}/v1/traces")))
    tracer, recorder = provider.get_tracer("benchmark"), plugin.recorder("engine")
    scheduler.hook(Hooked)
    bare, hooked, rank = Scheduler(), Hooked(), recorder.rank(0)
    names, flush = [next(_names) for _ in range(BATCH)], partial(drain, recorder)

    def step_us(turnover: int) -> float:
        with_hooks = cpu_us(planned_steps(hooked, turnover, rank), STEPS, flush)
        return with_hooks - cpu_us(planned_steps(bare, turnover), STEPS, flush)

    print(f"CPU µs: median (range) of {ROUNDS} interleaved rounds")
    peer = partial(one_trace, tracer)
    for name, ours in (
        ("open for over 50 ms", lambda: cpu_us(partial(long_requests, recorder, 1500), 1, flush) / 1500),
        ("over before the next flush", lambda: cpu_us(partial(one_request, recorder), 1500, flush)),
    ):
        pairs = [(ours(), cpu_us(peer, 400, provider.force_flush)) for _ in range(ROUNDS)]
        us, peer_us, times = *zip(*pairs, strict=True), [theirs / mine for mine, theirs in pairs]
        print(f"A request with four phases, {name}: {spread(us, '.1f')}; OpenTelemetry {spread(peer_us, '.0f')}")
        print(f"  {spread(times, '.0f')} times less; {against(statistics.median(times) >= 50, '50 times less')}")
    for name, turnover in (("unchanged", 0), ("2 join and 2 leave", 2)):
        span = partial(one_step_span, tracer, names)
        pairs = [(step_us(turnover), cpu_us(span, 20, provider.force_flush)) for _ in range(ROUNDS)]
        us, peer_us = zip(*pairs, strict=True)
        share = statistics.median(us) / STEP_US
        print(f"A step of {BATCH}, {name}: {spread(us, '.1f')}; OpenTelemetry {spread(peer_us, '.0f')}")
        print(f"  {share:.2%} of a 10 ms step; {against(share < 0.003, 'under 0.3%')}")
    channel = recorder._channel
    rounds = [
        (paced(planned_steps(hooked, 2, rank), channel), paced(planned_steps(bare, 2), channel)) for _ in range(3)
    ]
    us, holds = [ours[0] - peer[0] for ours, peer in rounds], [ours[1] for ours, _ in rounds]
    print(
        f"That step, with 10 ms of sleep between steps: {spread(us, '.0f')}, or {statistics.median(us) / STEP_US:.2%}"
    )
    print(
        f"The longest stall, in the hooks or in sending: {max(holds):.0f}; {against(max(holds) < 1000, 'under 1 ms')}"
    )
    if recorder.dropped or plugin.faults:
        sys.exit("records were dropped, so these figures would flatter the recorder")


if __name__ == "__main__":
    main()
