"""How judging grows with cores and with collectors: real collectors work off one backlog on one server.

The server is the tests' stand-in, or TEST_CLICKHOUSE_URL. On one small machine it shares the cores with them.
"""

import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from benchmarks import traffic
from lab.process import LAGGARD, clean_environment, eventually, free_port
from laggard.runtime.client import Client
from laggard.runtime.codec import Batch
from laggard.store.database import Database
from laggard.store.write import write_batches
from tests.support.stores import SERVER, http_front, unused_url

REPLICAS, SECONDS = 12, 24
SETUPS = {"One collector": (1, 1), "One, with two judges": (1, 2), "Two collectors": (2, 1)}


def start(stack: ExitStack, url: str, judges: int) -> psutil.Process:
    port, data = free_port(), stack.enter_context(tempfile.TemporaryDirectory())
    flags = {"data": data, "port": port, "grpc-port": free_port(), "judges": judges, "clickhouse": url}
    command = [*LAGGARD, "collector", *(f"--{name}={value}" for name, value in flags.items())]
    process = stack.enter_context(subprocess.Popen(command, env=clean_environment(), stderr=subprocess.DEVNULL))
    stack.callback(process.terminate)
    stack.callback(process.send_signal, signal.SIGCONT)
    eventually(Client(f"http://127.0.0.1:{port}").is_up, what="the collector did not start")
    return psutil.Process(process.pid)


def cpu_s(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in (process, *process.children()))


def work_off(server_url: str, batches: list, collectors: int, judges: int) -> tuple[float, list[float]]:
    """Requests a second, and each collector's CPU seconds."""
    with ExitStack() as stack:
        url = stack.enter_context(unused_url(server_url))
        processes = [start(stack, url, judges) for _ in range(collectors)]
        database = stack.enter_context(closing(Database.server(url)))
        for process in processes:  # So that the whole backlog is there when they begin.
            process.suspend()
        requests = sum(stored.get("requests", 0) for stored in write_batches(database, batches))
        time.sleep(3)
        before_s, began = list(map(cpu_s, processes)), time.monotonic()
        for process in processes:
            process.resume()
        while database.rows("SELECT count() FROM verdicts_rows")[0][0] < requests:
            time.sleep(0.2)
        spent_s = [cpu_s(process) - s for process, s in zip(processes, before_s, strict=True)]
        return requests / (time.monotonic() - began), spent_s


def main() -> None:
    origin_ns = time.time_ns() - 3600 * 10**9
    replicas = (traffic.Replica(seed, SECONDS, origin_ns) for seed in range(REPLICAS))
    batches = [Batch(each.name, 0, rows).in_columns() for each in replicas for rows in each.batches()]
    with ExitStack() as stack:
        server_url = SERVER or stack.enter_context(http_front(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        print(f"A backlog of {SECONDS} s from {REPLICAS} replicas, on {psutil.cpu_count()} cores:")
        alone = 0.0
        for name, setup in SETUPS.items():
            rate, spent_s = work_off(server_url, batches, *setup)
            alone, each = alone or rate, " and ".join(f"{s:.1f}" for s in spent_s)
            print(f"  {name:22}{rate:7,.0f} requests/s, {rate / alone:.2f} times the first; {each} s of CPU")


if __name__ == "__main__":
    main()
