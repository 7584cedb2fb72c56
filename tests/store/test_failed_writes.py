"""The embedded engine commits a part whose writes failed. Each case has a process of its own, with a limit on files."""

import resource
import subprocess
import sys
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest

from lab.process import eventually
from laggard.records.rows import Records
from laggard.runtime.codec import Batch
from laggard.runtime.config.settings import Settings
from laggard.store.database import Database, StoreError
from laggard.store.opening import opened
from laggard.store.write import write_batch
from tests.support.rows import traffic
from tests.support.stores import roll_up_now

REQUESTS = 1000


@pytest.mark.parametrize("case", ["insert", "insert_before_a_restart", "merge"])
def test_no_acknowledged_row_is_lost_to_a_torn(case, tmp_path):
    command = [sys.executable, "-m", "tests.store.test_failed_writes", case, tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    assert "is set aside" in ran.stderr


@contextmanager
def failing_writes():
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@contextmanager
def failing_inserts(database):
    """The driver hands rows over in a file, which the limit would refuse, so they go through memory."""
    client = database._client()
    insert_arrow = client.insert_arrow

    def through_memory(table, rows, settings):
        columns = ", ".join(rows.column_names)
        client.command(f"CREATE TABLE staged ENGINE = Memory AS SELECT {columns} FROM {table} LIMIT 0")
        insert_arrow("staged", rows)
        with failing_writes():
            client.command(f"INSERT INTO {table} ({columns}) SELECT * FROM staged", settings=settings)
        client.command("DROP TABLE staged SYNC")

    with patch.object(client, "insert_arrow", through_memory):
        yield


def write(database, number):
    return write_batch(database, Batch("test", number, Records(traffic(REQUESTS, number).requests)))


def check(database, batches):
    roll_up_now(database)
    assert database.rows("SELECT count() FROM requests WHERE NOT ignore(*)") == [(batches * REQUESTS,)]
    for table in ("rollup_minute", "rollup_hour"):
        assert database.rows(f"SELECT sum(arraySum(bins.2)) FROM {table} WHERE metric = 'e2e'") == [
            (batches * REQUESTS,)
        ]


def until_stored(database, number):
    def tried():
        try:
            return write(database, number)
        except StoreError:
            return None

    eventually(tried)


def insert(settings):
    with opened(settings) as database:
        write(database, 1)
        with failing_inserts(database), pytest.raises(StoreError, match="failed; check that its disk"):
            write(database, 2)
        for number in (2, 1, 3):
            until_stored(database, number)
        check(database, 3)


def insert_before_a_restart(settings):
    with opened(settings) as database:
        write(database, 1)
    with closing(Database.embedded(settings.data_dir / "store")) as unwatched:
        with failing_inserts(unwatched):
            write(unwatched, 2)
        write(unwatched, 3)  # So the torn part is not the last.
    for _ in range(2):
        with opened(settings) as database:
            for number in (2, 1, 3):
                write(database, number)
            check(database, 3)


def merge(settings):
    with opened(settings) as database:
        for number in (1, 2):
            write(database, number)
        with failing_writes():
            database.command("OPTIMIZE TABLE requests_rows FINAL")
        for number in (3, 1, 2):
            until_stored(database, number)
        check(database, 3)


if __name__ == "__main__":
    globals()[sys.argv[1]](Settings(data=sys.argv[2]))
