"""Each fault, done for real. What it returns is the label: it comes from the injector's and the client's clocks."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from lab.engine import COOL, Engine
from lab.load import Call, Result, play
from lab.process import eventually

Interval = tuple[int, int]


@dataclass
class Window:
    cause: str  # The kind of fault.
    expect: list[str]  # The causes that name it rightly.
    start: int
    end: int
    culprit: dict
    held: list[Interval] | None = None  # When something really stood still. None for load, which only may harm.
    only: list[str] | None = None  # The requests that it touches, if not all that overlap it.
    metric: str = "e2e"  # Or "ttft" or "gap": the part of their latency that it harms.
    sent: list[Result] = field(default_factory=list)


Fault = Callable[[Engine], Awaitable[Window]]
Plan = Callable[[list[Call]], list[Call]]  # What is sent, given the background load.


@dataclass(frozen=True)
class Scenario:
    faults: list[tuple[float, Fault]] = field(default_factory=list)  # At their seconds into the run.
    plan: Plan = list
    label: Callable[[list[Result]], list[Window]] = lambda _: []  # The faults that are in the plan.
    twin: Plan | None = None  # The same calls, made harmless. Without one, the engine's healthy run is its twin.
    warm: list[Call] = field(default_factory=list)  # Sent first, so that no first use falls in the run.
    busy_cache: bool = True  # If its engine has a request to hold the cache.
    sigma: float = 0.5  # Of the logarithm of lengths. The mean length, and so the load, stays the same.
    heap: int = 0  # Objects for the garbage collector to walk.
    cold: bool = False  # It takes the engine's first requests.
    once: bool = False  # An engine can show it only once.
    under_graphs: bool = False  # Also judge it with its collective times withheld, as on a GPU.


class CannotInject(Exception):
    """This machine does not allow the fault."""


async def order(engine: Engine, process: str, wait_s: float = 0, **what) -> list[Interval]:
    """Has the process do it, and returns what it logged: within `wait_s`, or else its first entry."""
    log = engine.faults / f"{process}.log"
    log.write_text("")
    (engine.faults / f"{process}.order").write_text(json.dumps(what))
    os.kill(engine.process_ids()[process], signal.SIGUSR2)
    await asyncio.sleep(wait_s)
    async with asyncio.timeout(120):
        while not log.read_text().endswith("\n"):
            await asyncio.sleep(0.05)
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def _held(cause: str, expect: str, held: list[Interval], **culprit) -> Window:
    return Window(cause, [expect], held[0][0], held[-1][1], culprit, held)


def load(
    cause: str, expect: list[str], count: int, prompt: int, output: int, tenant: str, gap_s: float = 0.002, **body
) -> Fault:
    async def inject(engine: Engine) -> Window:
        calls = [Call(n * gap_s, prompt, output, tenant, injected=True, body=body) for n in range(count)]
        sent = await play(engine, calls)
        end = max(each.chunk_ns[0] if cause == "long_prefill" else each.done_ns for each in sent)
        return Window(cause, expect, sent[0].send_ns, end, {"requests": [each.id for each in sent]}, sent=sent)

    return inject


def burst(count: int = 36, tenant: str = "echo") -> Fault:
    return load("queue", ["queueing"], count, 16, 30, tenant)


def long_prompt(tokens: int, tenant: str = "dune") -> Fault:
    return load("long_prefill", ["prefill_stall"], 1, tokens, 4, tenant)


def cache_hogs(count: int, prompt: int, output: int, **body) -> Fault:
    return load("preemption", ["preemption", "kv_full"], count, prompt, output, "dune", gap_s=0.04, **body)


def collect(process: str = "engine") -> Fault:
    async def inject(engine: Engine) -> Window:
        return _held("gc_pause", "gc_pause", await order(engine, process, do="collect"), process=process)

    return inject


def block_front_end(ms: int) -> Fault:
    async def inject(engine: Engine) -> Window:
        return _held("frontend_stall", "frontend_blocked", await order(engine, "api", do="block", ms=ms), process="api")

    return inject


def compile_kernel(operations: int = 150) -> Fault:
    async def inject(engine: Engine) -> Window:
        held = await order(engine, "worker0", do="compile", operations=operations)
        return _held("cold_start", "jit_compile", held, process="worker0")

    return inject


def slow_rank(rank: int, ms: float, seconds: float) -> Fault:
    async def inject(engine: Engine) -> Window:
        held = await order(engine, f"worker{rank}", seconds + 0.2, do="slow", ms=ms, seconds=seconds)
        return _held("straggler", "rank_straggler", held, rank=rank)

    return inject


def slow_steps(factor: float, seconds: float) -> Fault:
    """The same work takes longer, and nothing on the host says why."""

    async def inject(engine: Engine) -> Window:
        [(start_ns, _)] = await order(engine, "worker0", do="stretch", factor=factor)
        try:
            await asyncio.sleep(seconds)
        finally:
            [(end_ns, _)] = await order(engine, "worker0", do="stretch", factor=1)
        return _held("slow_steps", "slow_steps", [(start_ns, end_ns)])

    return inject


def slow_transfers(ms: float, seconds: float) -> Fault:
    async def inject(engine: Engine) -> Window:
        held = await order(engine, "worker0", seconds + ms / 1000 + 0.2, do="slow_transfers", ms=ms, seconds=seconds)
        return Window("slow_transfer", ["kv_transfer"], held[0][0], held[-1][1], {"subject": "wire"})

    return inject


def in_prefill_pool(fault: Fault) -> Fault:
    """For one that is done to a process."""

    async def inject(pools: Engine) -> Window:
        window = await fault(pools.prefill)
        return replace(window, culprit=window.culprit | {"leg": "prefill"})

    return inject


def hot_gpu(rank: int, ms: float, seconds: float) -> Fault:
    """The rank is really slowed. Its GPU's heat and clock are the stand-in NVML's, so they are simulated."""

    async def inject(engine: Engine) -> Window:
        engine.gpus.set(rank, temperature_c=91, sm_clock_mhz=780, throttle_mask=0x20)
        asyncio.get_running_loop().call_later(seconds, lambda: engine.gpus.set(rank, **COOL))
        return await slow_rank(rank, ms, seconds)(engine)

    return inject


def stop(process: str, ms: int) -> Fault:
    async def inject(engine: Engine) -> Window:
        pid, start_ns = engine.process_ids()[process], time.time_ns()
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(ms / 1000)
        finally:
            os.kill(pid, signal.SIGCONT)
        return _held("host_stall", "host_stall", [(start_ns, time.time_ns())], process=process)

    return inject


def busy_neighbours(count: int, seconds: float) -> Fault:
    async def inject(engine: Engine) -> Window:
        cores, start_ns = os.sched_getaffinity(engine.process_ids()["worker0"]), time.time_ns()
        script = f"import os, time\nos.sched_setaffinity(0, {cores})\nwhile time.time() < {time.time() + seconds}: pass"
        hogs = [subprocess.Popen([sys.executable, "-S", "-c", script]) for _ in range(count)]
        await asyncio.sleep(seconds)
        for hog in hogs:
            await asyncio.to_thread(hog.wait)
        return Window("host_stall", ["noisy_neighbour"], start_ns, time.time_ns(), {"pids": [hog.pid for hog in hogs]})

    return inject


def slow_client(seconds: float) -> Fault:
    async def inject(engine: Engine) -> Window:
        [sent] = await play(engine, [Call(0, 24, 12, "acme", stop_reading_s=seconds)])
        window = _held("slow_client", "slow_client", [sent.not_reading_ns], requests=[sent.id])
        window.only, window.sent = [sent.id], [sent]
        return window

    return inject


def cpu_quota(cores: float, seconds: float) -> Fault:
    async def inject(engine: Engine) -> Window:
        if not engine.cgroup:
            raise CannotInject("it needs a cgroup with the cpu controller that this user may write to")
        start_ns = time.time_ns()
        _set_quota(engine.cgroup, round(cores * 100_000))
        try:
            await asyncio.sleep(seconds)
        finally:
            _set_quota(engine.cgroup, None)
        return Window("host_stall", ["cpu_throttling"], start_ns, time.time_ns(), {})

    return inject


def _set_quota(cgroup: Path, microseconds: int | None) -> None:
    if (cgroup / "cpu.max").exists():
        (cgroup / "cpu.max").write_text(f"{microseconds or 'max'} 100000")
    else:
        (cgroup / "cpu.cfs_quota_us").write_text(str(microseconds or -1))


@contextmanager
def own_cgroup() -> Iterator[Path | None]:
    """A new, empty cgroup below this process's own, or None where the machine does not allow one."""
    group = None
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        folder = Path("/sys/fs/cgroup", controllers, path.lstrip("/"), f"laggard-lab-{os.getpid()}")
        if (
            not group
            and ("cpu" in controllers.split(",") or not controllers)
            and os.access(folder.parent / "cgroup.procs", os.W_OK)
        ):
            folder.mkdir()
            if any((folder / name).exists() for name in ("cpu.max", "cpu.cfs_quota_us")):
                group = folder
            else:
                folder.rmdir()
    try:
        yield group
    finally:
        if group:
            eventually(lambda: not (group / "cgroup.procs").read_text())
            group.rmdir()
