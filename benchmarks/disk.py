"""What a day of one replica's traffic leaves on disk, in every table, beside what the last release leaves.

Each table is merged into the form of the large parts that hold nearly all of a day's rows. The traffic is that of
`collector`. It is shorter than a minute, so the minute rollups come out too large, if anything.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks import release, traffic
from benchmarks.figures import against
from laggard.collector.ingest import Intake, unpack_and_count
from laggard.collector.judging.evaluator import Evaluator
from laggard.records.times import HOUR
from laggard.runtime import codec
from laggard.store import rolling
from laggard.store.database import Database
from laggard.store.schema.migrate import migrate

TARGET_GB = 5
REPLICAS, SECONDS = 8, 24
BY_THE_HOUR = ("rollup_hour", "digests", "seen")  # These have as many rows after an hour as after a minute.
# The release's own benchmark of its collector, with a store that stays.
_COLLECT_IN_RELEASE = """
import sys
from benchmarks.collector import *
folder, origin_ns = Path(sys.argv[1]), int(sys.argv[2])
with closing(Database.embedded(folder / "store")) as database:
    migrate(database)
    with Inbox(database, parse_flow_rules({})) as inbox:
        with closing(Groups(folder / "groups", inbox.take_batch, unpack_and_count)) as groups:
            collect(database, groups, Evaluator(database), packed_seconds(origin_ns))
"""


class Size(NamedTuple):
    rows_per_s: float
    row_bytes: float

    @property
    def mb_a_day(self) -> float:
        return self.rows_per_s * self.row_bytes * rolling.DAY_S / 1e6


def collect(database: Database, origin_ns: int) -> None:
    migrate(database)
    replicas = [traffic.Replica(seed, SECONDS, origin_ns + seed * 37_000_001) for seed in range(REPLICAS)]
    sent = [[codec.pack(codec.Batch(it.name, n, rows)) for n, rows in enumerate(it.batches(), 1)] for it in replicas]
    evaluator = Evaluator(database)
    for second in zip(*sent, strict=True):
        Intake(database).take_batches(list(map(unpack_and_count, second)))
    while not evaluator.evaluate(everything=True):
        pass
    time.sleep(1)  # Rollups leave out the current second.
    rolling.roll_up(database)
    rolling.RollupUpdater(database).catch_up(rolling.stale(database, int(time.time())))


def sizes(database: Database) -> dict[str, Size]:
    """By table, for one replica."""
    [(requests, verdicts)] = database.rows("SELECT (SELECT count() FROM requests), (SELECT count() FROM verdicts)")
    if not requests == verdicts == REPLICAS * SECONDS * traffic.REQUESTS_PER_S:
        raise SystemExit(f"the store has {requests} requests and {verdicts} verdicts")
    parts = "FROM system.parts WHERE active AND database = currentDatabase() AND table != 'migrations'"
    for (storage,) in database.rows(f"SELECT DISTINCT table {parts}"):
        database.command(f"ALTER TABLE {storage} MODIFY SETTING min_bytes_for_wide_part = 0")
        database.command(f"OPTIMIZE TABLE {storage} FINAL")
    found = {}
    for storage, rows, size in database.rows(f"SELECT table, sum(rows), sum(bytes_on_disk) {parts} GROUP BY 1"):
        table = storage.removesuffix("_rows")
        found[table] = Size(rows / REPLICAS / (rolling.HOUR_S if table in BY_THE_HOUR else SECONDS), size / rows)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="Keep today's store here, and leave out the release")
    args, origin_ns, before = parser.parse_args(), (time.time_ns() // HOUR - 2) * HOUR, {}
    with tempfile.TemporaryDirectory() as scratch:
        if not args.data:
            command = [sys.executable, "-c", _COLLECT_IN_RELEASE, scratch, str(origin_ns)]
            subprocess.run(command, cwd=release.checkout(), env=release.environment(), check=True)
            with closing(Database.embedded(Path(scratch, "store"))) as database:
                before = sizes(database)
        with closing(Database.embedded(args.data or Path(scratch, "today"))) as database:
            collect(database, origin_ns)
            today = sizes(database)
    print(f"{'Table':16}{'rows a second':>14}{'bytes a row':>13}{'MB a day':>10}{'in the release':>16}")
    for table, size in sorted(today.items(), key=lambda pair: -pair[1].mb_a_day):
        was = f"{before[table].mb_a_day:16,.0f}" if table in before else ""
        print(f"{table:16}{size.rows_per_s:14.1f}{size.row_bytes:13.0f}{size.mb_a_day:10,.0f}{was}")
    today_gb, before_gb = (sum(size.mb_a_day for size in each.values()) / 1000 for each in (today, before))
    beside = f", {today_gb / before_gb:.2f} of the release's {before_gb:.1f} GB" if before else ""
    print(f"One replica stores {today_gb:.1f} GB a day{beside}; {against(today_gb <= TARGET_GB, f'{TARGET_GB} GB')}")


if __name__ == "__main__":
    main()
