"""What Laggard needs of a ClickHouse server. It is checked at the start, so that nothing fails later for want of it."""

from collections.abc import Sequence

from clickhouse_connect.driver.binding import quote_identifier

from laggard.errors import LaggardError
from laggard.store.database import Database, StoreError

OLDEST_VERSION = (25, 8)
TO_RUN = ("SELECT", "INSERT")
TO_SET_RETENTION = ("ALTER TTL", "ALTER SETTINGS")
TO_CREATE = ("CREATE TABLE", "CREATE VIEW")
TO_UPGRADE = ("DROP TABLE", "DROP VIEW")
TO_CHANGE_A_CLUSTER = ("CLUSTER ON *.*",)
TO_CREATE_ON_A_CLUSTER = (*TO_CHANGE_A_CLUSTER, "REMOTE ON *.*", "SELECT ON system.clusters", "SELECT ON system.macros")
_UNKNOWN_IDENTIFIER = "Code: 47,"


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
