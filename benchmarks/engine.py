"""Laggard in real vLLM and SGLang: the CPU time of its hooks, and P99 between tokens with all of it on and off."""

import argparse
import asyncio
import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.figures import against
from benchmarks.hooks import SETTLE_S, Meter, show_cost
from benchmarks.meter.hook_meter import BYPASSED, ON
from benchmarks.streams import session_for, stream
from lab import isolated, sglang
from lab.engine import Engine
from laggard.cli.switch import ask_agent
from laggard.runtime.config.settings import Settings

SECONDS = {1: 8, 32: 12, 256: 30}  # By streams. Many make slow steps on a CPU.
GAP_SECONDS, GAP_STREAMS, GAP_TOKENS = 120, 8, 96
WARM_UP_S = 12  # The collector loads its diagnosis for the first requests.
PARTS = ("agent", "collector", "dashboard")
MAX_NOISE = 0.13  # Or the 13% that the last release added would pass.
LEVELS = {"P50": 0.5, "P99": 0.99}


@contextlib.contextmanager
def laggard_off(engine: Engine, meter: Meter) -> Iterator[None]:
    """Its processes are stopped, so whatever work they have is done in the turns in which it is on."""
    socket_path = Settings(data=str(engine.data)).socket_path
    ask_agent(socket_path, False)
    meter.set(BYPASSED)
    with contextlib.ExitStack() as resume:
        for part in map(engine.part, PARTS):
            for process in (part, *part.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    resume.callback(process.resume)
        yield
    meter.set(ON)
    ask_agent(socket_path, True)


def gaps_ms(engine: Engine) -> np.ndarray:
    async def responses() -> list[list[int]]:
        async with session_for(engine) as session:
            return await asyncio.gather(*(stream(session, engine, GAP_TOKENS) for _ in range(GAP_STREAMS)))

    # The first gaps hold the prefill of the others, and would be the whole tail.
    return np.concatenate([np.diff(times)[2:] for times in asyncio.run(responses())]) / 1e6


def show_gaps(engine: Engine, meter: Meter, seconds: float) -> None:
    until = time.monotonic() + WARM_UP_S
    while time.monotonic() < until:
        gaps_ms(engine)
    on, off, until = [], [], time.monotonic() + seconds
    while time.monotonic() < until:
        on.append(gaps_ms(engine))
        with laggard_off(engine, meter):
            time.sleep(SETTLE_S)
            off.append(gaps_ms(engine))
        time.sleep(SETTLE_S)
    print(f"Between tokens, {GAP_STREAMS} at once, with all of `laggard run` on and off in {len(on)} turns each")
    turns, rng = on + off, np.random.default_rng(0)

    def change(swapped: np.ndarray) -> np.ndarray:
        """With the two turns of these pairs taken for each other."""
        first = np.arange(len(on)) + len(on) * swapped
        sides = (np.concatenate([turns[at] for at in side]) for side in (first, (first + len(on)) % len(turns)))
        return np.divide(*(np.quantile(gaps, [*LEVELS.values()]) for gaps in sides)) - 1

    by_chance = np.abs([change(rng.integers(2, size=len(on))) for _ in range(400)])
    for (name, level), up, noise in zip(
        LEVELS.items(), change(np.zeros(len(on), int)), np.quantile(by_chance, 0.95, axis=0), strict=True
    ):
        verdict = against(up <= noise, f"within the noise, ±{noise:.1%}")
        if noise >= max(up, MAX_NOISE):
            verdict = f"the noise, ±{noise:.1%}, is too large to tell"
        print(f"  {name}: {np.quantile(np.concatenate(off), level):.1f} ms off, and {up:+.1%} on; {verdict}")


def measure(name: str, streams: list[int], gap_seconds: float) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        meter, folder, most = Meter(Path(scratch)), Path(scratch, name), str(max(SECONDS))
        if name == "vllm":
            engine = Engine(folder, small=True, dashboard=True, flags=["--max-num-seqs", most])
        else:
            engine = sglang.Sglang(folder, flags=["--max-running-requests", most, "--max-total-tokens", "65536"])
        with engine:
            gaps_ms(engine)
            meter.find(engine)
            if name == "vllm" and gap_seconds:
                show_gaps(engine, meter, gap_seconds)
            for count in streams:
                show_cost(engine, meter, count, SECONDS[count])
            if "recorder" not in engine.client.get("report")["sources"] or "Not recording" in engine.log:
                sys.exit(f"recording failed, so these figures mean nothing:\n{engine.log[-2000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=("vllm", "sglang"), help="by default both")
    parser.add_argument("--streams", type=int, nargs="*", choices=SECONDS, default=[*SECONDS])
    parser.add_argument("--gap-seconds", type=float, default=GAP_SECONDS, help="0 leaves out the gaps")
    args = parser.parse_args()
    if args.engine:
        measure(args.engine, args.streams, args.gap_seconds)
        return
    command = [sys.executable, "-m", "benchmarks.engine", *sys.argv[1:], "--engine"]
    subprocess.run([*command, "vllm"], check=True)
    if not sglang.VENV.exists():
        print("SGLang is left out: `make test-sglang` installs it")
    elif args.streams:
        subprocess.run([*isolated.PREFIX, *command, "sglang"], check=True)


if __name__ == "__main__":
    main()
