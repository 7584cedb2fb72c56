"""Holds the report's predictions and its advice against what the engine then really does."""

import statistics
from pathlib import Path

import numpy as np

from lab import faults, run
from lab.confusion import report_on
from lab.engine import Engine
from lab.faults import Scenario
from lab.scenarios import HEAP

SEEDS = (101, 102, 103, 104, 105)
WITHIN = 0.15
RATE = 6
ONE_RANK = {"flags": ["--max-num-seqs", "8", "--max-num-batched-tokens", "512"]}
QUEUE = Scenario([(3, faults.burst()), (10, faults.burst(28, "acme"))])
LONG_PREFILL = Scenario([(3, faults.long_prompt(2400)), (10, faults.long_prompt(1600, "birch"))])
GC_PAUSE = Scenario([(4, faults.collect()), (11, faults.collect())], heap=HEAP)
PREDICTED = {"gc_pause": GC_PAUSE, "prefill_stall": LONG_PREFILL}
# What each cause's advice says to set.
ADVISED = {
    "queueing": (QUEUE, ["--max-num-seqs", "64"]),
    "prefill_stall": (LONG_PREFILL, ["--long-prefill-token-threshold", "48"]),
}


def p99(results) -> float:
    return float(np.quantile([result.e2e_ms for result in results], 0.99))


def check_predictions(out: Path) -> bool:
    """The replay has no injected requests, so the prediction is for the background requests too."""
    errors, spreads = {cause: [] for cause in PREDICTED}, []
    with Engine(out / "engine", small=True, **ONE_RANK) as engine:
        run.warm_up(engine)
        for seed in SEEDS:
            calls = run.background(seed, RATE)
            first, predicted = p99(run.perform(engine, Scenario(), calls).background), {}
            for cause, scenario in PREDICTED.items():
                done, folder = run.perform(engine, scenario, calls), out / f"{cause}_{seed}"
                run.save(engine, done, folder)
                run.add_client_times(folder, done)
                causes = report_on(folder, {result.id for result in done.background})["causes"]
                predicted[cause] = (
                    p99(done.background),
                    next(c for c in causes if c["cause"] == cause)["p99_without_ms"]["e2e"],
                )
            second = p99(run.perform(engine, Scenario(), calls).background)
            replay = (first + second) / 2
            spreads.append(abs(first - second) / replay)
            print(f"seed {seed}: replays without a fault {first:.0f} and {second:.0f} ms", flush=True)
            for cause, (with_ms, without_ms) in predicted.items():
                errors[cause].append(without_ms / replay - 1)
                print(f"  {cause}: P99 {with_ms:.0f} ms, without it {without_ms:.0f} ms ({errors[cause][-1]:+.0%})")
    medians = {cause: statistics.median(map(abs, each)) for cause, each in errors.items()}
    for cause, median in medians.items():
        missed = " MISSED" * (median > WITHIN)
        print(f"{cause}: median error {median:.0%}{missed}; two replays differ by {statistics.median(spreads):.0%}")
    return max(medians.values()) <= WITHIN


def check_advice(out: Path, seed: int) -> bool:
    """The victims are the background calls that overlapped the fault before the change."""
    calls, shrank = run.background(seed, RATE), []
    with Engine(out / "before", small=True, **ONE_RANK) as engine:
        run.warm_up(engine)
        before = {cause: run.perform(engine, scenario, calls) for cause, (scenario, _) in ADVISED.items()}
    for cause, (scenario, flags) in ADVISED.items():
        with Engine(out / cause, small=True, flags=[*ONE_RANK["flags"], *flags]) as engine:
            run.warm_up(engine)
            after = run.perform(engine, scenario, calls)
        labels = run.labels(before[cause], None)["requests"]
        victims = {result.call for result in before[cause].background if labels[result.id]["windows"]}
        was, now = (p99([r for r in each.background if r.call in victims]) for each in (before[cause], after))
        print(
            f"{cause}: with {' '.join(flags)}, P99 of its {len(victims)} victims went from {was:.0f} to {now:.0f} ms",
            flush=True,
        )
        shrank.append(now < was)
    return all(shrank)
