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
from dataclasses import dataclass, replace
from pathlib import Path

from lab import faults
from lab.engine import Engine
from lab.faults import Fault, Scenario, Window
from lab.load import Call, Result, play, poisson
from laggard.cli import main as laggard
from laggard.runtime.units import utc

MEAN_PROMPT, MEAN_OUTPUT = 28, 14
GIVE_UP_S = 120  # After the last call was due.
MIN_FOR_DRIFT = 5


@dataclass
class Run:
    start_ns: int
    planned: list[Result]
    windows: list[Window]

    @property
    def background(self) -> list[Result]:
        return [result for result in self.planned if not result.call.injected]

    @property
    def results(self) -> list[Result]:
        return self.planned + [result for window in self.windows for result in window.sent]


def background(
    seed: int, rate: float, sigma: float = 0.5, seconds: float = 16, output: int = MEAN_OUTPUT
) -> list[Call]:
    shrink = math.exp(-(sigma**2) / 2)
    return poisson(seed, rate, seconds, MEAN_PROMPT * shrink, output * shrink, sigma)


def warm_up(engine: Engine) -> None:
    async def warm() -> None:
        calls = [*background(0, 4, seconds=3), Call(0, 600, 4, "warm"), *[Call(1, 16, 8, "warm")] * 12]
        # The first use of the compiler also imports it, which no fault should include.
        await asyncio.gather(play(engine, calls), faults.compile_kernel(2)(engine))

    asyncio.run(warm())


def check(results: list[Result]) -> None:
    if bad := [result for result in results if result.error or not result.chunk_ns]:
        raise RuntimeError(f"{len(bad)} calls failed, such as {bad[0].call.part!r}: {bad[0].error or 'no output'}")


def perform(engine: Engine, scenario: Scenario, calls: list[Call], holder: Call | None = None) -> Run:
    """`holder` keeps the KV cache busy from the first call to the last."""
    calls, holder = scenario.plan(calls), holder if scenario.busy_cache else None
    last_s = max(call.at_s + call.delay_s for call in calls)

    async def at(seconds: float, fault: Fault) -> Window:
        await asyncio.sleep(seconds)
        return await fault(engine)

    async def hold() -> list[Result]:
        """Its prompt is in the prefix cache, so it is sent again at no cost whenever it ends."""
        held, until = [], time.monotonic() + last_s
        while holder and (left_s := until - time.monotonic()) > 0:
            held += await play(engine, [replace(holder, hang_up_s=left_s)])
            check(held)
        return held

    async def prepare() -> None:
        if scenario.heap:
            await faults.order(engine, "engine", do="heap", objects=scenario.heap)
        for call in scenario.warm + ([replace(holder, output_tokens=1)] if holder else []):
            check(await play(engine, [call]))
        await asyncio.sleep(0.2)  # The server ends a request a little after its client does.

    async def everything() -> Run:
        await prepare()
        start_ns, injected = time.time_ns(), (at(*timed) for timed in scenario.faults)
        results, held, *windows = await asyncio.gather(play(engine, calls), hold(), *injected)
        if scenario.cold:
            first_chunk = min(result.chunk_ns[0] for result in results)
            windows.append(Window("cold_start", ["cold_start", "jit_compile"], results[0].send_ns, first_chunk, {}))
        return Run(start_ns, results + held, windows)

    with engine.under_load():
        return asyncio.run(asyncio.wait_for(everything(), last_s + GIVE_UP_S))


def save(engine: Engine, run: Run, folder: Path) -> float:
    """Returns how long after the last request ended its verdict was stored, in seconds."""
    last_ns = max(result.done_ns for result in run.results)
    last = {result.id for result in run.results if result.done_ns > last_ns - 10**9}

    def judged() -> bool:
        verdicts = engine.client.get("records", table="verdicts", start_ns=last_ns - 4 * 10**9)["rows"]
        return last <= {verdict["id"] for verdict in verdicts}

    engine.wait_until(judged, 40)
    delay_s = (time.time_ns() - last_ns) / 1e9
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
        if result.hung_up:  # The server's times go on past the client's.
            return line
        seen = {"client_send": result.send_ns, "client_done": result.done_ns, "client_chunks": result.chunk_ns}
        counts = [count for count in line.get("chunk_tokens") or () if count]
        return line | seen | {"chunk_tokens": counts if len(counts) == len(result.chunk_ns) else []}

    rewrite(folder, "requests", with_client)


def labels(run: Run, control: Run | None) -> dict:
    """`excess_ms` is a request's latency over that of the same call without faults, less the machine's drift.

    Where its window has a metric, it is of that part of the latency.
    """
    unharmed = {result.call: result for result in control.planned} if control else {}
    requests = {result.id: _label(result, run.windows) for result in run.results}
    outside = [r for r in run.background if r.call in unharmed and not requests[r.id]["windows"]]
    ratios = [result.e2e_ms / unharmed[result.call].e2e_ms for result in outside]
    drift = statistics.median(ratios) if len(ratios) >= MIN_FOR_DRIFT else 1
    for result in run.results:
        label, usual_ms = requests[result.id], None
        metric = next((run.windows[index].metric for index in label["windows"]), "e2e")
        if result.call in unharmed:
            usual_ms = unharmed[result.call].ms(metric)
        elif control and result.not_reading_ns:  # It has no twin; it would have ended before its pause did.
            usual_ms = statistics.median(each.e2e_ms for each in control.background)
        label["excess_ms"] = None if usual_ms is None else result.ms(metric) - drift * usual_ms
    windows = [
        {"cause": w.cause, "expect": w.expect, "start": w.start, "end": w.end, "culprit": w.culprit}
        | {"exact": bool(w.held)}
        | ({} if w.metric == "e2e" else {"metric": w.metric})
        for w in run.windows
    ]
    return {"windows": windows, "requests": requests, "drift": drift}


def _label(result: Result, windows: list[Window]) -> dict:
    label = {"role": "injected" if result.call.injected else "background", "e2e_ms": result.e2e_ms}
    label |= {"send": result.send_ns, "windows": [], "injected_ms": {}}
    for index, window in enumerate(windows):
        touched = window.only is None or result.id in window.only
        intervals = (window.held or [(window.start, window.end)]) if touched else []
        if ns := sum(max(0, min(end, result.done_ns) - max(start, result.send_ns)) for start, end in intervals):
            label["windows"].append(index)
            label["injected_ms"][window.cause] = label["injected_ms"].get(window.cause, 0) + ns / 1e6
            if window.only and result.call.injected:
                label["victim"] = True
    return label
