"""How much faster diagnosis runs than the traffic that it reads, and how it grows."""

import time
import tracemalloc

from laggard.cli.demo.player import RECORDING
from laggard.diagnosis import diagnose
from laggard.files.recording.read import read_recordings
from laggard.records.rows import Records
from tests.support.engine_model import Engine


def cost(records: Records) -> tuple[float, float]:
    """The best of three times in seconds, and peak bytes."""
    times = []
    for _ in range(3):
        began = time.process_time()
        sum(1 for _ in diagnose(records))
        times.append(time.process_time() - began)
    tracemalloc.start()
    sum(1 for _ in diagnose(records))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times), peak


def main() -> None:
    cases = {
        "Real vLLM, the demo's recording": read_recordings([RECORDING]),
        "Made-up engine, 20 requests/s, 8 ranks": Engine(seconds=30, ranks=8).run(),
        "The same, ten times as long": Engine(seconds=300, ranks=8).run(),
        "Made-up engine, 100 requests/s, 8 ranks": Engine(seconds=30, rate=100, slots=256, ranks=8).run(),
    }
    costs = []
    for name, records in cases.items():
        costs.append(cost(records))
        span_s = (records.requests[-1].end_ns - records.requests[0].start_ns) / 1e9
        seconds, peak = costs[-1]
        each_us = seconds / len(records.requests) * 1e6
        print(f"{name:42} {span_s / seconds:5.0f} times the traffic, {each_us:4.0f} µs a request, {peak / 1e6:.0f} MB")
    time_ratio, memory_ratio = (long / short for short, long in zip(costs[1], costs[2], strict=True))
    print(f"Ten times the traffic takes {time_ratio:.1f} times the time and {memory_ratio:.1f} times the memory")


if __name__ == "__main__":
    main()
