"""The changes that are predicted, each with the metric that it is for, and the traffic that they meet."""

import contextlib
import io
import json
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laggard.cli import main

BASE, AGAIN, TUNED = "base", "again", "tuned"
Flags = Mapping[str, int | bool]


class Trial(NamedTuple):
    name: str  # Of the run that gives the truth.
    metric: str
    flags: Flags
    load: float = 1
    recorded: str = BASE  # The run that the prediction is made from.


class Traffic(NamedTuple):
    """Lengths are medians, and times are in steps without a prefill."""

    steps: int
    at_once: float  # Of the background.
    usual: tuple[int, int]  # A prompt and an output.
    bursts: int
    burst_size: int
    in_a_burst: tuple[int, int]
    long_prompts: int
    long: tuple[int, int]

    def draw(self, seed: int, step_s: float) -> list[tuple[float, int, int, str]]:
        """Each call's time, prompt, output and tenant."""
        rng, seconds, calls, at = random.Random(seed), self.steps * step_s, [], 0.0

        def sized(medians: tuple[int, int], sigma: float) -> list[int]:
            return [max(2, round(median * math.exp(sigma * max(-2, min(2, rng.gauss(0, 1)))))) for median in medians]

        while (at := at + rng.expovariate(self.at_once / (self.usual[1] * step_s))) < seconds:
            calls.append((at, *sized(self.usual, 0.5), rng.choice(("ash", "birch"))))
        for number in range(self.bursts):
            began = seconds * (number + rng.uniform(0.1, 0.3)) / self.bursts
            calls += [
                (began + rng.uniform(0, 10 * step_s), *sized(self.in_a_burst, 0.2), "cedar")
                for _ in range(self.burst_size)
            ]
        for number in range(self.long_prompts):
            calls.append((seconds * (number + rng.random()) / self.long_prompts, *sized(self.long, 0.05), "dune"))
        return sorted(calls)


class Suite(NamedTuple):
    engine: str
    is_simulated: bool
    traffic: Traffic
    flags: Flags
    trials: Sequence[Trial]

    def runs(self) -> dict[str, tuple[Flags, float]]:
        """Each one's flags and load."""
        changed = {it.name: ({**self.flags, **it.flags}, it.load) for it in self.trials if it.recorded == BASE}
        return {BASE: (self.flags, 1), AGAIN: (self.flags, 1), **changed}


def _of_vllm(slots: int, budget: int, blocks: tuple[int, int]) -> tuple[Flags, list[Trial]]:
    seqs, tokens, cache = "max-num-seqs", "max-num-batched-tokens", "num-gpu-blocks-override"
    return {seqs: slots, tokens: budget, cache: blocks[0]}, [
        Trial("more_load", "ttft", {}, load=1.4),
        Trial("more_slots", "ttft", {seqs: 3 * slots}),
        Trial("fewer_slots", "ttft", {seqs: slots * 5 // 8}),
        Trial("more_budget", "ttft", {tokens: 4 * budget}),
        Trial("less_budget", "itl", {tokens: budget // 4}),
        Trial("threshold", "itl", {"long-prefill-token-threshold": budget // 4}),
        Trial("less_cache", "ttft", {cache: blocks[1]}),
        Trial(BASE, "ttft", {cache: blocks[0]}, recorded="less_cache"),
    ]


def _of_sglang(slots: int, chunk: int, tokens: tuple[int, int]) -> tuple[Flags, list[Trial]]:
    running, size, cache = "max-running-requests", "chunked-prefill-size", "max-total-tokens"
    return {running: slots, size: chunk, cache: tokens[0]}, [
        Trial("more_load", "ttft", {}, load=1.4),
        Trial("more_slots", "ttft", {running: 3 * slots}),
        Trial("fewer_slots", "ttft", {running: slots * 5 // 8}),
        Trial("less_budget", "itl", {size: chunk // 4}),
        Trial(BASE, "ttft", {size: chunk}, recorded="less_budget"),
        Trial("mixed_chunks", "max_gap", {"enable-mixed-chunk": True}),
        Trial("less_cache", "ttft", {cache: tokens[1]}),
        Trial(BASE, "ttft", {cache: tokens[0]}, recorded="less_cache"),
    ]


ON_A_GPU = Traffic(5000, 6, (150, 60), 6, 60, (250, 80), 24, (4000, 30))
FOR_VLLM = Traffic(2400, 1.2, (24, 14), 4, 20, (50, 50), 8, (420, 8))
FOR_SGLANG = Traffic(1400, 1.2, (24, 14), 3, 18, (50, 40), 5, (420, 8))  # Its steps on a CPU take longer.
SUITES = {
    "sim_vllm": Suite("vllm", True, ON_A_GPU, *_of_vllm(32, 1024, (8000, 450))),
    "sim_sglang": Suite("sglang", True, ON_A_GPU, *_of_sglang(32, 1024, (128_000, 7200))),
    "vllm": Suite("vllm", False, FOR_VLLM, *_of_vllm(8, 128, (400, 18))),
    "sglang": Suite("sglang", False, FOR_SGLANG, *_of_sglang(8, 128, (12_800, 560))),
}


def note_truth(folder: Path, name: str, calls: Iterable[tuple[float, Sequence[float]]]) -> None:
    """Given when each call was sent and when its chunks came, in seconds. None of it comes from Laggard."""
    times = [np.array([sent, *chunks]) * 1e3 for sent, chunks in calls]
    ms = {
        "ttft": [own[1] - own[0] for own in times],
        "itl": np.concatenate([np.diff(own[1:]) for own in times]),
        "max_gap": [np.diff(own[1:]).max() for own in times if own.size > 2],
        "e2e": [own[-1] - own[0] for own in times],
    }
    (folder / f"{name}.json").write_text(json.dumps({metric: np.quantile(own, 0.99) for metric, own in ms.items()}))


def truth(folder: Path, name: str) -> dict[str, float] | None:
    """P99 by metric, in ms. None if that run is still to be made."""
    return json.loads(path.read_text()) if (path := folder / f"{name}.json").exists() else None


def laggard(*arguments: object) -> dict:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        if main([*map(str, arguments), "--json"]) == 2:
            raise RuntimeError(err.getvalue())
    return json.loads(out.getvalue())
