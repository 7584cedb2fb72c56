"""The HTTP front pretends to have another version, and a user with fewer grants."""

from contextlib import closing
from pathlib import Path

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

from laggard.errors import LaggardError
from laggard.runtime.config.settings import Settings
from laggard.store.database import Database
from laggard.store.opening import opened
from laggard.store.schema import ddl
from tests.support.stores import pretending, unused_url


def start(url, cluster="", retention=(), **pretence):
    with opened(Settings(clickhouse=pretending(url, **pretence), cluster=cluster, retention=dict(retention))):
        pass


def exists(url):
    with closing(Database.server(url)) as database:
        return bool(database.system().rows(f"SELECT 1 FROM system.databases WHERE name = '{database.name}'"))


@pytest.mark.parametrize("version", ["24.8.4.13", "25.3.2.39", "9.12.1"])
def test_an_old_server_is_refused_before_anything_is_made(front_url, version):
    with pytest.raises(LaggardError, match=f"is version {version}, and Laggard needs 25.8 or later; upgrade it"):
        start(url := f"{front_url}/never_made", version=version)
    assert not exists(url)


def test_a_server_that_the_driver_cannot_greet_is_called_too_old():
    def connect(**_):  # As 18.16.1 answered.
        raise DatabaseError("Code: 47, e.displayText() = DB::Exception: Unknown identifier: readonly")

    with pytest.raises(LaggardError, match=r"too old to connect to, and Laggard needs 25\.8"):
        ddl.check_version(Database(connect, "system", "ClickHouse"))


@pytest.mark.parametrize(
    ("cluster", "lacks", "named"),
    [
        ("", "INSERT", r"INSERT ON `never_made`\.\*"),
        ("", "CREATE VIEW,CREATE DATABASE", r"CREATE VIEW ON `never_made`\.\*, CREATE DATABASE ON `never_made`\.\*"),
        ("one", "CLUSTER,REMOTE", r"CLUSTER ON \*\.\*, REMOTE ON \*\.\*"),
    ],
)
def test_missing_grants_are_named_before_anything_is_made(front_url, cluster, lacks, named):
    with pytest.raises(LaggardError, match=f"have its administrator run: GRANT {named} TO `"):
        start(url := f"{front_url}/never_made", cluster, lacks=lacks)
    assert not exists(url)


def test_a_store_that_is_made_needs_only_reading_and_writing_until_its_retention_changes(front_url):
    changing = "CREATE DATABASE,CREATE TABLE,CREATE VIEW,DROP TABLE,DROP VIEW,ALTER TTL,ALTER SETTINGS,CLUSTER,REMOTE"
    with unused_url(front_url, "one") as url:
        start(url, "one", version="25.10.1.1", lacks="DROP TABLE,DROP VIEW,ALTER TTL")
        start(url, retention={"steps": 3}, version="25.8.2.29", lacks=changing)
        with pytest.raises(LaggardError, match=r"GRANT ALTER TTL ON .*, ALTER SETTINGS ON .*, CLUSTER ON"):
            start(url, retention={"steps": 4}, lacks=changing)


def test_the_manual_names_every_grant():
    page = (Path(__file__).parents[2] / "docs/deploy/clickhouse.md").read_text()
    grants = {grant for name, each in vars(ddl).items() if name.startswith("TO_") for grant in each}
    assert {grant for grant in grants if f"`{grant}`" not in page} == set()
