"""Splits delimited text into records, a piece of the file at a time."""

import csv
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from laggard.files.file import Piece
from laggard.files.tables.batches import Batch
from laggard.files.tables.table import FileTable, Skip

InBulk = Callable[[Piece], Sequence[Batch]]  # Gives nothing for a piece whose records need a look each.
_UNCLOSED = "a quote opens here and is not closed; mend or remove that line"


def csv_records(table: FileTable, skip: Skip, in_bulk: InBulk) -> Iterator[tuple[int, list[str], bool] | Batch]:
    """A single record comes with its first line's number, and whether a line end follows it."""
    pieces, waiting, number, text = table.file.pieces(), deque[tuple[int, str]](), 0, ""

    def lines() -> Iterator[str]:
        nonlocal number, text
        while True:
            while waiting:
                number, text = waiting.popleft()
                yield text
            if (following := next(pieces, None)) is None:  # A quoted cell goes on there.
                return
            waiting.extend(following.lines())

    reader = csv.reader(lines(), delimiter=table.separator, skipinitialspace=True, strict=True)
    for piece in pieces:
        if batches := in_bulk(piece):
            yield from batches
            continue
        waiting.extend(piece.lines())
        while waiting:
            line = waiting[0][0]
            try:
                cells = next(reader)
            except csv.Error:
                if number > line:
                    raise table.refusal(_UNCLOSED, line) from None
                skip(line, "it has a stray quote")
            else:
                yield line, cells, text.endswith("\n")
