"""Exact percentiles of more numbers than fit in memory."""

import os
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.summary import LEVELS, Distribution

IN_MEMORY_BYTES = 32 << 20
_DIGIT_BITS = 8


class Scratch(SpooledTemporaryFile[bytes]):
    """Memory at first, and then a temporary file without a name."""

    def __init__(self) -> None:
        super().__init__(IN_MEMORY_BYTES)


class Pieces:
    """Arrays, put aside and read back one at a time."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._places: list[tuple[int, int, tuple[int, ...]]] = []

    def add(self, values: Array) -> None:
        if values.size:
            offset = self._scratch.seek(0, os.SEEK_END)
            self._places.append((offset, self._scratch.write(values.tobytes()), values.shape))

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Array]:
        for offset, size, shape in self._places:
            self._scratch.seek(offset)
            yield np.frombuffer(self._scratch.read(size)).reshape(shape)


class Column:
    """Numbers that are not negative. NaN stands for unmeasured, and is left out."""

    def __init__(self, scratch: Scratch) -> None:
        self._sorted, self.count = Pieces(scratch), 0

    def add(self, values: Array) -> None:
        known = np.sort(values[~np.isnan(values)]) + 0.0  # The sum turns -0.0, whose bits sort last, into 0.0.
        self._sorted.add(known)
        self.count += known.size

    def quantiles(self, levels: list[float]) -> list[float]:
        """By NumPy's linear rule."""
        positions = np.array(levels) * (self.count - 1)
        low, high = np.split(self._ranked(np.concatenate([np.floor(positions), np.ceil(positions)]).astype(int)), 2)
        return [float(value) for value in low + (high - low) * (positions % 1)]

    def distribution(self) -> Distribution:
        *percentiles, most = self.quantiles([*LEVELS.values(), 1])
        return Distribution(self.count, percentiles, most)

    def _ranked(self, ranks: Array) -> Array:
        """Such floats sort as their bits do, so each pass over the pieces settles one more byte of each answer."""
        if len(self._sorted) == 1:
            return next(iter(self._sorted))[ranks]
        found = np.zeros(ranks.size, np.uint64)
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            tried = found[:, None] + (np.arange(1 << _DIGIT_BITS, dtype=np.uint64) << np.uint64(shift))
            below = sum(np.searchsorted(piece.view(np.uint64), tried) for piece in self._sorted)
            found = tried[np.arange(ranks.size), np.sum(below <= ranks[:, None], axis=1) - 1]
        return found.view(float)
