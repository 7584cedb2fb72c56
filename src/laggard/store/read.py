"""Reads rows back as records."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from laggard.records.latency import PER_REQUEST
from laggard.records.rows import TABLES, Request
from laggard.records.selection import Selection
from laggard.records.slots import LATER_NS
from laggard.records.summary import TimeRange
from laggard.records.times import MINUTE
from laggard.store.database import Database
from laggard.store.schema.tables import SCHEMA
from laggard.store.selection import condition

ROUGH_FROM_ROWS = 1_000_000
MAX_ENDS = 5000  # More would not fit in a server's parameter.
PAGE_ROWS = 10_000
TRACE_PAGE_ROWS = 500
EVERYTHING = Selection()


def within(table: str) -> str:
    """A condition that takes a TimeRange's fields as parameters."""
    time = TABLES[table].time
    return f"{time} >= {{start_ns:Int64}} AND {time} < {{end_ns:Int64}}"


def chosen(table: str, time: TimeRange, selection: Selection) -> tuple[str, dict[str, Any]]:
    """A condition and its parameters. Of a selection, only the replica narrows rows that are not about a request."""
    if table not in ("requests", "verdicts", "running"):
        has_replica = any(field.name == "replica" for field in dataclasses.fields(TABLES[table].row))
        selection = Selection(replica=selection.replica if has_replica else "")
    selected, parameters = condition(selection, table)
    return f"{within(table)} AND {selected}", parameters | time._asdict()


def select(database: Database, table: str, clauses: str, **parameters: object) -> list[Any]:
    return select_from(database, table, table, clauses, **parameters)


def select_from(database: Database, source: str, table: str, clauses: str, **parameters: object) -> list[Any]:
    """`source` has the columns of `table`."""
    row_type = TABLES[table].row
    return [row_type(*row) for row in database.rows(f"SELECT {columns(table)} FROM {source} {clauses}", **parameters)]


def columns(table: str, instead: Mapping[str, str] = {}) -> str:
    """In the order of its record's fields, with SQL `instead` of some."""
    return ", ".join(instead.get(field.name, f"`{field.name}`") for field in dataclasses.fields(TABLES[table].row))


def page(
    database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING
) -> tuple[list[Any], int | None]:
    """The first rows of the range in time order, and where the next page starts."""
    column, limit = TABLES[table].time, TRACE_PAGE_ROWS if table == "traces" else PAGE_ROWS
    where, parameters = chosen(table, time, selection)
    rows = select(database, table, f"WHERE {where} ORDER BY {column} LIMIT {limit} WITH TIES", **parameters)
    rows.sort(key=TABLES[table].identity)
    return rows, getattr(rows[-1], column) + 1 if len(rows) >= limit else None


def latest(database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING) -> list[Any]:
    """The last row of each agent or process, oldest first."""
    column, key = TABLES[table].time, ", ".join(TABLES[table].key)
    where, parameters = chosen(table, time, selection)
    # Finding the times first keeps the wide rows of the whole range from being sorted.
    last = f"{column} IN (SELECT max({column}) FROM {table} WHERE {where} GROUP BY {key})"
    rows = select(database, table, f"WHERE {where} AND {last} ORDER BY {column} DESC LIMIT 1 BY {key}", **parameters)
    return sorted(rows, key=TABLES[table].identity)


def slowest(
    database: Database,
    time: TimeRange,
    metric: str,
    limit: int,
    outcome: str = "completed",
    selection: Selection = EVERYTHING,
) -> list[Request]:
    if metric not in PER_REQUEST:
        raise ValueError(metric)
    where, parameters = chosen("requests", time, selection)
    where += f" AND outcome = {{outcome:String}} AND {metric}_ms IS NOT NULL"
    order = f"ORDER BY {metric}_ms DESC, end_ns LIMIT {{limit:UInt32}}"
    # Finding the times first keeps the wide rows of the whole range from being read.
    clauses = f"WHERE {where} AND end_ns IN (SELECT end_ns FROM requests WHERE {where} {order}) {order}"
    return select(database, "requests", clauses, limit=limit, outcome=outcome, **parameters)


def attached(database: Database, table: str, requests: list[Request]) -> dict[tuple[int, str], Any]:
    """These requests' rows in `traces` or `verdicts`, by end and id."""
    ends, clauses = [each.end_ns for each in requests], "WHERE end_ns IN {ends:Array(Int64)}"
    turns = (ends[first : first + MAX_ENDS] for first in range(0, len(ends), MAX_ENDS))
    return {(row.end_ns, row.id): row for some in turns for row in select(database, table, clauses, ends=some)}


def count(database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING) -> int:
    where, parameters = chosen(table, time, selection)
    return int(database.rows(f"SELECT count() FROM {table} WHERE {where}", **parameters)[0][0])


def to_measure(database: Database, table: str, time: TimeRange) -> str:
    """What to ask for the size and the ends of a range: the view, or for a large range the table under it.

    The view reads every key, where the table has its index. But that also counts the copies that are not merged yet.
    """
    storage, within_it = SCHEMA[table].storage, f"WHERE {within(table)}" * (time != TimeRange())
    [(rows,)] = database.rows(f"SELECT count() FROM {storage} {within_it}", **time._asdict())
    return storage if rows >= ROUGH_FROM_ROWS else table


def size(database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING) -> int:
    """For choosing how to read a range. Of a large one, it may be more than `count`."""
    where, parameters = chosen(table, time, selection)
    sql = f"SELECT count() FROM {to_measure(database, table, time)} WHERE {where}"
    return int(database.rows(sql, **parameters)[0][0])


class Extent(NamedTuple):
    """How many rows there are, and the first and the last time. Without rows, the times mean nothing."""

    rows: int
    first_ns: int
    last_ns: int


def extent(
    database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING, only: str = "1", **more: object
) -> Extent:
    """Of the rows that `to_measure` has. `only` is a further condition, and `more` has its parameters."""
    column, source = TABLES[table].time, to_measure(database, table, time)
    is_filtered = selection != EVERYTHING or only != "1"
    if time == TimeRange() and not is_filtered:  # The parts' own figures answer, and no row is read.
        return extent_in(database, source, column)
    where, parameters = chosen(table, time, selection)
    rows = f"{source} WHERE {where} AND {only}"
    if is_filtered or source == table or SCHEMA[table].key[0] != column:
        return extent_in(database, rows, column, **parameters, **more)
    # The table under the view is in time order, so its index answers.
    ends = (f"ifNull((SELECT {column} FROM {rows} ORDER BY {column} {way} LIMIT 1), 0)" for way in ("ASC", "DESC"))
    return Extent(*database.rows(f"SELECT (SELECT count() FROM {rows}), {', '.join(ends)}", **parameters)[0])


def extent_in(database: Database, source: str, t_ns: str, **parameters: object) -> Extent:
    """`source` is what follows FROM, and `t_ns` is a row's time."""
    return Extent(*database.rows(f"SELECT count(), min({t_ns}), max({t_ns}) FROM {source}", **parameters)[0])


def latest_stretch(database: Database, time: TimeRange, requests: int) -> TimeRange:
    """The end of the range that holds that many requests, or else all of it."""
    source = to_measure(database, "requests", time)
    sql = f"SELECT end_ns FROM {source} WHERE {within('requests')} ORDER BY end_ns DESC LIMIT 1 OFFSET {requests:d}"
    return next((time._replace(start_ns=end_ns) for (end_ns,) in database.rows(sql, **time._asdict())), time)


def has_rows(database: Database, table: str, time: TimeRange) -> bool:
    return bool(database.rows(f"SELECT 1 FROM {table} WHERE {within(table)} LIMIT 1", **time._asdict()))


def padded(time: TimeRange) -> TimeRange:
    """For `processes`: each is described only every 10 s."""
    return time.widened(MINUTE, LATER_NS)
