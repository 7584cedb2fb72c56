"""Three collectors on one server. Any takes any batch, and the one with --evaluate catches up."""

import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from urllib.request import urlopen

from lab.process import eventually
from laggard.records.rows import PROXY, Process, Records, Request
from laggard.runtime import codec
from laggard.store.database import Database
from tests.support.probes import lone_collector
from tests.support.rows import request


@contextmanager
def collector(url, data, *flags):
    with lone_collector(data, "--clickhouse", url, *flags) as (client, _):
        yield client


def test_any_collector_takes_any_batch_and_the_evaluating_one_catches_up(server_url, tmp_path):
    url, now_ns = f"{server_url}/test_{uuid.uuid4().hex}", time.time_ns() - 5 * 10**9

    def call(number):
        engine = request(f"cmpl-{number}", now_ns + number * 10**8, sources=["recorder"], replica="pod")[0]
        seen = Request(engine.id, engine.start_ns - 9, engine.end_ns + 9, observer="client", sources=["proxy"])
        for side, row in enumerate((seen, engine)):
            batch = codec.Batch("agent", 2 * number + side, Records([row], processes=[Process(now_ns, PROXY)]))
            takers[side].send(codec.pack(batch))
            takers[1 - side].send(codec.pack(batch))

    def judged(count):
        sql = "SELECT id, sources FROM requests WHERE (id, end_ns) IN (SELECT id, end_ns FROM verdicts) ORDER BY id"
        joined = [(f"cmpl-{number}", ["recorder", "proxy"]) for number in range(count)]
        eventually(lambda: database.rows(sql) == joined and database.rows("SELECT count() FROM verdicts") == [(count,)])

    with ExitStack() as running, closing(Database.server(url)) as database:
        takers = [running.enter_context(collector(url, tmp_path / name)) for name in "ab"]
        running.callback(database.command, f"DROP DATABASE {url.rpartition('/')[2]}")
        assert takers[0].get("alerts")["evaluator"] is None
        for number in range(2):
            call(number)  # While nobody evaluates.
            with collector(url, tmp_path / "evaluator", "--evaluate", "--slo", "ttft p99 < 1s for 5m"):
                judged(number + 1)
                alerts = eventually(lambda: (said := takers[1].get("alerts"))["evaluator"] and said)
        assert alerts["objectives"] == ["ttft p99 < 1s for 5m"]
        assert [taker.get("report")["requests"] for taker in takers] == [2, 2]
        with urlopen(f"{takers[0].url}/metrics") as page:
            assert b"laggard_store_up" not in (text := page.read()) and b"laggard_rows_received" in text
    assert not (tmp_path / "a").exists()
