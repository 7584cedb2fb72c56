"""Many rows of a table at once, and the cells of one column of them."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array

if TYPE_CHECKING:
    from laggard.files.tables.arrow import ArrowCells

Line = tuple[int, list[str]]  # Its number and its cells.
# Reads the cells that are written in the commonest way, as the reader of single cells would. The others are UNREAD.
BulkReader = Callable[["ArrowCells"], Array]

UNREAD = np.iinfo(np.int64).min
BATCH_ROWS, BATCH_CHARS = 4096, 2 << 20


class Coded(NamedTuple):
    """A column of values that repeat. A value may be listed twice, or be of no row."""

    codes: Array  # For each row, its place in `values`.
    values: list[Any]

    @classmethod
    def of(cls, values: Iterable[Hashable]) -> "Coded":
        places: dict[Hashable, int] = {}
        return cls(np.array([places.setdefault(value, len(places)) for value in values], dtype=int), list(places))

    def mapped(self, function: Callable[[Any], Any]) -> "Coded":
        return Coded(self.codes, list(map(function, self.values)))

    def array(self, dtype: type) -> Array:
        values: Array = np.array(self.values, dtype=dtype)
        return values.repeat(self.codes.size) if values.size == 1 else values.take(self.codes)

    def where(self, test: Callable[[Any], object]) -> Array:
        return self.mapped(test).array(bool)

    def take(self, rows: Array) -> "Coded":
        return Coded(self.codes[rows], self.values)


class Cells:
    def __init__(self, texts: list[str]) -> None:
        self._texts = texts

    def __len__(self) -> int:
        return len(self._texts)

    def texts(self) -> list[str]:
        return self._texts

    def take(self, rows: Array) -> "Cells":
        return Cells(list(map(self._texts.__getitem__, rows.tolist())))

    def cut(self, most_chars: int) -> "Cells":
        return Cells([text[:most_chars] for text in self.texts()])

    def filled(self) -> Array:
        return np.fromiter(map(bool, self._texts), bool)

    def coded(self) -> Coded:
        return Coded.of(self._texts)

    def in_bulk(self, read: BulkReader | None) -> Array:
        """Only Arrow's cells can be read in bulk, so all of these are UNREAD."""
        return np.full(len(self), UNREAD)


class Batch:
    def __init__(self, rows: list[Line]) -> None:
        self._rows, self.lines = rows, np.array([line for line, _ in rows])
        self.width = len(rows[-1][1])  # JSON's rows grow wider as keys appear.

    def rows(self, places: Array) -> list[Line]:
        return [self._rows[place] for place in places.tolist()]

    def last_rows(self, count: int) -> list[Line]:
        return self.rows(np.arange(self.lines.size)[-count:])

    def cells(self, position: int) -> Cells:
        return Cells([cells[position] if position < len(cells) else "" for _, cells in self._rows])


def batched(rows: Iterable[Line | Batch]) -> Iterator[Batch]:
    """Gathers the single rows."""
    some, chars = list[Line](), 0
    for row in rows:
        if isinstance(row, tuple):
            some.append(row)
            chars += sum(map(len, row[1])) + 8 * len(row[1])
        if some and (isinstance(row, Batch) or len(some) >= BATCH_ROWS or chars > BATCH_CHARS):
            yield Batch(some)
            some, chars = [], 0
        if isinstance(row, Batch):
            yield row
    if some:
        yield Batch(some)
