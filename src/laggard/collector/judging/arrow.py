"""Rows as the store gave them. A column becomes an array when it is first read, and objects only if asked for."""

import dataclasses
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from laggard.diagnosis.arrays import Array
from laggard.diagnosis.columns import Columns, Kind, Of, as_array
from laggard.runtime.measuring import NULL


def to_bytes(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def from_bytes(data: bytes) -> Any:
    return pa.ipc.open_stream(data).read_all()


def split(table: Any, column: str) -> dict[str, Any]:
    """By the values of the column that it is sorted by."""
    parts, first = {}, 0
    for each in pc.value_counts(table[column]).to_pylist():
        parts[each["values"]] = table.slice(first, each["counts"])
        first += each["counts"]
    return parts


def objects(row_type: Any, table: Any) -> list[Any]:
    """For reading only, since they share their lists. Labels, which are left unread, are empty."""
    names = set(table.column_names)

    def values(name: str) -> Any:
        if name not in names:
            return repeat({}, len(table))
        column = table[name]
        return repeat(None, len(table)) if column.null_count == len(column) else _listed(column.combine_chunks())

    return list(map(row_type, *(values(field.name) for field in dataclasses.fields(row_type))))


class ArrowColumns(Columns[Any]):
    def __init__(self, row_type: Any, table: Any) -> None:
        super().__init__(table.num_rows)
        self._row_type, self._table = row_type, table

    def _make(self, kind: Kind, of: Of) -> Array:
        if isinstance(of, str):
            return _as_array(kind, self._table[of].combine_chunks())
        rows = objects(self._row_type, self._table) if of is None else list(map(of, self))
        return as_array(kind, rows)

    def _make_items(self, of: Of) -> Columns[Any]:
        return _Items(self._table[of].combine_chunks().flatten())


class _Items(Columns[Any]):
    def __init__(self, values: Any) -> None:
        super().__init__(len(values))
        self._values = values

    def _make(self, kind: Kind, of: Of) -> Array:
        return _as_array(kind, self._values)

    def _make_items(self, of: Of) -> Columns[Any]:
        raise TypeError("no stored list holds lists")


def _as_array(kind: Kind, values: Any) -> Array:
    if kind == "count":
        return np.asarray(np.diff(values.offsets.to_numpy()), np.int64)
    if kind == "float":
        return np.asarray(values.to_numpy(zero_copy_only=False), float)
    if kind == "int":
        filled = values.fill_null(NULL) if values.null_count else values
        return np.asarray(filled.to_numpy(zero_copy_only=False), np.int64)
    # Equal values then share one object, and are hashed once.
    encoded = values.dictionary_encode(null_encoding="encode")
    return np.asarray(as_array(kind, encoded.dictionary.to_pylist())[encoded.indices.to_numpy()])


def _listed(values: Any) -> list[Any]:
    if pa.types.is_list(values.type):
        return _lists(values)
    if pa.types.is_map(values.type):
        return list(values.to_pylist(maps_as_pydicts="lossy"))
    return list(_as_array("object", values).tolist() if pa.types.is_string(values.type) else values.to_pylist())


def _lists(values: Any) -> list[list[Any]]:
    """Where all are the same, such as a replica's GPUs, they share one object."""
    if values[1:].equals(values[:-1]):
        return [values[0].as_py()] * len(values)
    items, offsets = _as_array("object", values.flatten()).tolist(), values.offsets.to_numpy()
    return [items[first:stop] for first, stop in pairwise((offsets - offsets[0]).tolist())]
