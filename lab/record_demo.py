"""Records what `laggard demo` plays: python -m lab.record_demo"""

import asyncio
import gzip
import json
import shutil
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from lab.engine import Engine
from lab.load import Call, play, poisson
from laggard.cli import main as laggard
from laggard.demo.player import RECORDING

SECONDS = 90
ABOUT = "vLLM 0.32.0 serving distilgpt2 on two CPU ranks, with a burst and two long prompts."


def record() -> None:
    calls = poisson(seed=1, rate=2.5, seconds=SECONDS)
    calls += [Call(at_s, 900, 4, "dune") for at_s in (20, 70)]
    calls += [Call(45 + n / 100, 16, 12, "echo") for n in range(24)]
    calls += [Call(30, 30, 200, "acme", hang_up_after=10), Call(60, 2000, 4, "birch")]
    settings = {"LAGGARD_TRACE_SAMPLE": "1", "LAGGARD_REPLICA": "demo"}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Engine(Path(scratch), ranks=2, flags=["--max-num-seqs", "8"], env=settings) as engine,
    ):
        asyncio.run(play(engine, poisson(seed=0, rate=2, seconds=4)))
        time.sleep(3)
        start = datetime.now(UTC).isoformat()
        asyncio.run(play(engine, calls))
        time.sleep(3)
        shutil.rmtree(RECORDING, ignore_errors=True)
        laggard(["export", str(RECORDING), "--collector", engine.url, "--start", start])
    _make_portable()


def _make_portable() -> None:
    """The player's agent says its own host's name and heartbeats."""
    (RECORDING / "agents.jsonl.gz").unlink()
    processes = RECORDING / "processes.jsonl.gz"
    lines = [
        json.dumps(json.loads(line) | {"host": "demo"}) for line in gzip.decompress(processes.read_bytes()).splitlines()
    ]
    processes.write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
    meta = RECORDING / "meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text()) | {"about": ABOUT}, indent=1) + "\n")


if __name__ == "__main__":
    record()
