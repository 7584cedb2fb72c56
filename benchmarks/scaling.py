"""What ten times the requests, steps, ranks or GPUs costs a report with its verdicts, in time and in memory."""

import statistics
import time
import tracemalloc
from dataclasses import replace

from benchmarks.figures import against, spread
from laggard.diagnosis import diagnose
from laggard.records.rows import GpuSample, Records
from laggard.records.summary import TimeRange
from laggard.reports.of_files.summary import summarize
from laggard.reports.report import build_report
from tests.support.engine_model import Engine, ns

ROUNDS, SECONDS, MOST = 3, 15, 12


def traffic(gpus: int = 8, **engine: object) -> Records:
    records = Engine(**{"seconds": SECONDS, "ranks": 8, **engine}).run()
    sample = GpuSample(0, "", sm_clock_mhz=1980, temperature_c=60, throttle_mask=0)
    times = range(0, round(engine.get("seconds", SECONDS) * 1000), 100)
    records.gpus = [replace(sample, t_ns=ns(ms), uuid=f"GPU-{n}", index=n) for ms in times for n in range(gpus)]
    return records


def report(records: Records) -> None:
    build_report(summarize(replace(records, verdicts=list(diagnose(records))), TimeRange()))


def cpu_s(records: Records) -> float:
    began = time.process_time()
    report(records)
    return time.process_time() - began


def peak_bytes(records: Records) -> int:
    tracemalloc.start()
    report(records)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    pairs = {
        "requests, in the same time": ({"rate": 10, "slots": 512}, {"rate": 100, "slots": 512}),
        "steps, with as many requests": ({"rate": 20}, {"rate": 2, "seconds": 10 * SECONDS, "output": (200, 600)}),
        "length of time": ({}, {"seconds": 10 * SECONDS}),
        "ranks": ({}, {"ranks": 80}),
        "GPUs": ({}, {"gpus": 80}),
    }
    for name, sizes in pairs.items():
        small, large = (traffic(**size) for size in sizes)
        cpu_s(small)
        times = [cpu_s(large) / cpu_s(small) for _ in range(ROUNDS)]
        memory = peak_bytes(large) / peak_bytes(small)
        verdict = against(max(statistics.median(times), memory) <= MOST, f"at most {MOST}")
        print(f"Ten times the {name}: {spread(times, '.1f')} times the time, {memory:.1f} the memory; {verdict}")


if __name__ == "__main__":
    main()
