"""How long `laggard --help` and `laggard report` on 1,000 requests take, beside a Python that does nothing."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from benchmarks.figures import against, spread
from lab.process import LAGGARD

ROUNDS, REQUESTS = 7, 1000


def write_results(path: Path) -> None:
    """As `vllm bench serve --save-detailed` does, with the gap before each of some 250 tokens a request."""
    rng = random.Random(0)
    prompts = [round(rng.lognormvariate(6, 1)) + 1 for _ in range(REQUESTS)]
    gaps = [[rng.gauss(0.02, 0.001) + (rng.random() < 0.002) for _ in range(rng.randint(1, 500))] for _ in prompts]
    lists = {
        "input_lens": prompts,
        "output_lens": [len(each) + 1 for each in gaps],
        "ttfts": [tokens / 8000 + rng.lognormvariate(-3, 1) for tokens in prompts],
        "itls": gaps,
        "start_times": list(accumulate(rng.expovariate(16) for _ in prompts)),
        "errors": [""] * REQUESTS,
    }
    path.write_text(json.dumps({"backend": "vllm", "model_id": "made-up", "completed": REQUESTS, **lists}))


def seconds(command: list[str]) -> float:
    began = time.monotonic()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_results(results := Path(scratch, "results.json"))
        commands = {
            "Python alone": ([sys.executable, "-c", "pass"], None),
            "laggard --help": ([*LAGGARD, "--help"], 0.15),
            f"laggard report, {REQUESTS:,} requests": ([*LAGGARD, "report", str(results)], 1),
        }
        rounds = [[seconds(command) for command, _ in commands.values()] for _ in range(ROUNDS + 1)][1:]
    for (name, (_, most)), times in zip(commands.items(), zip(*rounds, strict=True), strict=True):
        verdict = f"; {against(statistics.median(times) <= most, f'{most} s')}" if most else ""
        print(f"{name}: {spread(times, '.3f')} s{verdict}")


if __name__ == "__main__":
    main()
