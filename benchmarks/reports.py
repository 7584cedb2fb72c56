"""Answers on a day of 10 million requests and on 30 days of their rollups, in turns with the last release's.

Each has a store of its own with the same made-up rows. The bare SQL is today's statements, sent again with nothing
done to their answers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec

from benchmarks import release
from benchmarks.figures import against, spread
from benchmarks.large_store import DAY_NS, fill
from lab.process import eventually
from laggard.collector.api.routes import QUESTIONS, Call
from laggard.records.times import HOUR
from laggard.runtime.config.settings import Settings
from laggard.store import rolling
from laggard.store.database import Database
from laggard.store.opening import opened
from laggard.store.schema.tables import SCHEMA

ROUNDS, DAYS = 7, 30
DRAWN_HOURS = 3  # Rolling up a whole day takes minutes.
# Or memory runs out.
_IN_BLOCKS = (
    "SETTINGS max_block_size = 8192, min_insert_block_size_bytes = 40000000, max_threads = 1, max_memory_usage = 0"
)
# Each line's question, its days, its other parameters, and the most of the release's time that it should take.
ASKED = {
    "A day, one latency by shape": ("latency", 1, {"metric": "ttft"}, None),
    "A day, every latency by shape": ("latency", 1, {}, None),
    f"{DAYS} days of rollups, one latency": ("latency", DAYS, {"metric": "ttft"}, 0.5),
    f"{DAYS} days of rollups, every latency": ("latency", DAYS, {}, 0.5),
    "A day, ranks and GPUs": ("fleet", 1, {}, 0.5),
    "A day, the overview": ("overview", 1, {}, None),
    "A day, the whole report": ("report", 1, {}, None),
}
# Fills the release's store with its own benchmark's code, and then gives the seconds for each question that it is sent.
_IN_RELEASE = """
import json, sys
from benchmarks.reports import *
with opened(Settings(data=sys.argv[1])) as database:
    if not database.rows("SELECT 1 FROM requests LIMIT 1"):
        fill(database, int(sys.argv[2]), bool, DRAWN_HOURS)
        repeat(database, DRAWN_HOURS)
        database.command = lambda sql, run=database.command: sql.startswith("INSERT INTO requests") or run(sql)
        fill(database, int(sys.argv[2]), bool)  # The other tables, which it has only for a whole day.
        del database.command
        digest_all(database)
        time.sleep(10)
    eventually(lambda: not database.rows("SELECT 1 FROM system.merges"), 1800)
    print(database.rows("SELECT max(end_ns) FROM requests")[0][0], flush=True)
    for question, query in map(json.loads, sys.stdin):
        print(seconds(lambda: msgspec.json.encode(QUESTIONS[question](database, query))), flush=True)
"""


def repeat(database: Database, hours: int) -> None:
    """Copies the hours that were filled in, back in time: their rows and minutes for a day, and their hours for all.

    The first copy has its minutes too, as the range begins there.
    """
    of_rows = f"start_ns - back * {HOUR} AS start_ns, end_ns - back * {HOUR} AS end_ns, concat(id, '-', back) AS id"
    of_periods = "period - toIntervalHour(back) AS period"
    in_day, in_all = range(hours, 24, hours), range(hours, DAYS * 24, hours)
    for table, moved, backs in (
        ("requests", of_rows, in_day),  # Its marks are stored as distances from those two.
        ("rollup_minute", of_periods, [*in_day, in_all[-1]]),
        ("rollup_hour", of_periods, in_all),
    ):
        storage = SCHEMA[table].storage
        for back in backs:  # A row that says it was moved is not rolled up again.
            database.command(
                f"INSERT INTO {storage} WITH {back} AS back SELECT * REPLACE ({moved}, 'copy {back}' AS moved_from) "
                f"FROM (SELECT * FROM {storage} FINAL WHERE moved_from = '' AND NOT deleted) {_IN_BLOCKS}"
            )


def prepare(database: Database, requests: int) -> int:
    """Returns the end of the last request."""
    if not database.rows("SELECT 1 FROM requests LIMIT 1"):
        fill(database, requests, lambda _done: None, DRAWN_HOURS)
        repeat(database, DRAWN_HOURS)
    if stale := rolling.stale(database, int(time.time())):
        print(f"Digesting took {seconds(partial(rolling.RollupUpdater(database).catch_up, stale)):.0f} s")
        time.sleep(10)  # Until their merges have begun.
    eventually(lambda: not database.rows("SELECT 1 FROM system.merges"), 1800)
    return database.rows("SELECT max(end_ns) FROM requests")[0][0]


@contextmanager
def in_release(data: Path, requests: int) -> Iterator[Callable[[str, int, dict[str, str]], float]]:
    """Gives a function that has a question answered there, and returns its seconds."""
    command, pipes = [sys.executable, "-c", _IN_RELEASE, data, str(requests)], subprocess.PIPE
    place = {"cwd": release.checkout(), "env": release.environment()}
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, **place) as process:
        last_ns = []

        def ask(question: str, days: int, more: dict[str, str]) -> float:
            last_ns[:] = last_ns or [int(process.stdout.readline())]
            print(json.dumps([question, last_days(last_ns[0], days) | more]), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield ask


def last_days(last_ns: int, days: int) -> dict[str, str]:
    return {"start_ns": str(last_ns - days * DAY_NS), "end_ns": str(last_ns + 1)}


def seconds(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def in_turns(database: Database, question: str, query: dict[str, str], before: Callable[[], float], rounds: int):
    """The seconds of each round: today's, its bare SQL's and the release's."""

    def ask() -> None:
        msgspec.json.encode(QUESTIONS[question](Call(database, query)))

    before()
    statements, rows = [], database.rows
    database.rows = lambda sql, **parameters: statements.append(partial(rows, sql, **parameters)) or statements[-1]()
    ask()
    del database.rows
    return zip(*((seconds(ask), sum(map(seconds, statements)), before()) for _ in range(rounds)), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=10_000_000)
    parser.add_argument("--data", type=Path, help="Keep the stores here, and fill them only if they are new")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        in_release((data := Path(args.data or scratch).absolute()) / "release", args.requests) as ask_release,
        opened(Settings(data=str(data / "today"))) as database,
    ):
        last_ns = prepare(database, args.requests)
        print(f"{args.requests:,} requests a day. Seconds, as the median of {args.rounds} rounds and their range:")
        for name, (question, days, more, most) in ASKED.items():
            query, before = last_days(last_ns, days) | more, partial(ask_release, question, days, more)
            ours, bare, theirs = in_turns(database, question, query, before, args.rounds)
            ratio = statistics.median(now / was for now, was in zip(ours, theirs, strict=True))
            print(f"{name}: {spread(ours, '.2f')}, bare SQL {statistics.median(bare):.2f}", end=". ")
            verdict = f"; {against(ratio <= most, f'at most {most}')}" if most else ""
            print(f"The release: {spread(theirs, '.2f')}, and today is {ratio:.2f} of that{verdict}", flush=True)


if __name__ == "__main__":
    main()
