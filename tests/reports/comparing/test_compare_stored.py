from contextlib import closing

import msgspec
import numpy as np
import pytest

from laggard.collector.api.routes import QUESTIONS, Call
from laggard.records.latency import measure
from laggard.records.rows import Records, Verdict
from laggard.reports.timings.table import unpack
from laggard.runtime.codec import Batch
from laggard.store.database import Database
from laggard.store.queries import comparing
from laggard.store.schema.migrate import migrate
from laggard.store.write import write_batch
from tests.support.rows import NOW, request

COUNT, EVERY_NS = 3000, 10**9
FIRST = NOW - 2 * COUNT * EVERY_NS


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Version 2 queues for longer. It is on replica b all along, beside version 1 on replica a."""
    random, records = np.random.default_rng(0), Records()
    for n in range(COUNT):
        queue = (200 if n % 2 else 20) * random.lognormal(0, 0.1)
        labels = {"version": str(1 + n % 2)}
        row, _ = request(f"r{n}", FIRST + n * EVERY_NS, queue, replica="ab"[n % 2], labels=labels)
        ms = measure(row)["e2e"]
        records.requests.append(row)
        records.verdicts.append(Verdict(row.id, row.end_ns, 1, ms, ms - queue, ["queueing"], [queue], [0], [0]))
    with closing(Database.embedded(tmp_path_factory.mktemp("store"))) as database:
        migrate(database)
        write_batch(database, Batch("test", 1, records))
        yield lambda route, query: msgspec.json.decode(msgspec.json.encode(QUESTIONS[route](Call(database, query))))


@pytest.mark.parametrize(("key", "before", "after"), [("replica", "a", "b"), ("label.version", "1", "2")])
def test_two_selections_are_compared_with_their_causes(ask, key, before, after):
    found = ask("compare", {f"before.{key}": before, f"after.{key}": after})
    [cause] = found["causes"]
    assert (found["verdict"], found["after"]["requests"], cause["cause"]) == ("worse", COUNT / 2, "queueing")
    assert (cause["before_ms"], cause["after_ms"]) == pytest.approx((20, 200), rel=0.03)
    gaps = next(row for row in found["metrics"] if row["metric"] == "itl")
    assert (gaps["verdict"], gaps["after_ms"]) == ("unchanged", pytest.approx(10, rel=0.01))


def test_a_shared_filter_holds_for_both_ranges(ask):
    middle = str(FIRST + COUNT // 2 * EVERY_NS)
    found = ask("compare", {"replica": "a", "before.end_ns": middle, "after.start_ns": middle})
    assert (found["before"]["requests"], found["after"]["requests"]) == (COUNT / 4, COUNT / 4)
    assert found["verdict"] in ("unchanged", "inconclusive")
    assert found["causes"] == []


def test_an_empty_side_is_named(ask):
    assert ask("compare", {"after.replica": "z"})["summary"] == "Inconclusive: there are no requests after."


def test_a_large_range_is_read_in_stretches_from_end_to_end(ask, monkeypatch):
    monkeypatch.setattr(comparing, "SCANNED_ROWS", 1000)
    timings = unpack(ask("timings", {}), "the answer")
    steps_s = np.diff(timings.column("start_ms")).round() / 1000
    assert (timings.total, len(timings)) == (COUNT, pytest.approx(1000, rel=0.1))
    assert np.count_nonzero(steps_s > 1) == comparing.STRETCHES - 1
    assert steps_s.sum() > 0.98 * COUNT


def test_what_ifs_are_answered_from_the_store(ask):
    found = ask("whatif", {"fan_out": "2\n5", "without": "queueing"})
    assert ([each["calls"] for each in found["fan_out"]], found["hedge"]) == ([2, 5], [])
    assert found["without"][0]["p99_ms"]["e2e"]["without"] == pytest.approx(44)
