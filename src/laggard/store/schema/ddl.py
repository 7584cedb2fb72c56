"""The statements that make and change tables, and what they need of a server. That is checked at the start.

On a cluster each table `t` is a Distributed table over the replicated `t_local` of each shard, and each view `v` a
Distributed table over the view `v_shard`, so that the shards do the work of a question.
"""

import time
from collections.abc import Iterator, Sequence

from clickhouse_connect.driver.binding import format_str, quote_identifier

from laggard.errors import LaggardError
from laggard.store.database import Database, StoreError
from laggard.store.schema.packing import SUFFIX
from laggard.store.schema.tables import SCHEMA, Feed, Table

OLDEST_VERSION = (25, 8)
TO_RUN = ("SELECT", "INSERT")
TO_SET_RETENTION = ("ALTER TTL", "ALTER SETTINGS")
TO_CREATE = ("CREATE TABLE", "CREATE VIEW")
TO_UPGRADE = ("DROP TABLE", "DROP VIEW")
TO_CHANGE_A_CLUSTER = ("CLUSTER ON *.*",)
TO_CREATE_ON_A_CLUSTER = (*TO_CHANGE_A_CLUSTER, "REMOTE ON *.*", "SELECT ON system.clusters", "SELECT ON system.macros")
_UNKNOWN_IDENTIFIER = "Code: 47,"

LOCAL, SHARD = "_local", "_shard"
ALTER_TRIES, ALTER_PAUSE_S = 30, 1
_NO_SUCH_DATA_PART = 232
_CANNOT_ASSIGN_ALTER = 517  # Another collector's ALTER is under way.
_KEEPER_PATH = "'/clickhouse/tables/{shard}/{database}/{table}', '{replica}'"
_SETTINGS = "fsync_after_insert = 1, fsync_part_directory = 1, ttl_only_drop_parts = 1, allow_nullable_key = 1"
_REPLICATED_SETTINGS = "min_compressed_bytes_to_fsync_after_fetch = 1"  # A quorum counts the replicas that fetched.


def on_cluster(name: str) -> str:
    return f" ON CLUSTER {quote_identifier(name)}" if name else ""


def everywhere(database: Database, name: str) -> str:
    """A table as a statement names it. The other hosts of a cluster do not know which database is the current one."""
    return qualified(database, name) + on_cluster(database.cluster)


def qualified(database: Database, name: str) -> str:
    return f"{quote_identifier(database.name)}.{name}"


def local(database: Database, name: str) -> str:
    """The table that holds the rows on each host."""
    return name + LOCAL if database.cluster else name


def create_table(database: Database, table: Table) -> Iterator[str]:
    aliases = {name: f"{table.type_of(name)} ALIAS {way.unpack(name + SUFFIX)}" for name, way in table.packed.items()}
    columns = [f"`{name}` {kind}" for name, kind in (table.columns | aliases | table.stored_columns).items()]
    if table.has_view:
        columns.append("INDEX by_stored stored TYPE minmax GRANULARITY 1")  # Finds what has changed.
    if "causes" in table.columns:
        columns.append("INDEX by_cause causes TYPE bloom_filter GRANULARITY 1")  # Finds a rare one.
    engine, arguments, settings = table.engine, ["revision"] if table.is_revisable else [], [_SETTINGS, table.settings]
    if database.cluster:
        engine, arguments = f"Replicated{engine}", [_KEEPER_PATH, *arguments]
        settings.append(_REPLICATED_SETTINGS)
    key, held = [f"`{name}`" for name in table.key], local(database, table.storage)
    yield (
        f"CREATE TABLE IF NOT EXISTS {everywhere(database, held)} ({', '.join(columns)}) "
        f"ENGINE = {engine}({', '.join(arguments)}) {f'PARTITION BY {table.partition} ' if table.partition else ''}"
        f"PRIMARY KEY ({', '.join(key[: table.index])}) ORDER BY ({', '.join(key)}) "
        f"{f'TTL stored + INTERVAL {table.days} DAY ' if table.days else ''}"
        f"SETTINGS {', '.join(filter(None, settings))}"
    )
    if database.cluster:
        yield _distributed(database, table.storage, held, f"cityHash64({table.shard_by})")


def create_view(database: Database, table: Table) -> Iterator[str]:
    name, held = table.name + SHARD if database.cluster else table.name, local(database, table.storage)
    columns = ", ".join(f"`{column}`" for column in table.columns)
    rows = f"SELECT {columns} FROM {qualified(database, held)} FINAL{' WHERE NOT deleted' * table.is_revisable}"
    yield f"CREATE VIEW IF NOT EXISTS {everywhere(database, name)} AS {rows}"
    if database.cluster:
        yield _distributed(database, table.name, name)


def create_feed(database: Database, feed: Feed) -> str:
    source, target = (qualified(database, local(database, SCHEMA[name].storage)) for name in (feed.source, feed.target))
    return (
        f"CREATE MATERIALIZED VIEW IF NOT EXISTS {everywhere(database, feed.name)} "
        f"TO {target} AS {feed.query.format(source=source)}"
    )


def alter(database: Database, table: str, change: str) -> None:
    """For a change that leaves the columns as they are."""
    change_schema(database, f"ALTER TABLE {everywhere(database, local(database, SCHEMA[table].storage))} {change}")


def drop_part(database: Database, storage: str, part: str) -> bool:
    """Of the embedded store. False if it was merged since it was listed."""
    try:
        database.command(f"ALTER TABLE {storage} DROP PART '{part}'")
    except StoreError as error:
        if error.code != _NO_SUCH_DATA_PART:
            raise
        return False
    return True


def change_schema(database: Database, statement: str) -> None:
    if database.check_room:  # The embedded engine would save a torn definition.
        database.check_room("", 0)
    for tries_left in reversed(range(ALTER_TRIES)):
        try:
            database.command(statement)
            return
        except StoreError as error:
            if error.code != _CANNOT_ASSIGN_ALTER or not tries_left:
                raise
            time.sleep(ALTER_PAUSE_S)


def _distributed(database: Database, name: str, over: str, *sharding: str) -> str:
    arguments = ", ".join([*map(format_str, (database.cluster, database.name, over)), *sharding])
    return (
        f"CREATE TABLE IF NOT EXISTS {everywhere(database, name)} AS {qualified(database, over)} "
        f"ENGINE = Distributed({arguments})"
    )


def check_version(system: Database) -> None:
    needed = f"Laggard needs {'.'.join(map(str, OLDEST_VERSION))} or later; upgrade it"
    try:
        [(version,)] = system.rows("SELECT version()")
    except StoreError as error:
        if _UNKNOWN_IDENTIFIER in str(error):  # The driver's own first query fails so on 18.16, which Debian ships.
            raise LaggardError(f"{system.place} is too old to connect to, and {needed}") from error
        raise
    if tuple(map(int, version.split(".")[:2])) < OLDEST_VERSION:
        raise LaggardError(f"{system.place} is version {version}, and {needed}")


def check_grants(database: Database, privileges: Sequence[str], others: Sequence[str] = ()) -> None:
    """`privileges` are needed on this database. The `others` say what they are needed on."""
    if database.is_embedded:
        return
    system = database.system()
    needed = [f"{privilege} ON {quote_identifier(database.name)}.*" for privilege in privileges]
    if missing := [grant for grant in (*needed, *others) if not system.is_granted(grant)]:
        [(user,)] = system.rows("SELECT currentUser()")
        statement = f"GRANT {', '.join(missing)} TO {quote_identifier(user)}"
        raise LaggardError(f"the user of {database.place} lacks grants; have its administrator run: {statement}")


def check_cluster(system: Database, name: str) -> None:
    sql = "SELECT count(), min(internal_replication) FROM system.clusters WHERE cluster = {name:String}"
    if not (shards := system.rows(f"{sql} GROUP BY shard_num", name=name)):
        raise LaggardError(f"{system.place} has no cluster {name!r}; give --cluster a name from its system.clusters")
    if any(replicas > 1 and not internal for replicas, internal in shards):
        raise LaggardError(
            f"cluster {name!r} does not leave copying to its tables; set internal_replication on its shards"
        )
    if missing := {"shard", "replica"} - {macro for (macro,) in system.rows("SELECT macro FROM system.macros")}:
        raise LaggardError(f"{system.place} has no macro {min(missing)!r}; define `shard` and `replica` on each host")
