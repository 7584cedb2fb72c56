"""Reads rows back as records."""

import dataclasses
from typing import Any

from laggard.records.latency import PER_REQUEST
from laggard.records.rows import TABLES, Request
from laggard.records.summary import TimeRange
from laggard.store.database import Database

PAGE_ROWS = 10_000
TRACE_PAGE_ROWS = 500


def within(table: str) -> str:
    """A condition that takes a TimeRange's fields as parameters."""
    time = TABLES[table].time
    return f"{time} >= {{start_ns:Int64}} AND {time} < {{end_ns:Int64}}"


def select(database: Database, table: str, clauses: str, **parameters: object) -> list[Any]:
    row_type = TABLES[table].row
    columns = ", ".join(f"`{field.name}`" for field in dataclasses.fields(row_type))
    return [row_type(*row) for row in database.rows(f"SELECT {columns} FROM {table} {clauses}", **parameters)]


def page(database: Database, table: str, time: TimeRange) -> tuple[list[Any], int | None]:
    """The first rows of the range in time order, and where the next page starts."""
    column, limit = TABLES[table].time, TRACE_PAGE_ROWS if table == "traces" else PAGE_ROWS
    rows = select(database, table, f"WHERE {within(table)} ORDER BY {column} LIMIT {limit} WITH TIES", **time._asdict())
    rows.sort(key=TABLES[table].identity)
    return rows, getattr(rows[-1], column) + 1 if len(rows) >= limit else None


def latest(database: Database, table: str, time: TimeRange) -> list[Any]:
    """The last row of each agent or process, oldest first."""
    column, key = TABLES[table].time, ", ".join(TABLES[table].key)
    rows = select(database, table, f"WHERE {within(table)} ORDER BY {column} DESC LIMIT 1 BY {key}", **time._asdict())
    return sorted(rows, key=TABLES[table].identity)


def running(database: Database, time: TimeRange, limit: int) -> list[Request]:
    """What was open at each agent's last heartbeat, oldest first."""
    heartbeats = f"SELECT max(t_ns) FROM agents WHERE {within('agents')} GROUP BY agent"
    clauses = f"WHERE end_ns IN ({heartbeats}) ORDER BY start_ns LIMIT {{limit:UInt32}}"
    return select(database, "running", clauses, limit=limit, **time._asdict())


def slowest(database: Database, time: TimeRange, metric: str, limit: int, outcome: str = "completed") -> list[Request]:
    if metric not in PER_REQUEST:
        raise ValueError(metric)
    condition = f"{within('requests')} AND outcome = {{outcome:String}} AND {metric}_ms IS NOT NULL"
    order = f"ORDER BY {metric}_ms DESC, end_ns LIMIT {{limit:UInt32}}"
    # Finding the times first keeps the wide rows of the whole range from being read.
    clauses = f"WHERE {condition} AND end_ns IN (SELECT end_ns FROM requests WHERE {condition} {order}) {order}"
    return select(database, "requests", clauses, limit=limit, outcome=outcome, **time._asdict())


def find_request(database: Database, request_id: str, end_ns: int | None = None) -> Request | None:
    """The latest of that id, finished or else running."""
    ending = "" if end_ns is None else "AND end_ns = {end_ns:Int64}"
    for table, condition in (("requests", ending), ("requests", ""), ("running", "")):
        clauses = f"WHERE id = {{id:String}} {condition} ORDER BY end_ns DESC LIMIT 1"
        if found := select(database, table, clauses, id=request_id, end_ns=end_ns or 0):
            request: Request = found[0]
            return request
    return None


def attached(database: Database, table: str, requests: list[Request]) -> dict[tuple[int, str], Any]:
    """These requests' rows in `traces` or `verdicts`, by end and id."""
    found = select(database, table, "WHERE end_ns IN {ends:Array(Int64)}", ends=[each.end_ns for each in requests])
    return {(row.end_ns, row.id): row for row in found}


def extent(database: Database, table: str, time: TimeRange) -> tuple[int, int | None, int | None]:
    """How many rows, the first time and the last."""
    column = TABLES[table].time
    sql = f"SELECT count(), minOrNull({column}), maxOrNull({column}) FROM {table} WHERE {within(table)}"
    [(count, first_ns, last_ns)] = database.rows(sql, **time._asdict())
    return count, first_ns, last_ns


def has_rows(database: Database, table: str, time: TimeRange) -> bool:
    return bool(database.rows(f"SELECT 1 FROM {table} WHERE {within(table)} LIMIT 1", **time._asdict()))
