"""Stores batches, each row once."""

import dataclasses
import hashlib
import re
import time
import types
import typing
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

import pyarrow as pa

from laggard.codec import Batch
from laggard.records.latency import PER_REQUEST, measure
from laggard.records.rows import TABLES, Drop, Request, Text
from laggard.records.shapes import shape_of
from laggard.store.database import Database, StoreError
from laggard.store.read import within

# Whoever sees a request can also see its evidence, and whoever sees a heartbeat, the whole of its batch.
WRITE_ORDER = (*(name for name in reversed(TABLES) if name != "agents"), "agents")
_ARROW = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string(), Text: pa.string()}
MAX_SPELLS = 5000  # More would not fit in a server's parameter.
MAX_TRIES = 256  # Inserts spent on finding one table's bad rows. After those, a refused part is left out whole.
# ClickHouse's codes for a value that it cannot parse, convert or hold, or that fails a constraint or a view.
_ABOUT_VALUES = {6, 38, 41, 69, 72, 128, 131, 153, 190, 321, 349, 395, 407, 469}

_converter = ThreadPoolExecutor(1, "arrow")


class _Refusal(Exception):
    """The same rows would fail again."""


def write_batch(database: Database, batch: Batch) -> dict[str, int]:
    """Returns the rows stored by table. If it raises, the same batch can be sent again.

    A row whose values Arrow or ClickHouse refuses is left out, added to `batch.rejected` and counted in `drops`.
    """
    stored, token = {}, f"{batch.sender}/{batch.number}"
    tables = {name: rows for name in WRITE_ORDER if (rows := getattr(batch.records, name))}
    # An insert leaves Python idle, so the next tables are converted meanwhile.
    ahead = {} if batch.imported else {name: _converter.submit(_converted, name, tables[name]) for name in tables}
    with database.confirmed():
        for name, rows in tables.items():
            try:
                if batch.imported:
                    count = _insert_missing(database, name, rows, token)
                else:
                    count = _insert(database, name, ahead.pop(name).result(), token)
            except _Refusal:
                count = _insert_around_refusals(database, batch, name, token)
            if count:
                stored[name] = count
    return stored


def arrow_table(name: str, rows: list[Any]) -> Any:
    row_type = TABLES[name].row
    columns = {field: pa.array(list(map(get, rows)), kind) for field, get, kind in _columns(row_type)}
    if row_type is Request:
        measured = zip(*map(itemgetter(*PER_REQUEST), map(measure, rows)), strict=True)
        columns |= {f"{name}_ms": pa.array(ms, pa.float64()) for name, ms in zip(PER_REQUEST, measured, strict=True)}
        sides = zip(*map(shape_of, rows), strict=True)
        columns["prompt_bucket"], columns["output_bucket"] = (pa.array(side, pa.int64()) for side in sides)
    return pa.table(columns)


def _converted(name: str, rows: list[Any]) -> Any:
    try:
        return arrow_table(name, rows)
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise _Refusal(type(error).__name__) from error


def _insert(database: Database, name: str, table: Any, token: str) -> int:
    try:
        database.insert(name, table, token)
    except StoreError as error:
        if (code := re.search(r"[Cc]ode: (\d+)", str(error))) and int(code[1]) in _ABOUT_VALUES:
            raise _Refusal(f"ClickHouse error {code[1]}") from error
        raise
    return len(table)


def _insert_missing(database: Database, name: str, rows: list[Any], token: str) -> int:
    if not (rows := not_yet_stored(database, name, rows)):
        return 0
    # A token outranks content, and the next try may find other rows missing.
    token += hashlib.sha256(repr([TABLES[name].identity(row) for row in rows]).encode()).hexdigest()
    return _insert(database, name, _converted(name, rows), token)


def _insert_around_refusals(database: Database, batch: Batch, name: str, token: str) -> int:
    """Halves the rows until the bad ones stand alone. A refused insert may have stored some, so each is compared."""
    rows = getattr(batch.records, name)
    parts, stored, lost, tries = deque([rows]), 0, 0, 0
    while parts:
        part, tries = parts.popleft(), tries + 1
        try:
            stored += _insert_missing(database, name, part, token)
        except _Refusal as refusal:
            if len(part) > 1 and tries < MAX_TRIES:
                parts += part[: len(part) // 2], part[len(part) // 2 :]
                continue
            lost += len(part)
            for _ in part:
                batch.reject(name, f"the store refused it ({refusal})")
    if lost:
        first_ns = getattr(rows[0], TABLES[name].time)  # The batches of an import share their sender and number.
        drop = Drop(time.time_ns(), "collector", lost, name, lost if name == "requests" else 0)
        database.insert("drops", arrow_table("drops", [drop]), f"{token}/{name}/{first_ns}")
    return stored if batch.imported else len(rows) - lost


@cache
def _columns(row_type: Any) -> list[tuple[str, Callable[[Any], Any], Any]]:
    return [(field.name, attrgetter(field.name), _arrow_type(field.type)) for field in dataclasses.fields(row_type)]


def _arrow_type(hint: Any) -> Any:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return _arrow_type(args[0])
    if origin is list:
        return pa.list_(_arrow_type(args[0]))
    if origin is dict:
        return pa.map_(pa.string(), pa.string())
    return pa.string() if origin is typing.Literal else _ARROW[hint]


def not_yet_stored(database: Database, name: str, rows: list[Any]) -> list[Any]:
    """Compares rows, not batches, so a file that overlaps what is stored adds only the rest."""
    table = TABLES[name]
    times = [getattr(row, table.time) for row in rows]
    # One batch may hold rows from hours apart, and a busy store has too many between them to read.
    width_ns = 10**9
    while len(spells := sorted({t_ns // width_ns for t_ns in times})) > MAX_SPELLS:
        width_ns *= 10
    sql = f"SELECT {', '.join((table.time, *table.key))} FROM {name} WHERE {within(name)} "
    sql += f"AND intDiv({table.time}, {width_ns}) IN {{spells:Array(Int64)}}"
    found = database.rows(sql, start_ns=min(times), end_ns=min(max(times) + 1, 2**63 - 1), spells=spells)
    stored = set(map(table.comparable, found))
    return [row for row in rows if table.identity(row) not in stored]
