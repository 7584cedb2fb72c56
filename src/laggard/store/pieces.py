"""Cuts a table into pieces that fit in memory."""

from laggard.store.database import Database

PIECE_BYTES = 16 * 10**6


def pieces(database: Database, table: str, time: str, most_rows: int, chosen: str = "1") -> list[str]:
    """Conditions on the number `time` that together choose each row once."""
    return [
        f"{chosen} AND {time} BETWEEN {first} AND {last}"
        for first, last, _ in bounds(database, table, time, most_rows, chosen)
    ]


def bounds(database: Database, table: str, time: str, most_rows: int, chosen: str) -> list[tuple[int, int, int]]:
    """The first and last `time` of each piece, and its rows, in order. Rows of one time stay together."""
    sample = f"SELECT byteSize(*) AS size FROM {table} WHERE {chosen} LIMIT 1000"
    [(row_bytes,)] = database.rows(f"SELECT intDiv(sum(size), greatest(count(), 1)) + 1 FROM ({sample})")
    most_rows = max(1, min(most_rows, PIECE_BYTES // row_bytes))
    slot = f"intDiv({time}, 1000000000)" if time.endswith("_ns") else time
    slots = f"SELECT min({time}) AS first, max({time}) AS last, count() AS size FROM {table} WHERE {chosen}"
    numbered = f"SELECT *, intDiv(sum(size) OVER (ORDER BY first), {most_rows}) AS piece FROM ({slots} GROUP BY {slot})"
    return database.rows(f"SELECT min(first), max(last), sum(size) FROM ({numbered}) GROUP BY piece ORDER BY piece")
