"""The upgrade from schema 7: when it is cut short, when it takes long, and on a server or a cluster."""

import json
import tarfile
import time
from contextlib import closing

import msgspec
import pytest

from lab.process import Laggard
from laggard.collector.upgrade import take_unfinished
from laggard.errors import LaggardError
from laggard.records.rows import TABLES, Request
from laggard.records.summary import TimeRange
from laggard.records.verdicts import charges_of
from laggard.reports import stored
from laggard.runtime import codec
from laggard.runtime.client import Unavailable
from laggard.runtime.config.retention import ROLLUPS
from laggard.runtime.config.settings import Settings
from laggard.sources.join.merge import Seen, merge
from laggard.store.database import Database, StoreError
from laggard.store.opening import opened
from laggard.store.schema import from_version_7
from laggard.store.schema.expiry import days_kept
from laggard.store.write import arrow_table
from tests.formats.samples import SAMPLES, content
from tests.support.collecting import join_all, rows
from tests.support.probes import probe
from tests.support.rows import request, traffic
from tests.support.stores import http_front, pretending, sizes

SAMPLE = SAMPLES / "database-7"
[COUNTS] = content(SAMPLE)["counts"]
RELEASED = [name for name in (*TABLES, *ROLLUPS) if name in COUNTS]
OLD_TABLES = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
# A collector that is held in its upgrade until the file `go` exists.
HELD = """
import os, sys, time
if sys.orig_argv[-1] == "collector":
    from laggard.store.schema import from_version_7
    def set_aside(database, real=from_version_7.set_aside):
        while not os.path.exists("go"):
            time.sleep(0.05)
        real(database)
    from_version_7.set_aside = set_aside
"""


def unpack(data):
    with tarfile.open(SAMPLE / "store.tar.xz") as tar:
        tar.extractall(data, filter="data")
    return data / "store"


def add_requests(database, some):
    """As the release did, whose views roll them up."""
    table = arrow_table("requests", some)
    columns = [row[0] for row in database.rows("DESCRIBE requests") if row[0] in table.column_names]
    database._client().insert_arrow("requests", table.select(columns))


def left_over(database):
    names = [name for (name,) in database.rows("SELECT name FROM system.tables WHERE database = currentDatabase()")]
    return {name + suffix for name in (*RELEASED, "inbox", "notes") for suffix in ("_v7", "_local")} & {*names}


def test_an_upgrade_that_is_cut_short_again_and_again_loses_and_doubles_nothing(tmp_path, monkeypatch):
    hour_ns = 3600 * 10**9
    first_ns = (time.time_ns() // hour_ns - 5) * hour_ns
    gone, *kept = (traffic(10, n, first_ns + n * 600 * 10**9).requests for n in range(4))
    with closing(Database.embedded(unpack(tmp_path))) as old:
        old.command("SYSTEM STOP MERGES")
        old.command("ALTER TABLE steps MODIFY TTL stored + INTERVAL 5 DAY SETTINGS materialize_ttl_after_modify = 0")
        add_requests(old, gone)
        old.command(f"ALTER TABLE requests DROP PARTITION '{old.rows('SELECT today()')[0][0]}'")
        for some in (*kept, kept[0][:1]):  # The last is a row that equals one in another part.
            add_requests(old, some)
    monkeypatch.setattr(from_version_7, "PIECE_ROWS", 12)
    monkeypatch.setattr(from_version_7, "bounds", bounds_of_requests)
    held = []

    def insert_query(database, table, *more, real=Database.insert_query):
        real(database, table, *more)
        if table == "requests":
            held.append(database.rows("SELECT count() FROM requests_v7")[0][0])
            if len(held) in (2, 4):
                raise StoreError("it is killed")

    monkeypatch.setattr(Database, "insert_query", insert_query)
    for _ in range(2):
        with pytest.raises(StoreError, match="killed"), opened(Settings(data=str(tmp_path))):
            pass
    with opened(Settings(data=str(tmp_path))) as database:
        requests = COUNTS["requests"] + 31
        assert sizes(database, "requests", *ROLLUPS) == [requests, requests + 10, requests + 10]
        assert stored.report(database, TimeRange(first_ns, first_ns + hour_ns))["requests"] == 41
        assert days_kept(database)["steps"] == days_kept(database)["waits"] == 5
    assert held[-1] < held[0] / 2, "the disk held the table twice"


def test_the_culprits_of_stored_verdicts_become_columns(tmp_path):
    by_request = {"request": 'a"b', "tenant": None, "prompt_tokens": 9, "ms": 2.5}
    by_rank, by_worker = {"rank": 0, "gpu": None, "ms": 1.0}, {"process": "worker1", "rank": 1, "ms": 1.0}
    others = [{"process": "pid 7", "gpu": "GPU-a", "ms": 1.0}, {"replica": "r", "ms": 0.5}]
    behind = {"cause": "gc_pause", "ms": 1.0, "basis": "inferred", "culprits": [by_worker]}
    charges = [
        {"cause": "queueing", "ms": 4.0, "basis": "measured", "culprits": [by_request, by_rank], "behind": behind},
        {"cause": "noisy_neighbour", "ms": 2.0, "basis": "inferred", "culprits": others},
        {"cause": "unexplained", "ms": 1.0},
        {"cause": "proxy_buffering", "ms": 0.0, "basis": "measured", "culprits": [], "ttft_ms": 3.0},
    ]
    causes, ms = [*(each["cause"] for each in charges), "kv_full"], [*(each["ms"] for each in charges), 0]
    sql = "INSERT INTO verdicts (id, end_ns, causes, cause_ms, cause_ttft_ms, detail) "
    with closing(Database.embedded(unpack(tmp_path))) as old:
        old.command(sql + f"SELECT 'v', 5, {causes}, {ms}, [0, 0, 0, 3, 1], {{it:String}}", it=json.dumps(charges))
    with opened(Settings(data=str(tmp_path))) as database:
        [verdict] = [row for row in rows(database, "verdicts") if row.id == "v"]
    assert charges_of(verdict) == charges
    assert verdict.culprit_name == ['a"b', "rank 0", "worker1", "pid 7", "r"]


def bounds_of_requests(database, table, time, most_rows, chosen, real=from_version_7.bounds):
    """The other tables stay in one piece, to be quick."""
    return real(database, table, time, most_rows if table == "requests_v7" else 10**6, chosen)


def test_what_was_joined_just_before_a_kill_is_not_stored_again(tmp_path):
    engine = request("cmpl-0123456789abcdef", sources=["recorder"])[0]
    seen = Request(engine.id, engine.start_ns - 900, engine.end_ns + 900, observer="client", sources=["proxy"])
    with closing(Database.embedded(unpack(tmp_path))) as old:
        add_requests(old, [merge([Seen(engine), Seen(seen)]).request])
        payload = msgspec.json.encode({"requests": [engine, seen]}).decode()
        old.command("INSERT INTO inbox (received_ns, batch, payload) SELECT 1, 'b', {payload:String}", payload=payload)
    with opened(Settings(data=str(tmp_path))) as database:
        take_unfinished(database, tmp_path)
        join_all(database)
        assert [row.sources for row in rows(database) if row.id == engine.id] == [["recorder", "proxy"]]


def spread(old, cluster):
    """Gives the tables the form that the release gave them on a cluster."""
    for (name,) in old.rows(OLD_TABLES):
        old.command(f"RENAME TABLE {name} TO {name}_local")
        engine = f"Distributed('{cluster}', 'laggard', '{name}_local', rand())"
        old.command(f"CREATE TABLE laggard.{name} ON CLUSTER `{cluster}` AS laggard.{name}_local ENGINE = {engine}")


@pytest.mark.parametrize("cluster", ["", "two"])
def test_a_server_is_upgraded_whole_once_its_user_may_drop(tmp_path, cluster):
    with http_front(unpack(tmp_path)) as url:
        with closing(Database.server(url)) as old:
            if cluster:
                spread(old, cluster)
            tables = old.rows(OLD_TABLES)
            with (
                pytest.raises(LaggardError, match=r"GRANT DROP TABLE ON `laggard`\.\* TO"),
                opened(Settings(clickhouse=pretending(url, lacks="DROP TABLE"))),
            ):
                pass
            assert old.rows(OLD_TABLES) == tables
        with opened(Settings(clickhouse=url)) as database:
            assert {name: database.rows(f"SELECT count() FROM {name}")[0][0] for name in RELEASED} == {
                name: COUNTS[name] for name in RELEASED
            }
            take_unfinished(database, None)
            assert (database.cluster, left_over(database), sizes(database, "spans")) == (cluster, set(), [1])


def test_a_long_upgrade_is_told_of_and_waited_for(tmp_path):
    unpack(tmp_path / "data")
    (tmp_path / "sitecustomize.py").write_text(HELD)
    with Laggard(tmp_path, "up", "--gpu-hz", "0", env={"PYTHONPATH": str(tmp_path)}) as up:
        up.wait_for_log("collector: upgrading the store")
        up.wait_until(lambda: up.part("agent"))
        (status, why), alive = probe(up.url), probe(up.url, "?alive")[0]
        assert status == 503
        assert "upgrading the store" in why
        assert alive == 200
        with pytest.raises(Unavailable, match="upgrading the store"):
            up.client.send(codec.pack(codec.Batch("agent", 1, traffic(1))))
        assert "laggard: up." not in up.log
        (tmp_path / "go").touch()
        up.wait_for_log("laggard: up.")
        assert probe(up.url)[0] == 200
        assert len(up.rows("steps")) == COUNTS["steps"]
