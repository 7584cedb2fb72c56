"""Reads a collector's rows a little at a time."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

from laggard.records.rows import TABLES
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.runtime.client import Client

ROWS_AT_ONCE = 1000  # A full page is ten times that, and one of requests takes 80 MB to parse.


class StoredRows:
    def __init__(self, client: Client, progress: Callable[[str], None]) -> None:
        self._client, self._progress = client, progress
        self._tables = client.get("health")["tables"]
        self.last_ns: int = max(table["last_ns"] or 0 for table in self._tables.values())

    def __call__(self, table: str, time: TimeRange) -> Iterator[Any]:
        """In time order. Each question covers about as much time as held ROWS_AT_ONCE in the one before."""
        row_type, stored = TABLES[table].row, self._tables.get(table, {})
        names = {field.name for field in fields(row_type)}  # A newer collector may know more.
        start_ns, width_ns, count = time.start_ns, SECOND, 0
        while start_ns < time.end_ns:
            end_ns = time.end_ns
            if stored.get("rows", 0) > ROWS_AT_ONCE and start_ns <= stored["last_ns"]:
                end_ns = min(end_ns, max(start_ns, stored["first_ns"]) + width_ns)
            page = self._client.get("records", table=table, start_ns=start_ns, end_ns=end_ns)
            rows, start_ns = page.pop("rows"), page["next_ns"] or end_ns
            yield from (row_type(**{name: row[name] for name in names & row.keys()}) for row in rows)
            width_ns = max(SECOND, min(2 * width_ns, width_ns * ROWS_AT_ONCE // max(len(rows), 1)))
            count += len(rows)
            rows.clear()
            self._progress(f"exporting {table}: {count:,} rows")
