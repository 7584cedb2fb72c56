"""On the pretended clusters of the HTTP front. TEST_CLICKHOUSE_CLUSTER runs every other test of the store on one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from laggard.errors import LaggardError
from laggard.reports.report import build_report
from laggard.runtime.codec import Batch
from laggard.runtime.config.settings import Settings
from laggard.store import read
from laggard.store.database import StoreError
from laggard.store.opening import opened
from laggard.store.queries.summary import summarize
from laggard.store.schema.ddl import alter
from laggard.store.schema.expiry import days_kept
from laggard.store.write import write_batch
from tests.grafana.test_sql import PANELS, Store
from tests.support.compare import assert_same_report
from tests.support.rows import traffic
from tests.support.stores import roll_up_now, store_on, unused_url


@pytest.fixture(scope="module")
def two_shards(front_url):
    with store_on(front_url, "two") as database:
        yield Store(database)


@pytest.fixture(scope="module")
def no_cluster(front_url):
    with store_on(front_url, "") as database:
        yield database


def test_every_table_has_the_columns_that_it_has_on_one_server(two_shards, no_cluster):
    sql = "SELECT table, groupArray((name, type)) FROM system.columns WHERE database = currentDatabase() GROUP BY table"
    plain = dict(no_cluster.rows(sql))
    assert dict(two_shards.database.rows(sql)).items() >= plain.items()


def test_reports_on_two_shards_are_those_on_one_server(two_shards, no_cluster):
    database, time = two_shards.database, two_shards.time
    shares = dict(database.rows("SELECT _shard_num, count() FROM requests GROUP BY 1"))
    assert (len(shares), sum(shares.values())) == (2, len(two_shards.records.requests))
    write_batch(no_cluster, Batch("test", 1, two_shards.records))
    assert_same_report(*(build_report(summarize(each, time)) for each in (database, no_cluster)))
    assert read.slowest(database, time, "ttft", 5) == read.slowest(no_cluster, time, "ttft", 5)


def test_grafana_needs_no_settings_for_a_cluster(two_shards, monkeypatch):
    monkeypatch.setattr(two_shards.database, "cluster", "")
    assert [panel for panel in PANELS if not two_shards(*panel, replica="blue")] == []


def test_collectors_that_start_at_once_store_a_resent_batch_once(front_url):
    def start(_):
        with opened(Settings(clickhouse=url, cluster="one", retention={"steps": 2})) as database:
            write_batch(database, Batch("agent", 1, traffic(50)))

    with unused_url(front_url, "one") as url, ThreadPoolExecutor() as threads:
        list(threads.map(start, range(2)))
        with opened(Settings(clickhouse=url)) as database:
            assert (database.cluster, days_kept(database)["steps"]) == ("one", 2)
            roll_up_now(database)
            rolled_up = "SELECT sum(samples) FROM rollup_hour WHERE metric = 'e2e'"
            assert database.rows(f"SELECT count(), ({rolled_up}) FROM requests") == [(50, 50)]


def test_the_wrong_cluster_is_refused(front_url, two_shards, no_cluster):
    for name, cluster, why in (
        (two_shards.database.name, "one", "is on cluster 'two', not 'one'"),
        (no_cluster.name, "two", "made without a cluster; leave out --cluster"),
        ("new", "three", "has no cluster 'three'"),
        ("new", "copies_twice", "set internal_replication"),
    ):
        with (
            pytest.raises(LaggardError, match=why),
            opened(Settings(clickhouse=f"{front_url}/{name}", cluster=cluster)),
        ):
            pass
    with pytest.raises(LaggardError, match="add --clickhouse"), opened(Settings(cluster="two")):
        pass
    assert no_cluster.rows("SELECT 1 FROM system.databases WHERE name = 'new'") == []


def test_an_alter_that_meets_another_collectors_is_tried_again(two_shards, monkeypatch):
    sent = []

    def command(sql):
        sent.append(sql)
        if len(sent) == 1:
            raise StoreError("another ALTER is under way", 517)

    monkeypatch.setattr(two_shards.database, "command", command)
    monkeypatch.setattr("laggard.store.schema.ddl.ALTER_PAUSE_S", 0)
    alter(two_shards.database, "steps", "MODIFY TTL stored + INTERVAL 1 DAY")
    assert [sql.split()[2].partition(".")[2] for sql in sent] == ["steps_rows_local"] * 2
