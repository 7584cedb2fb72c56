import re
from pathlib import Path

import pytest

from lab.process import eventually
from laggard.errors import LaggardError
from laggard.records.rows import Pause, Records
from laggard.runtime.config.retention import FOLLOWS, KEPT, check_order, parse_retention
from laggard.store.schema.expiry import days_kept, set_retention
from tests.support.rows import traffic
from tests.support.stores import roll_up_now, sizes, store_aged


def records():
    return Records(traffic(10).requests, pauses=[Pause("engine", "gc", n, n) for n in range(10)])


def test_by_default_detail_expires_first_and_hours_last(database):
    days = days_kept(database)
    check_order(days, "defaults")
    assert days.keys() == {*KEPT, *FOLLOWS}
    page = (Path(__file__).parents[2] / "docs/deploy/clickhouse.md").read_text()
    listed = re.findall(r"(?m)^\|[^|]+\| (`.*`) \| (\d+) \|$", page)
    assert {table: int(n) for tables, n in listed for table in re.findall(r"\w+", tables)} == {t: days[t] for t in KEPT}

    tables = ("pauses", "requests", "rollup_minute", "rollup_hour")
    set_retention(database, {"requests": 1000, "rollup_minute": 1000, "rollup_hour": 1000})
    for age_days in (0, 5, 20, 40, 500):
        start_ns = 10**18 + age_days * 40 * 86_400 * 10**9  # A month each, since a rollup expires by the month.
        store_aged(database, Records(traffic(10, start_ns=start_ns).requests, pauses=records().pauses), age_days)
    roll_up_now(database)
    set_retention(database, {table: days[table] for table in tables})
    eventually(lambda: sizes(database, *tables) == [10, 20, 30, 40], what="the old rows to expire")


def test_a_change_applies_to_stored_rows_and_stays_until_it_is_named_again(database):
    store_aged(database, records(), 2)
    set_retention(database, {"pauses": 1, "requests": 30})
    set_retention(database, {})
    set_retention(database, {"steps": 2})
    assert [days_kept(database)[table] for table in ("pauses", "requests", "seen", "steps")] == [1, 30, 30, 2]
    expiry = (
        "SELECT intDiv(delete_ttl_info_max - max_time, 86400) FROM system.parts "
        "WHERE active AND database = currentDatabase() AND table LIKE 'requests%'"
    )
    eventually(lambda: set(database.rows(expiry)) <= {(30,)}, what="the stored requests to get their new date")
    eventually(lambda: sizes(database, "pauses", "requests") == [0, 10], what="the pauses to expire")

    with pytest.raises(LaggardError, match=r"requests \(30 days\) would outlive rollup_minute \(20\)"):
        set_retention(database, {"steps": 1, "rollup_minute": 20})
    assert days_kept(database)["steps"] == 2


def test_waits_are_kept_as_long_as_steps_until_they_are_given_other_days(database):
    set_retention(database, {table: 2 for table in KEPT if table != "waits"})  # All that the first release had.
    assert days_kept(database)["waits"] == 2
    set_retention(database, {"waits": 1})
    set_retention(database, {"steps": 2})
    assert days_kept(database)["waits"] == 1


@pytest.mark.parametrize("database", ["embedded"], indirect=True)
def test_a_change_rewrites_no_large_part(database):
    def files():
        [(path,)] = database.rows("SELECT path FROM system.parts WHERE active AND table = 'pauses_rows'")
        return path, {file.stat().st_ino for file in Path(path).glob("*.bin")}

    database.command("ALTER TABLE pauses_rows MODIFY SETTING min_bytes_for_wide_part = 0")
    store_aged(database, records(), 1)
    path, inodes = files()
    set_retention(database, {"pauses": 7})
    eventually(lambda: files()[0] != path, what="the part to get its new date")
    assert files()[1] == inodes


@pytest.mark.parametrize(
    ("value", "why"),
    [
        (30, "not a table of days"),
        ({"request": 30}, "unknown table 'request'; did you mean 'requests'"),
        ({"steps": 0}, "whole days from 1"),
        ({"steps": True}, "whole days from 1"),
        ({"steps": 10**6}, "whole days from 1"),
        ({"steps": 9, "rollup_hour": 8}, "raise retention.rollup_hour to 9"),
        ({"rollup_minute": 9, "rollup_hour": 8}, "raise retention.rollup_hour to 9"),
    ],
)
def test_a_bad_setting_is_refused(value, why):
    with pytest.raises(LaggardError, match=why):
        parse_retention(value, "retention")
