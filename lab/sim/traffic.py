"""Draws a healthy engine and its traffic from a seed."""

import math
import random
from dataclasses import replace

from lab.sim.plan import Call, Hardware, Plan

FOREVER = 20_000  # Tokens, for a call that is stopped by the clock.
MOST_PREFILL = 0.2  # Of a healthy engine's time.
LAYOUTS = ({"in_process": True}, {"in_process": True}, {}, {"width": 2}, {"width": 4})


class Draw(random.Random):
    """A run lasts about a fixed number of steps, so that it costs the same whatever a step takes."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.step_s = self.spread(0.008, 0.03)
        self.steps = 1100
        self.concurrency, self.eager_steps = self.uniform(3, 7), self.uniform(0.8, 2.5)
        self.prompt, self.output = self.spread(60, 700), self.spread(35, 80)

    @property
    def seconds(self) -> float:
        return self.steps * self.step_s

    def spread(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def length(self, mean: float, sigma: float = 0.5) -> int:
        return max(4, round(mean * min(3, self.lognormvariate(-(sigma**2) / 2, sigma))))

    def times(self, episodes: int) -> list[float]:
        """Apart, and after a healthy start."""
        return [self.seconds * (0.25 + 0.65 * (k + self.uniform(0, 0.2)) / episodes) for k in range(episodes)]

    def plan(self, *, crowding: float = 1, room: float = 0, held: float | None = None, **settings: object) -> Plan:
        """Long calls hold the share `held` of the cache throughout.

        The rest has space for `crowding` times the usual traffic, and for `room` more tokens.
        """
        if not settings.keys() & {"in_process", "width", "stages"}:
            settings |= self.choice(LAYOUTS)
        groups, holders = settings.get("groups", 1), self.randint(2, 3)
        held = self.uniform(0.52, 0.68) if held is None else held
        hardware = self._hardware()
        self.output = max(self.output, self.eager_steps * self.concurrency / MOST_PREFILL)
        self.prompt = min(self.prompt, MOST_PREFILL * hardware.ridge_tokens * self.output / self.concurrency)
        crowd = crowding * self.concurrency
        growth = holders * self.steps * (1 + settings.get("draft_tokens", 0))
        needed = (crowd + 5 * math.sqrt(crowd)) * (self.prompt + self.output) + room + growth
        cache_tokens = round(needed / (0.95 - held))
        prefill_s = 1.5 * held * cache_tokens * hardware.weights_s / hardware.ridge_tokens
        prompt = round(held * cache_tokens / holders)
        calls = [
            Call(f"holder-{group}-{k}", -0.5 - prefill_s, prompt, FOREVER, True, self.seconds, group=group)
            for group in range(groups)
            for k in range(holders if held else 0)
        ]
        limits = {
            "slots": self.choice((64, 128, 256)),
            "token_budget": self.choice((1024, 2048, 4096, 8192)),
            "largest_graph": self.choice((128, 256, 512)),
        }
        return Plan(hardware, calls + self._background(groups), cache_tokens, **limits | settings)

    def _hardware(self) -> Hardware:
        weights_s = self.step_s * self.uniform(0.8, 0.92)
        return Hardware(
            weights_s=weights_s,
            cache_s=(self.step_s - weights_s) / 0.7,
            ridge_tokens=self.uniform(140, 300),
            wave_tokens=self.choice((32, 64, 128)),
            graph_launch_s=self.uniform(0.0005, 0.0015),
            eager_launch_s=self.step_s * self.eager_steps,
            noise=self.uniform(0.01, 0.04),
            logprob_s=self.step_s * self.uniform(0.002, 0.005),
            penalty_s=self.step_s * self.uniform(0.3, 0.6),
        )

    def _background(self, groups: int) -> list[Call]:
        calls, at = [], 0.0
        while (at := at + self.expovariate(groups * self.concurrency / (self.output * self.step_s))) < self.seconds:
            sizes = self.length(self.prompt), self.length(self.output, 0.3)
            tenant = self.choice(("ash", "birch", "cedar"))
            calls.append(Call(f"call-{len(calls)}", at, *sizes, tenant=tenant, group=len(calls) % groups))
        return calls

    def some(self, plan: Plan, share: float, change) -> Plan:
        """`change()` gives new fields for this share of the background."""
        calls = [replace(c, **change()) if not c.injected and self.random() < share else c for c in plan.calls]
        return replace(plan, calls=calls)
