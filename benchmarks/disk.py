"""What a day of one replica's traffic leaves on disk, in every table, rollups included.

Each table is merged into the form of the large parts that hold nearly all of a day's rows.
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks import traffic
from benchmarks.figures import against
from laggard.collector.ingest import Intake, unpack_and_count
from laggard.collector.joining.joiner import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.records.times import HOUR, MINUTE
from laggard.runtime import codec
from laggard.runtime.config.flow_rules import FlowRules
from laggard.store import rolling
from laggard.store.database import Database
from laggard.store.schema.migrate import migrate
from laggard.store.schema.tables import BY_STORAGE

TARGET_GB = 5
DAY_S = 86_400
BY_THE_HOUR = ("rollup_hour", "digests", "seen")  # A minute of traffic fills their rows as an hour does.


def collect(database: Database, minutes: int) -> None:
    origin_ns = (time.time_ns() // HOUR - 2) * HOUR
    replica = traffic.Replica(0, minutes * MINUTE // 10**9, origin_ns)
    packed = [codec.pack(codec.Batch(replica.name, n, rows)) for n, rows in enumerate(replica.batches(), 1)]
    joiner, evaluator = Joiner(database, FlowRules()), Evaluator(database)
    for first in range(0, len(packed), 10):
        Intake(database).take_batches(list(map(unpack_and_count, packed[first : first + 10])))
    joiner.settle()
    while not evaluator.evaluate(everything=True):
        pass
    time.sleep(1)  # Rollups leave out the current second.
    rolling.roll_up(database)
    rolling.RollupUpdater(database).catch_up(rolling.stale(database, int(time.time())))
    [(requests, verdicts)] = database.rows("SELECT (SELECT count() FROM requests), (SELECT count() FROM verdicts)")
    if verdicts != requests:
        raise SystemExit(f"{requests} requests got {verdicts} verdicts")


def print_storage(database: Database, seconds: int) -> None:
    parts = "FROM system.parts WHERE active AND database = currentDatabase()"
    for (storage,) in database.rows(f"SELECT DISTINCT table {parts}"):
        database.command(f"ALTER TABLE {storage} MODIFY SETTING min_bytes_for_wide_part = 0")
        database.command(f"OPTIMIZE TABLE {storage} FINAL")
    print(f"{'Table':16}{'rows a second':>14}{'bytes a row':>13}{'MB a day':>10}")
    total = 0
    for storage, rows, size in database.rows(f"SELECT table, sum(rows), sum(bytes_on_disk) {parts} GROUP BY 1"):
        if storage in BY_STORAGE:
            table = BY_STORAGE[storage].name
            in_s = 3600 if table in BY_THE_HOUR else seconds
            total += size / in_s * DAY_S
            print(f"{table:16}{rows / in_s:14.1f}{size / rows:13.0f}{size / in_s * DAY_S / 1e6:10,.0f}")
    print(f"One replica stores {total / 1e9:.1f} GB a day; {against(total <= TARGET_GB * 1e9, f'{TARGET_GB} GB')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=2, help="Of traffic")
    parser.add_argument("--data", type=Path, help="Keep the store here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, closing(Database.embedded(args.data or Path(scratch))) as database:
        migrate(database)
        collect(database, args.minutes)
        print_storage(database, 60 * args.minutes)


if __name__ == "__main__":
    main()
