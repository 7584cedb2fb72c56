"""Runs a statement that was written for one server on a cluster.

There, table `t` is a Distributed table over the replicated `t_local` of each shard. Views join the local tables.
"""

import re
import time
from collections.abc import Iterator

from clickhouse_connect.driver.binding import format_str, quote_identifier

from laggard.errors import LaggardError
from laggard.store.database import Database, StoreError

LOCAL = "_local"
# The first that a table has, or else its first column. So a resent row goes to the shard that knows its token.
SHARDED_BY = ("replica", "uuid", "agent", "id")
ALTER_TRIES, ALTER_PAUSE_S = 30, 1
_CANNOT_ASSIGN_ALTER = 517  # Another collector's ALTER is under way.
_REPLICATED = "ENGINE = Replicated\\1('/clickhouse/tables/{shard}/{database}/{table}', '{replica}')"
# The window must outlast an outage, and a quorum counts replicas that fetched the part.
_REPLICATED_SETTINGS = (
    "SETTINGS replicated_deduplication_window_seconds = 604800, min_compressed_bytes_to_fsync_after_fetch = 1, "
)
_STATEMENT = re.compile(
    r"(?s)\s*(CREATE TABLE IF NOT EXISTS|CREATE MATERIALIZED VIEW IF NOT EXISTS|ALTER TABLE) (\w+)(.*)"
)


def on_cluster(name: str) -> str:
    return f" ON CLUSTER {quote_identifier(name)}" if name else ""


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


def change_schema(database: Database, statement: str) -> None:
    if database.check_room:  # The embedded engine would save a torn definition.
        database.check_room("", 0)
    for sql in _for_cluster(database, statement) if database.cluster else [statement]:
        for tries_left in reversed(range(ALTER_TRIES)):
            try:
                database.command(sql)
                break
            except StoreError as error:
                if error.code != _CANNOT_ASSIGN_ALTER or not tries_left:
                    raise
                time.sleep(ALTER_PAUSE_S)


def _for_cluster(database: Database, statement: str) -> Iterator[str]:
    """Each must have run before the next is asked for."""
    if statement.lstrip().startswith("INSERT"):
        yield statement
        return
    if not (found := _STATEMENT.fullmatch(statement)):
        raise ValueError(f"no form for a cluster: {statement}")
    verb, table, rest = found.groups()
    schema, everywhere = quote_identifier(database.name), on_cluster(database.cluster)
    named, local = (f"{verb} {schema}.{name}{everywhere}" for name in (table, table + LOCAL))
    # The other hosts do not know which database is the current one.
    rest = re.sub(r"(\b(?:FROM|TO) |^ AS )([a-z]\w*)", lambda each: f"{each[1]}{schema}.{each[2]}{LOCAL}", rest)
    if "VIEW" in verb or rest.lstrip().startswith("MODIFY QUERY"):
        yield named + rest
    elif verb == "ALTER TABLE":
        yield local + rest
        if re.match(r"\s*\w+ COLUMN", rest):
            yield named + re.sub(r"(?s),\s*MODIFY ORDER BY.*", "", rest)
    else:
        rest = re.sub(r"ENGINE = (\w*MergeTree)", _REPLICATED, rest).replace("non_replicated_", "replicated_")
        yield local + rest.replace("SETTINGS ", _REPLICATED_SETTINGS, 1)
        columns = [row[0] for row in database.rows(f"DESCRIBE {table}{LOCAL}")]
        key = next((name for name in SHARDED_BY if name in columns), columns[0])
        over = ", ".join(map(format_str, (database.cluster, database.name, table + LOCAL)))
        yield f"{named} AS {schema}.{table}{LOCAL} ENGINE = Distributed({over}, cityHash64({key}))"
