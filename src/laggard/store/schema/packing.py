"""Ways to store a column in fewer bytes, with no loss.

A packed column `x` is written as `x_packed`, and read as an ALIAS that gives every value back exactly. So each way
has two halves that must agree: `pack` on the rows of an insert, and `unpack` as SQL.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

SUFFIX = "_packed"
# For a column that repeats itself only after the rows of other replicas. The embedded store's blocks are shorter.
LONG_BLOCKS = "SETTINGS (max_compress_block_size = 1048576)"
_NAMES = pa.list_(pa.binary())


class Packing(Protocol):
    def stored_type(self, kind: str) -> str:
        """With its codec, given the type that readers see."""

    def pack(self, values: Any, rows: "InsertedRows") -> Any: ...

    def unpack(self, stored: str) -> str: ...


class InsertedRows:
    def __init__(self, table: Any) -> None:
        self._table = table

    def column(self, name: str, kind: Any) -> Any:
        """A column that the insert lacks is null."""
        if name not in self._table.column_names:
            return pa.nulls(len(self._table), kind)
        return self._table[name].combine_chunks().cast(kind)

    def first_known(self, names: str) -> Any:
        return pc.coalesce(*(self.column(name, pa.int64()) for name in names.split()))


def _first_known(names: str) -> str:
    """Of integer columns, with spaces between their names."""
    return reduce(lambda later, name: f"ifNull({name}, {later})", reversed(names.split()))


@dataclass(frozen=True)
class Since:
    """A time, as its distance from a near one: the first of `bases` that is known. The last one always is."""

    bases: str
    codec: str = "T64, ZSTD(1)"

    def stored_type(self, kind: str) -> str:
        return f"{kind} CODEC({self.codec})"

    def pack(self, values: Any, rows: InsertedRows) -> Any:
        return pc.subtract(values.cast(pa.int64()), rows.first_known(self.bases))

    def unpack(self, stored: str) -> str:
        return f"{stored} + {_first_known(self.bases)}"


@dataclass(frozen=True)
class Usually:
    """Milliseconds that the row's own nanoseconds usually give. Where they do, NaN is stored, which takes no room.

    So this is only a guess at `records.latency.measure`, and a wrong guess costs bytes alone.
    """

    plus: tuple[str, ...]
    minus: tuple[str, ...] = ()
    per_gap: bool = False  # Divided among the gaps between its output tokens.

    def stored_type(self, kind: str) -> str:
        return f"{kind} CODEC(ZSTD(1))"

    def pack(self, values: Any, rows: InsertedRows) -> Any:
        ns = reduce(pc.add, map(rows.first_known, self.plus))
        ns = reduce(pc.subtract, map(rows.first_known, self.minus), ns).cast(pa.float64(), safe=False)
        if self.per_gap:
            gaps = pc.subtract(rows.first_known("output_tokens"), 1)
            ns = pc.divide(ns, pc.if_else(pc.greater(gaps, 0), gaps, None).cast(pa.float64(), safe=False))
        values = values.cast(pa.float64())
        return pc.if_else(pc.equal(values, pc.divide(ns, 1e6)).fill_null(False), np.nan, values)

    def unpack(self, stored: str) -> str:
        ns = " - ".join([" + ".join(map(_first_known, self.plus)), *map(_first_known, self.minus)])
        return f"if(isNaN({stored}), ({ns}){' / (output_tokens - 1)' if self.per_gap else ''} / 1e6, {stored})"


@dataclass(frozen=True)
class Decimals:
    """Floats that usually have so many decimal places, as whole numbers. Any other float is stored as its bits."""

    places: int
    in_list: bool = False
    _BELOW = 2**52  # The bits of a normal float are negative, or at least this.

    def stored_type(self, kind: str) -> str:
        return f"{kind.replace('Float64', 'Int64')} CODEC(T64, ZSTD(1))"

    def pack(self, values: Any, rows: InsertedRows) -> Any:
        if self.in_list:
            return _with_items(values, self._whole(values.flatten()))
        return self._whole(values)

    def _whole(self, values: Any) -> Any:
        values, scale = values.cast(pa.float64()), 10.0**self.places
        floats = values.fill_null(0).to_numpy()
        with np.errstate(all="ignore"):
            whole = np.rint(floats * scale)
            fits = (whole >= 0) & (whole < self._BELOW) & (np.abs(whole / scale - floats) < np.finfo(float).tiny)
            stored = np.where(fits, whole.astype(np.int64), floats.view(np.int64))
        return pa.array(stored, mask=values.is_null().to_numpy(zero_copy_only=False))

    def unpack(self, stored: str) -> str:
        one = f"if(bitShiftRight({{0}}, 52) = 0, {{0}} / 1e{self.places}, reinterpretAsFloat64({{0}}))".format
        return f"arrayMap(n -> {one('n')}, {stored})" if self.in_list else one(stored)


@dataclass(frozen=True)
class AfterId:
    """Names that usually begin with the row's id. `+` stands for that id, and `=` comes before any other name."""

    def stored_type(self, kind: str) -> str:
        return f"{kind} CODEC(ZSTD(1))"

    def pack(self, values: Any, rows: InsertedRows) -> Any:
        names = values.flatten().cast(pa.binary())
        ids = rows.column("id", pa.binary()).take(values.value_parent_indices())
        stored, lengths = pc.binary_replace_slice(names, 0, 0, "="), pc.binary_length(ids)
        # Arrow cuts all names at one place, so this goes by the commonest lengths of an id.
        for length in pc.mode(lengths, n=8).field("mode").to_pylist():
            fits = pc.and_(pc.equal(lengths, length), pc.equal(pc.binary_slice(names, 0, length), ids))
            stored = pc.if_else(fits, pc.binary_replace_slice(names, 0, length, "+"), stored)
        return _with_items(values, stored)

    def unpack(self, stored: str) -> str:
        return f"arrayMap(name -> if(startsWith(name, '+'), id, '') || substring(name, 2), {stored})"


@dataclass(frozen=True)
class FollowedBy:
    """A list of names, and after them those of the `other` list, so that a name in both is compressed as a repeat."""

    other: str  # It is packed as `EndOf` this one.

    def stored_type(self, kind: str) -> str:
        return f"{kind} CODEC(ZSTD(1)) {LONG_BLOCKS}"

    def pack(self, values: Any, rows: InsertedRows) -> Any:
        lists = values.cast(_NAMES), rows.column(self.other, _NAMES)
        by_row = np.argsort(np.concatenate([each.value_parent_indices() for each in lists]), kind="stable")
        names = pa.concat_arrays([each.flatten() for each in lists]).take(by_row)
        return pa.ListArray.from_arrays(pc.add(*map(_offsets, lists)), names)

    def unpack(self, stored: str) -> str:
        return f"arrayResize({stored}, length({stored}) - {self.other}{SUFFIX})"


@dataclass(frozen=True)
class EndOf:
    """Only the list's length, since the column that is `FollowedBy` it holds its names."""

    other: str

    def stored_type(self, kind: str) -> str:
        return "Int32 CODEC(T64, ZSTD(1))"

    def pack(self, values: Any, rows: InsertedRows) -> Any:
        return values.value_lengths()

    def unpack(self, stored: str) -> str:
        return f"arrayResize({self.other}{SUFFIX}, -{stored})"


def _offsets(lists: Any) -> Any:
    return pc.subtract(lists.offsets, lists.offsets[0])


def _with_items(lists: Any, items: Any) -> Any:
    """Lists of the same lengths."""
    return pa.ListArray.from_arrays(_offsets(lists), items)


def packed(packings: Mapping[str, Packing], table: Any) -> Any:
    """The Arrow table as it is stored."""
    rows, names = InsertedRows(table), table.column_names
    columns = [
        packings[name].pack(column.combine_chunks(), rows) if name in packings else column
        for name, column in zip(names, table.columns, strict=True)
    ]
    return pa.table(columns, [name + SUFFIX if name in packings else name for name in names])
