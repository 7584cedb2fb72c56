"""The CPU time of Laggard's hooks and sending threads in a real engine, as `meter/hook_meter.py` counts it."""

import asyncio
import os
import random
import time
from pathlib import Path

import numpy as np

from benchmarks.figures import against
from benchmarks.meter import hook_meter
from benchmarks.meter.hook_meter import BYPASSED, ON, PLANTED, PLANTED_NS, SENDER_THREAD
from benchmarks.streams import streaming
from lab.engine import Engine

OUTPUT_TOKENS = 128
STEP_US, TARGET = 10_000, 0.005
STEPS_A_TURN, MIN_TURNS = 4, 5
SETTLE_S, PATIENCE_S = 0.3, 180
# The columns of a reading. Waking is all that a sending thread does besides encoding.
HOOKS, ENCODING, WAKING, API_HOOKS, API_ENCODING, API_WAKING, API_ALL, STEPS, CHUNKS, WALL = range(10)


class Meter:
    """Make it before the engine, which must inherit its variables."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._mode = folder, hook_meter.shared(folder / "mode")
        self._processes: dict[int, memoryview] = {}
        self._stepping: set[int] = set()
        paths = filter(None, [str(Path(hook_meter.__file__).parent), os.environ.get("PYTHONPATH")])
        os.environ.update({hook_meter.FOLDER_ENV: str(folder), "PYTHONPATH": os.pathsep.join(paths)})

    def find(self, engine: Engine) -> None:
        counts = {int(file.name): hook_meter.shared(file) for file in self._folder.glob("[0-9]*")}
        self._processes = {pid: its for pid, its in counts.items() if its[SENDER_THREAD] and _cpu_ns(pid, pid)}
        self._stepping = {pid for name, pid in engine.process_ids().items() if name != "api"}

    def set(self, mode: int) -> None:
        self._mode[0] = mode

    def steps(self) -> int:
        return sum(counts[hook_meter.STEPS] for counts in self._processes.values())

    def read(self) -> np.ndarray:
        reading = np.zeros(WALL + 1)
        for pid, counts in self._processes.items():
            encoding_ns = counts[hook_meter.ENCODING_NS]
            costs = counts[hook_meter.HOOKS_NS], encoding_ns, _cpu_ns(pid, counts[SENDER_THREAD]) - encoding_ns
            if pid in self._stepping:
                reading[[HOOKS, ENCODING, WAKING]] += costs
            else:
                reading[[API_HOOKS, API_ENCODING, API_WAKING, API_ALL]] += (*costs, _cpu_ns(pid, pid))
            reading[[STEPS, CHUNKS]] += counts[hook_meter.STEPS], counts[hook_meter.CHUNKS]
        reading[WALL] = time.monotonic_ns()
        return reading


def _cpu_ns(pid: int, thread: int) -> int:
    file = Path(f"/proc/{pid}/task/{thread}/schedstat")
    return int(file.read_text().split()[0]) if file.exists() else 0


async def _turns(engine: Engine, meter: Meter, streams: int, modes: list[int], seconds: float) -> dict[int, np.ndarray]:
    """By mode, what each turn used. A request must begin and end on the same side of the bypass."""
    turns: dict[int, list[np.ndarray]] = {mode: [] for mode in modes}
    meter.set(modes[0])
    async with asyncio.timeout(seconds + PATIENCE_S), streaming(engine, streams, OUTPUT_TOKENS):
        until, before = time.monotonic() + seconds, meter.read()
        while time.monotonic() < until or len(turns[modes[0]]) < MIN_TURNS:
            for mode in random.sample(modes, len(modes)):  # A fixed order could keep time with the arrivals.
                meter.set(mode)
                while meter.steps() < before[STEPS] + STEPS_A_TURN:
                    await asyncio.sleep(0.005)
                turns[mode].append((after := meter.read()) - before)
                before = after
    steps = -1
    while steps != (steps := meter.steps()):
        await asyncio.sleep(SETTLE_S)
    return {mode: np.array(rows) for mode, rows in turns.items()}


def _us(turns: np.ndarray, columns: list[int], each: int) -> tuple[float, float]:
    """The mean, so that rare work counts, and its noise: two standard errors."""
    us, counts = turns[:, columns].sum(axis=1) / 1000, turns[:, each]
    mean = us.sum() / counts.sum()
    return mean, 2 * np.std(us - mean * counts, ddof=1) * np.sqrt(len(us)) / counts.sum()


def _less(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    return a[0] - b[0], float(np.hypot(a[1], b[1]))


def show_cost(engine: Engine, meter: Meter, streams: int, seconds: float) -> None:
    [bypassed] = asyncio.run(_turns(engine, meter, streams, [BYPASSED], seconds / 5)).values()
    on, planted = asyncio.run(_turns(engine, meter, streams, [ON, PLANTED], seconds * 4 / 5)).values()
    both = np.vstack([on, planted])
    real_step_us, work = _us(on, [WALL], STEPS)[0], _us(on, [HOOKS, ENCODING], STEPS)
    print(f"{engine.title}, {streams} at once: {len(both)} turns, with steps of {real_step_us / 1000:.1f} ms")

    us, noise = _less(work, _us(bypassed, [HOOKS], STEPS))
    waking = both[:, WAKING].sum() / both[:, WALL].sum()  # It goes by the clock, however long steps are.
    share, real_share = us / STEP_US + waking, us / real_step_us + waking
    print(
        f"  The scheduler and its rank: {us:.0f} ± {noise:.0f} µs a step, and {waking:.2%} of the time to wake and send"
    )
    verdict = against(share < TARGET, f"under {TARGET:.1%}")
    print(f"  Together {real_share:.2%} of these steps, and {share:.2%} of a 10 ms step; {verdict}")

    seen, noise = _less(_us(planted, [HOOKS, ENCODING], STEPS), work)
    verdict = against(seen > noise, "the measure sees it")
    print(f"  A planted {PLANTED_NS / 1000:.0f} µs reads as {seen:.0f} ± {noise:.0f}; {verdict}")

    us, noise = _less(_us(both, [API_HOOKS, API_ENCODING, API_WAKING], CHUNKS), _us(bypassed, [API_HOOKS], CHUNKS))
    share = us / _us(both, [API_ALL], CHUNKS)[0]
    print(
        f"  The API server, beside the step: {us:.1f} ± {noise:.1f} µs a chunk, or {share:.1%} of its CPU", flush=True
    )
