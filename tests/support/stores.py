"""Fresh stores for tests."""

import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import closing, contextmanager
from functools import partial
from urllib.parse import quote

import pyarrow as pa

from laggard.retention import ROLLUPS
from laggard.store.cluster import LOCAL, on_cluster
from laggard.store.database import Database
from laggard.store.migrate import migrate, migrations
from laggard.store.write import arrow_table
from tests.support import http_clickhouse

# Such as http://user:password@host:8123. Each test makes and drops a database of its own there.
SERVER = os.environ.get("TEST_CLICKHOUSE_URL")
CLUSTER = os.environ.get("TEST_CLICKHOUSE_CLUSTER", "")  # With no server, one of http_clickhouse.CLUSTERS.
WAYS = ("embedded", "http")
FIRST_RELEASE = {number: sql for number, sql in migrations().items() if number <= 4}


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
        if cluster:
            database.command = partial(_on_the_shards, database, database.command)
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


def _on_the_shards(database, command, sql, **parameters):
    """Tests remove and merge rows, which a Distributed table does not pass on."""
    local = rf"\1 {database.name}.\2{LOCAL}{on_cluster(database.cluster)}"
    command(re.sub(r"^(TRUNCATE TABLE|OPTIMIZE TABLE|DELETE FROM) (\w+)", local, sql), **parameters)


def store_aged(database, records, days):
    """As if they had been stored that many days ago."""
    for name, rows in records.tables():
        if rows:
            stored = pa.repeat(pa.scalar(int(time.time() - days * 86_400), pa.uint32()), len(rows))
            database.insert(name, arrow_table(name, rows).append_column("stored", stored), uuid.uuid4().hex)


def sizes(database, *tables):
    """Rows, or of a rollup the requests in it."""
    counts = ("sumIf(samples, metric = 'e2e')" if table in ROLLUPS else "count()" for table in tables)
    return [database.rows(f"SELECT {count} FROM {table}")[0][0] for count, table in zip(counts, tables, strict=True)]
