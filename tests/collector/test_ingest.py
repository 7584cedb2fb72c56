import asyncio
import time
import zlib
from concurrent.futures import Future, wait
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer
from prometheus_client import CollectorRegistry

from laggard.collector import ingest
from laggard.collector.ingest import Gatherer, Intake
from laggard.errors import LaggardError
from laggard.records.rows import AgentStatus, Pause, Records, Request
from laggard.records.wire import BATCH_MEDIA_TYPE
from laggard.runtime import codec
from laggard.store.database import Database, StoreError
from laggard.store.schema.migrate import migrate
from laggard.store.write import write_batches
from tests.support.rows import NOW, request


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with closing(Database.embedded(tmp_path_factory.mktemp("store"))) as database:
        migrate(database)
        yield database


def packed(sender, number):
    row = request(f"{sender}-{number}", NOW + number, replica=sender)[0]
    pause = Pause(row.id, "gc", NOW, NOW, sender)
    return codec.pack(codec.Batch(sender, number, Records([row], pauses=[pause])))


def send_together(gatherer, *batches):
    """Holding the lock keeps the writer from starting on the first alone."""
    with gatherer._changed:
        answers = [gatherer.submit(codec.unpack_columns(data)) for data in batches]
    return [answer.exception() or answer.result() for answer in answers]


@pytest.mark.parametrize("fails_after", [None, "pauses", "requests"])
def test_batches_that_are_written_together_count_once_however_they_are_sent_again(database, monkeypatch, fails_after):
    monkeypatch.setattr("laggard.collector.ingest.WRITE_EVERY_S", 0)
    senders, tables, insert = [f"{name}-{fails_after}" for name in "abc"], [], database.insert

    def watched(table, rows):
        insert(table, rows)
        tables.append(table)
        if table == fails_after and tables.count(table) == 1:
            raise StoreError("the answer was lost")

    monkeypatch.setattr(database, "insert", watched)
    with closing(Gatherer(Intake(database).take_batches)) as gatherer:
        answers = send_together(gatherer, *(packed(sender, 1) for sender in senders[:2]))
        assert {isinstance(answer, StoreError) for answer in answers} == {bool(fails_after)}
        assert tables.count("pauses") == 1
        answers = send_together(gatherer, *(packed(senders[place], 1) for place in (0, 0, 1, 2)))
        assert answers == [{"requests": 1, "pauses": 1}] * 4
    ours = "replica IN {senders:Array(String)}"
    sql = f"SELECT (SELECT count() FROM requests WHERE {ours}), (SELECT count() FROM pauses WHERE {ours})"
    assert database.rows(sql, senders=senders) == [(3, 3)]


def test_rows_that_arrow_or_the_store_refuses_hold_up_no_other_and_are_counted_once(database):
    database.command("ALTER TABLE requests_rows ADD CONSTRAINT picky CHECK route != 'refused'")
    rows = [Request(f"picky-{n}", NOW, NOW + n, replica="picky") for n in range(4)]
    rows[0].route, rows[3].tenant = "refused", "\ud800"
    for _ in range(2):
        batch = codec.Batch("picky", 1, Records(rows)).in_columns()
        assert (write_batches(database, [batch]), batch.rejected_requests) == ([{"requests": 2}], 2)
    assert database.rows("SELECT id FROM requests WHERE replica = 'picky' ORDER BY id") == [("picky-1",), ("picky-2",)]
    assert database.rows("SELECT stage, count, requests FROM drops") == [("collector", 2, 2)]


def test_rows_left_out_make_the_same_drop_on_each_try():
    data = codec.pack(
        codec.Batch("a", 1, Records([Request("a", 1, 2), Request("b", 2, 1)], pauses=[Pause("", "", 2, 1)]))
    )
    [drop], [again] = (ingest.unpack_and_count(data).in_rows().records.drops for _ in range(2))
    assert (drop, drop.count, drop.requests) == (again, 2, 1)


@pytest.mark.parametrize(
    ("version", "records", "cause"),
    [
        (1, {"requests": [None] * (codec.MAX_BATCH_ROWS + 1)}, "rows; send smaller"),
        (2, {"requests": [codec.MAX_BATCH_ROWS + 1, {}]}, "rows; send smaller"),
        (2, {"requests": [codec.MAX_BATCH_ROWS, {"gap_bins": [[1] * 1000]}]}, "MiB; send smaller"),
        (2, {"requests": [3, {"id": ["a", "b"]}]}, "differ in length"),
        (2, {str(n): [] for n in range(codec.MAX_TABLES + 1)}, "length <= 64"),
        (1, {"requests": 7}, "not a list"),
        (2, {"requests": [1, {"id": 7}]}, "not a list"),
        (2, {"requests": msgspec.Raw(b"\x91" * 100_000 + b"\xc0")}, "recursion"),
    ],
    ids=["rows-1", "rows", "repeated", "ragged", "tables", "table-1", "column", "nesting"],
)
def test_a_batch_past_a_limit_is_refused_before_any_row_is_made(version, records, cause):
    data = zlib.compress(msgspec.msgpack.encode({"version": version, "records": records}))
    with pytest.raises(LaggardError, match=cause):
        codec.unpack_columns(data, pytest.fail)


def test_overload_and_a_stalled_body_are_refused_for_now_and_free_what_they_held(monkeypatch):
    monkeypatch.setattr(ingest, "MAX_HELD_BYTES", 200_000)
    monkeypatch.setattr(ingest, "BODY_TIMEOUT_S", 0.2)
    entered, store = Future(), Future()
    large = codec.pack(codec.Batch("large", 1, Records([Request("r", 1, 2)] * 1000)))

    def take_batches(batches):
        if batches[0].sender == "first":
            entered.set_result(None)
            store.result(30)
        return [{}]

    async def stalled():
        yield b"x"
        await asyncio.sleep(1)

    async def statuses(taking):
        async def post(data):
            async with client.post("/", data=data, headers={"Content-Type": BATCH_MEDIA_TYPE}) as answer:
                return answer.status, answer.headers.get("Retry-After")

        app = web.Application()
        app.router.add_post("/", taking.handle)
        async with TestClient(TestServer(app)) as client:
            first = asyncio.ensure_future(post(packed("first", 1)))
            await asyncio.wrap_future(entered)
            meanwhile = [await post(data) for data in (packed("small", 1), large, stalled())]
            store.set_result(None)
            return [*meanwhile, await first, await post(large)]

    with closing(ingest.Ingest(SimpleNamespace(take_batches=take_batches), CollectorRegistry())) as taking:
        assert asyncio.run(statuses(taking)) == [(200, None), (503, "1"), (408, None), (200, None), (200, None)]


def test_live_batches_wait_for_each_other_and_one_from_a_backlog_does_not(monkeypatch):
    def submit(sender, age_s):
        heartbeat = AgentStatus(time.time_ns() - age_s * 10**9, sender, True, 0, 0)
        return gatherer.submit(codec.Batch(sender, 1, Records(agents=[heartbeat])).in_columns())

    def take(batches):
        writes.append([batch.sender for batch in batches])
        return [{}] * len(batches)

    monkeypatch.setattr(ingest, "WRITE_EVERY_S", 600)
    monkeypatch.setattr(ingest, "LIVE_WITHIN_NS", 600 * 10**9)
    writes = []
    with closing(Gatherer(take)) as gatherer:
        submit("a", 0).result(60)
        assert not wait([submit("b", 0), submit("a", 0)], 0.2).done
        submit("behind", 900).result(60)
    assert writes == [["a"], ["b", "a", "behind"]]
