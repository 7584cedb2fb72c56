"""The collector's CPU from agents' batches to stored verdicts, beside bare Arrow inserts.

All of it runs in this process, so CPU time covers the store's threads and merges. HTTP is left to `soak`.
"""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As in a judge's process.

from benchmarks import traffic
from benchmarks.figures import against, spread
from laggard.collector.ingest import Intake, tune_interpreter, unpack_and_count
from laggard.collector.joining.joiner import Joiner
from laggard.collector.judging.evaluator import Evaluator
from laggard.records.groups import grouped
from laggard.runtime import codec
from laggard.runtime.config.flow_rules import FlowRules
from laggard.store import read
from laggard.store.database import Database
from laggard.store.embedded.engine import DEFAULT_CAPS, connect_embedded
from laggard.store.embedded.failed_writes import FailedWrites
from laggard.store.rolling import roll_up
from laggard.store.schema.migrate import migrate
from laggard.store.write import arrow_table

REPLICAS, ROUNDS, ROUND_S = 8, 3, 8
REQUESTS = REPLICAS * ROUND_S * traffic.REQUESTS_PER_S  # In a round.
STAGES = ("unpack", "store", "judge", "roll up")


def packed_seconds(origin_ns: int) -> list[tuple[bytes, ...]]:
    """For each second, each agent's batch."""
    replicas = (traffic.Replica(seed, ROUNDS * ROUND_S, origin_ns + seed * 37_000_001) for seed in range(REPLICAS))
    packed = [
        [codec.pack(codec.Batch(replica.name, number, rows)) for number, rows in enumerate(replica.batches(), 1)]
        for replica in replicas
    ]
    return list(zip(*packed, strict=True))


def cpu_s(database: Database, work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    while database.rows("SELECT 1 FROM system.merges LIMIT 1"):
        time.sleep(0.2)
    return time.process_time() - began


def collect(database: Database, joiner: Joiner, evaluator: Evaluator, seconds: list[tuple[bytes, ...]]) -> Counter:
    def store(batches: list[codec.Batch]) -> None:
        Intake(database).take_batches(batches)
        joiner.settle()

    def judge() -> None:
        while not evaluator.evaluate(everything=True):
            pass

    spent = Counter()
    for second in seconds:
        began = time.process_time()
        batches = list(map(unpack_and_count, second))
        spent["unpack"] += time.process_time() - began
        spent["store"] += cpu_s(database, partial(store, batches))
    spent["judge"] = cpu_s(database, judge)
    spent["roll up"] = cpu_s(database, partial(roll_up, database))
    return spent


def inserts(batches: list[bytes]) -> list[tuple[str, object]]:
    tables = defaultdict(list)
    for data in batches:
        for name, rows in codec.unpack(data).records.tables():
            tables[name] += rows
    return [(name, arrow_table(name, rows)) for name, rows in tables.items() if rows]


def insert_bare(database: Database, tables: list[tuple[str, object]]) -> float:
    return cpu_s(database, lambda: [database.insert(name, table) for name, table in tables])


def bare_round(database: Database, bare: Database, seconds: list[tuple[bytes, ...]]) -> tuple[float, float]:
    """CPU seconds with a second's batches in one insert a table, and with each batch by itself, from a sample."""
    unseen = "WHERE (end_ns, id) NOT IN (SELECT end_ns, id FROM bare.verdicts)"
    verdicts = grouped(read.select(database, "verdicts", unseen), lambda verdict: verdict.replica).values()
    verdicts_s = insert_bare(bare, [("verdicts", arrow_table("verdicts", rows)) for rows in verdicts])
    together_s = sum(insert_bare(bare, inserts(second)) for second in seconds)
    apart_s = insert_bare(bare, [table for data in seconds[-1] for table in inserts([data])]) * len(seconds)
    return together_s + verdicts_s, apart_s + verdicts_s


def main() -> None:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn")
    ) as elsewhere:  # Its memory is not the collector's.
        seconds = elsewhere.submit(packed_seconds, time.time_ns() - ROUNDS * ROUND_S * 10**9).result()
    tune_interpreter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Database.embedded(store := Path(scratch, "store"))) as database,
        closing(Database(partial(connect_embedded, store, DEFAULT_CAPS), "bare", "the peer's tables")) as bare,
    ):
        migrate(database)
        migrate(bare)
        joiner, evaluator, rounds, peers = Joiner(database, FlowRules()), Evaluator(database), [], []
        with FailedWrites(database, store):
            for first in range(0, len(seconds), ROUND_S):
                rounds.append(collect(database, joiner, evaluator, seconds[first : first + ROUND_S]))
                peers.append(bare_round(database, bare, seconds[first : first + ROUND_S]))
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        [(verdicts, from_steps)] = database.rows("SELECT count(), countIf(from_steps) FROM verdicts")
        if verdicts != ROUNDS * REQUESTS or from_steps < 0.99 * verdicts:
            raise SystemExit(f"{ROUNDS * REQUESTS} requests got {verdicts} verdicts, {from_steps} of them from steps")
        batch_kb = statistics.mean(len(data) for second in seconds for data in second) / 1000
        print(f"{REPLICAS} replicas at {traffic.REQUESTS_PER_S} requests/s, each sending {batch_kb:.0f} kB a second.")
        print(f"The median of {ROUNDS} rounds of {ROUND_S} s of that traffic, and their range:")
        for stage in STAGES:
            print(f"  {stage:8}{spread([spent[stage] / REQUESTS * 1e6 for spent in rounds], '.0f')} µs a request")
        print(f"Collector: {spread([REQUESTS / spent.total() for spent in rounds], ',.0f')} requests/s a core")
        for column, name in enumerate(("a second's batches together", "each batch by itself")):
            rates = [REQUESTS / peer[column] for peer in peers]
            ratios = [peer[column] / spent.total() for peer, spent in zip(peers, rounds, strict=True)]
            print(f"Bare inserts, {name}: {spread(rates, ',.0f')}; the collector has {spread(ratios, '.2f')} of that")
            if not column:
                print(f"  {against(statistics.median(ratios) >= 0.2, 'at least a fifth')}")
        print(f"Peak memory, the peer's included: {peak_mb:.0f} MB; {against(peak_mb < 800, 'under 800 MB')}")


if __name__ == "__main__":
    main()
