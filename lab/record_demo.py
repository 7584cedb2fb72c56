"""Records what `laggard demo` plays: python -m lab.record_demo"""

import shutil
import tempfile
from pathlib import Path

from lab import faults, run
from lab.engine import Engine
from lab.faults import Scenario
from lab.load import Call
from lab.scenarios import HEAP
from laggard.cli.demo.player import RECORDING

SECONDS = 70
ABOUT = "vLLM 0.32.0 on two CPU ranks, with injected faults. Its GPUs, and the hot-GPU scene, are simulated."
SCENES = Scenario(
    [(8, faults.long_prompt(2400)), (22, faults.collect()), (32, faults.burst(20)), (50, faults.hot_gpu(1, 50, 9))],
    heap=2 * HEAP,
)


def record() -> None:
    calls = run.background(seed=1, rate=3, seconds=SECONDS)
    calls += [Call(3, 30, 200, "acme", hang_up_after=10), Call(45, 5000, 4, "birch")]
    options = {
        "ranks": 2,
        "small": True,
        "gpus": True,
        "flags": ["--max-num-seqs", "8", "--max-num-batched-tokens", "512"],
    }
    settings = {"LAGGARD_TRACE_SAMPLE": "1", "LAGGARD_REPLICA": "demo", "LAGGARD_GPU_HZ": "5"}
    with tempfile.TemporaryDirectory() as scratch, Engine(Path(scratch), env=settings, **options) as engine:
        run.warm_up(engine)
        done = run.perform(engine, SCENES, calls)
        shutil.rmtree(RECORDING, ignore_errors=True)
        run.save(engine, done, RECORDING)
    # The agent and the collector that it is played to make these afresh.
    for table in ("agents", "verdicts"):
        (RECORDING / f"{table}.jsonl.gz").unlink()
    run.rewrite(RECORDING, "gpus", lambda line: line | {"host": "demo", "name": "Simulated GPU"})
    run.rewrite(RECORDING, "processes", lambda line: line | {"host": "demo", "recording": ABOUT})


if __name__ == "__main__":
    record()
