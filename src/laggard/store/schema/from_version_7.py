"""Carries a store of schema 7 over. Its tables have no keys, so their rows are copied into tables that have.

The old tables are renamed first. A collector of the old release then refuses its batches, and loses none.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

from laggard.records.rows import TABLES
from laggard.records.verdicts import CULPRIT_KINDS
from laggard.runtime.config.retention import KEPT, ROLLUPS
from laggard.store import notes
from laggard.store.database import Database
from laggard.store.read import bounds, pieces
from laggard.store.rolling import HOUR_S
from laggard.store.schema.ddl import LOCAL, change_schema, drop_part, everywhere, on_cluster, qualified
from laggard.store.schema.expiry import days_by_storage, set_retention
from laggard.store.schema.tables import FLOAT_OR_NULL, INT_OR_NULL, INTS_OR_NULL, ROLLUP_KEY, SCHEMA, Table

VERSION = 7
PIECE_ROWS = 200_000
_OLD = "_v7"
_RENAMED = (*TABLES, *ROLLUPS, "verdict_sample", "inbox", "notes")
_VIEWS = ("to_rollup_hour", "to_rollup_minute", "to_verdict_sample", "to_seen")
_JUDGED_MARGIN_S = 600
_LIVE_WITHIN_S = 60  # Schema 7 did not mark imports. It took a row that was stored later than this for history.
# Nothing writes or reads these any more. A store that had them keeps them, so that the upgrade deletes no value.
RETIRED = {
    "pauses": dict.fromkeys(("generation", "collected"), INT_OR_NULL),
    "host": dict.fromkeys(("major_faults", "rss_bytes", "throttled_periods"), INT_OR_NULL),
    "gauges": {"prefix_hit_rate": FLOAT_OR_NULL},
    "gpus": {f"{link}_{way}_bytes_per_s": FLOAT_OR_NULL for link in ("pcie", "nvlink") for way in ("tx", "rx")}
    | {"process_count": INT_OR_NULL, "pid_memory_bytes": INTS_OR_NULL, "mig_memory_used_bytes": INTS_OR_NULL},
}
# Schema 7 has a verdict's charges as JSON in `detail`. This is `records.verdicts.set_charges` in SQL.
_CHARGES = """JSONExtractArrayRaw(detail) AS charges,
    arrayFlatten(arrayMap(c -> arrayConcat(
        arrayMap(x -> (c, false, x), JSONExtractArrayRaw(c, 'culprits')),
        arrayMap(x -> (c, true, x), JSONExtractArrayRaw(c, 'behind', 'culprits'))), charges)) AS blamed"""
_KIND = f"arrayFirst(kind -> JSONExtractRaw(b.3, kind) NOT IN ('', 'null'), {list(CULPRIT_KINDS)})"
_FROM_CHARGES = {
    "cause_basis": "c -> JSONExtractString(c, 'basis'), charges",
    "cause_only_ttft": "c -> JSONHas(c, 'ttft_ms'), charges",
    "behind": "c -> JSONExtractString(c, 'behind', 'cause'), charges",
    "behind_ms": "c -> JSONExtractFloat(c, 'behind', 'ms'), charges",
    "behind_basis": "c -> JSONExtractString(c, 'behind', 'basis'), charges",
    "culprit_cause": "b -> JSONExtractString(b.1, 'cause'), blamed",
    "culprit_is_behind": "b -> b.2, blamed",
    "culprit_kind": f"b -> {_KIND}, blamed",
    "culprit_name": f"b -> if({_KIND} = 'rank', 'rank ', '') || JSONExtract(b.3, {_KIND}, 'String'), blamed",
    "culprit_tenant": "b -> JSONExtractString(b.3, 'tenant'), blamed",
    "culprit_prompt_tokens": "b -> JSONExtract(b.3, 'prompt_tokens', 'Nullable(Int64)'), blamed",
    "culprit_rank": "b -> JSONExtract(b.3, 'rank', 'Nullable(Int64)'), blamed",
    "culprit_gpu": "b -> JSONExtractString(b.3, 'gpu'), blamed",
    "culprit_ms": "b -> JSONExtractFloat(b.3, 'ms'), blamed",
}

Tell = Callable[[str], None]  # Hears how far the upgrade is, before each step. It may raise, to end it there.


def with_retired_columns(schema: dict[str, Table]) -> dict[str, Table]:
    return {name: replace(table, columns=table.columns | RETIRED.get(name, {})) for name, table in schema.items()}


def set_aside(database: Database) -> None:
    for view in _VIEWS:
        change_schema(database, f"DROP VIEW IF EXISTS {everywhere(database, view)} SYNC")
    there = _tables(database)
    for name in _RENAMED:
        if name in there and SCHEMA[name].storage not in there:
            names = f"{qualified(database, name)} TO {qualified(database, name + _OLD)}"
            change_schema(database, f"RENAME TABLE {names}{on_cluster(database.cluster)}")


def copy_rows(database: Database, tell: Tell) -> None:
    """Leaves what waited to be joined, which only the collector can read."""
    there = _tables(database)
    if f"verdict_sample{_OLD}" in there:  # It goes first, and so marks that the settings have not been taken over yet.
        days = {name.removesuffix(_OLD): days for name, days in days_by_storage(database).items()}
        set_retention(database, {name: days[name] for name in KEPT if name in days})
        _take_over_progress(database)
    _drop(database, there, "verdict_sample")
    for name in (*TABLES, *ROLLUPS):
        if name + _OLD in there:
            (_copy_rollup if name in ROLLUPS else _copy_records)(database, name, tell)
        _drop(database, there, name)


def waiting_entries(database: Database, tell: Tell) -> Iterator[bytes]:
    """What the old collector had acknowledged and not joined, as JSON. The tables go once all of it has been taken."""
    there = _tables(database)
    if f"inbox{_OLD}" in there:
        progress = json.loads(_old_note(database, "inbox") or "{}")
        done = set(map(int, progress.get("done", ())))
        for piece in pieces(database, f"inbox{_OLD}", "received_ns", 100, f"stored >= {progress.get('from_s', 0):d}"):
            tell("taking in the requests that waited to be joined")
            sql = f"SELECT cityHash64(batch, received_ns), payload FROM inbox{_OLD} WHERE {piece}"
            yield from (payload.encode() for key, payload in database.rows(sql) if key not in done)
    _drop(database, there, "inbox", "notes")


def _take_over_progress(database: Database) -> None:
    now_s = database.settled_s()
    notes.put(database, notes.JOINED, now_s)
    [(last_s,)] = database.rows(f"SELECT toInt64(max(stored)) FROM requests{_OLD}")
    # A crash may have come between the last rows and their rollups.
    notes.put(database, notes.ROLLED_UP, min(last_s or now_s, now_s) - HOUR_S)
    notes.put(database, notes.JUDGED, max(0, int(_old_note(database, "judged_until") or 0) - _JUDGED_MARGIN_S))


def _copy_records(database: Database, name: str, tell: Tell) -> None:
    old, time = name + _OLD, TABLES[name].time
    columns = {row[0]: f"`{row[0]}`" for row in database.rows(f"DESCRIBE {old}")}
    key = ", ".join(columns[column] for column in SCHEMA[name].key if column in columns)
    columns["nth"] = f"row_number() OVER (PARTITION BY {key}) - 1"
    # An agent of that release says no goodbye, so one that is heard no more must not be waited for.
    is_history = f"toInt64(stored) - intDiv({time}, 1000000000) > {_LIVE_WITHIN_S}"
    columns["imported"] = "true" if name == "agents" else is_history
    select = "SELECT"
    if name == "verdicts":
        del columns["detail"], columns["culprits"]
        columns |= {column: f"arrayMap({each})" for column, each in _FROM_CHARGES.items()}
        select = f"WITH {_CHARGES} SELECT"
    for piece in _pieces_left(database, name, tell):
        database.insert_query(name, [*columns], f"{select} {', '.join(columns.values())} FROM {old} WHERE {piece}")


def _copy_rollup(database: Database, name: str, tell: Tell) -> None:
    """An hour that has all its requests can be worked out again. The others get a `first_stored` that has expired."""
    own, hour = "moved_from = '' GROUP BY 1", f"intDiv(end_ns, {HOUR_S * 10**9}) * {HOUR_S}"
    sql = f"SELECT toInt64(period), sumIf(samples, metric = 'e2e') FROM rollup_hour{_OLD} WHERE {own}"
    rolled_up = dict(database.rows(sql))
    raw = database.rows(f"SELECT {hour}, count(e2e_ms), toInt64(min(stored)) FROM requests WHERE {own}")
    whole = {0: 0} | {hour_s: stored_s for hour_s, count, stored_s in raw if count >= rolled_up.get(hour_s, 0)}
    first_stored = f"transform(toInt64(toStartOfHour(period)), {list(whole)}, {list(whole.values())}, 0)"
    key = [column for column in ROLLUP_KEY if column != "since"]
    sums = {"bins": "sumMap(bins)", "samples": "sum(samples)", "max_ms": "max(max_ms)", "stored": "max(stored)"}
    listed = ", ".join([*key, *sums.values(), first_stored])
    for piece in _pieces_left(database, name, tell):
        rows = f"SELECT {listed} FROM {name}{_OLD} WHERE {piece} GROUP BY {', '.join(key)}"
        database.insert_query(name, [*key, *sums, "first_stored"], rows)


def _pieces_left(database: Database, name: str, tell: Tell) -> Iterator[str]:
    """A condition for each. Once one is copied it is noted, so that a start after a kill goes on from there.

    The embedded store drops each old part as soon as it is copied, so that its disk need not hold the table twice.
    """
    old, time, note = name + _OLD, SCHEMA[name].time, f"upgraded/{name}"
    tell(f"looking through {name}")
    noted = notes.latest(database, note)
    left = bounds(database, old, time, PIECE_ROWS, f"{time} > {int(noted[0])}" if noted else "1")
    parts: dict[str, int] = {}
    if database.is_embedded and len(left) > 1:
        database.command(f"SYSTEM STOP MERGES {old}")
        parts = dict(database.rows(f"SELECT _part, max({time}) FROM {old} GROUP BY _part"))
    for number, (first, last, _) in enumerate(left):
        tell(f"{sum(rows for *_, rows in left[number:]):,} rows of {name} are left to copy")
        yield f"{time} BETWEEN {first} AND {last}"
        if len(left) > 1:
            notes.put(database, note, last)
        for part in [part for part, until in parts.items() if until <= last]:
            drop_part(database, old, part)
            del parts[part]


def _old_note(database: Database, name: str) -> str:
    sql = f"SELECT argMax(value, t_ns) FROM notes{_OLD} WHERE name = {{name:String}}"
    return str(database.rows(sql, name=name)[0][0])


def _drop(database: Database, there: set[str], *names: str) -> None:
    """On a cluster the rows go last, so that a table that is still to be copied can always be read."""
    suffixes = (_OLD, LOCAL) if database.cluster else (_OLD,)
    for table in (name + suffix for name in names for suffix in suffixes if name + suffix in there):
        database.command(f"DROP TABLE IF EXISTS {everywhere(database, table)} SYNC SETTINGS max_table_size_to_drop = 0")


def _tables(database: Database) -> set[str]:
    return {name for (name,) in database.rows("SELECT name FROM system.tables WHERE database = currentDatabase()")}
