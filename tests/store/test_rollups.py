"""Rollups are worked out again from the requests, and count each once."""

import time
from dataclasses import replace

from laggard.records.rows import Pause, Records
from laggard.records.summary import TimeRange
from laggard.reports import stored
from laggard.runtime.codec import Batch
from laggard.store import notes, rolling
from laggard.store.write import write_batch
from tests.support.rows import NOW, request
from tests.support.stores import empty, roll_up_now, sizes, store_aged

ROWS = [request(f"r{number}", NOW + number, sources=["recorder"])[0] for number in range(3)]
BATCH = Batch("agent", 1, Records(ROWS, pauses=[Pause("api", "gc", NOW, NOW + 1)]))
COUNTED = ("requests", "rollup_minute", "rollup_hour")


def as_stored(database):
    return [database.rows(f"SELECT sum(samples) FROM {table} WHERE metric = 'e2e'")[0][0] for table in COUNTED[1:]]


def test_a_batch_counts_once_however_late_and_under_whatever_name_it_comes_again(database):
    store_aged(database, BATCH.records, 2)
    assert (sizes(database, *COUNTED), as_stored(database)) == ([3, 3, 3], [0, 0])
    roll_up_now(database)
    write_batch(database, replace(BATCH, sender="another", number=9))
    assert sizes(database, "pauses", *COUNTED) == [1, 3, 3, 3]
    roll_up_now(database)
    assert as_stored(database) == [3, 3]
    assert rolling.unrolled(database, TimeRange()).minutes == []


def test_equal_rows_of_one_batch_all_count(database):
    for _ in range(2):
        write_batch(database, Batch("agent", 1, Records(ROWS[:1] * 4)))
    assert sizes(database, *COUNTED) == [4, 4, 4]


def test_requests_that_join_an_hour_whose_own_have_expired_add_to_it(database):
    store_aged(database, BATCH.records, 2)
    roll_up_now(database)
    notes.put(database, notes.EXPIRED, int(time.time()) - 86_400)
    empty(database, "requests")
    for number in (4, 5):
        write_batch(database, Batch("import", 0, Records([replace(ROWS[0], id=f"late{number}")]), imported=True))
        assert sizes(database, *COUNTED[1:]) == [number] * 2
        assert stored.report(database, TimeRange())["requests"] == number
        roll_up_now(database)
        assert as_stored(database) == [number] * 2
