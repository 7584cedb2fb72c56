"""Applies the numbered files in `migrations`. A released file is never edited, and every statement can run twice."""

import re
from importlib.resources import files

from clickhouse_connect.driver.binding import quote_identifier

from laggard.errors import LaggardError
from laggard.store.cluster import LOCAL, change_schema, check_cluster, on_cluster
from laggard.store.database import Database
from laggard.store.views import in_place_of

_LEDGER = (
    "CREATE TABLE IF NOT EXISTS migrations (number Int64, applied DateTime DEFAULT now()) "
    "ENGINE = MergeTree ORDER BY number SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
)


def migrations() -> dict[int, list[str]]:
    scripts = {
        int(file.name.partition("_")[0]): re.sub(r"(?m)^--.*$", "", file.read_text())
        for file in (files("laggard.store") / "migrations").iterdir()
        if file.name.endswith(".sql")
    }
    return {number: [sql for sql in scripts[number].split(";") if sql.strip()] for number in sorted(scripts)}


def migrate(database: Database, cluster: str = "") -> None:
    """A store that is on a cluster already needs no `cluster`. Several collectors may do this at once."""
    system, name = database.system(), database.name
    sql = "SELECT name, engine_full FROM system.tables WHERE database = {name:String} AND name LIKE 'migrations%'"
    ledgers = dict(system.rows(sql, name=name))
    database.cluster = _cluster(database, ledgers, cluster)
    if "migrations" not in ledgers:
        if cluster:
            check_cluster(system, cluster)
        # Asking first spares a user who may not create databases.
        if not system.rows("SELECT 1 FROM system.databases WHERE name = {name:String}", name=name):
            system.command(f"CREATE DATABASE IF NOT EXISTS {quote_identifier(name)}{on_cluster(cluster)}")
        change_schema(database, _LEDGER)
    known, done = migrations(), applied(database)
    schema = [statement for statements in known.values() for statement in statements]
    for number, statements in known.items():
        # Another collector may have done it since, and be storing rows that this one must not fill in again.
        if number not in done and number not in applied(database):
            for statement in statements:
                for sql in in_place_of(database, statement, schema):
                    change_schema(database, sql)
            database.command("INSERT INTO migrations (number) SELECT {number:Int64}", number=number)


def applied(database: Database) -> set[int]:
    """Refuses a newer schema."""
    known, numbers = migrations(), {number for (number,) in database.rows("SELECT number FROM migrations")}
    if numbers - known.keys():
        raise LaggardError(
            f"{database.place} has schema {max(numbers)}, but this Laggard knows only {max(known)}; upgrade Laggard"
        )
    return numbers


def _cluster(database: Database, ledgers: dict[str, str], wanted: str) -> str:
    where = f"database {database.name!r} of {database.place}"
    if "migrations" not in ledgers:
        if f"migrations{LOCAL}" in ledgers and not wanted:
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
