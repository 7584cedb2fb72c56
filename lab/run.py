"""Runs one scenario on a live engine, and saves what Laggard recorded with the client's times and the labels."""

import asyncio
import contextlib
import gzip
import io
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lab import faults
from lab.engine import Engine
from lab.faults import Fault, Window
from lab.load import Call, Result, play, poisson
from lab.scenarios import SECONDS, Scenario
from laggard.cli import main as laggard
from laggard.runtime.units import utc

MEAN_PROMPT, MEAN_OUTPUT = 28, 14


@dataclass
class Run:
    start_ns: int
    background: list[Result]
    windows: list[Window]

    @property
    def results(self) -> list[Result]:
        return self.background + [result for window in self.windows for result in window.sent]


def background(seed: int, rate: float, sigma: float = 0.5, seconds: float = SECONDS) -> list[Call]:
    shrink = math.exp(-(sigma**2) / 2)
    return poisson(seed, rate, seconds, MEAN_PROMPT * shrink, MEAN_OUTPUT * shrink, sigma)


def warm_up(engine: Engine) -> None:
    async def warm() -> None:
        calls = [*background(0, 4, seconds=3), Call(0, 600, 4, "warm"), *[Call(1, 16, 8, "warm")] * 12]
        # The first use of the compiler also imports it, which no fault should include.
        await asyncio.gather(play(engine, calls), faults.compile_kernel(2)(engine))

    asyncio.run(warm())


def perform(engine: Engine, scenario: Scenario, calls: list[Call]) -> Run:
    async def at(seconds: float, fault: Fault) -> Window:
        await asyncio.sleep(seconds)
        return await fault(engine)

    async def everything() -> Run:
        if scenario.heap:
            await faults.order(engine, "engine", do="heap", objects=scenario.heap)
        start_ns = time.time_ns()
        results, *windows = await asyncio.gather(play(engine, calls), *(at(*timed) for timed in scenario.faults))
        if scenario.cold:
            first_chunk = min(result.chunk_ns[0] for result in results)
            windows.append(Window("cold_start", ["cold_start", "jit_compile"], results[0].send_ns, first_chunk, {}))
        return Run(start_ns, results, windows)

    return asyncio.run(everything())


def save(engine: Engine, run: Run, folder: Path) -> float:
    """Returns how long after the last request ended its verdict was stored, in seconds."""
    last = max(run.results, key=lambda result: result.done_ns)

    def judged() -> bool:
        verdicts = engine.client.get("records", table="verdicts", start_ns=last.done_ns - 3 * 10**9)["rows"]
        return last.id in {verdict["id"] for verdict in verdicts}

    engine.wait_until(judged)
    delay_s = (time.time_ns() - last.done_ns) / 1e9
    with contextlib.redirect_stdout(io.StringIO()):
        laggard(["export", str(folder), "--collector", engine.url, "--start", utc(run.start_ns).isoformat()])
    return delay_s


def rewrite(folder: Path, table: str, change: Callable[[dict], dict]) -> None:
    path = folder / f"{table}.jsonl.gz"
    lines = [json.dumps(change(json.loads(line))) for line in gzip.decompress(path.read_bytes()).splitlines()]
    path.write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))


def add_client_times(folder: Path, run: Run) -> None:
    by_id = {result.id: result for result in run.results}

    def with_client(line: dict) -> dict:
        result = by_id[line["id"]]
        seen = {"client_send": result.send_ns, "client_done": result.done_ns, "client_chunks": result.chunk_ns}
        return line | seen | {"chunk_tokens": []}

    rewrite(folder, "requests", with_client)


def labels(run: Run, control: Run | None) -> dict:
    """`excess_ms` is a request's latency over that of the same call without faults, less the machine's drift."""
    unharmed = {result.call: result.e2e_ms for result in control.background} if control else {}
    requests = {result.id: _label(result, run.windows) for result in run.results}
    outside = [
        r.e2e_ms / unharmed[r.call] for r in run.background if r.call in unharmed and not requests[r.id]["windows"]
    ]
    drift = statistics.median(outside or [1])
    for result in run.results:
        label, usual_ms = requests[result.id], unharmed.get(result.call)
        # A slow reader has no twin in the replay; it would have ended before its pause did.
        usual_ms = usual_ms or (unharmed and result.not_reading_ns and statistics.median(unharmed.values()))
        label["excess_ms"] = result.e2e_ms - drift * usual_ms if usual_ms else None
    windows = [
        {
            "cause": w.cause,
            "expect": w.expect,
            "start": w.start,
            "end": w.end,
            "culprit": w.culprit,
            "exact": bool(w.held),
        }
        for w in run.windows
    ]
    return {"windows": windows, "requests": requests, "drift": drift}


def _label(result: Result, windows: list[Window]) -> dict:
    label = {"role": "injected" if result.call.injected else "background", "e2e_ms": result.e2e_ms}
    label |= {"send": result.send_ns, "windows": [], "injected_ms": {}}
    for index, window in enumerate(windows):
        intervals = (window.held or [(window.start, window.end)]) if window.only in (None, result.id) else []
        if ns := sum(max(0, min(end, result.done_ns) - max(start, result.send_ns)) for start, end in intervals):
            label["windows"].append(index)
            label["injected_ms"][window.cause] = label["injected_ms"].get(window.cause, 0) + ns / 1e6
    return label
