"""CPU time and peak memory of `laggard report` on a made-up CSV log, beside a bare percentile query in ClickHouse."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import release
from benchmarks.figures import against

ROWS_AT_ONCE = 10_000
HEADER = "request_id,start_time,latency_ms,ttft_ms,prompt_tokens,output_tokens,status_code,model,tenant,route\n"
MOST_TIMES_THE_QUERY = 5
QUERY = """
import sys, chdb
print(chdb.query(f"SELECT quantileExactInclusive(0.99)(latency_ms) FROM file('{sys.argv[1]}', CSVWithNames)"))
"""


class Run(NamedTuple):
    output: bytes
    cpu_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.cpu_s:.1f} s of CPU, peak RSS {self.peak_mib:.0f} MiB"


def write_log(path: Path, size_bytes: int) -> None:
    rng, first = np.random.default_rng(0), 0
    with path.open("w") as log:
        log.write(HEADER)
        while log.tell() < size_bytes:
            prompts, outputs = rng.integers(10, 4000, ROWS_AT_ONCE), rng.integers(2, 600, ROWS_AT_ONCE)
            ttfts = (prompts / 20 + rng.lognormal(3, 1.2, ROWS_AT_ONCE)).round(3)
            totals = (ttfts + outputs * rng.normal(20, 1, ROWS_AT_ONCE)).round(3)
            rows = zip(totals.tolist(), ttfts.tolist(), prompts.tolist(), outputs.tolist(), strict=True)
            log.writelines(
                f"cmpl-{n:032x},{1.77e9 + n / 100:.2f},{total},{ttft},{prompt},{output},200,"
                f"llama-3.1-8b,tenant-{n % 7},/v1/chat/completions\n"
                for n, (total, ttft, prompt, output) in enumerate(rows, start=first)
            )
            first += ROWS_AT_ONCE


def python(*arguments: str | Path, env: dict[str, str] | None = None) -> Run:
    """The whole process is measured, with its start."""
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env
    ) as child:
        output = child.stdout.read()
        _, status, used = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: python {' '.join(map(str, arguments))}")
    return Run(output, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="?", default=50, help="the target is for 1000")
    parser.add_argument("--no-release", action="store_true", help="the release takes 5 minutes for 1000")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_log(log := Path(folder, "log.csv"), args.megabytes * 10**6)
        query, today = python("-c", QUERY, log), python("-m", "laggard", "report", log, "--json")
        report = json.loads(today.output)
        p99_ms, times = report["latency_ms"]["e2e"]["p99"], today.cpu_s / query.cpu_s
        if abs(p99_ms - float(query.output)) > 1e-6:
            sys.exit(f"P99 is {p99_ms} ms in the report, and {float(query.output)} ms in ClickHouse")
        print(f"{log.stat().st_size / 1e6:,.0f} MB, {report['requests']:,} requests; both find a P99 of {p99_ms} ms")
        print(f"A bare percentile query in embedded ClickHouse: {query}")
        verdict = against(times <= MOST_TIMES_THE_QUERY, f"{MOST_TIMES_THE_QUERY} times")
        print(f"laggard report: {today}; {times:.1f} times the query; {verdict}", flush=True)
        if not args.no_release:
            before = python("-m", "laggard", "report", log, "--json", env=release.environment())
            print(f"The release: {before}; {before.cpu_s / query.cpu_s:.0f} times the query")


if __name__ == "__main__":
    main()
