"""Exact percentiles of more numbers than fit in memory."""

import math
import os
import pickle
from array import array
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import Generic, TypeVar

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.summary import LEVELS, Distribution
from laggard.reports.figures import Ranked

IN_MEMORY_BYTES = 4 << 20
MIN_PIECE = 2048  # Numbers. Each piece costs some memory, and some time in every search.

Item = TypeVar("Item")


class Scratch(SpooledTemporaryFile[bytes]):
    """Memory at first, and then a temporary file without a name."""

    def __init__(self) -> None:
        super().__init__(IN_MEMORY_BYTES)


class Spill(Generic[Item]):
    """Items that are put aside, and read back one at a time."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._offsets = scratch, array("q")

    def add(self, item: Item) -> None:
        self._offsets.append(self._scratch.seek(0, os.SEEK_END))
        pickle.dump(item, self._scratch, pickle.HIGHEST_PROTOCOL)

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Item]:
        for offset in self._offsets:
            self._scratch.seek(offset)
            yield pickle.load(self._scratch)


class Column:
    """NaN stands for unmeasured, and is left out."""

    def __init__(self, scratch: Scratch) -> None:
        self._put_aside, self.count = Spill[Array](scratch), 0
        self._latest: Array = np.empty(0)

    def add(self, values: Array) -> None:
        known = values[~np.isnan(values)] + 0.0  # The sum turns -0.0 into 0.0.
        if not known.size:
            return
        self.count += known.size
        self._latest = np.sort(np.concatenate([self._latest, known]))
        if self._latest.size >= MIN_PIECE:
            self._put_aside.add(self._latest)
            self._latest = np.empty(0)

    def pieces(self) -> Iterator[Array]:
        """All the numbers. Each piece is sorted."""
        yield from self._put_aside
        if self._latest.size:
            yield self._latest

    def quantiles(self, levels: list[float]) -> list[float]:
        """Only the values on either side of each level are looked for."""
        positions = np.array([*levels, 1]) * (self.count - 1)
        ranks = np.unique([np.floor(positions), np.ceil(positions)]).astype(int)
        return Ranked(ranks, self._at_ranks(ranks)).at(levels)

    def distribution(self) -> Distribution | None:
        if not self.count:
            return None
        *percentiles, most = self.quantiles([*LEVELS.values(), 1])
        return Distribution(self.count, percentiles, most)

    def _at_ranks(self, ranks: Array) -> Array:
        """Every nth number of each piece shows between which two each answer lies. Only those between are sorted."""
        pieces = len(self._put_aside) + 1
        step = math.isqrt(self.count // pieces) // 4 + 1
        marks = np.sort(np.concatenate([[-np.inf, np.inf], *(each[step - 1 :: step].copy() for each in self.pieces())]))
        # Each mark stands for `step` numbers, and each piece has fewer than that beyond its last mark below any value.
        lows, highs = (marks.take(ranks // step + 1 - back, mode="clip") for back in (pieces, 0))
        up_to_low, between = np.zeros(ranks.size, int), [list[Array]() for _ in ranks]
        for piece in self.pieces():
            starts, ends = piece.searchsorted(lows, "right"), piece.searchsorted(highs)
            up_to_low += starts
            for own, start, end in zip(between, starts.tolist(), ends.tolist(), strict=True):
                own.append(piece[start:end].copy())
        found = np.empty(ranks.size)
        for at, own in enumerate(between):
            # The low and the high may each stand there many times.
            rising = np.sort(np.concatenate([[lows[at], highs[at]], *own]))
            found[at] = rising.take(ranks[at] - up_to_low[at] + 1, mode="clip")
        return found
