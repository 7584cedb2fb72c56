"""What a step costs. On purpose this is not the linear form that the diagnosis fits."""

import bisect
import math
import random
from typing import NamedTuple

from lab.sim.plan import Plan

ATTENTION_TOKENS = 30_000  # With this much context, a token's attention takes as long as the rest of it.
PIECEWISE = 2.5  # A batch with a prefill replays a graph for each layer, not one for all.
TAIL_CHANCE, TAIL_SHAPE, TAIL_CAP = 0.01, 2, 6


class Batch(NamedTuple):
    tokens: int
    context: int  # Over its sequences.
    attended: int  # Each token times its context.
    has_prefill: bool


class Cost:
    def __init__(self, plan: Plan, rng: random.Random) -> None:
        self._plan, self._hardware, self._sizes, self._rng = plan, plan.hardware, plan.graph_sizes, rng

    def kernels_s(self, batch: Batch) -> float:
        """One stage's roofline: the longer of reading memory and computing."""
        hardware, position = self._hardware, bisect.bisect_left(self._sizes, batch.tokens)
        padded = self._sizes[position] if position < len(self._sizes) else batch.tokens
        computed = math.ceil(padded / hardware.wave_tokens) * hardware.wave_tokens + batch.attended / ATTENTION_TOKENS
        compute_s = hardware.weights_s * computed / hardware.ridge_tokens
        memory_s = hardware.weights_s + hardware.cache_s * batch.context / self._plan.cache_tokens
        return max(memory_s, compute_s) / self._plan.stages * self._noise(hardware.noise)

    def is_eager(self, batch: Batch) -> bool:
        return batch.tokens > self._sizes[-1]

    def launch_s(self, batch: Batch) -> float:
        hardware = self._hardware
        usual_s = hardware.graph_launch_s * (PIECEWISE if batch.has_prefill else 1)
        usual_s += hardware.eager_launch_s / self._plan.stages * self.is_eager(batch)
        return usual_s * self._noise(3 * hardware.noise)

    def sampling_s(self, parameters: list) -> float:
        logprobs = sum(each.logprobs or 0 for each in parameters)
        penalties = sum(bool(each.frequency_penalty) for each in parameters)
        return 1e-4 + logprobs * self._hardware.logprob_s + penalties * self._hardware.penalty_s

    def _noise(self, sigma: float) -> float:
        tail = min(TAIL_CAP, self._rng.paretovariate(TAIL_SHAPE)) if self._rng.random() < TAIL_CHANCE else 1
        return self._rng.lognormvariate(0, sigma) * tail
