from dataclasses import replace

import pytest

from laggard.records.rows import Records
from laggard.runtime.codec import Batch
from laggard.runtime.config.retention import KEPT, ROLLUPS
from laggard.runtime.config.settings import Settings
from laggard.runtime.folders import locked
from laggard.store import moving
from laggard.store.database import Database, StoreError
from laggard.store.opening import opened
from laggard.store.schema.expiry import days_kept
from laggard.store.write import write_batch
from tests.grafana.scene import scene
from tests.support.rows import traffic
from tests.support.stores import CLUSTER, empty, roll_up_now, sizes, store_aged, unused_url

COUNTED = ("requests", *ROLLUPS)


@pytest.fixture
def url(server_url):
    with unused_url(server_url) as url:
        yield url


@pytest.fixture
def move(cli, tmp_path, url):
    return lambda: cli("move", "--data", tmp_path, "--clickhouse", url, *["--cluster", CLUSTER] * bool(CLUSTER))


def contents(database):
    """Every value of every row. The rollups are summed, since the target works most of them out again."""
    found = {
        table: sorted(map(repr, database.rows(f"SELECT * EXCEPT ('moved_from') FROM {table}")))
        for table in (*KEPT, "verdict_sample")
        if table not in ROLLUPS
    }
    for table in ROLLUPS:
        sql = f"SELECT period, metric, replica, sumMap(bins), max(max_ms) FROM {table} GROUP BY ALL ORDER BY ALL"
        found[table] = database.rows(sql)
    return found


def test_everything_arrives_as_it_was_also_after_an_interruption(tmp_path, url, move, monkeypatch):
    with opened(Settings(data=str(tmp_path), retention={"requests": 20})) as source:
        store_aged(source, traffic(40, start_ns=10**18), 18)
        roll_up_now(source)
        empty(source, "requests", "traces")
        store_aged(source, scene(3, ago_s=200, seed=1)[0], 1)
        store_aged(source, traffic(1), 17)
        roll_up_now(source)
        before, (requests, minutes, hours) = contents(source), sizes(source, *COUNTED)
    assert minutes == hours == requests + 40

    def losing_an_answer(database, table, rows, insert=Database.insert):
        insert(database, table, rows)
        if table == "rollup_minute":
            raise StoreError("the answer was lost")

    monkeypatch.setattr(moving, "PIECE_ROWS", 500)
    with monkeypatch.context() as patch:
        patch.setattr(Database, "insert", losing_an_answer)
        assert move().code == 2
    assert move().code == 0
    with opened(Settings(clickhouse=url)) as target:
        assert (contents(target), days_kept(target)["requests"]) == (before, 20)
    with opened(Settings(data=str(tmp_path))) as source:
        assert contents(source) == before


def test_a_store_joins_a_server_in_use_and_a_second_move_adds_what_is_new(tmp_path, url, move, monkeypatch):
    def add_to_source(count, seed):
        rows = [replace(row, id=f"{seed}-{row.id}") for row in traffic(count, seed).requests]
        with opened(Settings(data=str(tmp_path))) as source:
            store_aged(source, Records(rows), 1)
        return rows

    moved = add_to_source(30, 1)
    with opened(Settings(clickhouse=url, cluster=CLUSTER)) as target:
        write_batch(target, Batch("agent", 1, traffic(100)))
        roll_up_now(target)
        assert move().code == 0
        add_to_source(5, 2)
        assert ["requests", "35", "5", "0"] in map(str.split, move().out.splitlines())
        write_batch(target, Batch("agent", 2, Records(moved)))  # Its answer was lost before the move.
        assert sizes(target, *COUNTED) == [135] * 3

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
