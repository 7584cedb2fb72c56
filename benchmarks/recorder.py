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

from laggard.engines.vllm import scheduler
from laggard.engines.vllm.hooks import state
from laggard.records.wire import SOCKET_ENV
from laggard.sdk import Recorder

ROUNDS = 9
PHASES = ("queue", "prefill", "decode", "network")
BATCH = 256
_names = (f"cmpl-{number:032x}-0-0a1b2c3d" for number in count())


def cpu_us(work: Callable[[], None], times: int, flush: Callable[[], object]) -> float:
    start = time.process_time_ns()
    for _ in range(times):
        work()
    flush()
    return (time.process_time_ns() - start) / times / 1000


def drain(recorder: Recorder) -> None:
    while recorder._channel._queue or recorder._channel._unsent:
        time.sleep(0.06)


def one_request(recorder: Recorder) -> None:
    with recorder.request(
        "cmpl-9b1deb4d3b7d4bad", route="/v1/completions", tenant="acme", prompt_tokens=512
    ) as request:
        for phase in PHASES:
            request.phase(phase)
        request.output_tokens = 128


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


def steps_us(engine: Scheduler, recorder: Recorder, turnover: int, rank=None) -> float:
    """Each step, `turnover` requests leave and as many join with a prefill, of which half get no token yet."""
    members, plan = [next(_names) for _ in range(BATCH)], []
    decoding = SimpleNamespace(num_computed_tokens=600, num_prompt_tokens=512, num_tokens=600)
    joining = SimpleNamespace(num_computed_tokens=512, num_prompt_tokens=512, num_tokens=512)
    outputs = {name: Output(name) for name in members}
    for _ in range(200):  # 2 s of 10 ms steps, of which one lists every member.
        gone, new = members[:turnover], [next(_names) for _ in range(turnover)]
        members = members[turnover:] + new
        outputs |= {name: Output(name) for name in new}
        tokens = dict.fromkeys(members, 1) | dict.fromkeys(new, 512)
        output = SimpleNamespace(num_scheduled_tokens=tokens, finished_req_ids=set(gone), preempted_req_ids=set())
        result = {0: SimpleNamespace(outputs=[outputs[name] for name in members[: BATCH - turnover // 2]])}
        plan.append(
            (output, result, dict.fromkeys(members[BATCH - 2 * turnover :], decoding) | dict.fromkeys(new, joining))
        )
    engine.requests.clear()
    engine.requests.update(dict.fromkeys(outputs, decoding))
    if rank:
        engine._laggard.log.lose_track()
    steps = iter(plan)

    def step() -> None:
        output, result, changes = next(steps)
        engine.requests.update(changes)
        engine.schedule(output)
        if rank:
            rank._begin("s", 1)
            rank._end()
        engine.update_from_output(output, result)

    return cpu_us(step, len(plan), partial(drain, recorder))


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
    tracer, recorder = provider.get_tracer("benchmark"), state.recorder("engine")
    scheduler.hook(Hooked)
    bare, hooked, rank = Scheduler(), Hooked(), recorder.rank(0)
    names, flush = [next(_names) for _ in range(BATCH)], partial(drain, recorder)

    def step_us(turnover: int) -> float:
        return steps_us(hooked, recorder, turnover, rank) - steps_us(bare, recorder, turnover)

    peers = {
        "request": lambda: cpu_us(partial(one_trace, tracer), 400, provider.force_flush),
        "step": lambda: cpu_us(partial(one_step_span, tracer, names), 20, provider.force_flush),
    }
    rows = {
        "A request with four phases": ("request", lambda: cpu_us(partial(one_request, recorder), 1500, flush)),
        "A step of 256, unchanged": ("step", partial(step_us, 0)),
        "A step of 256; 2 join, 2 leave": ("step", partial(step_us, 2)),
    }
    print(f"CPU µs: median (range) of {ROUNDS} interleaved rounds")
    for name, (peer, ours) in rows.items():
        pairs = [(ours(), peers[peer]()) for _ in range(ROUNDS)]
        if recorder.dropped or state.faults:
            sys.exit("records were dropped, so these figures would flatter the recorder")
        us, peer_us = zip(*pairs, strict=True)
        ratio = statistics.median(mine / theirs for mine, theirs in pairs)
        print(f"{name:32} recorder {spread(us):22} OpenTelemetry {spread(peer_us):28} {ratio:.1%}")


def spread(values: tuple[float, ...]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


if __name__ == "__main__":
    main()
