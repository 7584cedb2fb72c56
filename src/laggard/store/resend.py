"""Makes a batch that may be stored already safe to write, however long ago that was.

The store drops a repeated insert by its token, but remembers only the last 10,000 of a table, and only for
the day on which it was stored.
"""

from dataclasses import replace

from laggard.codec import Batch
from laggard.records.rows import Records, Request
from laggard.store.database import Database
from laggard.store.write import not_yet_stored

MAX_BUSY_S = 30  # Seconds with inserts since a row was stored, within which its token is surely remembered.


def still_to_write(database: Database, batch: Batch) -> tuple[Batch, bool]:
    """And whether some of its requests are stored."""
    records = Records(**{name: rows and not_yet_stored(database, name, rows) for name, rows in batch.records.tables()})
    requests = batch.records.requests
    # A crash may have come between the rows and their rollups. The same insert again adds only what is missing.
    if (begun := len(records.requests) < len(requests)) and _token_is_remembered(database, requests):
        records.requests = requests
    return replace(batch, records=records), begun


def _token_is_remembered(database: Database, requests: list[Request]) -> bool:
    sql = "SELECT toInt64(min(stored)) FROM requests WHERE end_ns IN {ends:Array(Int64)} "
    sql += "AND toDate(stored) = toDate(now() + 10)"
    [(stored_s,)] = database.rows(sql, ends=[row.end_ns for row in requests[:100]])
    later = f"SELECT DISTINCT stored FROM requests WHERE stored >= toDateTime({{t:Int64}}) LIMIT {MAX_BUSY_S + 1}"
    return bool(stored_s) and len(database.rows(later, t=stored_s)) <= MAX_BUSY_S
