"""How often `laggard compare` is right on made-up traffic, and how long it takes on two files.

Latency is log-normal (sigma 0.5) times a log-normal factor (sigma 0.6) that each burst of requests shares. A pair's
seed is its place in the list of cases and its number.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.reports.comparing.verdict import compare
from laggard.reports.timings.table import COLUMNS, Timings, gaps_of

Random = np.random.Generator
Pair = Callable[[Random, int], tuple[Timings, Timings]]


def timings(**columns: Array) -> Timings:
    count = len(next(iter(columns.values())))
    columns = {"outcome": np.zeros(count)} | columns
    table = np.column_stack([columns.get(name, np.full(count, np.nan)) for name in COLUMNS])
    return Timings(table, gaps_of([], [], []), {"completed": count})


def bursty(random: Random, count: int, burst: int = 20) -> Array:
    factors = np.repeat(random.lognormal(0, 0.6, -(-count // burst)), burst)[:count]
    return 100 * random.lognormal(0, 0.5, count) * factors


def one_metric(burst: int = 20, rise: float = 1.0) -> Pair:
    return lambda random, n: (timings(e2e=bursty(random, n, burst)), timings(e2e=rise * bursty(random, n, burst)))


def two_metrics(random: Random, count: int) -> tuple[Timings, Timings]:
    def side() -> Timings:
        ttft = bursty(random, count)
        return timings(ttft=ttft, e2e=ttft + 5 * bursty(random, count))

    return side(), side()


def two_shapes(rise: float = 1.0) -> Pair:
    """Long prompts go from 10% of the requests to 50%."""

    def side(random: Random, count: int, long_share: float, factor: float) -> Timings:
        prompts = np.where(random.random(count) < long_share, 4000.0, 100.0)
        return timings(prompt_tokens=prompts, e2e=factor * bursty(random, count) * (1 + prompts / 500))

    return lambda random, count: (side(random, count, 0.1, 1.0), side(random, count, 0.5, rise))


def within_a_bucket(random: Random, count: int) -> tuple[Timings, Timings]:
    """Outputs of 128 to 511 tokens lean longer, and latency follows them closely."""

    def side(lean: float) -> Timings:
        outputs = np.floor(128 + 384 * random.beta(lean, 2, count))
        return timings(output_tokens=outputs, e2e=10 * outputs * random.lognormal(0, 0.05, count))

    return side(1.5), side(4)


def longer_lengths(factor: float) -> Pair:
    """Both lengths are log-normal and grow, and latency follows them closely."""

    def side(random: Random, count: int, scale: float) -> Timings:
        prompts, outputs = (np.ceil(scale * median * random.lognormal(0, 0.7, count)) for median in (800, 150))
        ttft = prompts * random.lognormal(0, 0.1, count)
        return timings(prompt_tokens=prompts, output_tokens=outputs, ttft=ttft, e2e=ttft + 8 * outputs)

    return lambda random, count: (side(random, count, 1), side(random, count, factor))


CASES: dict[str, Pair] = {
    "equal, bursts of 20": one_metric(),
    "equal, TTFT and end to end": two_metrics,
    "equal, no bursts": one_metric(burst=1),
    "equal, bursts of 5": one_metric(burst=5),
    "equal, bursts of 200": one_metric(burst=200),
    "40% rise, bursts of 20": one_metric(rise=1.4),
    "40% rise, bursts of 200": one_metric(burst=200, rise=1.4),
    "mix alone, two shapes": two_shapes(),
    "mix alone, within a bucket": within_a_bucket,
    "mix alone, lengths 10% longer": longer_lengths(1.1),
    "mix alone, lengths doubled": longer_lengths(2),
    "mix and a 40% rise": two_shapes(rise=1.4),
}


def verdicts(case: str, pairs: int, requests: int) -> Counter[str]:
    seeds = ([list(CASES).index(case), number] for number in range(pairs))
    return Counter(compare(*CASES[case](np.random.default_rng(seed), requests))["verdict"] for seed in seeds)


def time_files(requests: int) -> None:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("before.csv", "after.csv")]
        for path in paths:
            ttft = bursty(random, requests)
            table = np.column_stack([1.77e9 + np.arange(requests) / 20, ttft, ttft + 5 * bursty(random, requests)])
            np.savetxt(path, table, "%.3f", ",", header="start_time,ttft_ms,latency_ms", comments="")
        began = time.monotonic()
        subprocess.run([sys.executable, "-m", "laggard", "compare", *paths], capture_output=True, check=True)
        print(f"laggard compare on two such files: {time.monotonic() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=400, help="an eighth as many where the mix changes")
    parser.add_argument("--requests", type=int, default=20_000, help="on each side")
    args = parser.parse_args()
    for case in CASES:
        counts = verdicts(case, args.pairs // (8 if "mix" in case else 1), args.requests)
        print(f"{case:32}", ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()), flush=True)
    time_files(args.requests)


if __name__ == "__main__":
    main()
