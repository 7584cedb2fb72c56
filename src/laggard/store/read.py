"""Chooses rows, and reads them back."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from laggard.records.latency import PER_REQUEST
from laggard.records.rows import TABLES, Request, Trace, Verdict
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.store.conditions import at_ends, condition, within
from laggard.store.database import Database
from laggard.store.schema.tables import SCHEMA

ROUGH_FROM_ROWS = 1_000_000
PIECE_BYTES = 16 * 10**6
PAGE_ROWS = 10_000
TRACE_PAGE_ROWS = 500
EVERYTHING = Selection()
KINDS = dict.fromkeys(("verdict_sample", "leg_verdicts"), "verdicts")  # Each holds the records of that other table.


class Extent(NamedTuple):
    """How many rows there are, and the first and the last time. Without rows, the times mean nothing."""

    rows: int
    first_ns: int
    last_ns: int


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some rows of a table. Users' values are in `parameters`, and never in the text."""

    table: str  # Or any other SQL that may follow FROM.
    where: str = "1"
    parameters: Mapping[str, object] = dataclasses.field(default_factory=dict)
    weight: int = 1  # In an even sample, how many rows each stands for.

    def only(self, condition: str, **parameters: object) -> "Rows":
        return dataclasses.replace(self.given(**parameters), where=f"{self.where} AND ({condition})")

    def given(self, **parameters: object) -> "Rows":
        return dataclasses.replace(self, parameters={**self.parameters, **parameters})

    def completed(self) -> "Rows":
        return self.only("outcome = 'completed'")

    def of_replica(self, replica: str) -> "Rows":
        return self.only("replica = {replica:String}", replica=replica)

    def in_table(self, table: str) -> "Rows":
        return dataclasses.replace(self, table=table)

    def sql(self, columns: str, clauses: str = "") -> str:
        return f"SELECT {columns} FROM {self.table} WHERE {self.where} {clauses}"

    def query(self, database: Database, columns: str, clauses: str = "") -> list[Any]:
        return database.rows(self.sql(columns, clauses), **self.parameters)

    def column(self, database: Database, column: str, clauses: str = "") -> list[Any]:
        return [value for (value,) in self.query(database, column, clauses)]

    def named(self, database: Database, columns: Mapping[str, str], clauses: str = "") -> list[dict[str, Any]]:
        """`columns` has the SQL for each name."""
        return [
            dict(zip(columns, row, strict=True)) for row in self.query(database, ", ".join(columns.values()), clauses)
        ]

    def count(self, database: Database) -> int:
        return int(self.column(database, "count()")[0])

    def extent(self, database: Database, t_ns: str) -> Extent:
        return Extent(*self.query(database, f"count(), min({t_ns}), max({t_ns})")[0])

    def records(self, database: Database, clauses: str = "") -> list[Any]:
        return select(database, self.table, f"WHERE {self.where} {clauses}", **self.parameters)

    def partial_requests(self, database: Database, fields: str, clauses: str = "") -> list[Request]:
        return [Request(**row) for row in self.named(database, {name: name for name in fields.split(", ")}, clauses)]

    def first(self, database: Database, order: str, limit: int) -> list[Any]:
        """Finding their ends first keeps the wide rows of the whole range from being read."""
        clauses = f"ORDER BY {order} LIMIT {limit:d}"
        return self.only(f"end_ns IN ({self.sql('end_ns', clauses)})").records(database, clauses)


def chosen(table: str, time: TimeRange, selection: Selection = EVERYTHING) -> Rows:
    """Of a selection, only the replica narrows rows that are not about a request."""
    if table not in ("requests", "verdicts", "running"):
        selection = Selection(replica=selection.replica if "replica" in SCHEMA[table].columns else "")
    selected, parameters = condition(selection, table)
    return Rows(table, f"{within(table, time)} AND {selected}", parameters)


def current(table: str, time: TimeRange) -> Rows:
    """The same rows as the table's view. A query on the view takes longer to plan, since it names every column."""
    rows = Rows(f"{SCHEMA[table].storage} FINAL", within(KINDS.get(table, table), time))
    return rows.only("NOT deleted") if SCHEMA[table].is_revisable else rows


def with_copies(table: str, time: TimeRange) -> Rows:
    """The table under the view. It is several times quicker to ask, but has copies, old revisions and withdrawals."""
    return Rows(SCHEMA[table].storage, within(table, time))


def select(database: Database, table: str, clauses: str, **parameters: object) -> list[Any]:
    kind = KINDS.get(table, table)
    row_type = TABLES[kind].row
    return [row_type(*row) for row in database.rows(f"SELECT {columns(kind)} FROM {table} {clauses}", **parameters)]


def columns(table: str, instead: Mapping[str, str] = {}) -> str:
    """In the order of its record's fields, with SQL `instead` of some."""
    row_type = TABLES[KINDS.get(table, table)].row
    return ", ".join(instead.get(field.name, f"`{field.name}`") for field in dataclasses.fields(row_type))


def page(
    database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING
) -> tuple[list[Any], int | None]:
    """The first rows of the range in time order, and where the next page starts."""
    column, limit = TABLES[table].time, TRACE_PAGE_ROWS if table == "traces" else PAGE_ROWS
    rows = chosen(table, time, selection).records(database, f"ORDER BY {column} LIMIT {limit} WITH TIES")
    rows.sort(key=TABLES[table].identity)
    return rows, getattr(rows[-1], column) + 1 if len(rows) >= limit else None


def latest(database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING) -> list[Any]:
    """The last row of each agent or process, oldest first."""
    column, key, rows = TABLES[table].time, ", ".join(TABLES[table].key), chosen(table, time, selection)
    # Finding the times first keeps the wide rows of the whole range from being sorted.
    last = rows.only(f"{column} IN ({rows.sql(f'max({column})', f'GROUP BY {key}')})")
    return sorted(last.records(database, f"ORDER BY {column} DESC LIMIT 1 BY {key}"), key=TABLES[table].identity)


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
    rows = chosen("requests", time, selection).only("outcome = {outcome:String}", outcome=outcome)
    return rows.only(f"{metric}_ms IS NOT NULL").first(database, f"{metric}_ms DESC, end_ns", limit)


def attached(database: Database, table: str, requests: list[Request]) -> dict[tuple[int, str], Any]:
    """These requests' rows in `traces` or `verdicts`, by end and id."""
    turns = at_ends(each.end_ns for each in requests)
    return {(row.end_ns, row.id): row for ends in turns for row in Rows(table, ends).records(database)}


def trace_and_verdict(database: Database, request: Request) -> tuple[Trace | None, Verdict | None]:
    key = request.end_ns, request.id
    return attached(database, "traces", [request]).get(key), attached(database, "verdicts", [request]).get(key)


def to_measure(database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING) -> Rows:
    """What to ask for the size and the ends of a range: the view, or for a large range the table under it.

    The view reads every key, where the table has its index. But that also counts the copies that are not merged yet.
    """
    storage, rows = SCHEMA[table].storage, chosen(table, time, selection)
    in_range = Rows(storage) if time == TimeRange() else with_copies(table, time)
    return rows.in_table(storage) if in_range.count(database) >= ROUGH_FROM_ROWS else rows


def size(database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING) -> int:
    """For choosing how to read a range. Of a large one, it may be more than the true count."""
    return to_measure(database, table, time, selection).count(database)


def extent(
    database: Database, table: str, time: TimeRange, selection: Selection = EVERYTHING, only: str = "1", **more: object
) -> Extent:
    """Of the rows that `to_measure` has. `only` is a further condition, and `more` has its parameters."""
    column, rows = TABLES[table].time, to_measure(database, table, time, selection)
    is_filtered = selection != EVERYTHING or only != "1"
    if time == TimeRange() and not is_filtered:  # The parts' own figures answer, and no row is read.
        return Rows(rows.table).extent(database, column)
    if is_filtered or rows.table == table or SCHEMA[table].key[0] != column:
        return rows.only(only, **more).extent(database, column)
    # The table under the view is in time order, so its index answers.
    ends = (f"ifNull(({rows.sql(column, f'ORDER BY {column} {way} LIMIT 1')}), 0)" for way in ("ASC", "DESC"))
    return Extent(*database.rows(f"SELECT ({rows.sql('count()')}), {', '.join(ends)}")[0])


def latest_stretch(database: Database, time: TimeRange, requests: int) -> TimeRange:
    """The end of the range that holds that many requests, or else all of it."""
    rows = to_measure(database, "requests", time)
    found = rows.column(database, "end_ns", f"ORDER BY end_ns DESC LIMIT 1 OFFSET {requests:d}")
    return time._replace(start_ns=found[0]) if found else time


def pieces(database: Database, table: str, time: str, most_rows: int, where: str = "1") -> list[str]:
    """Conditions on the number `time` that together choose each row once, in pieces that fit in memory."""
    return [
        f"{where} AND {time} BETWEEN {first} AND {last}"
        for first, last, _ in bounds(database, table, time, most_rows, where)
    ]


def bounds(database: Database, table: str, time: str, most_rows: int, where: str) -> list[tuple[int, int, int]]:
    """The first and last `time` of each piece, and its rows, in order. Rows of one time stay together."""
    sample = f"SELECT byteSize(*) AS size FROM {table} WHERE {where} LIMIT 1000"
    [(row_bytes,)] = database.rows(f"SELECT intDiv(sum(size), greatest(count(), 1)) + 1 FROM ({sample})")
    most_rows = max(1, min(most_rows, PIECE_BYTES // row_bytes))
    slot = f"intDiv({time}, 1000000000)" if time.endswith("_ns") else time
    slots = f"SELECT min({time}) AS first, max({time}) AS last, count() AS size FROM {table} WHERE {where}"
    numbered = f"SELECT *, intDiv(sum(size) OVER (ORDER BY first), {most_rows}) AS piece FROM ({slots} GROUP BY {slot})"
    return database.rows(f"SELECT min(first), max(last), sum(size) FROM ({numbered}) GROUP BY piece ORDER BY piece")
