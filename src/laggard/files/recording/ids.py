"""A recording's steps name a request by the id that its API gave, and rows of steps name it by the scheduler's."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial

from laggard.records.rows import Request
from laggard.runtime.temporary import temporary_database

REMEMBERED = 8192  # A request is named again in each of its steps.


class Ids:
    """One stands for the other only if the request has one sequence and its id is not used again."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE ids (api TEXT PRIMARY KEY, engine TEXT) WITHOUT ROWID")
        database.execute("CREATE INDEX by_engine ON ids (engine)")
        self.engine_id = lru_cache(REMEMBERED)(partial(self._find, "SELECT engine FROM ids WHERE api = ?"))
        self.api_id = lru_cache(REMEMBERED)(partial(self._find, "SELECT api FROM ids WHERE engine = ?"))

    def add(self, request: Request) -> None:
        """Add all requests before any is looked up."""
        engine_id = request.engine_ids[0] if len(request.engine_ids) == 1 else None
        sql = "INSERT INTO ids VALUES (?, ?) ON CONFLICT (api) DO UPDATE SET engine = NULL"
        self._database.execute(sql, (request.id, engine_id))

    def _find(self, sql: str, name: str) -> str:
        """Where no single id stands for it, it keeps its name."""
        found = self._database.execute(sql, (name,)).fetchmany(2)
        return str(found[0][0]) if len(found) == 1 and found[0][0] is not None else name


@contextmanager
def open_ids() -> Iterator[Ids]:
    with temporary_database() as database:
        yield Ids(database)
