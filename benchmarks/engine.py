"""Real vLLM's gap between tokens, as its client sees it: recording on, recording off, and vLLM's own tracing on.

One engine is switched between on and off, and measured twice with it off, which shows the noise. A second has its
tracing on and recording off. Whichever is not being measured is stopped. The model has a core to itself; the API
server, the client and all of Laggard share the other.
"""

import asyncio
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from benchmarks.figures import against, spread
from lab.engine import Engine
from lab.load import Call, play
from lab.process import free_port
from laggard.cli.switch import ask_agent
from laggard.runtime.config.settings import Settings

ROUNDS, SLOT_S, TOKENS = 6, 2.0, 48
CONCURRENCIES = (1, 8, 32)
MODES = ("off", "on", "off again", "vLLM's tracing")
LEVELS = {"P50": 0.5, "P99": 0.99}


def family(engine: Engine) -> list[psutil.Process]:
    return [root := psutil.Process(engine.process.pid), *root.children(recursive=True)]


@contextmanager
def stopped(engine: Engine) -> Iterator[None]:
    with ExitStack() as resume:
        for process in family(engine):
            process.suspend()
            resume.callback(process.resume)
        yield


def keep_off_the_models_core(engine: Engine, cores: list[int]) -> None:
    model = engine.process_ids()["worker0"]
    for process in (psutil.Process(), *family(engine)):
        for thread in process.threads() if process.pid != model else ():
            os.sched_setaffinity(thread.id, cores[:-1] or cores)


def gaps_ms(engine: Engine, concurrency: int) -> list[float]:
    async def caller(until: float) -> list[float]:
        gaps = []
        while time.monotonic() < until:
            [result] = await play(engine, [Call(0, 16, TOKENS, "acme")])
            gaps += [(after - before) / 1e6 for before, after in pairwise(result.chunk_ns)]
        return gaps

    async def callers() -> list[list[float]]:
        return await asyncio.gather(*(caller(time.monotonic() + SLOT_S) for _ in range(concurrency)))

    return [gap for gaps in asyncio.run(callers()) for gap in gaps]


def measure(ours: Engine, traced: Engine, mode: str, concurrency: int) -> list[float]:
    engine, other = (traced, ours) if mode == MODES[-1] else (ours, traced)
    ask_agent(Settings(data=str(engine.data)).socket_path, mode == "on")
    with stopped(other):
        time.sleep(0.3)  # The switch reaches each process.
        return gaps_ms(engine, concurrency)


def show(concurrency: int, rounds: dict[str, list[list[float]]]) -> None:
    for name, level in LEVELS.items():
        ms = {mode: [float(np.quantile(gaps, level)) for gaps in rounds[mode]] for mode in MODES}
        change = {mode: [it / off - 1 for it, off in zip(ms[mode], ms["off"], strict=True)] for mode in MODES[1:]}
        noise = statistics.median(map(abs, change["off again"]))
        verdict = against(statistics.median(change["on"]) < max(0.005, noise), f"under 0.5%, or the noise, {noise:.1%}")
        changes = "; ".join(f"{mode} {spread(values, '+.1%')}" for mode, values in change.items())
        print(f"{concurrency:2} at once, {name}: off {statistics.median(ms['off']):.1f} ms; {changes}; {verdict}")


def main() -> None:
    cores, spans_port = sorted(os.sched_getaffinity(0)), str(free_port())
    tracing = {"flags": ["--otlp-traces-endpoint", f"http://127.0.0.1:{spans_port}"]}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        ours = Engine(Path(scratch, "ours"), small=True)
        running.callback(ours.stop)
        traced = Engine(Path(scratch, "traced"), small=True, laggard_flags=["--grpc-port", spans_port], **tracing)
        for engine in (traced, ours):
            keep_off_the_models_core(running.enter_context(engine), cores)
            gaps_ms(engine, CONCURRENCIES[-1])
        print(f"The change against recording off: median (range) of {ROUNDS} rounds of {SLOT_S:.0f} s or more")
        for concurrency in CONCURRENCIES:
            rounds = defaultdict(list)
            for number in range(ROUNDS):
                for mode in np.roll(MODES, number).tolist():
                    rounds[mode].append(measure(ours, traced, mode, concurrency))
            show(concurrency, rounds)
        if (
            "recorder" not in ours.client.get("report")["sources"]
            or "spans" not in traced.client.get("report")["sources"]
        ):
            raise SystemExit("recording or tracing was not on, so these figures mean nothing")


if __name__ == "__main__":
    main()
