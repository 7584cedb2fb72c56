"""Exact percentiles of more numbers than fit in memory."""

import os
from array import array
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.records.summary import LEVELS, Distribution

IN_MEMORY_BYTES = 4 << 20
MIN_PIECE = 2048  # Numbers. Each piece costs some memory, and some time in every search.
_DIGIT_BITS = 8


class Scratch(SpooledTemporaryFile[bytes]):
    """Memory at first, and then a temporary file without a name."""

    def __init__(self) -> None:
        super().__init__(IN_MEMORY_BYTES)


class Blobs:
    """Bytes, put aside and read back one piece at a time."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._offsets, self._sizes = array("q"), array("q")

    def add(self, data: bytes) -> None:
        self._offsets.append(self._scratch.seek(0, os.SEEK_END))
        self._sizes.append(self._scratch.write(data))

    def __iter__(self) -> Iterator[bytes]:
        for offset, size in zip(self._offsets, self._sizes, strict=True):
            self._scratch.seek(offset)
            yield self._scratch.read(size)


class Pieces:
    """Arrays, put aside and read back one at a time."""

    def __init__(self, scratch: Scratch) -> None:
        self._blobs = Blobs(scratch)
        self._shapes: list[tuple[int, ...]] = []

    def add(self, values: Array) -> None:
        if values.size:
            self._blobs.add(values.tobytes())
            self._shapes.append(values.shape)

    def __iter__(self) -> Iterator[Array]:
        for data, shape in zip(self._blobs, self._shapes, strict=True):
            yield np.frombuffer(data).reshape(shape)


class Column:
    """Numbers that are not negative. NaN stands for unmeasured, and is left out."""

    def __init__(self, scratch: Scratch) -> None:
        self._put_aside, self.count = Blobs(scratch), 0
        self._latest: Array = np.empty(0)

    def add(self, values: Array) -> None:
        known = values[~np.isnan(values)] + 0.0  # The sum turns -0.0, whose bits sort last, into 0.0.
        self.count += known.size
        self._latest = np.sort(np.concatenate([self._latest, known]))
        if self._latest.size >= MIN_PIECE:
            self._put_aside.add(self._latest.tobytes())
            self._latest = np.empty(0)

    def pieces(self) -> Iterator[Array]:
        """All the numbers. Each piece is sorted."""
        yield from map(np.frombuffer, self._put_aside)
        if self._latest.size:
            yield self._latest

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
        if (first := next(self.pieces())).size == self.count:
            return first[ranks]
        found = np.zeros(ranks.size, np.uint64)
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            tried = found[:, None] + (np.arange(1 << _DIGIT_BITS, dtype=np.uint64) << np.uint64(shift))
            below = sum(np.searchsorted(piece.view(np.uint64), tried) for piece in self.pieces())
            found = tried[np.arange(ranks.size), np.sum(below <= ranks[:, None], axis=1) - 1]
        return found.view(float)
