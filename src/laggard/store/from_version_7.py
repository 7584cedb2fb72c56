"""Carries a store of schema 7 over. Its tables have no keys, so their rows are copied into tables that have.

The old tables are renamed first. A collector of the old release then refuses its batches, and loses none.
"""

import json
import logging
from collections.abc import Iterator

from laggard.records.rows import TABLES
from laggard.retention import KEPT, ROLLUPS
from laggard.store import notes
from laggard.store.database import Database
from laggard.store.ddl import LOCAL, change_schema, everywhere, on_cluster, qualified
from laggard.store.expiry import days_by_storage, set_retention
from laggard.store.pieces import pieces
from laggard.store.rolling import HOUR_S
from laggard.store.schema import SCHEMA

VERSION = 7
PIECE_ROWS = 200_000
_OLD = "_v7"
_RENAMED = (*TABLES, *ROLLUPS, "verdict_sample", "inbox", "notes")
_VIEWS = ("to_rollup_hour", "to_rollup_minute", "to_verdict_sample", "to_seen")
_JUDGED_MARGIN_S = 600
_LIVE_WITHIN_S = 60  # Schema 7 did not mark imports. It took a row that was stored later than this for history.

log = logging.getLogger(__name__)


def set_aside(database: Database) -> None:
    for view in _VIEWS:
        change_schema(database, f"DROP VIEW IF EXISTS {everywhere(database, view)} SYNC")
    there = _tables(database)
    for name in _RENAMED:
        if name in there and SCHEMA[name].storage not in there:
            names = f"{qualified(database, name)} TO {qualified(database, name + _OLD)}"
            change_schema(database, f"RENAME TABLE {names}{on_cluster(database.cluster)}")


def copy_rows(database: Database) -> None:
    """Leaves what waited to be joined, which only the collector can read."""
    left = {name.removesuffix(_OLD) for name in _tables(database) if name.endswith(_OLD)}
    if "verdict_sample" in left:  # It goes first, and so marks that the settings have not been taken over yet.
        days = {name.removesuffix(_OLD): days for name, days in days_by_storage(database).items()}
        old_days = {name: days[name] for name in KEPT if name in days}
        set_retention(database, old_days)
        _take_over_progress(database)
        _drop(database, "verdict_sample")
    for name in (name for name in (*TABLES, *ROLLUPS) if name in left):
        [(rows,)] = database.rows(f"SELECT count() FROM {name}{_OLD}")
        if rows >= PIECE_ROWS:
            log.warning(
                "upgrading the store: copying %s rows of %s; agents keep their batches meanwhile", f"{rows:,}", name
            )
        _copy_rollup(database, name) if name in ROLLUPS else _copy_records(database, name)
        _drop(database, name)


def waiting_entries(database: Database) -> Iterator[bytes]:
    """What the old collector had acknowledged and not joined, as JSON. The tables go once all of it has been taken."""
    there = _tables(database)
    if f"inbox{_OLD}" in there:
        progress = json.loads(_old_note(database, "inbox") or "{}")
        done = set(map(int, progress.get("done", ())))
        for piece in pieces(database, f"inbox{_OLD}", "received_ns", 100, f"stored >= {progress.get('from_s', 0):d}"):
            sql = f"SELECT cityHash64(batch, received_ns), payload FROM inbox{_OLD} WHERE {piece}"
            yield from (payload.encode() for key, payload in database.rows(sql) if key not in done)
        _drop(database, "inbox")
    if f"notes{_OLD}" in there:
        _drop(database, "notes")


def _take_over_progress(database: Database) -> None:
    now_s = database.settled_s()
    notes.put(database, notes.JOINED, now_s)
    notes.put(database, notes.ROLLED_UP, now_s - HOUR_S)  # A crash may have come between rows and their rollups.
    notes.put(database, notes.JUDGED, max(0, int(_old_note(database, "judged_until") or 0) - _JUDGED_MARGIN_S))


def _copy_records(database: Database, name: str) -> None:
    old, time = name + _OLD, TABLES[name].time
    columns = [row[0] for row in database.rows(f"DESCRIBE {old}")]
    key = ", ".join(f"`{column}`" for column in SCHEMA[name].key if column in columns)
    # An agent of that release says no goodbye, so one that is heard no more must not be waited for.
    imported = "true" if name == "agents" else f"toInt64(stored) - intDiv({time}, 1000000000) > {_LIVE_WITHIN_S}"
    listed = f"{', '.join(f'`{column}`' for column in columns)}, row_number() OVER (PARTITION BY {key}) - 1, {imported}"
    for (day,) in database.rows(f"SELECT DISTINCT toString(toDate(stored)) FROM {old} ORDER BY 1"):
        for piece in pieces(database, old, time, PIECE_ROWS, f"toDate(stored) = '{day}'"):
            database.insert_query(name, [*columns, "nth", "imported"], f"SELECT {listed} FROM {old} WHERE {piece}")
        if database.is_embedded:  # So that the disk need hold only one day twice.
            database.command(f"ALTER TABLE {old} DROP PARTITION '{day}' SETTINGS max_partition_size_to_drop = 0")


def _copy_rollup(database: Database, name: str) -> None:
    """An hour that has all its requests can be worked out again. The others get a `first_stored` that has expired."""
    own, hour = "moved_from = '' GROUP BY 1", f"intDiv(end_ns, {HOUR_S * 10**9}) * {HOUR_S}"
    sql = f"SELECT toInt64(period), sumIf(samples, metric = 'e2e') FROM rollup_hour{_OLD} WHERE {own}"
    rolled_up = dict(database.rows(sql))
    raw = database.rows(f"SELECT {hour}, count(e2e_ms), toInt64(min(stored)) FROM requests WHERE {own}")
    whole = {0: 0} | {hour_s: stored_s for hour_s, count, stored_s in raw if count >= rolled_up.get(hour_s, 0)}
    first_stored = f"transform(toInt64(toStartOfHour(period)), {list(whole)}, {list(whole.values())}, 0)"
    old = name + _OLD
    columns = [row[0] for row in database.rows(f"DESCRIBE {old}")]
    for piece in pieces(database, old, "toInt64(period)", PIECE_ROWS):
        rows = f"SELECT {', '.join(columns)}, {first_stored} FROM {old} FINAL WHERE {piece}"
        database.insert_query(name, [*columns, "first_stored"], rows)


def _old_note(database: Database, name: str) -> str:
    sql = f"SELECT argMax(value, t_ns) FROM notes{_OLD} WHERE name = {{name:String}}"
    return str(database.rows(sql, name=name)[0][0])


def _drop(database: Database, name: str) -> None:
    for table in (name + LOCAL, name + _OLD) if database.cluster else (name + _OLD,):
        database.command(f"DROP TABLE IF EXISTS {everywhere(database, table)} SYNC SETTINGS max_table_size_to_drop = 0")


def _tables(database: Database) -> set[str]:
    return {name for (name,) in database.rows("SELECT name FROM system.tables WHERE database = currentDatabase()")}
