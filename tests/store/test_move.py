from contextlib import closing
from dataclasses import replace

import pytest

from laggard.codec import Batch
from laggard.folders import locked
from laggard.retention import KEPT, ROLLUPS
from laggard.settings import Settings
from laggard.store import migrate, moving
from laggard.store.database import Database, StoreError
from laggard.store.expiry import days_kept
from laggard.store.opening import opened
from laggard.store.write import write_batch
from tests.grafana.scene import scene
from tests.support.rows import traffic
from tests.support.stores import CLUSTER, FIRST_RELEASE, sizes, store_aged, unused_url

COUNTED = ("requests", *ROLLUPS)


@pytest.fixture
def url(server_url):
    with unused_url(server_url) as url:
        yield url


@pytest.fixture
def move(cli, tmp_path, url):
    return lambda: cli("move", "--data", tmp_path, "--clickhouse", url, *["--cluster", CLUSTER] * bool(CLUSTER))


def contents(database):
    """Every value of every row, but for where it came from."""
    found = {}
    for table in (*KEPT, "verdict_sample"):
        source = f"{table} FINAL" if table in ROLLUPS else table
        found[table] = sorted(map(repr, database.rows(f"SELECT * EXCEPT ('moved_from') FROM {source}")))
    return found


def test_everything_arrives_as_it_was_also_after_an_interruption(tmp_path, url, move, monkeypatch):
    with opened(Settings(data=str(tmp_path), retention={"requests": 20})) as source:
        store_aged(source, traffic(40, start_ns=10**18), 30)
        source.command("TRUNCATE TABLE requests")
        source.command("TRUNCATE TABLE traces")
        store_aged(source, scene(3, ago_s=200, seed=1)[0], 1)
        store_aged(source, replace(traffic(1), requests=traffic(1).requests * 2, traces=[]), 17)
        before, (requests, minutes, hours) = contents(source), sizes(source, *COUNTED)
    assert minutes == hours == requests + 40

    def losing_an_answer(database, table, rows, token):
        insert(database, table, rows, token)
        if table == "rollup_minute":
            raise StoreError("the answer was lost")

    insert = Database.insert
    monkeypatch.setattr(moving, "PIECE_ROWS", 500)
    monkeypatch.setattr(Database, "insert", losing_an_answer)
    assert move().code == 2
    # By now the server has forgotten the tokens.
    monkeypatch.setattr(
        Database, "insert", lambda database, table, rows, token: insert(database, table, rows, f"{token}!")
    )
    assert move().code == 0
    with opened(Settings(clickhouse=url)) as target:
        assert (contents(target), days_kept(target)["requests"]) == (before, 20)
    with opened(Settings(data=str(tmp_path))) as source:
        assert contents(source) == before


def test_an_old_store_joins_a_server_in_use_and_a_second_move_adds_what_is_new(tmp_path, url, move, monkeypatch):
    def add_to_source(count, seed):
        with closing(Database.embedded(tmp_path / "store")) as source, monkeypatch.context() as patch:
            patch.setattr(migrate, "migrations", lambda: FIRST_RELEASE)
            migrate.migrate(source)
            rows = [replace(row, id=f"{seed}-{row.id}") for row in traffic(count, seed).requests]
            write_batch(source, Batch("agent", seed, replace(traffic(0), requests=rows)))

    add_to_source(30, 1)
    with opened(Settings(clickhouse=url, cluster=CLUSTER)) as target:
        write_batch(target, Batch("agent", 1, traffic(100)))
        assert move().code == 0
        assert sizes(target, *COUNTED) == [130] * 3
        add_to_source(5, 2)
        assert ["requests", "35", "5", "0"] in map(str.split, move().out.splitlines())
        assert sizes(target, *COUNTED) == [135] * 3
        assert target.rows("SELECT sum(arraySum(bins.2)) FROM rollup_hour WHERE metric = 'e2e'") == [(135,)]

        add_to_source(5, 3)
        with monkeypatch.context() as patch:
            patch.setattr(Database, "insert", lambda *_: None)
            assert "that it has just taken" in move().err


def test_it_refuses_a_folder_in_use_or_without_a_store(tmp_path, cli, move):
    assert "add --clickhouse" in cli("move").err
    assert "holds no store" in move().err
    (tmp_path / "store/metadata").mkdir(parents=True)
    with locked(tmp_path, "collector"):
        assert "locked by another collector" in move().err
