"""Reads and sets how long each table keeps its rows. The store remembers it, and the migrations hold the defaults."""

import logging
import re
from collections.abc import Mapping

from laggard.retention import FOLLOWS, check_order
from laggard.store.cluster import LOCAL, change_schema
from laggard.store.database import Database

_TTL = re.compile(r"TTL stored \+ toIntervalDay\((\d+)\) SETTINGS")

log = logging.getLogger(__name__)


def days_kept(database: Database) -> dict[str, int]:
    """Leaves out a table whose TTL somebody has written in another form."""
    engines = database.rows("SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()")
    return {name.removesuffix(LOCAL): int(found[1]) for name, engine in engines if (found := _TTL.search(engine))}


def set_retention(database: Database, days: Mapping[str, int]) -> None:
    """Tables that are not named stay as they are, unless they follow another."""
    before = days_kept(database)
    after = before | dict(days)
    if days:
        check_order(after, "retention")
    # A migration may have added a table since its lead was set.
    led = {table: after[lead] for table, lead in FOLLOWS.items() if lead in days or {table, lead} <= before.keys()}
    for table, wanted in {**days, **led}.items():
        if before.get(table) != wanted:
            # Each part notes when it expires. This works that out anew in the background, and rewrites no large part.
            change_schema(database, f"ALTER TABLE {table} MODIFY SETTING materialize_ttl_recalculate_only = 1")
            change_schema(
                database, f"ALTER TABLE {table} MODIFY TTL stored + INTERVAL {wanted:d} DAY SETTINGS alter_sync = 0"
            )
            log.info("%s now keeps its rows for %d days", table, wanted)
