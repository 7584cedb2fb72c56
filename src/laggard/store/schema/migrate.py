"""Makes the store's tables, or brings those of an earlier release up to date. Every step can run twice."""

import re

from clickhouse_connect.driver.binding import quote_identifier

from laggard.errors import LaggardError
from laggard.store.database import Database
from laggard.store.schema import ddl, from_version_7
from laggard.store.schema.from_version_7 import Tell
from laggard.store.schema.tables import FEEDS, MIGRATIONS, SCHEMA, VERSION, Table


def migrate(database: Database, cluster: str = "", tell: Tell = lambda _news: None) -> None:
    """A store that is on a cluster already needs no `cluster`. Several collectors may do this at once."""
    system, name = database.system(), database.name
    ddl.check_version(system)
    ddl.check_grants(database, ddl.TO_RUN)
    sql = "SELECT name, engine_full FROM system.tables WHERE database = {name:String} AND name LIKE 'migrations%'"
    ledgers = dict(system.rows(sql, name=name))
    database.cluster = _cluster(database, ledgers, cluster)
    found = _version(database) if "migrations" in ledgers else 0
    if found != VERSION:
        is_there = system.rows("SELECT 1 FROM system.databases WHERE name = {name:String}", name=name)
        needed = [*ddl.TO_CREATE, *(ddl.TO_UPGRADE if found else ()), *(() if is_there else ["CREATE DATABASE"])]
        ddl.check_grants(database, needed, ddl.TO_CREATE_ON_A_CLUSTER if database.cluster else ())
        if database.cluster:
            ddl.check_cluster(system, database.cluster)
        if not is_there:
            system.command(f"CREATE DATABASE IF NOT EXISTS {quote_identifier(name)}{ddl.on_cluster(cluster)}")
        if found:
            tell("making the new tables")
            from_version_7.set_aside(database)
        _create(database, from_version_7.with_retired_columns(SCHEMA) if found else SCHEMA)
    from_version_7.copy_rows(database, tell)


def _create(database: Database, schema: dict[str, Table]) -> None:
    tables = [MIGRATIONS, *schema.values()]
    statements = [sql for table in tables for sql in ddl.create_table(database, table)]
    statements += [sql for table in tables if table.has_view for sql in ddl.create_view(database, table)]
    for sql in (*statements, *(ddl.create_feed(database, feed) for feed in FEEDS)):
        ddl.change_schema(database, sql)
    database.command(f"INSERT INTO migrations (number) SELECT {VERSION}")


def _version(database: Database) -> int:
    """0 for a store that was never finished. Refuses one that this Laggard cannot open."""
    [(found,)] = database.rows("SELECT max(number) FROM migrations")
    if found > VERSION:
        raise LaggardError(
            f"{database.place} has schema {found}, but this Laggard knows only {VERSION}; upgrade Laggard"
        )
    if 0 < found < from_version_7.VERSION:
        raise LaggardError(f"{database.place} has schema {found}, which no release has had; start with a new store")
    return int(found)


def _cluster(database: Database, ledgers: dict[str, str], wanted: str) -> str:
    where = f"database {database.name!r} of {database.place}"
    if "migrations" not in ledgers:
        if f"migrations{ddl.LOCAL}" in ledgers and not wanted:
            raise LaggardError(f"{where} is only partly made, on a cluster; name that cluster with --cluster")
        return wanted
    found = re.match(r"Distributed\('(.+?)', ", ledgers["migrations"])
    if wanted and not found:
        raise LaggardError(
            f"{where} was made without a cluster; leave out --cluster, or name a new database in the URL"
        )
    if found and wanted not in ("", found[1]):
        raise LaggardError(f"{where} is on cluster {found[1]!r}, not {wanted!r}; correct --cluster, or leave it out")
    return found[1] if found else ""
