"""Percentiles by shape on a day of 10 million requests, and on 30 days of their rollups, beside the bare SQL.

The bare SQL is the same statements, sent again with nothing done to their answers.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.figures import against, spread
from benchmarks.large_store import DAY_NS, fill
from lab.process import eventually
from laggard.collector.api.routes import QUESTIONS
from laggard.records.times import HOUR
from laggard.runtime.config.settings import Settings
from laggard.store import rolling
from laggard.store.database import Database
from laggard.store.opening import opened
from laggard.store.schema.tables import SCHEMA

ROUNDS, DAYS = 7, 30
DRAWN_HOURS = 3  # Rolling up a whole day takes minutes.


def repeat(database: Database, hours: int) -> None:
    """Copies the hours that were filled in, back in time: their rows and minutes for a day, and their hours for all.

    The first copy has its minutes too, as the range begins there.
    """
    times = ("start", "submitted", "first_scheduled", "first_token", "last_token", "frontend_done", "end")
    of_rows = ", ".join(f"{name}_ns - back * {HOUR} AS {name}_ns" for name in times)
    of_periods = "period - toIntervalHour(back) AS period"
    in_day, in_all = range(hours, 24, hours), range(hours, DAYS * 24, hours)
    for table, moved, backs in (
        ("requests", f"{of_rows}, concat(id, '-', back) AS id", in_day),
        ("rollup_minute", of_periods, [*in_day, in_all[-1]]),
        ("rollup_hour", of_periods, in_all),
    ):
        for back in backs:  # A row that says it was moved is not rolled up again.
            database.command(
                f"INSERT INTO {SCHEMA[table].storage} WITH {back} AS back "
                f"SELECT * REPLACE ({moved}, 'copy' AS moved_from) "
                f"FROM (SELECT * FROM {table} WHERE moved_from = '')"
            )


def digest_all(database: Database) -> None:
    """As a collector does in the background."""
    rolling.RollupUpdater(database).catch_up(rolling.stale(database, int(time.time())))


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def compare(database: Database, question: str, query: dict[str, str], most_s: float) -> str:
    def ask() -> None:
        msgspec.json.encode(QUESTIONS[question](database, query))

    statements, rows = [], database.rows
    database.rows = lambda sql, **parameters: statements.append(partial(rows, sql, **parameters)) or statements[-1]()
    ask()
    del database.rows
    ours, bare = zip(*((seconds(ask), sum(map(seconds, statements))) for _ in range(ROUNDS)), strict=True)
    took_s, bare_s = statistics.median(ours), statistics.median(bare)
    beside = against(took_s <= max(1.5 * bare_s, bare_s + 0.05), "1.5 times that, or 50 ms more")
    return f"{spread(ours, '.2f')} s; {against(took_s < most_s, f'{most_s} s')}. Bare: {spread(bare, '.2f')}; {beside}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=10_000_000)
    parser.add_argument("--data", type=Path, help="Keep the store here, and fill it only if it is new")
    parser.add_argument("--whole", action="store_true", help="Add verdicts, ranks and GPUs, and time the whole report")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, opened(Settings(data=str(args.data or scratch))) as database:
        if not database.rows("SELECT 1 FROM requests LIMIT 1"):
            hours = 24 if args.whole else DRAWN_HOURS
            fill(database, args.requests, lambda _done: None, hours)
            repeat(database, hours)
        print(f"Digesting what was new took {seconds(partial(digest_all, database)):.0f} s")
        time.sleep(10)  # Until their merges have begun.
        eventually(lambda: not database.rows("SELECT 1 FROM system.merges"), 300)
        [(first_ns, last_ns)] = database.rows("SELECT min(end_ns), max(end_ns) FROM requests")
        for name, start_ns, most_s in (
            (f"{args.requests:,} requests", first_ns, 1),
            (f"{DAYS} days of rollups", last_ns - DAYS * DAY_NS, 0.2),
        ):
            query = {"start_ns": str(start_ns), "end_ns": str(last_ns + 1)}
            print(f"{name}, one latency by shape: {compare(database, 'latency', query | {'metric': 'ttft'}, most_s)}")
            print(f"{name}, every latency by shape: {compare(database, 'latency', query, most_s)}")
        if args.whole:
            whole = [seconds(partial(QUESTIONS["report"], database, query)) for _ in range(3)]
            print(f"The whole report on that, with causes, ranks, GPUs and flows: {spread(whole, '.1f')} s")


if __name__ == "__main__":
    main()
