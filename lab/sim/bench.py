"""A virtual clock and device for an engine's own step loop, without its front end, its workers or Laggard's hooks.

`bare_vllm` and `bare_sglang` run in their engines' venvs, and put the real loop and scheduler on it.
"""

import pickle
import random
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lab.sim.cost import Batch, Cost
from lab.sim.plan import Call, Plan

TOKEN, STOP_TOKEN = 7, 0
HOST_S = 2e-4  # To plan a step, and again to take in its result.


@dataclass(frozen=True)
class Case:
    flags: Mapping[str, str]
    calls: Sequence[Call]
    unused: int = 0  # Tokens that each call asks for beyond its output. With any, the model stops it.
    plan: Plan | None = None  # For its hardware. Without one, each step takes a second and the host no time.
    seed: int = 0


class Member(NamedTuple):
    id: str
    prefill: int
    decode: int
    context: int


@dataclass
class BareStep:
    members: list[Member]
    start: float
    launched: float
    done: float
    on_device: float
    taken_in: float = 0
    emitted: list[str] = field(default_factory=list)


class Bench:
    def __init__(self, case: Case) -> None:
        self.steps: list[BareStep] = []
        self._cost = case.plan and Cost(case.plan, random.Random(case.seed))
        self._host_s = HOST_S if case.plan else 0
        self._coming, self._now, self._free = deque(sorted(case.calls, key=lambda call: call.at)), 0.0, 0.0
        self._last = {call.id: call.prompt + call.output - 1 for call in case.calls}  # Computed, at its last token.

    def arrivals(self, is_idle: bool) -> list[Call] | None:
        """None when all is done."""
        if is_idle:
            if not self._coming:
                return None
            self._now = max(self._now, self._coming[0].at)
        due = []
        while self._coming and self._coming[0].at <= self._now:
            due.append(self._coming.popleft())
        return due

    def token_of(self, member: Member) -> int:
        return STOP_TOKEN if member.context + member.prefill + member.decode >= self._last[member.id] else TOKEN

    def launch(self, members: list[Member]) -> BareStep:
        """The scheduler launches it itself. Without a graph, the first kernels run while the rest are launched."""
        start = self._now
        first_kernel = self._now = start + self._host_s
        kernels_s = 1.0
        if self._cost:
            sizes = [(each.prefill + each.decode, each.context) for each in members]
            tokens, context = sum(count for count, _ in sizes), sum(map(sum, sizes))
            attended = sum(count * (before + count // 2) for count, before in sizes)
            batch = Batch(tokens, context, attended, any(each.prefill for each in members))
            self._now, kernels_s = self._now + self._cost.launch_s(batch), self._cost.kernels_s(batch)
            first_kernel = first_kernel if self._cost.is_eager(batch) else self._now
        before, self._free = self._free, max(max(first_kernel, self._free) + kernels_s, self._now)
        self.steps.append(BareStep(members, start, self._now, self._free, self._free - max(before, start)))
        return self.steps[-1]

    def take_in(self, step: BareStep) -> None:
        step.taken_in = self._now = max(self._now, step.done) + self._host_s


def cases_in(folder: Path) -> list[tuple[Case, Path]]:
    """Each with the file for its steps."""
    return [(case, folder / str(n)) for n, case in enumerate(pickle.loads((folder / "cases").read_bytes()))]
