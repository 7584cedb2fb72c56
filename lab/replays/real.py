"""The trials on a real engine on the CPU, and then the flags that `tune` gives for an objective that was missed."""

import asyncio
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from lab import isolated, run
from lab.engine import Engine
from lab.load import Call, play
from lab.replays.trials import BASE, SUITES, TUNED, Flags, Suite, laggard, note_truth, truth
from lab.sglang import Sglang
from laggard.reports.replay.asking import to_paste

STEP_S = {"vllm": 0.008, "sglang": 0.02}
OBJECTIVE_SHARE = 0.6  # Of the TTFT P99 that was measured.
WARM_UP = [*(Call(n / 20, 24, 12, "warm") for n in range(16)), Call(0, 450, 4, "warm")]


def record(suite: Suite, seed: int, folder: Path) -> None:
    if suite.engine == "sglang" and not isolated.is_isolated():
        subprocess.run([*isolated.PREFIX, sys.executable, "-m", __name__, str(seed), folder], check=True)
        return
    runs = suite.runs()
    for flags in {json.dumps(flags): flags for flags, _ in runs.values()}.values():
        _record(suite, seed, folder, flags, {name: load for name, (own, load) in runs.items() if own == flags})
    if not truth(folder, TUNED):
        tuned = laggard(
            "tune", folder / BASE, "--slo", f"ttft p99 < {OBJECTIVE_SHARE * truth(folder, BASE)['ttft']:.0f}ms"
        )
        (folder / "tune.json").write_text(json.dumps(tuned))
        _record(suite, seed, folder, {**suite.flags, **tuned["set"]}, {TUNED: 1})


def _record(suite: Suite, seed: int, folder: Path, flags: Flags, loads: Mapping[str, float]) -> None:
    """On one start of the engine."""
    if not (loads := {name: load for name, load in loads.items() if not truth(folder, name)}):
        return
    home, given = folder / "engine", to_paste(flags).split()
    shutil.rmtree(home, ignore_errors=True)
    if suite.engine == "vllm":
        engine = Engine(home, small=True, async_scheduling=True, flags=[*given, "--max-model-len", "512"])
    else:
        engine = Sglang(home, flags=given)
    with engine:
        engine.keep_collector_off_workers()
        run.check(asyncio.run(play(engine, WARM_UP)))
        for name, load in loads.items():
            time.sleep(0.2)  # The server ends a request a little after its client does.
            calls = [Call(at / load, *rest) for at, *rest in suite.traffic.draw(seed, STEP_S[suite.engine])]
            done = run.Run(time.time_ns(), asyncio.run(play(engine, calls)), [])
            run.check(done.results)
            if name in {trial.recorded for trial in suite.trials}:
                shutil.rmtree(folder / name, ignore_errors=True)
                run.save(engine, done, folder / name)
                run.add_client_times(folder / name, done)
            since = ((it.send_ns - done.start_ns, [ns - done.start_ns for ns in it.chunk_ns]) for it in done.results)
            note_truth(folder, name, ((sent / 1e9, [ns / 1e9 for ns in chunks]) for sent, chunks in since))
            print(f"{suite.engine}: recorded {name}", flush=True)


if __name__ == "__main__":
    record(SUITES["sglang"], int(sys.argv[1]), Path(sys.argv[2]))
