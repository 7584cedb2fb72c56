"""One collector in `benchmarks.collector`: this source's or the release's, whichever `import laggard` gives.

It reads commands from its input, and answers each with the CPU time that it took, by stage. That of the store's threads
and merges counts, and so does its judge's. Traffic is played as fast as it is taken, on a clock of its own.
"""

import json
import pickle
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

from laggard.collector.ingest import tune_interpreter, unpack_and_count
from laggard.store import read
from laggard.store.database import Database
from laggard.store.write import arrow_table

PASS_S = 3


class Release:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        from laggard.collector.evaluator import Evaluator
        from laggard.collector.groups import Groups
        from laggard.collector.inbox import Inbox
        from laggard.flow_rules import parse_flow_rules
        from laggard.store.failed_writes import FailedWrites
        from laggard.store.migrate import migrate

        from laggard import codec

        self.codec, self.database = codec, stack.enter_context(closing(Database.embedded(folder / "store")))
        migrate(self.database)
        stack.enter_context(FailedWrites(self.database, folder / "store"))
        inbox = stack.enter_context(Inbox(self.database, parse_flow_rules({})))
        self._groups = stack.enter_context(closing(Groups(folder / "groups", inbox.take_batch, unpack_and_count)))
        self._evaluator = Evaluator(self.database, judges=1)

    def store(self, batches: list, packed: list[bytes]) -> None:
        for stored in [self._groups.submit(batch, data, False) for batch, data in zip(batches, packed, strict=True)]:
            stored.result()

    def judge(self, _now_ns: int) -> None:
        while not self._evaluator.evaluate():
            pass

    def roll_up(self) -> None:
        """Its views do that as it stores."""


class Today:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        from laggard.collector.ingest import Intake
        from laggard.collector.joining.joiner import Joiner
        from laggard.collector.judging import agenda
        from laggard.collector.judging.evaluator import Evaluator
        from laggard.runtime import codec
        from laggard.runtime.config.flow_rules import FlowRules
        from laggard.store.embedded.engine import DEFAULT_CAPS, connect_embedded
        from laggard.store.embedded.failed_writes import FailedWrites
        from laggard.store.rolling import roll_up
        from laggard.store.schema.migrate import migrate

        self.codec, self.database = codec, stack.enter_context(closing(Database.embedded(folder / "store")))
        connect = partial(connect_embedded, folder / "store", DEFAULT_CAPS)
        self.bare = stack.enter_context(closing(Database(connect, "bare", "the peer's tables")))
        migrate(self.database)
        migrate(self.bare)
        stack.enter_context(FailedWrites(self.database, folder / "store"))
        self._now_ns, self.roll_up = 0, partial(roll_up, self.database)
        agenda.time = SimpleNamespace(time_ns=lambda: self._now_ns, monotonic=lambda: self._now_ns / 1e9)
        self._intake, self._joiner = Intake(self.database), Joiner(self.database, FlowRules())
        self._evaluator = Evaluator(self.database, judges=1)

    def store(self, batches: list, _packed: list[bytes]) -> None:
        self._intake.take_batches(batches)
        self._joiner.settle()

    def judge(self, now_ns: int) -> None:
        self._now_ns = now_ns
        while not self._evaluator.evaluate():
            pass


def used_s() -> float:
    return time.process_time() + sum(sum(judge.cpu_times()[:2]) for judge in psutil.Process().children())


def cpu_s(database: Database, work: Callable[[], object]) -> float:
    began = used_s()
    work()
    while database.rows("SELECT 1 FROM system.merges LIMIT 1"):
        time.sleep(0.05)
    return used_s() - began


def warm_up(side: Release | Today, seconds: list[list[bytes]], until_ns: int) -> None:
    for first in range(0, len(seconds), 4 * PASS_S):
        packed = [data for second in seconds[first : first + 4 * PASS_S] for data in second]
        side.store(list(map(unpack_and_count, packed)), packed)
        side.judge(until_ns - max(0, len(seconds) - first - 4 * PASS_S) * 10**9)
    cpu_s(side.database, side.roll_up)


def collect(side: Release | Today, seconds: list[list[bytes]], until_ns: int) -> Counter:
    """As live traffic is: stored each second, and judged every three."""
    spent, [(before,)] = Counter(), side.database.rows("SELECT count() FROM verdicts")
    for left_s, packed in zip(reversed(range(len(seconds))), seconds, strict=True):
        began = time.process_time()
        batches = list(map(unpack_and_count, packed))
        spent["unpack"] += time.process_time() - began
        spent["store"] += cpu_s(side.database, partial(side.store, batches, packed))
        if left_s % PASS_S == 0:
            spent["judge"] += cpu_s(side.database, partial(side.judge, until_ns - left_s * 10**9))
    [(after, without_steps)] = side.database.rows("SELECT count(), countIf(NOT from_steps) FROM verdicts")
    spent.update(verdicts=after - before, without_steps=without_steps)
    return spent


def insert_bare(side: Today, seconds: list[list[bytes]], until_ns: int) -> Counter:
    """The same rows and their verdicts, as ready Arrow tables: one insert a table each second, or each pass."""
    tables = []
    for left_s, packed in zip(reversed(range(len(seconds))), seconds, strict=True):
        rows = defaultdict(list)
        for name, own in (pair for data in packed for pair in side.codec.unpack(data).records.tables()):
            rows[name] += own
        if left_s % PASS_S == 0:
            end_ns = until_ns - (left_s + PASS_S) * 10**9
            ended = f"WHERE end_ns >= {end_ns - PASS_S * 10**9} AND end_ns < {end_ns}"
            rows["verdicts"] = read.select(side.database, "verdicts", ended)
        tables += [(name, arrow_table(name, own)) for name, own in rows.items() if own]
    return Counter(bare=cpu_s(side.bare, lambda: [side.bare.insert(name, table) for name, table in tables]))


def main() -> None:
    tune_interpreter()
    origin_ns, seconds = pickle.loads(Path(sys.argv[2]).read_bytes())
    with ExitStack() as stack:
        side = globals()[sys.argv[1]](stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        for line in sys.stdin:
            command, first, stop = json.loads(line)
            # As its own agent would have packed them.
            packed = [[side.codec.pack(side.codec.unpack(data)) for data in second] for second in seconds[first:stop]]
            if command == "roll up":
                answer = {command: cpu_s(side.database, side.roll_up)}
            else:
                work = {"warm up": warm_up, "collect": collect, "insert bare": insert_bare}[command]
                answer = work(side, packed, origin_ns + stop * 10**9)
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
