"""Stores rows. Writing the same rows again changes nothing."""

import dataclasses
import re
import time
import types
import typing
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

import pyarrow as pa

from laggard.records.latency import PER_REQUEST, measure
from laggard.records.rows import TABLES, Drop, Request
from laggard.records.shapes import shape_of
from laggard.records.summary import TimeRange
from laggard.runtime.codec import Batch
from laggard.store.conditions import MAX_LISTED, within
from laggard.store.database import Database, StoreError
from laggard.store.read import KINDS, Rows
from laggard.store.schema.tables import SCHEMA

# Whoever sees a request can also see its evidence, and whoever sees a heartbeat, the whole of its batch.
WRITE_ORDER = (*(name for name in reversed(TABLES) if name != "agents"), "agents")
_ARROW = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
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
    return write_batches(database, [batch])[0]


def write_batches(database: Database, batches: Sequence[Batch]) -> list[dict[str, int]]:
    """With one insert for each table, since an insert costs about the same for 20 rows as for 2,000."""
    stored: list[dict[str, int]] = [{} for _ in batches]
    with database.confirmed():  # Also that the rows which an import finds stored are whole.
        tables = {name: [_Part.of(database, batch, name) for batch in batches] for name in WRITE_ORDER}
        tables = {name: parts for name, parts in tables.items() if any(part.rows for part in parts)}
        # An insert leaves Python idle, so the next tables are converted meanwhile.
        converted = {name: _converter.submit(_converted, name, parts) for name, parts in tables.items()}
        for name, parts in tables.items():
            try:
                _insert(database, name, converted.pop(name).result())
                counts = [len(part.rows) for part in parts]
            except _Refusal:
                counts = [_insert_around_refusals(database, name, *each) for each in zip(batches, parts, strict=True)]
            for own, count in zip(stored, counts, strict=True):
                if count:
                    own[name] = count
    return stored


def revise(database: Database, name: str, rows: list[Any], **columns: Sequence[Any]) -> None:
    """Writes rows that the collector derived, in place of those with the same keys. `columns` has a value for each."""
    if rows:
        table = arrow_table(name, rows)
        for column, values in {**columns, "revision": [database.next_revision()] * len(rows)}.items():
            table = table.append_column(column, pa.array(values))
        database.insert(name, table)


def arrow_table(name: str, rows: list[Any]) -> Any:
    row_type = TABLES[KINDS.get(name, name)].row
    columns = {field: pa.array(list(map(get, rows)), kind) for field, get, kind in _columns(row_type)}
    if row_type is Request:
        measured = zip(*map(itemgetter(*PER_REQUEST), map(measure, rows)), strict=True)
        columns |= {f"{name}_ms": pa.array(ms, pa.float64()) for name, ms in zip(PER_REQUEST, measured, strict=True)}
        sides = zip(*map(shape_of, rows), strict=True)
        columns["prompt_bucket"], columns["output_bucket"] = (pa.array(side, pa.int64()) for side in sides)
    return pa.table(columns)


@dataclasses.dataclass
class _Part:
    """One batch's rows for one table."""

    rows: list[Any]
    nth: list[int]
    imported: bool

    @classmethod
    def of(cls, database: Database, batch: Batch, name: str) -> "_Part":
        rows = getattr(batch.records, name)
        if rows and batch.imported:
            rows = not_yet_stored(database, name, rows)
        return cls(rows, _among_equal_keys(name, rows), batch.imported)

    def halves(self) -> list["_Part"]:
        cuts = slice(len(self.rows) // 2), slice(len(self.rows) // 2, None)
        return [_Part(self.rows[cut], self.nth[cut], self.imported) for cut in cuts]


def _among_equal_keys(name: str, rows: list[Any]) -> list[int]:
    """For each row, how many before it have its key."""
    table = TABLES[name]
    if len(set(map(attrgetter(table.time), rows))) == len(rows):
        return [0] * len(rows)
    keys = map(attrgetter(*(column for column in SCHEMA[name].key if hasattr(rows[0], column))), rows)
    before, found = Counter[Any](), []
    for key in keys:
        found.append(before[key])
        before[key] += 1
    return found


def _converted(name: str, parts: list[_Part]) -> Any:
    try:
        table = arrow_table(name, [row for part in parts for row in part.rows])
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise _Refusal(type(error).__name__) from error
    table = table.append_column("nth", pa.array([nth for part in parts for nth in part.nth], pa.uint32()))
    imported = pa.concat_arrays([pa.repeat(part.imported, len(part.rows)) for part in parts])
    return table.append_column("imported", imported)


def _insert(database: Database, name: str, table: Any) -> None:
    try:
        database.insert(name, table)
    except StoreError as error:
        if (code := re.search(r"[Cc]ode: (\d+)", str(error))) and int(code[1]) in _ABOUT_VALUES:
            raise _Refusal(f"ClickHouse error {code[1]}") from error
        raise


def _insert_around_refusals(database: Database, name: str, batch: Batch, whole: _Part) -> int:
    """Halves the rows until the bad ones stand alone. Returns how many were stored."""
    parts, lost, tries = deque([whole] if whole.rows else []), 0, 0
    while parts:
        part, tries = parts.popleft(), tries + 1
        try:
            _insert(database, name, _converted(name, [part]))
        except _Refusal as refusal:
            if len(part.rows) > 1 and tries < MAX_TRIES:
                parts += part.halves()
                continue
            lost += len(part.rows)
            for _ in part.rows:
                batch.reject(name, f"the store refused it ({refusal})")
    if lost:
        # It takes its time from the batch, so that a resend makes the same row.
        t_ns = time.time_ns() if batch.imported else getattr(whole.rows[0], TABLES[name].time)
        drop = Drop(t_ns, "collector", lost, name, lost if name == "requests" else 0)
        database.insert("drops", arrow_table("drops", [drop]))
    return len(whole.rows) - lost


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
    """Compares rows, not batches, so a file that overlaps what is stored adds only the rest.

    A row that was withdrawn counts as stored.
    """
    table = TABLES[name]
    times = [getattr(row, table.time) for row in rows]
    # One batch may hold rows from hours apart, and a busy store has too many between them to read.
    width_ns = 10**9
    while len(periods := sorted({t_ns // width_ns for t_ns in times})) > MAX_LISTED:
        width_ns *= 10
    span = within(name, TimeRange(min(times), max(times) + 1))
    near = Rows(SCHEMA[name].storage, f"{span} AND intDiv({table.time}, {width_ns}) IN {periods}")
    stored = set(map(table.comparable, near.query(database, ", ".join((table.time, *table.key)))))
    return [row for row in rows if table.identity(row) not in stored]
