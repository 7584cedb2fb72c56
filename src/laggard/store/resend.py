"""Makes a batch that may be stored already safe to write, however long ago that was.

The store drops a repeated insert by its token, but remembers only the last 10,000 of a table, and only for
the day on which it was stored.
"""

from dataclasses import replace

from laggard.codec import Batch
from laggard.records.rows import Records, Request
from laggard.store.database import Database
from laggard.store.write import not_yet_stored

# Since a row was stored: the seconds with inserts, and the heartbeats, within which its token is surely remembered.
MAX_BUSY_S, MAX_BATCHES = 30, 5000


def still_to_write(database: Database, batch: Batch) -> tuple[Batch, bool]:
    """And whether some of its requests are stored."""
    records = Records(**{name: rows and not_yet_stored(database, name, rows) for name, rows in batch.records.tables()})
    requests = batch.records.requests
    # A crash may have come between the rows and their rollups. The same insert again adds only what is missing.
    if (begun := len(records.requests) < len(requests)) and _token_is_remembered(database, requests):
        records.requests = requests
    return replace(batch, records=records), begun


def _token_is_remembered(database: Database, requests: list[Request]) -> bool:
    """Rows that `laggard move` brought came under other tokens."""
    here_today = "moved_from = '' AND toDate(stored) = toDate(now() + 10)"
    sql = f"SELECT toInt64(min(stored)) FROM requests WHERE end_ns IN {{ends:Array(Int64)}} AND {here_today}"
    [(stored_s,)] = database.rows(sql, ends=[row.end_ns for row in requests[:100]])

    def since(what: str, most: int) -> bool:
        limited = f"SELECT {what} WHERE stored >= toDateTime({{t:Int64}}) LIMIT {most + 1}"
        return bool(database.rows(f"SELECT count() FROM ({limited})", t=stored_s)[0][0] <= most)

    return bool(stored_s) and since("DISTINCT stored FROM requests", MAX_BUSY_S) and since("1 FROM agents", MAX_BATCHES)
