"""The rows of recordings, sorted by time in a temporary database, so that any stretch can be read by itself."""

import dataclasses
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from laggard.records.rows import TABLES, Process, Records
from laggard.records.summary import TimeRange

BLOCK_BYTES = 1 << 20  # Of one table's packed rows. As objects they take about four times as much.
BYTES_PER_ROW = 100  # Added to each row's size, since even an empty one is an object.
ALWAYS = TimeRange()
FOR_EVER = ALWAYS.end_ns

_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
_WITHIN = "t_ns >= ? AND t_ns < ?"


class Index:
    """A row is kept once, however often it is added.

    A row of `context` lies outside the range that was exported. It is evidence for verdicts, and no figure counts it.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._longest_ns: dict[str, int] = {}
        for name in TABLES:
            identity = identity_columns(name)
            columns = f"{identity}, context, first_ns, last_ns, row"
            database.execute(f"CREATE TABLE {name} ({columns}, PRIMARY KEY ({identity})) WITHOUT ROWID")

    def add(self, name: str, rows: Iterable[tuple[Any, bool]]) -> None:
        """Each row comes with whether it is context."""
        table = TABLES[name]
        names = [field.name for field in dataclasses.fields(table.row)]
        fields, identity = attrgetter(*names), attrgetter(table.time, *table.key)
        extent = attrgetter("start_ns", "end_ns") if "start_ns" in names else attrgetter(table.time, table.time)
        self._longest_ns.pop(name, None)
        self._database.executemany(
            insert_once(name, more_columns=3),
            ((*identity(row), int(is_context), *extent(row), _encode(fields(row))) for row, is_context in rows),
        )

    def take(self, name: str, time: TimeRange = ALWAYS) -> list[Any]:
        """Removes the rows that are not context, and returns them."""
        rows = self.rows(name, time, context=False)
        self._database.execute(f"DELETE FROM {name} WHERE {_WITHIN} AND NOT context", time)
        return rows

    def remove(self, name: str, rows: Iterable[Any]) -> None:
        """Removes the stored rows that have the identity of one of these."""
        table = TABLES[name]
        values = ", ".join("?" * (1 + len(table.key)))
        sql = f"DELETE FROM {name} WHERE ({identity_columns(name)}) = ({values})"
        self._database.executemany(sql, map(table.identity, rows))

    def rows(self, name: str, time: TimeRange, context: bool = True) -> list[Any]:
        return self._select(name, f"{_WITHIN} AND context <= ?", *time, context)

    def overlapping(self, name: str, time: TimeRange) -> list[Any]:
        """Every row that lasted into this range."""
        if name not in self._longest_ns:
            self._longest_ns[name] = self._value(f"SELECT max(last_ns - first_ns) FROM {name}") or 0
        near = time.widened(self._longest_ns[name], self._longest_ns[name])
        return self._select(name, f"{_WITHIN} AND last_ns >= ? AND first_ns < ?", *near, *time)

    def blocks(self, names: Sequence[str], context: bool = False) -> Iterator[Records]:
        """All rows of these tables, a stretch of time after another."""
        for time in self.stretches(names):
            yield Records(**{name: self.rows(name, time, context) for name in names})

    def stretches(self, names: Sequence[str]) -> Iterator[TimeRange]:
        start_ns = 0
        while start_ns < FOR_EVER:
            end_ns = self.block_end_ns(names, start_ns)
            yield TimeRange(start_ns, end_ns)
            start_ns = end_ns

    def block_end_ns(self, names: Sequence[str], start_ns: int) -> int:
        """When the first of these tables has filled a block. Rows of one time stay together."""
        end_ns = FOR_EVER
        for name in names:
            room = BLOCK_BYTES
            sql = f"SELECT t_ns, length(row) FROM {name} WHERE {_WITHIN} ORDER BY t_ns"
            for t_ns, size in self._database.execute(sql, (start_ns, end_ns)):
                if (room := room - size - BYTES_PER_ROW) < 0:
                    end_ns = t_ns + 1
                    break
        return end_ns

    def next_ns(self, name: str, from_ns: int) -> int | None:
        """The time of the first row from then on that is not context."""
        return self._value(f"SELECT t_ns FROM {name} WHERE t_ns >= ? AND NOT context ORDER BY t_ns LIMIT 1", from_ns)

    def extent(self, name: str, time: TimeRange) -> TimeRange | None:
        """From the first start to the last end of the rows that are not context."""
        sql = f"SELECT min(first_ns), max(last_ns) FROM {name} WHERE {_WITHIN} AND NOT context"
        first_ns, last_ns = self._database.execute(sql, time).fetchone()
        return None if first_ns is None else TimeRange(first_ns, min(last_ns + 1, FOR_EVER))

    def evenly(self, name: str, stretches: int, rows_each: int) -> list[Any]:
        """Samples `stretches` groups of up to `rows_each` neighbouring rows, spread evenly over the table."""
        count = self._value(f"SELECT count(*) FROM {name}") or 0
        firsts = sorted({count * place // stretches for place in range(stretches)})
        rows = []
        for first, following in zip(firsts, [*firsts[1:], count], strict=True):
            rows += self._select(name, "1", limit=f"LIMIT {min(rows_each, following - first)} OFFSET {first}")
        return rows

    def latest_processes(self) -> list[Process]:
        """The last row of each process on each host, oldest first."""
        rows = (row for block in self.blocks(["processes"], context=True) for row in block.processes)
        latest = {(row.replica, row.process, row.host): row for row in rows}
        return sorted(latest.values(), key=TABLES["processes"].identity)

    def _value(self, sql: str, *parameters: int) -> int | None:
        found = self._database.execute(sql, parameters).fetchone()
        return found[0] if found else None

    def _select(self, name: str, condition: str, *parameters: int, limit: str = "") -> list[Any]:
        sql = f"SELECT row FROM {name} WHERE {condition} ORDER BY {identity_columns(name)} {limit}"
        row_type = TABLES[name].row
        return [row_type(*_decode(packed)) for (packed,) in self._database.execute(sql, parameters)]


def identity_columns(name: str) -> str:
    return ", ".join(["t_ns", *(f"key_{field}" for field in TABLES[name].key)])


def insert_once(name: str, more_columns: int) -> str:
    """SQL for a table whose columns are a row's identity, `context` and some more. As in `identity`, null is 0."""
    values = ["ifnull(?, 0)"] * (1 + len(TABLES[name].key)) + ["?"] * (1 + more_columns)
    return (
        f"INSERT INTO {name} VALUES ({', '.join(values)}) "
        f"ON CONFLICT ({identity_columns(name)}) DO UPDATE SET context = min(context, excluded.context)"
    )
