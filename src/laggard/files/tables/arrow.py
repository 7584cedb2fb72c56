"""Has Arrow split the lines of a large CSV file and parse their numbers. Small files are not worth its import time.

Arrow imports pandas when it meets a Python value or makes a NumPy array, so arrays cross as buffers.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from laggard.diagnosis.arrays import Array
from laggard.files.tables.batches import UNREAD, Batch, BulkReader, Cells, Coded, Line

MAX_ROWS = 32_768
_DECIMAL = r"^\d+(\.\d+)?([eE][-+]?\d\d?)?$"
_ISO_TIME = r"^20\d\d-\d\d-\d\d[T ]\d\d:\d\d:[0-5]\d(\.\d{1,9})?"
_ISO_CHARS = len("2026-03-01T03:00:00")


class ArrowCells(Cells):
    def __init__(self, strings: Any) -> None:
        self._strings = strings

    def __len__(self) -> int:
        return len(self._strings)

    def texts(self) -> list[str]:
        return list(self._strings.to_pylist())

    def take(self, rows: Array) -> "ArrowCells":
        are_all = rows.size == len(self) and (np.diff(rows) == 1).all()
        return self if are_all else ArrowCells(self._strings.take(_from_numpy(rows)))

    def cut(self, most_chars: int) -> Cells:
        return self if self._sizes.max(initial=0) <= most_chars else super().cut(most_chars)

    def filled(self) -> Array:
        return self._sizes > 0

    def coded(self) -> Coded:
        encoded = self._strings.dictionary_encode()
        return Coded(np.from_dlpack(encoded.indices), encoded.dictionary.to_pylist())

    def in_bulk(self, read: BulkReader | None) -> Array:
        return read(self) if read else super().in_bulk(read)

    def matching(self, pattern: str) -> Array:
        return np.from_dlpack(pc.match_substring_regex(self._strings, pattern).cast(pa.uint8())).view(bool)

    def floats(self, decimal_comma: bool) -> Array:
        """Parses the cells that are plain numbers. The rest are NaN."""
        if not decimal_comma:
            return self._cast(pa.float64(), self.filled(), _DECIMAL, np.nan)
        # A point would be a thousands separator.
        swapped = pc.replace_substring(pc.replace_substring(self._strings, ".", "!"), ",", ".")
        return ArrowCells(swapped).floats(decimal_comma=False)

    def integers(self) -> Array:
        """Parses the cells that hold only digits. The rest are UNREAD."""
        digits = np.from_dlpack(pc.ascii_is_decimal(self._strings).cast(pa.uint8())).view(bool)
        return self._cast(pa.int64(), digits, r"^[0-8]?\d{1,18}$", UNREAD)

    def iso_times_ns(self, have_zone: bool) -> Array:
        """Times without a zone are taken as UTC."""
        pattern = _ISO_TIME + (r"(Z|[+-]\d\d:?\d\d)$" if have_zone else "$")
        return self._cast(pa.timestamp("ns", "UTC" if have_zone else None), self._sizes >= _ISO_CHARS, pattern, UNREAD)

    @cached_property
    def _sizes(self) -> Array:
        return np.from_dlpack(pc.binary_length(self._strings))

    def _cast(self, kind: Any, tried: Array, pattern: str, otherwise: float) -> Array:
        """One cell that does not fit fails a whole cast. The slower `pattern` then picks those that do."""
        values = np.full(len(self), otherwise)
        for is_picky in (False, True):
            chosen = tried & self.matching(pattern) if is_picky else tried
            strings = self.take(np.flatnonzero(chosen))._strings
            with suppress(pa.ArrowInvalid):
                values[chosen] = np.from_dlpack(strings.cast(kind).view(pa.int64())).view(values.dtype)
                break
        return values


class ArrowBatch(Batch):
    def __init__(self, columns: Any, first_line: int, has_spaces: bool) -> None:
        self._columns, self._has_spaces = columns, has_spaces
        self.lines, self.width = np.arange(first_line, first_line + columns.num_rows), columns.num_columns

    def rows(self, places: Array) -> list[Line]:
        columns = [self._cells(each).texts() for each in self._columns.take(_from_numpy(places)).columns]
        return list(zip(self.lines[places].tolist(), map(list, zip(*columns, strict=True)), strict=True))

    def cells(self, position: int) -> ArrowCells:
        return self._cells(self._columns.column(position))

    def _cells(self, strings: Any) -> ArrowCells:
        return ArrowCells(pc.ascii_ltrim(strings, " ") if self._has_spaces else strings)


def split_lines(text: bytes, lines: range, separator: str, width: int, kept: int) -> Iterator[ArrowBatch]:
    """The first `kept` columns. Nothing, unless each line has `width` cells and any quotes enclose a whole cell."""
    if b'"' in text:
        cell = rf'("([^"\n]|"")*"|[^"\n{separator}]*)'
        offsets = pa.py_buffer(np.array([0, len(text)], np.int32))
        whole = pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(text)])
        if not pc.match_substring_regex(whole, rf"^({cell}[\n{separator}])*$")[0].as_py():
            return
    names = list(map(str, range(width)))
    try:
        table = csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string()), include_columns=names[:kept]
            ),
        )
    except pa.ArrowInvalid:
        return
    first_line, has_spaces = lines.start, b" " in text
    for columns in table.to_batches(MAX_ROWS) if table.num_rows == len(lines) else ():
        yield ArrowBatch(columns, first_line, has_spaces)
        first_line += columns.num_rows


def _from_numpy(rows: Array) -> Any:
    return pa.Array.from_buffers(pa.int64(), rows.size, [None, pa.py_buffer(np.ascontiguousarray(rows, np.int64))])
