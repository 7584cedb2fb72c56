"""The embedded store's caps."""

import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from laggard.records.rows import Pause, Records
from laggard.runtime.codec import Batch
from laggard.runtime.config.retention import EVENTS
from laggard.runtime.config.settings import Settings
from laggard.store import inbox
from laggard.store.database import Database, StoreError
from laggard.store.embedded import disk_cap
from laggard.store.embedded.disk_cap import TRIM_FROM, DiskCap
from laggard.store.embedded.engine import DEFAULT_CAPS
from laggard.store.opening import opened
from laggard.store.schema.migrate import migrate
from laggard.store.schema.tables import SCHEMA
from laggard.store.write import write_batch
from tests.support.rows import traffic
from tests.support.stores import sizes, store_aged

TABLES = ("pauses", "requests", "rollup_minute", "rollup_hour")
HELD = "SELECT sum(bytes_on_disk + 4096 * files) FROM system.parts WHERE active AND database = currentDatabase()"


@pytest.fixture
def database(tmp_path):
    with closing(Database.embedded(tmp_path)) as database:
        migrate(database)
        yield database


def test_within_one_partition_detail_goes_first_and_rollups_last(database, tmp_path, monkeypatch):
    database.command("SYSTEM STOP MERGES")
    for n in range(3):
        pauses = [Pause("engine", "gc", 10 * n + each, 99) for each in range(10)]
        write_batch(database, Batch("test", n, Records(traffic(10, n).requests, pauses=pauses)))
    inbox.keep(database, [inbox.View(traffic(1).requests[0])])
    time.sleep(1)  # The requests of this very second are not dropped.
    history, first_pauses = [sizes(database, *TABLES)], []
    monkeypatch.setattr(disk_cap, "TRIM_TO", TRIM_FROM)  # A part at a time.
    while any(history[-1]):
        [(held,)] = database.rows(HELD)
        DiskCap(database, tmp_path, held / TRIM_FROM - 1).trim()
        history.append(sizes(database, *TABLES))
        first_pauses += database.rows("SELECT min(start_ns) FROM pauses HAVING count() > 0")
    assert first_pauses == [(10,), (20,)]
    for left in history:
        assert all(after == 30 for before, after in pairwise(left) if before), history
    dropped = (
        "SELECT source, sum(`count`), sum(requests) FROM drops WHERE stage = 'store' AND source < 'rollup' GROUP BY 1"
    )
    assert sorted(database.rows(dropped)) == [("pauses", 30, 0), ("requests", 30, 30)]

    DiskCap(database, tmp_path, 1).trim()
    assert sizes(database, "inbox") == [1]
    with pytest.raises(StoreError, match=r"at its cap .* raise store_gb"):
        write_batch(database, Batch("test", 9, traffic(10)))
    DiskCap(database, tmp_path, 10**9).trim()
    assert write_batch(database, Batch("test", 9, traffic(10)))["requests"] == 10


def test_detail_that_verdicts_still_need_outlasts_old_requests(database, tmp_path):
    store_aged(database, Records(traffic(3000).requests), 1)
    store_aged(database, Records(pauses=[Pause("engine", "gc", 1, 2)]), 0)
    [(held,)] = database.rows(HELD)
    DiskCap(database, tmp_path, held / TRIM_FROM - 1).trim()
    assert sizes(database, *TABLES) == [1, 0, 3000, 3000]


def test_a_question_past_the_memory_cap_is_refused_and_ingest_lives_on(tmp_path):
    # The cap is on a whole process, and this one still holds memory from the stores of earlier tests.
    script = "import sys; from tests.store.test_caps import with_little_memory; with_little_memory(sys.argv[1])"
    ran = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr


def with_little_memory(folder):
    with closing(Database.embedded(Path(folder), DEFAULT_CAPS._replace(memory_bytes=400 * 10**6))) as database:
        migrate(database)
        with pytest.raises(StoreError, match="ran out of memory; ask about a shorter time, or raise store_memory_mb"):
            database.rows("SELECT length(groupArray(number)) FROM numbers(100000000)")
        assert write_batch(database, Batch("test", 1, traffic(10)))["requests"] == 10


def test_a_full_disk_refuses_for_now_also_after_a_restart(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=20m small "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    ran = subprocess.run(
        [*mounted, sys.executable, "-m", "tests.store.test_caps", tmp_path], capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stderr


def on_a_small_disk(folder):
    def write(database, number):
        write_batch(database, Batch("test", number, Records(traffic(10, number).requests)))

    def fill():
        with suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    assert shutil.disk_usage(folder).total < 10**8
    settings, filler = Settings(data=str(folder)), folder / "filler"
    with opened(settings) as database:
        write(database, 1)
        fill()
        with pytest.raises(StoreError, match="is full; make room"):
            write(database, 2)
        database.check_room = None  # As when the disk fills between the look and the insert.
        with pytest.raises(StoreError, match="has room"):
            write(database, 2)
        filler.unlink()
        write(database, 2)
    fill()
    with opened(settings) as database:
        assert sizes(database, *TABLES[1:]) == [20] * 3
        fill()
        with pytest.raises(StoreError, match="is full; make room"):
            write(database, 3)
        filler.unlink()
        for number in (2, 3):
            write(database, number)
        assert sizes(database, *TABLES[1:]) == [30] * 3


def test_the_cap_can_trim_every_table_but_those_of_events():
    blank = dict.fromkeys(disk_cap.TablePart._fields, 1)
    parts = [disk_cap.TablePart(**blank | {"table": t, "latest_s": s}) for t in SCHEMA for s in (1, 10**9)]
    assert {part.table for part in disk_cap._first_to_go(parts)} == {*SCHEMA} - {*EVENTS, "notes"}


if __name__ == "__main__":
    on_a_small_disk(Path(sys.argv[1]))
