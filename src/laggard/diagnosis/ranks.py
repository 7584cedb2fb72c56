"""The ranks' parts of one scheduler's steps, as a row for each step and a column for each rank."""

from collections.abc import Mapping

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.diagnosis.evidence import Evidence
from laggard.diagnosis.flags import limit
from laggard.records.groups import grouped
from laggard.records.ranks import STAGE_WIDTH_FLAG, STAGES_FLAG
from laggard.records.rows import Step
from laggard.records.verdicts import Culprit


def peer_groups(numbers: list[int], settings: Mapping[str, str]) -> list[list[int]]:
    """The places in `numbers`, which are one scheduler's ranks, of each group of peers. See `records.ranks`."""
    places, stages = range(len(numbers)), limit(STAGES_FLAG, settings) or 1
    if stages == 1:
        return [list(places)] if numbers else []
    width = limit(STAGE_WIDTH_FLAG, settings) or max(1, len(numbers) // stages)
    return list(grouped(places, lambda place: numbers[place] // width).values())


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
        self.peer_groups = peer_groups(self.numbers, evidence.settings)

    def culprit(self, column: int) -> Culprit:
        rank = self.numbers[column]
        return {"rank": rank, "gpu": self.gpus[rank] or None}
