"""What probes are told, and that a collector whose engine has crashed is gone."""

import resource
import shutil
import signal
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab.process import eventually
from laggard.collector.api.server import Readiness
from laggard.runtime import codec
from laggard.runtime.codec import Batch
from laggard.runtime.config.settings import Settings
from laggard.store import notes
from laggard.store.database import Database, StoreError
from laggard.store.opening import opened
from laggard.store.write import write_batch
from tests.support.probes import lone_collector, probe
from tests.support.rows import traffic
from tests.support.stores import http_front, store_on


def test_a_full_disk_is_told_and_so_is_its_end_though_no_batch_comes(tmp_path, monkeypatch):
    monkeypatch.setattr("laggard.collector.api.server.LOOK_EVERY_S", 0.01)
    with opened(Settings(data=str(tmp_path))) as database, Readiness(database) as ready:
        assert ready.obstacle() is None
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**12, free=0))
            assert "is full; make room" in eventually(ready.obstacle)
        eventually(lambda: ready.obstacle() is None)


def test_a_server_that_answers_but_takes_no_rows_is_tried_until_it_does(front_url):
    with store_on(front_url, "") as database:
        ready = Readiness(database)
        assert (ready.obstacle(), database.rows("SELECT count() FROM notes")) == (None, [(0,)])
        for table in ("traces_rows", "notes_rows"):
            database.command(f"ALTER TABLE {table} ADD CONSTRAINT full CHECK revision < 0")
        with pytest.raises(StoreError):
            notes.put(database, "any", "")
        ready.look()
        assert "failed" in ready.obstacle()
        database.command("ALTER TABLE notes_rows DROP CONSTRAINT full")
        ready.look()
        assert ready.obstacle() is None
        assert write_batch(database, Batch("test", 1, traffic(2))) == {"requests": 2}
        ready.look()
        assert ready.obstacle() is None, "rows that are refused for their values say nothing of the store"


def test_a_store_that_hangs_is_told_without_waiting_for_it(monkeypatch):
    monkeypatch.setattr("laggard.collector.api.server.LOOK_EVERY_S", 0.01)
    monkeypatch.setattr("laggard.collector.api.server.MAX_LOOK_S", 0.05)
    (answers := threading.Event()).set()
    with closing(Database(None, "laggard", "the server")) as database:
        monkeypatch.setattr(database, "rows", lambda _: answers.wait(60))
        with Readiness(database) as ready:
            answers.clear()
            assert "the server has not answered" in eventually(ready.obstacle)
            answers.set()
            eventually(lambda: ready.obstacle() is None)


def test_a_collector_whose_server_has_gone_is_alive_and_not_ready(tmp_path):
    with ExitStack() as server:
        url = server.enter_context(http_front(tmp_path / "server"))
        with lone_collector(tmp_path, "--clickhouse", url) as (client, _):
            server.close()
            eventually(lambda: probe(client.url)[0] == 503)
            assert "check that it is up" in probe(client.url)[1]
            assert probe(client.url, "?alive")[0] == 200


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGSEGV])
def test_a_crash_of_the_embedded_engine_ends_the_collector_with_no_handler_in_the_way(tmp_path, number):
    with lone_collector(tmp_path) as (client, process):
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        client.send(codec.pack(Batch("test", 1, traffic(5))))
        assert client.get("report")["requests"] == 5  # Each thread connects for itself.
        caught = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
        assert not int(caught, 16) & 1 << (number - 1)
        process.send_signal(number)
        assert process.wait(30) == -number
