import os
import subprocess
import sys
import uuid
from urllib.parse import quote

import pytest

from laggard.store.database import Database
from laggard.store.migrate import migrate
from tests.support import http_clickhouse

# Such as http://user:password@host:8123. Each test makes and drops a database of its own there.
SERVER = os.environ.get("TEST_CLICKHOUSE_URL")


@pytest.fixture(scope="session")
def server_url(tmp_path_factory):
    if SERVER:
        yield SERVER
        return
    command = [sys.executable, http_clickhouse.__file__, tmp_path_factory.mktemp("server")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as front:
        yield f"http://{quote(http_clickhouse.LOGIN, safe=':')}@127.0.0.1:{front.stdout.readline().strip()}"
        front.kill()


@pytest.fixture(params=["embedded", "http"])
def database(request, tmp_path):
    name = f"test_{uuid.uuid4().hex}"
    if request.param == "embedded":
        database = Database.embedded(tmp_path / "store")
    else:
        database = Database.server(f"{request.getfixturevalue('server_url')}/{name}")
    migrate(database)
    yield database
    if request.param == "http":
        database.command(f"DROP DATABASE {name}")
    database.close()
