"""Holds what `laggard whatif` and `laggard tune` said against what the engine then did."""

import json
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from lab.replays.trials import AGAIN, BASE, TUNED, Suite, laggard, truth

SIMULATED_MEDIAN, SIMULATED_WORST = 0.05, 0.15
REAL_MEDIAN, REAL_NOISE, REAL_WITHIN = 0.15, 0.15, 0.8


class Scored(NamedTuple):
    error: float  # Infinite if it declined.
    is_within: bool
    wrong_way: bool  # Though the real change passed the noise.


def judge(suites: Mapping[Path, Suite]) -> bool:
    scores, passed = {True: [], False: []}, True
    for folder, suite in suites.items():
        first, second = truth(folder, BASE), truth(folder, AGAIN)
        apart = ", ".join(f"{metric} {second[metric] / ms - 1:+.0%}" for metric, ms in first.items())
        print(f"\n{folder.name}: two equal runs differ by {apart}")
        scores[suite.is_simulated] += _scored(folder, suite)
        passed &= suite.is_simulated or _tune_held(folder)
    print()
    for is_simulated, own in filter(lambda pair: pair[1], scores.items()):
        errors = sorted(abs(it.error) for it in own)
        within, wrong = sum(it.is_within for it in own), sum(it.wrong_way for it in own)
        median = statistics.median(errors)
        if is_simulated:
            met = median <= SIMULATED_MEDIAN and errors[-1] <= SIMULATED_WORST
        else:
            met = median <= REAL_MEDIAN and not wrong and within >= REAL_WITHIN * len(own)
        print(
            f"{'Simulated GPU' if is_simulated else 'Real engines'}: {len(own)} changes, median error {median:.1%}, "
            f"worst {errors[-1]:.1%}, {within} within range, {wrong} in the wrong direction{' MISSED' * (not met)}"
        )
        passed &= met
    return passed


def _scored(folder: Path, suite: Suite) -> Iterator[Scored]:
    for trial in suite.trials:
        flags = [f"--set={flag}={value}" for flag, value in trial.flags.items()]
        [replay] = laggard("whatif", folder / trial.recorded, *flags, "--load", trial.load)["replays"]
        before, after = (truth(folder, name)[trial.metric] for name in (trial.recorded, trial.name))
        said = f"  {replay['change']:52} {trial.metric:8} {before:7,.0f} ms became {after:7,.0f}"
        if not (found := replay["latency_ms"].get(trial.metric)):
            print(f"{said}; it declined")
            yield Scored(float("inf"), False, False)
            continue
        ms, (low, high) = found["p99"], found["p99_range"]
        print(f"{said}; it said {ms:7,.0f} ({low:,.0f} to {high:,.0f}), {ms / after - 1:+.1%}")
        yield Scored(
            ms / after - 1,
            low <= after <= high,
            abs(after / before - 1) > REAL_NOISE and (ms > before) != (after > before),
        )


def _tune_held(folder: Path) -> bool:
    tuned, ms = json.loads((folder / "tune.json").read_text()), truth(folder, TUNED)["ttft"]
    [goal] = tuned["objectives"]
    print(
        f"  For `{goal['objective']}`, missed at {goal['measured']:,.0f} ms, tune said {tuned['paste']} and "
        f"{goal['predicted']:,.0f} ms. That gave {ms:,.0f} ms{' MISSED' * (ms >= goal['limit'])}"
    )
    return ms < goal["limit"]
