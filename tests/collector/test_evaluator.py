import time
from contextlib import closing
from types import SimpleNamespace

import pyarrow as pa
import pytest

from laggard.codec import Batch
from laggard.collector import evaluator
from laggard.collector.evaluator import Evaluator
from laggard.collector.pressure import Pressure
from laggard.records.rows import Records, Request
from laggard.records.summary import TimeRange
from laggard.store import awaiting, notes, read
from laggard.store.database import Database, StoreError
from laggard.store.migrate import migrate
from laggard.store.write import arrow_table, write_batch
from tests.support.engine_model import Engine
from tests.support.rows import NOW


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with closing(Database.embedded(tmp_path_factory.mktemp("store"))) as database:
        migrate(database)
        yield database


@pytest.fixture
def database(store):
    yield store
    for table in ("requests", "verdicts", "notes"):
        store.command(f"TRUNCATE TABLE {table}")


def stored_ago(database, **ages_s):
    """A request of each name."""
    rows = [Request(name, NOW - age_s * 10**9 - 10**6, NOW - age_s * 10**9) for name, age_s in ages_s.items()]
    stamps = pa.array([int(time.time()) - age_s for age_s in ages_s.values()], pa.uint32())
    database.insert("requests", arrow_table("requests", rows).append_column("stored", stamps), repr(rows))


def judged(database):
    return [name for (name,) in database.rows("SELECT id FROM verdicts ORDER BY id")]


def test_new_requests_go_before_those_of_an_outage_and_all_are_judged_once(database, monkeypatch):
    monkeypatch.setattr(awaiting, "SHIFT_REQUESTS", 1)
    stored_ago(database, a=90_000, b=9000, c=900, d=0)
    judge = Evaluator(database)
    assert (judge.evaluate(), judged(database)) == (False, ["c", "d"])
    stored_ago(database, e=0)
    assert (judge.evaluate(), judged(database)) == (False, ["b", "c", "d", "e"])
    restarted = Evaluator(database)
    while not restarted.evaluate():
        pass
    assert judged(database) == list("abcde")


def test_a_restart_goes_on_from_the_oldest_that_was_left(database, monkeypatch):
    monkeypatch.setattr(awaiting, "SHIFT_REQUESTS", 1)
    monkeypatch.setattr(evaluator, "NOTE_EVERY_S", 0)
    stored_ago(database, a=9000, b=900)
    assert not Evaluator(database).evaluate()
    assert int(notes.latest(database, evaluator.NOTE)[0]) == pytest.approx(time.time() - 9000, abs=200)
    stored_ago(database, before_the_note=90_000)
    restarted = Evaluator(database)
    while not restarted.evaluate():
        pass
    assert judged(database) == ["a", "b"]


def test_a_write_that_lands_after_it_was_given_up_is_not_repeated(database, monkeypatch):
    def times_out(*arguments):
        late.append(arguments)
        raise StoreError("no answer")

    stored_ago(database, once=0)
    judge, late = Evaluator(database), []
    with monkeypatch.context() as patched, pytest.raises(StoreError):
        patched.setattr(database, "insert", times_out)
        judge.evaluate()
    assert judge.evaluate()
    database.insert(*late[0])
    assert judged(database) == ["once"]


def test_more_than_a_window_in_one_second_and_the_last_nanosecond_are_judged(database, monkeypatch):
    monkeypatch.setattr(evaluator, "MAX_REQUESTS", 2)
    rows = [Request(f"r{n}", NOW, NOW + 1) for n in range(5)] + [Request("z", 2**63 - 9, 2**63 - 1)]
    write_batch(database, Batch("crowd", 1, Records(rows)))
    judge = Evaluator(database)
    while not judge.evaluate():
        pass
    assert judged(database) == [row.id for row in rows]


def test_a_judges_process_gives_the_same_verdicts(database, monkeypatch):
    monkeypatch.setattr(evaluator, "MOST_IN_THREAD", 0)
    write_batch(database, Batch("engine", 1, Engine(seconds=2).run()))
    assert Evaluator(database).evaluate()
    here = read.page(database, "verdicts", TimeRange())[0]
    database.command("TRUNCATE TABLE verdicts")
    monkeypatch.setattr("laggard.collector.judging.diagnose", None)  # Only another process can succeed now.
    judge = Evaluator(database, judges=1)
    with closing(judge._judges):
        assert judge.evaluate()
    assert read.page(database, "verdicts", TimeRange())[0] == here
    assert all(verdict.from_steps for verdict in here)


@pytest.mark.parametrize(("answered_after_s", "gives_way"), [(0.1, False), (5, True)])
def test_verdicts_give_way_only_to_slow_ingest(answered_after_s, gives_way):
    pressure, waits = Pressure(), []
    for _ in range(2):
        pressure.answered("agent", answered_after_s)
    pressure.give_way(SimpleNamespace(wait=lambda seconds: waits.append(seconds) or True))
    assert bool(waits) == gives_way
