"""What recording costs the engine in CPU time, beside the last release and OpenTelemetry's SDK."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import set_span_in_context

from benchmarks import release
from benchmarks.figures import against, spread
from benchmarks.recorder_work import BATCH, CHUNKS, PHASES, cpu_us
from laggard.records.wire import SOCKET_ENV

ROUNDS = 7
Timer = Callable[[str], float]


def one_trace(tracer) -> None:
    attributes = {"id": "cmpl-9b1deb4d3b7d4bad", "route": "/v1/completions", "tenant": "acme", "prompt_tokens": 512}
    root = tracer.start_span("request", attributes=attributes)
    for phase in PHASES:
        tracer.start_span(phase, set_span_in_context(root)).end()
    root.set_attribute("output_tokens", 128)
    root.end()


@contextmanager
def started(module: str, *arguments: str, env: Mapping[str, str] | None = None) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def time_in(process: subprocess.Popen, work: str) -> float:
    print(work, file=process.stdin, flush=True)
    return float(process.stdout.readline() or sys.exit(1))


def compare(rounds: int, work: str, *timers: Timer) -> list[list[float]]:
    """By timer, its time in each round."""
    return [[*column] for column in zip(*([timer(work) for timer in timers] for _ in range(rounds)), strict=True)]


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def measure(rounds: int, ours: Timer, plain: Timer, released: Timer, traced: Timer) -> None:
    print(f"CPU µs: median (range) of {rounds} interleaved rounds")
    for work, title in (("long request", "open at a flush"), ("short request", "over before the next flush")):
        peer_us, *others = compare(rounds, work, traced, ours, plain, released)
        print(f"A request with four phases, {title}: OpenTelemetry {spread(peer_us, '.0f')}")
        for name, us in zip(("with msgspec loaded, as in vLLM and SGLang", "without", "release"), others, strict=True):
            times = ratios(peer_us, us)
            verdict = against(statistics.median(times) >= 50, "50 times less")
            print(f"  {name}: {spread(us, '.1f')}, or {spread(times, '.0f')} times less; {verdict}")
    for work, title, must_halve in (
        ("call of one chunk", "The vLLM plugin's whole work in the API server, for a call of one chunk", False),
        ("whole call", f"For a call of {CHUNKS} chunks", False),
        ("steady step", f"A step of {BATCH}, unchanged", False),
        ("step with churn", f"A step of {BATCH}, of which 2 join and 2 leave", True),
        ("longest stall", "The longest stall in 2 s of those steps", True),
    ):
        us, released_us = compare(rounds, work, ours, released)
        shares = ratios(us, released_us)
        verdict = f"; {against(statistics.median(shares) <= 0.5, 'half')}" * must_halve
        print(f"{title}: {spread(us, '.1f')}; release {spread(released_us, '.1f')}")
        print(f"  {spread(shares, '.2f')} of the release's{verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        os.environ[SOCKET_ENV] = f"{scratch}/agent.sock"
        port = int(running.enter_context(started("sink", os.environ[SOCKET_ENV])).stdout.readline())
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"http://127.0.0.1:{port}/v1/traces")))
        trace = partial(one_trace, provider.get_tracer("benchmark"))
        processes = (
            started("recorder_work", "msgspec"),
            started("recorder_work"),
            started("recorder_work", "msgspec", env=release.environment()),
        )
        timers = (partial(time_in, running.enter_context(each)) for each in processes)
        measure(rounds, *timers, lambda _: cpu_us(trace, 400, provider.force_flush))


if __name__ == "__main__":
    main()
