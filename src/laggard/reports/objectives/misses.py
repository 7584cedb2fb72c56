"""Picks, from files, the same requests as the store does to say why an objective was missed."""

import heapq
from collections.abc import Iterator

import numpy as np

from laggard.diagnosis.arrays import Array, floats
from laggard.records.lots import int_hash64
from laggard.records.objectives import MAX_DIAGNOSED, Objective
from laggard.records.rows import TABLES, Request, Verdict
from laggard.reports.of_files.columns import Blobs, Pieces, Scratch
from laggard.runtime.codec import from_lines, to_lines

LEEWAY = 1.25  # A ratio's limit follows from the final median, which may be this many times a block's, or the inverse.


class MissSample:
    """Of one group's requests that broke the limit, the MAX_DIAGNOSED with the lowest lots."""

    def __init__(self, objective: Objective, scratch: Scratch) -> None:
        self._objective = objective
        self._lowest_lots: list[int] = []
        self._picked_ms: dict[tuple[int, str], float] = {}
        self._verdicts, self._ms = Blobs(scratch), Pieces(scratch)

    def pick(self, completed: list[Request], ms: Array) -> list[Request]:
        """Those of a block that may be in the sample. Give their verdicts to `keep` before the next block."""
        if np.isnan(ms).all():
            return []
        bad_from_ms = self._objective.bad_from_ms(float(np.nanmedian(ms)))
        leeway = LEEWAY if self._objective.is_ratio else 1
        near = np.flatnonzero(ms >= bad_from_ms / leeway).tolist()
        lots = {place: int_hash64(completed[place].end_ns) for place in near}
        bad_lots = [lot for place, lot in lots.items() if ms[place] >= bad_from_ms * leeway]
        self._lowest_lots = heapq.nsmallest(MAX_DIAGNOSED, self._lowest_lots + bad_lots)
        if len(self._lowest_lots) == MAX_DIAGNOSED:
            near = [place for place in near if lots[place] <= self._lowest_lots[-1]]
        self._picked_ms = {(completed[place].end_ns, completed[place].id): float(ms[place]) for place in near}
        return [completed[place] for place in near]

    def keep(self, verdicts: dict[tuple[int, str], Verdict]) -> None:
        if keys := [key for key in self._picked_ms if key in verdicts]:
            self._verdicts.add(to_lines([verdicts[key] for key in keys]))
            self._ms.add(floats(self._picked_ms[key] for key in keys))
        self._picked_ms = {}

    def verdicts(self, bad_from_ms: float) -> list[Verdict]:
        lowest = heapq.nsmallest(MAX_DIAGNOSED, self._bad(bad_from_ms), key=lambda each: int_hash64(each.end_ns))
        return sorted(lowest, key=TABLES["verdicts"].identity)

    def _bad(self, bad_from_ms: float) -> Iterator[Verdict]:
        for lines, values in zip(self._verdicts, self._ms, strict=True):
            yield from (each for each, ms in zip(from_lines(Verdict, lines), values, strict=True) if ms >= bad_from_ms)
