"""Stores rows. Writing the same rows again changes nothing."""

import dataclasses
import re
import time
import types
import typing
from collections import Counter, deque
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from laggard.records.rows import TABLES, Drop, Request
from laggard.records.summary import TimeRange
from laggard.runtime.codec import Batch, ColumnBatch
from laggard.runtime.columns import ColumnSet
from laggard.store.conditions import MAX_LISTED, within
from laggard.store.database import Database, StoreError
from laggard.store.measuring import measured
from laggard.store.read import KINDS, Rows
from laggard.store.schema.tables import SCHEMA

# Whoever sees a request can also see its evidence, and whoever sees a heartbeat, the whole of its batch.
WRITE_ORDER = (*(name for name in reversed(TABLES) if name != "agents"), "agents")
_ARROW = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
MAX_TRIES = 256  # Inserts spent on finding one table's bad rows. After those, a refused part is left out whole.
# ClickHouse's codes for a value that it cannot parse, convert or hold, or that fails a constraint or a view.
_ABOUT_VALUES = {6, 38, 41, 69, 72, 128, 131, 153, 190, 321, 349, 395, 407, 469}


class _Refusal(Exception):
    """The same rows would fail again."""


def write_batch(database: Database, batch: Batch) -> dict[str, int]:
    return write_batches(database, [batch.in_columns()])[0]


def write_batches(database: Database, batches: Sequence[ColumnBatch]) -> list[dict[str, int]]:
    """Returns each batch's rows stored by table. If it raises, the same batches can be sent again.

    Each table gets one insert, since that costs about the same for 20 rows as for 2,000. A row whose values Arrow or
    ClickHouse refuses is left out, added to its batch's `rejected` and counted in `drops`.
    """
    stored: list[dict[str, int]] = [{} for _ in batches]
    with database.confirmed():  # Also that the rows which an import finds stored are whole.
        for name in WRITE_ORDER:
            parts = {n: part for n, batch in enumerate(batches) if (part := _new_rows(database, batch, name))}
            if not parts:
                continue
            try:
                _insert(database, name, list(parts.values()))
                counts = {n: len(part.rows) for n, part in parts.items()}
            except _Refusal:
                counts = {n: _insert_around_refusals(database, name, batches[n], part) for n, part in parts.items()}
            for n in filter(counts.get, counts):
                stored[n][name] = counts[n]
    return stored


def revise(database: Database, name: str, rows: list[Any], **columns: Sequence[Any]) -> None:
    """Writes rows that the collector derived, in place of those with the same keys. `columns` has a value for each."""
    if rows:
        table = arrow_table(name, rows)
        for column, values in {**columns, "revision": [database.next_revision()] * len(rows)}.items():
            table = table.append_column(column, pa.array(values))
        database.insert(name, table)


def arrow_table(name: str, rows: list[Any]) -> Any:
    return _arrow_table([ColumnSet.of(TABLES[KINDS.get(name, name)].row, rows)])


def _arrow_table(parts: list[ColumnSet]) -> Any:
    row_type, lengths = parts[0].row_type, list(map(len, parts))
    part_of_row = pa.array(np.repeat(np.arange(len(parts)), lengths))

    def column(field: str, kind: Any) -> Any:
        values = [*chain.from_iterable(part.values[field] for part in parts)]
        if len(values) == len(part_of_row):
            return pa.array(values, kind)
        if len(values) > len(parts):
            return pa.array([*chain.from_iterable(part[field] for part in parts)], kind)
        if values.count(None) == len(values):
            return pa.nulls(len(part_of_row), kind)
        return pa.array(values, kind).take(part_of_row)

    columns = {field: column(field, kind) for field, kind in _arrow_types(row_type).items()}
    return pa.table(columns | measured(pa.table(columns)) if row_type is Request else columns)


class _Part(NamedTuple):
    """One batch's rows for one table."""

    rows: ColumnSet
    nth: list[int]
    imported: bool

    def halves(self) -> list["_Part"]:
        half = len(self.rows) // 2
        first = [row < half for row in range(len(self.rows))]
        return [
            _Part(self.rows.only(first), self.nth[:half], self.imported),
            _Part(self.rows.only([not chosen for chosen in first]), self.nth[half:], self.imported),
        ]


def _new_rows(database: Database, batch: ColumnBatch, name: str) -> _Part | None:
    rows = batch.records.get(name)
    if rows and batch.imported:
        rows = _not_yet_stored(database, name, rows)
    return _Part(rows, _among_equal_keys(name, rows), batch.imported) if rows else None


def _among_equal_keys(name: str, rows: ColumnSet) -> list[int]:
    """For each row, how many before it have its key."""
    varying = [column for column in SCHEMA[name].key if len(rows.values.get(column, ())) == len(rows)]
    keys = list(zip(*map(rows.__getitem__, varying), strict=True)) or [()] * len(rows)
    if len(set(keys)) == len(keys):
        return [0] * len(keys)
    before, found = Counter[Any](), []
    for key in keys:
        found.append(before[key])
        before[key] += 1
    return found


def _insert(database: Database, name: str, parts: list[_Part]) -> None:
    try:
        table = _arrow_table([part.rows for part in parts])
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise _Refusal(type(error).__name__) from error
    nth = pa.array([*chain.from_iterable(part.nth for part in parts)], pa.uint32())
    imported = pa.array(np.repeat([part.imported for part in parts], [len(part.rows) for part in parts]))
    try:
        database.insert(name, table.append_column("nth", nth).append_column("imported", imported))
    except StoreError as error:
        if (code := re.search(r"[Cc]ode: (\d+)", str(error))) and int(code[1]) in _ABOUT_VALUES:
            raise _Refusal(f"ClickHouse error {code[1]}") from error
        raise


def _insert_around_refusals(database: Database, name: str, batch: ColumnBatch, whole: _Part) -> int:
    """Halves the rows until the bad ones stand alone. Returns how many were stored."""
    parts, lost, tries = deque([whole]), 0, 0
    while parts:
        part, tries = parts.popleft(), tries + 1
        try:
            _insert(database, name, [part])
        except _Refusal as refusal:
            if len(part.rows) > 1 and tries < MAX_TRIES:
                parts += part.halves()
                continue
            lost += len(part.rows)
            for _ in range(len(part.rows)):
                batch.reject(name, f"the store refused it ({refusal})")
    if lost:
        # It takes its time from the batch, so that a resend makes the same row.
        t_ns = time.time_ns() if batch.imported else whole.rows[TABLES[name].time][0]
        drop = Drop(t_ns, "collector", lost, name, lost if name == "requests" else 0)
        database.insert("drops", arrow_table("drops", [drop]))
    return len(whole.rows) - lost


@cache
def _arrow_types(row_type: Any) -> dict[str, Any]:
    return {field.name: _arrow_type(field.type) for field in dataclasses.fields(row_type)}


def _arrow_type(hint: Any) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return _arrow_type(args[0])
    if origin is list:
        return pa.list_(_arrow_type(args[0]))
    if origin is dict:
        return pa.map_(pa.string(), pa.string())
    return pa.string() if origin is typing.Literal else _ARROW[hint]


def _not_yet_stored(database: Database, name: str, rows: ColumnSet) -> ColumnSet:
    """Compares rows, not batches, so a file that overlaps what is stored adds only the rest.

    A row that was withdrawn counts as stored.
    """
    table = TABLES[name]
    times = rows[table.time]
    # One batch may hold rows from hours apart, and a busy store has too many between them to read.
    width_ns = 10**9
    while len(periods := sorted({t_ns // width_ns for t_ns in times})) > MAX_LISTED:
        width_ns *= 10
    span = within(name, TimeRange(min(times), max(times) + 1))
    near = Rows(SCHEMA[name].storage, f"{span} AND intDiv({table.time}, {width_ns}) IN {periods}")
    stored = set(map(table.comparable, near.query(database, ", ".join((table.time, *table.key)))))
    identities = map(table.comparable, zip(times, *map(rows.__getitem__, table.key), strict=True))
    return rows.only([identity not in stored for identity in identities])
