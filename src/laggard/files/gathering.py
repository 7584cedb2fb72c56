"""Brings together the rows of one call, wherever they lie in their files. What must be remembered waits on disk."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Sequence

from laggard.files.file import File, Row
from laggard.records.rows import Request
from laggard.runtime.temporary import temporary_database
from laggard.sources.spans import Span

_TABLES = """
CREATE TABLE requests (end_ns, name, file, PRIMARY KEY (end_ns, name)) WITHOUT ROWID;
CREATE TABLE spans (trace, start_ns, file, span);
"""
_BY_TRACE = "SELECT file, span FROM spans ORDER BY min(start_ns) OVER (PARTITION BY trace), trace, rowid"


def gathered(rows: Iterable[tuple[File, Row]], files: Sequence[File]) -> Iterator[tuple[File, Row]]:
    """Without the requests that an earlier file had. Spans come last, a trace at a time and the oldest trace first."""
    numbers = {file: number for number, file in enumerate(files)}
    with temporary_database() as database:
        database.executescript(_TABLES)
        for file, row in rows:
            if isinstance(row, Span):
                # An unsigned time may be too large for SQLite's integers.
                values = row.trace_id, float(row.start_ns), numbers[file], pickle.dumps(row)
                database.execute("INSERT INTO spans VALUES (?, ?, ?, ?)", values)
            elif isinstance(row, Request) and len(files) > 1 and _is_repeat(database, row, numbers[file]):
                file.skip(f"request {row.id[:60]}", "another file has the same request")
            else:
                yield file, row
        for number, span in database.execute(_BY_TRACE):
            yield files[number], pickle.loads(span)


def _is_repeat(database: sqlite3.Connection, row: Request, file: int) -> bool:
    """Two exports of one log may overlap."""
    key = row.end_ns, ascii((row.id, row.start_ns, row.sources))
    if database.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?)", (*key, file)).rowcount:
        return False
    [(first,)] = database.execute("SELECT file FROM requests WHERE end_ns = ? AND name = ?", key)
    return bool(first != file)
