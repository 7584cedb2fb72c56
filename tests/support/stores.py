"""Fresh stores for tests."""

import os
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager
from urllib.parse import quote, urlencode

import pyarrow as pa

from laggard.records.summary import TimeRange
from laggard.runtime.config.retention import ROLLUPS
from laggard.store import notes, rolling
from laggard.store.database import Database
from laggard.store.schema.ddl import everywhere, local, on_cluster
from laggard.store.schema.migrate import migrate
from laggard.store.schema.tables import SCHEMA
from laggard.store.write import arrow_table
from tests.support import http_clickhouse

# Such as http://user:password@host:8123. Each test makes and drops a database of its own there.
SERVER = os.environ.get("TEST_CLICKHOUSE_URL")
CLUSTER = os.environ.get("TEST_CLICKHOUSE_CLUSTER", "")  # With no server, one of http_clickhouse.CLUSTERS.
WAYS = ("embedded", "http")


@contextmanager
def http_front(folder):
    """Gives its URL."""
    with subprocess.Popen(
        [sys.executable, http_clickhouse.__file__, folder], stdout=subprocess.PIPE, text=True
    ) as front:
        try:
            yield f"http://{quote(http_clickhouse.LOGIN, safe=':')}@127.0.0.1:{front.stdout.readline().strip()}"
        finally:
            front.kill()


def pretending(front_url, **pretence):
    """The URL at which the front has another `version`, or its user `lacks` grants."""
    return front_url.replace("laggard", quote(f"laggard?{urlencode(pretence)}", safe=""), 1)


@contextmanager
def unused_url(server_url, cluster=CLUSTER):
    name = f"test_{uuid.uuid4().hex}"
    try:
        yield f"{server_url}/{name}"
    finally:
        with closing(Database.server(server_url)) as server:
            server.system().command(f"DROP DATABASE IF EXISTS {name}{on_cluster(cluster)} SYNC")


@contextmanager
def store_on(server_url, cluster=CLUSTER):
    with unused_url(server_url, cluster) as url, closing(Database.server(url)) as database:
        migrate(database, cluster)
        yield database


@contextmanager
def fresh_store(request, way):
    if way == "http":
        with store_on(request.getfixturevalue("server_url")) as database:
            yield database
    else:
        with closing(Database.embedded(request.getfixturevalue("tmp_path_factory").mktemp("store"))) as database:
            migrate(database)
            yield database


def storage(database, table):
    """For a statement that removes, changes or merges rows."""
    return everywhere(database, local(database, SCHEMA[table].storage))


def empty(database, *tables):
    """With none named, all."""
    for table in tables or SCHEMA:
        database.command(f"TRUNCATE TABLE {storage(database, table)}")


def roll_up_now(database):
    """As the collector does once it is sure that every row can be read."""
    until_s = database.now_s() + 1
    rolling.rewrite(database, rolling.changed_minutes(database, 0, TimeRange()), until_s)
    notes.put(database, notes.ROLLED_UP, until_s)
    time.sleep(max(0, until_s - time.time()))


def store_aged(database, records, days):
    """As if they had been stored that many days ago."""
    for name, rows in records.tables():
        if rows:
            stored = pa.repeat(pa.scalar(int(time.time() - days * 86_400), pa.uint32()), len(rows))
            database.insert(name, arrow_table(name, rows).append_column("stored", stored))


def sizes(database, *tables):
    """Rows, or of a rollup the requests in it."""
    stale = rolling.unrolled(database, TimeRange())
    sources = (
        f"sumIf(samples, metric = 'e2e') FROM {stale.current(table)}" if table in ROLLUPS else f"count() FROM {table}"
        for table in tables
    )
    return [database.rows(f"SELECT {source}")[0][0] for source in sources]
