"""What the evaluating collector tells the others, and its own next start."""

import os

import pyarrow as pa

from laggard.store.database import Database


def put(database: Database, name: str, value: str) -> None:
    """Each outranks the one before, whatever the writer's clock does."""
    [(before,)] = database.rows("SELECT max(t_ns) FROM notes WHERE name = {name:String}", name=name)
    [(now_ns,)] = database.rows("SELECT toUnixTimestamp64Nano(now64(9))")
    table = pa.table({"name": [name], "t_ns": [max(before + 1, now_ns)], "value": [value]})
    database.insert("notes", table, os.urandom(16).hex())


def latest(database: Database, name: str) -> tuple[str, int] | None:
    """Its value, and its age in seconds."""
    last = "SELECT max(t_ns) FROM notes WHERE name = {name:String}"
    sql = f"SELECT value, toInt64(now() - stored) FROM notes WHERE name = {{name:String}} AND t_ns = ({last}) LIMIT 1"
    return next(((value, age_s) for value, age_s in database.rows(sql, name=name)), None)
