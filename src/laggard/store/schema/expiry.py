"""Reads and sets how long each table keeps its rows. The store remembers it, and the schema holds the defaults."""

import logging
import re
from collections.abc import Mapping

from laggard.runtime.config.retention import FOLLOWS, check_order
from laggard.store import notes
from laggard.store.database import Database
from laggard.store.schema.ddl import LOCAL, TO_CHANGE_A_CLUSTER, TO_SET_RETENTION, alter, check_grants
from laggard.store.schema.tables import BY_STORAGE

DAY_S = 86_400
_TTL = re.compile(r"TTL stored \+ toIntervalDay\((\d+)\) SETTINGS")

log = logging.getLogger(__name__)


def days_by_storage(database: Database) -> dict[str, int]:
    """Leaves out a table whose TTL somebody has written in another form."""
    engines = database.rows("SELECT name, engine_full FROM system.tables WHERE database = currentDatabase()")
    return {name.removesuffix(LOCAL): int(found[1]) for name, engine in engines if (found := _TTL.search(engine))}


def days_kept(database: Database) -> dict[str, int]:
    return {BY_STORAGE[name].name: days for name, days in days_by_storage(database).items() if name in BY_STORAGE}


def expired_until_s(database: Database) -> int:
    """Requests that were stored before this second may be gone, by their age or by the disk cap."""
    days = days_kept(database).get("requests", 1)
    return max(notes.second(database, notes.EXPIRED), database.now_s() - days * DAY_S)


def set_retention(database: Database, days: Mapping[str, int]) -> None:
    """Tables that are not named stay as they are, unless they follow another."""
    if not days:
        return
    before = days_kept(database)
    if "steps" in days and before.get("waits") == before.get("steps"):
        # A store or a config file of the first release cannot name it, and its default could outlive their rollups.
        days = {"waits": days["steps"], **days}
    check_order(before | dict(days), "retention")
    led = {table: days[lead] for table, lead in FOLLOWS.items() if lead in days}
    if not (changed := {table: wanted for table, wanted in {**days, **led}.items() if before.get(table) != wanted}):
        return
    check_grants(database, TO_SET_RETENTION, TO_CHANGE_A_CLUSTER if database.cluster else ())
    if "requests" in changed and database.rows("SELECT 1 FROM rollup_hour LIMIT 1"):
        notes.put(database, notes.EXPIRED, expired_until_s(database))  # A longer retention brings no row back.
    for table, wanted in changed.items():
        # Each part notes when it expires. This works that out anew in the background, and rewrites no large part.
        alter(database, table, "MODIFY SETTING materialize_ttl_recalculate_only = 1")
        alter(database, table, f"MODIFY TTL stored + INTERVAL {wanted:d} DAY SETTINGS alter_sync = 0")
        log.info("%s now keeps its rows for %d days", table, wanted)
