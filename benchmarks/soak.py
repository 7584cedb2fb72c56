"""Feeds a real collector for long, and fails unless it keeps up, judges, stays flat in memory and counts each row once.

With --past-limit it gets more than it can judge, and must still judge the whole tail.
"""

import argparse
import contextlib
import math
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from contextlib import closing
from itertools import combinations
from pathlib import Path

import psutil

from benchmarks.figures import spread
from benchmarks.loop import Lap
from lab.process import LAGGARD, clean_environment, eventually, free_port
from laggard.errors import LaggardError
from laggard.records.summary import TimeRange
from laggard.runtime.client import Client, Unavailable
from laggard.store.database import Database
from laggard.store.rolling import unrolled

LAPS = 3  # Different ones. Replicas share them.
READ_EVERY_S, RETRY_S = 60, 0.5
RATE, RATE_PAST_LIMIT, RATE_OF_REPLICA = 3000, 4000, 400
WARM_UP = 0.25  # Of the run.
STRETCH_S = 30
FLAT_MB_A_MINUTE = 3
MIN_RATE, MIN_JUDGED = 0.98, 0.99
TAIL = 0.99  # The percentile of end-to-end latency from which a request is in it.
VERDICT_WITHIN_S = 30  # Requests that were stored in the run's last so many seconds need none yet.


class Agent(threading.Thread):
    """Sends a batch a second, one at a time, and again until it is taken."""

    def __init__(self, url: str, lap: Lap, index: int, options: argparse.Namespace, start_s: float) -> None:
        super().__init__(daemon=True)
        self._client, self._lap, self._index, self._options = Client(url, 30), lap, index, options
        self._start_s = start_s + index / options.replicas
        self.stored, self.refusals, self.rejected = Counter(), 0, 0

    def run(self) -> None:
        options, start_ns = self._options, int(self._start_s * 1e9)
        for number in range(options.seconds):
            time.sleep(max(0, self._start_s + number + 1 - time.time()))
            if time.time() > self._start_s + options.seconds + 2:
                return
            data = self._lap.batch(number, self._index, options.replicas, start_ns, options.tenants)
            while True:
                try:
                    answer = self._client.send(data)
                    break
                except Unavailable:
                    self.refusals += 1
                    time.sleep(RETRY_S)
            self.stored.update(answer["stored"])
            self.rejected += answer["rejected"]


class Reader(threading.Thread):
    def __init__(self, url: str) -> None:
        super().__init__(daemon=True)
        self._client, self.stop, self.report_s, self.failures = Client(url), threading.Event(), [], []

    def run(self) -> None:
        while not self.stop.wait(READ_EVERY_S):
            try:
                began = time.monotonic()
                self._client.get("report", since="1m")
                self.report_s.append(time.monotonic() - began)
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    f"{self._client.url}/metrics", timeout=60
                ) as page:
                    page.read()
            except (LaggardError, OSError) as error:
                self.failures.append(str(error))


def held_bytes(process: psutil.Process) -> int:
    """Without the libraries' files. The kernel takes those pages back in time, which would hide a growth."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def usage(process: psutil.Process) -> tuple[float, float, float]:
    """MB with its judges, its own CPU seconds, and theirs."""
    held, judges_s = held_bytes(process), 0.0
    for child in process.children():
        with contextlib.suppress(psutil.Error):
            held, judges_s = held + held_bytes(child), judges_s + sum(child.cpu_times()[:2])
    return held / 1e6, sum(process.cpu_times()[:2]), judges_s


def watch(collector: subprocess.Popen, agents: list[Agent]) -> list[float]:
    """Memory for each second."""
    process, held_mb, began, own_s = psutil.Process(collector.pid), [], time.monotonic(), time.process_time()
    _, before_s, _ = usage(process)
    while any(agent.is_alive() for agent in agents):
        if collector.poll() is not None:
            raise SystemExit(f"the collector exited with {collector.returncode}")
        mb, collector_s, judges_s = usage(process)
        held_mb.append(mb)
        if len(held_mb) % 60 == 0:
            minute, taken = held_mb[-60:], sum(agent.stored["requests"] for agent in agents)
            memory = f"{statistics.median(minute):.0f} MB, at most {max(minute):.0f}"
            print(f"minute {len(held_mb) // 60:3}: {memory}; {taken:,} requests", flush=True)
        time.sleep(max(0, began + len(held_mb) - time.monotonic()))
    cores = [seconds / len(held_mb) for seconds in (collector_s - before_s, judges_s, time.process_time() - own_s)]
    print("Cores: the collector {:.2f}, its judges {:.2f}, this generator {:.2f}".format(*cores))
    return held_mb


def check_memory(held_mb: list[float]) -> list[str]:
    """Merges and reports take memory and give it back. A leak also raises what is held between them."""
    starts = range(int(WARM_UP * len(held_mb)), len(held_mb) - STRETCH_S + 1, STRETCH_S)
    floor = {start: statistics.quantiles(held_mb[start : start + STRETCH_S], n=10)[0] for start in starts}
    if len(floor) < 4:
        return ["the run is too short to show that memory is flat"]
    slope = 60 * statistics.median((floor[later] - floor[at]) / (later - at) for at, later in combinations(floor, 2))
    print(f"Memory at rest, after warm-up: {spread(list(floor.values()), '.0f')} MB, {slope:+.1f} MB a minute", end="")
    print(f"; at most {max(held_mb):.0f} MB")
    return [f"memory grows by over {FLAT_MB_A_MINUTE} MB a minute"] * (slope > FLAT_MB_A_MINUTE)


def check_rows(database: Database, acknowledged: Counter) -> list[str]:
    def one(sql: str) -> tuple:
        return database.rows(sql)[0]

    failures = []
    for table, rows in acknowledged.most_common():
        (stored,) = one(f"SELECT count() FROM {table}")
        print(f"{table:10}{rows:14,} acknowledged{stored:14,} stored")
        failures += [f"{table} differ"] * (stored != rows)
    minutes = unrolled(database, TimeRange()).current("rollup_minute")
    (rolled_up,) = one(f"SELECT sum(samples) FROM {minutes} WHERE metric = 'e2e'")
    failures += [f"the rollups hold {rolled_up:,} requests"] * (rolled_up != acknowledged["requests"])
    print(f"Tenants: {one('SELECT uniqExact(cityHash64(tenant)) FROM requests')[0]:,}")
    verdicts, distinct = one("SELECT count(), uniqExact(cityHash64(id, end_ns)) FROM verdicts")
    return failures + ["a verdict is stored twice"] * (distinct != verdicts)


def check_verdicts(database: Database, ended_s: float, past_limit: bool) -> list[str]:
    # The traffic begins with a full engine, whose earlier steps nobody sends.
    in_steps = "start_ns >= (SELECT min(start_ns) FROM steps)"
    due = f"requests WHERE toInt64(stored) < {ended_s - VERDICT_WITHIN_S} AND {in_steps}"
    judged = "cityHash64(id, end_ns) IN (SELECT cityHash64(id, end_ns) FROM verdicts WHERE from_steps)"
    in_tail = f"e2e_ms >= (SELECT quantileExact({TAIL})(e2e_ms) FROM {due})"
    counts = f"count(), countIf({judged}), countIf({in_tail}), countIf({in_tail} AND {judged})"
    [(requests, with_verdict, tail, tail_with_verdict)] = database.rows(f"SELECT {counts} FROM {due}")
    if not with_verdict:
        return ["no verdicts"]
    lag = "quantilesExact(0.5, 0.99)(toInt64(stored) - intDiv(end_ns, 1000000000))"
    [((usual_s, slow_s),)] = database.rows(f"SELECT {lag} FROM verdicts")
    print(f"Judged from steps: {with_verdict:,} of {requests:,} requests ({with_verdict / requests:.2%})", end="")
    print(f", and {tail_with_verdict:,} of the slowest {tail:,}")
    print(f"A verdict was stored {usual_s} s after its request's end at P50, and {slow_s} s at P99")
    kept_up = with_verdict >= MIN_JUDGED * requests
    if past_limit and kept_up:
        return ["it was not past its limit; raise --rate"]
    if past_limit:
        return ["the tail is not wholly judged"] * (tail_with_verdict < tail)
    return [f"under {MIN_JUDGED:.0%} of the requests are judged"] * (not kept_up)


def soak(options: argparse.Namespace, data: Path) -> list[str]:
    laps, port = [Lap(seed, math.ceil(options.rate / options.replicas)) for seed in range(LAPS)], free_port()
    url, flags = f"http://127.0.0.1:{port}", {"data": data, "port": port, "grpc-port": free_port()}
    command = [*LAGGARD, "collector", f"--judges={options.judges}", *(f"--{k}={value}" for k, value in flags.items())]
    with subprocess.Popen(command, env=clean_environment()) as collector:
        try:
            eventually(Client(url).is_up, what="the collector did not start")
            start_s, reader = time.time(), Reader(url)
            agents = [Agent(url, laps[n % LAPS], n, options, start_s) for n in range(options.replicas)]
            for thread in (*agents, reader):
                thread.start()
            held_mb, ended_s = watch(collector, agents), time.time()
            reader.stop.set()
            reader.join()
        finally:
            collector.terminate()
    acknowledged = sum((agent.stored for agent in agents), Counter())
    rate, refusals = acknowledged["requests"] / options.seconds, sum(agent.refusals for agent in agents)
    print(f"{rate:,.0f} requests/s from {options.replicas} agents for {options.seconds} s; {refusals} refusals")
    if reader.report_s:
        print(f"A report on the last minute: {spread(reader.report_s, '.1f')} s")
    failures = ["rows were rejected"] * any(agent.rejected for agent in agents) + reader.failures[:1]
    if not options.past_limit:
        failures += ["it did not keep up"] * (rate < MIN_RATE * options.rate) + check_memory(held_mb)
    with closing(Database.embedded(data / "store")) as database:
        return failures + check_rows(database, acknowledged) + check_verdicts(database, ended_s, options.past_limit)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--past-limit", action="store_true", help="send more than the collector can judge")
    parser.add_argument("--rate", type=int, help=f"requests/s; by default {RATE}, or {RATE_PAST_LIMIT} past the limit")
    parser.add_argument("--replicas", type=int, help=f"of 8 GPUs; by default one for {RATE_OF_REPLICA} requests/s")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--tenants", type=int, default=1_000_000, help="distinct names, taken in turn")
    parser.add_argument("--judges", type=int, default=1)
    options = parser.parse_args()
    options.rate = options.rate or (RATE_PAST_LIMIT if options.past_limit else RATE)
    options.replicas = options.replicas or math.ceil(options.rate / RATE_OF_REPLICA)
    options.seconds = max(5, round(options.minutes * 60))
    with tempfile.TemporaryDirectory(prefix="laggard-soak-") as data:
        failures = soak(options, Path(data))
    print(f"Failed: {'; '.join(failures)}" if failures else "Passed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
