"""The ranks' parts of one scheduler's steps, as a row for each step and a column for each rank."""

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.evidence import Evidence
from laggard.records.rows import Step
from laggard.records.verdicts import Culprit


class Ranks:
    def __init__(self, evidence: Evidence, steps: list[Step]) -> None:
        ticks = {step.step: tick for tick, step in enumerate(steps)}
        rows = [rank for rank in evidence.records.ranks if rank.scheduler == steps[0].scheduler and rank.step in ticks]
        self.gpus = {rank.rank: rank.gpu for rank in rows}
        self.numbers = sorted(self.gpus)
        where = (
            np.array([ticks[rank.step] for rank in rows], dtype=int),
            np.searchsorted(self.numbers, [r.rank for r in rows]),
        )

        def matrix(values: Array) -> Array:
            filled = np.full((len(steps), len(self.numbers)), np.nan)
            filled[where] = values
            return filled

        self.step = matrix(floats(rank.step_ns for rank in rows))
        self.collective = matrix(floats(rank.collective_ns for rank in rows))
        self.sampled = matrix(floats(rank.sampled_collective_ns for rank in rows))
        stages = evidence.limit("--pipeline-parallel-size") or 1
        width = max(1, len(self.numbers) // stages)
        # Stages of a pipeline do different work, so a rank's peers are those of its own stage.
        self.peer_groups = [
            list(range(len(self.numbers)))[first : first + width] for first in range(0, len(self.numbers), width)
        ]

    def culprit(self, column: int) -> Culprit:
        rank = self.numbers[column]
        return {"rank": rank, "gpu": self.gpus[rank] or None}
