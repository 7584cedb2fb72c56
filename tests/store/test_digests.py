"""A digest makes a long range quicker, and never changes an answer."""

import time

import pytest

from laggard.records.selection import Selection
from laggard.records.summary import Summary, TimeRange
from laggard.runtime.codec import Batch
from laggard.store import estimators, read, rolling
from laggard.store.queries.summary import add_percentiles
from laggard.store.rolling import DAY_S, HOUR_S, Period
from laggard.store.write import revise, write_batch
from tests.support.rows import traffic
from tests.support.stores import empty, roll_up_now, storage

NOW_S = int(time.time())
FIRST_S = (NOW_S // DAY_S - 5) * DAY_S + 7 * HOUR_S
EVER = TimeRange()
PART = TimeRange((FIRST_S + 4000) * 10**9, (FIRST_S + 2 * DAY_S + 5000) * 10**9)


def store(database, number, count=400, start_s=FIRST_S):
    """A request every 11 minutes."""
    records = traffic(count, number, start_s * 10**9, every_ms=660_000)
    for index, row in enumerate(records.requests):
        row.id, row.replica, row.model = f"{number}-{index}", "ab"[index % 2], "xyz"[index % 3]
        row.outcome = "failed" if index % 50 == 7 else row.outcome
    write_batch(database, Batch("test", number, records))


def answer(database, span=EVER, **filters):
    summary = Summary()
    add_percentiles(database, span, Selection(**filters), summary)
    assert summary.from_rollups
    return summary


def mutate(database, table, change):
    database.command(f"ALTER TABLE {storage(database, table)} {change} SETTINGS mutations_sync = 2")


def catch_up(database):
    roll_up_now(database)
    for periods in rolling.stale(database, NOW_S):
        rolling.digest(database, periods)


@pytest.fixture(autouse=True)
def from_rollups(monkeypatch):
    monkeypatch.setattr(estimators, "EXACT_BELOW_ROWS", 1)


def test_every_range_and_filter_is_answered_as_without_them(database):
    store(database, 1)
    questions = [(span, filters) for span in (EVER, PART) for filters in ({}, {"model": "y"}, {"replica": "a"})]
    before = [answer(database, span, **filters) for span, filters in questions]
    catch_up(database)
    assert rolling.stale(database, NOW_S) == []
    assert [answer(database, span, **filters) for span, filters in questions] == before
    assert before[0].outcomes == {"completed": 392, "failed": 8}

    mutate(database, "rollup_hour", "UPDATE max_ms = 1e9 WHERE 1")
    assert answer(database, PART).latency == before[3].latency, "the digests were not read"


def test_late_rows_count_at_once_and_only_their_day_is_digested_again(database):
    store(database, 1)
    catch_up(database)
    late_s = FIRST_S + DAY_S
    store(database, 2, 3, late_s)
    at_once = answer(database)
    assert at_once.outcomes.total() == 403
    roll_up_now(database)
    [periods] = rolling.stale(database, NOW_S)
    assert set(periods) == {Period(HOUR_S, late_s), Period(DAY_S, late_s - late_s % DAY_S)}
    catch_up(database)
    assert (answer(database), rolling.stale(database, NOW_S)) == (at_once, [])


def test_a_withdrawn_request_leaves_the_digests(database):
    store(database, 1, 30)
    catch_up(database)
    failed = [row for row in read.page(database, "requests", EVER)[0] if row.outcome == "failed"]
    revise(database, "requests", failed, deleted=[True] * len(failed))
    assert answer(database).outcomes == {"completed": 29}
    catch_up(database)
    assert (answer(database).outcomes, rolling.stale(database, NOW_S)) == ({"completed": 29}, [])


def test_a_period_that_is_not_over_is_left_alone(database):
    store(database, 1, 3)
    roll_up_now(database)
    assert rolling.stale(database, FIRST_S + HOUR_S) == []
    [periods] = rolling.stale(database, FIRST_S + HOUR_S + rolling.SETTLED_S)
    assert list(periods) == [Period(HOUR_S, FIRST_S)]


def test_the_updater_catches_up_by_itself(database, monkeypatch):
    monkeypatch.setattr(rolling, "EVERY_S", 0.01)
    store(database, 1, 20)
    roll_up_now(database)
    deadline = time.monotonic() + 60
    with rolling.RollupUpdater(database):
        while rolling.stale(database, NOW_S):
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_digest_that_outlived_its_hours_is_not_read_nor_made_over_and_over(database, monkeypatch):
    store(database, 1, 30)
    catch_up(database)
    for table in ("rollup_hour", "rollup_minute"):
        mutate(database, table, "UPDATE stored = stored + 9 WHERE 1")
    assert rolling.stale(database, NOW_S), "as many rows as before, but other ones"

    for table in ("rollup_hour", "rollup_minute"):
        mutate(database, table, "DELETE WHERE model = 'x'")
    updater = rolling.RollupUpdater(database)
    updater.catch_up(rolling.stale(database, NOW_S))
    assert answer(database).outcomes.total() == 20
    assert rolling.stale(database, NOW_S) == []

    empty(database, "digests")  # As the disk cap may.
    monkeypatch.setattr(rolling, "digest", lambda *_: pytest.fail("it tried again"))
    still = rolling.stale(database, NOW_S)
    assert still
    updater.catch_up(still)
