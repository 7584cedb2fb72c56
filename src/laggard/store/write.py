"""Stores batches, each row once."""

import dataclasses
import hashlib
import types
import typing
from operator import attrgetter
from typing import Any

import pyarrow as pa

from laggard.codec import Batch
from laggard.records.latency import PER_REQUEST, measure
from laggard.records.rows import TABLES, Request, Text
from laggard.records.shapes import shape_of
from laggard.store.database import Database
from laggard.store.read import within

# Whoever sees a request can also see its evidence, and whoever sees a heartbeat, the whole of its batch.
WRITE_ORDER = (*(name for name in reversed(TABLES) if name != "agents"), "agents")
_ARROW = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string(), Text: pa.string()}


def write_batch(database: Database, batch: Batch) -> dict[str, int]:
    """Returns the rows stored by table. If it raises, the same batch can be sent again."""
    stored = {}
    for name in WRITE_ORDER:
        rows = getattr(batch.records, name)
        token = f"{batch.sender}/{batch.number}"
        if rows and batch.imported:
            rows = _not_yet_stored(database, name, rows)
            # A token outranks content, and the next try may find other rows missing.
            token += hashlib.sha256(repr([TABLES[name].identity(row) for row in rows]).encode()).hexdigest()
        if rows:
            database.insert(name, arrow_table(name, rows), token)
            stored[name] = len(rows)
    return stored


def arrow_table(name: str, rows: list[Any]) -> Any:
    row_type = TABLES[name].row
    columns = {
        field.name: pa.array(list(map(attrgetter(field.name), rows)), _arrow_type(field.type))
        for field in dataclasses.fields(row_type)
    }
    if row_type is Request:
        measured, shapes = list(map(measure, rows)), list(map(shape_of, rows))
        columns |= {f"{metric}_ms": pa.array([ms[metric] for ms in measured], pa.float64()) for metric in PER_REQUEST}
        columns["prompt_bucket"], columns["output_bucket"] = (pa.array(side) for side in zip(*shapes, strict=True))
    return pa.table(columns)


def _arrow_type(hint: Any) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return _arrow_type(args[0])
    if origin is list:
        return pa.list_(_arrow_type(args[0]))
    if origin is dict:
        return pa.map_(pa.string(), pa.string())
    return pa.string() if origin is typing.Literal else _ARROW[hint]


def _not_yet_stored(database: Database, name: str, rows: list[Any]) -> list[Any]:
    """Compares rows, not batches, so a file that overlaps what is stored adds only the rest."""
    table = TABLES[name]
    times = [getattr(row, table.time) for row in rows]
    sql = f"SELECT {', '.join((table.time, *table.key))} FROM {name} WHERE {within(name)}"
    stored = set(map(table.comparable, database.rows(sql, start_ns=min(times), end_ns=min(max(times) + 1, 2**63 - 1))))
    return [row for row in rows if table.identity(row) not in stored]
