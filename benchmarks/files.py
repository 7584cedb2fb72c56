"""Time and peak memory of `laggard report` on a made-up CSV log, and its percentiles against NumPy's."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROWS_AT_ONCE = 10_000
HEADER = "request_id,start_time,latency_ms,ttft_ms,prompt_tokens,output_tokens,status_code,model,tenant,route\n"


def write_log(path: Path, latencies: Path, size_bytes: int) -> None:
    rng, first = np.random.default_rng(0), 0
    with path.open("w") as log, latencies.open("wb") as truth:
        log.write(HEADER)
        while log.tell() < size_bytes:
            prompts, outputs = rng.integers(10, 4000, ROWS_AT_ONCE), rng.integers(2, 600, ROWS_AT_ONCE)
            ttfts = (prompts / 20 + rng.lognormal(3, 1.2, ROWS_AT_ONCE)).round(3)
            totals = (ttfts + outputs * rng.normal(20, 1, ROWS_AT_ONCE)).round(3)
            truth.write(totals.tobytes())
            rows = zip(totals.tolist(), ttfts.tolist(), prompts.tolist(), outputs.tolist(), strict=True)
            log.writelines(
                f"cmpl-{n:032x},{1.77e9 + n / 100:.2f},{total},{ttft},{prompt},{output},200,"
                f"llama-3.1-8b,tenant-{n % 7},/v1/chat/completions\n"
                for n, (total, ttft, prompt, output) in enumerate(rows, start=first)
            )
            first += ROWS_AT_ONCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="?", default=50)
    with tempfile.TemporaryDirectory() as folder:
        log, latencies = Path(folder, "log.csv"), Path(folder, "latencies")
        write_log(log, latencies, parser.parse_args().megabytes * 10**6)
        began = time.monotonic()
        report = json.loads(subprocess.check_output([sys.executable, "-m", "laggard", "report", log, "--json"]))
        wall_s, used = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = used.ru_utime + used.ru_stime
        print(
            f"{log.stat().st_size / 1e6:,.0f} MB, {report['requests']:,} requests: {wall_s:.0f} s, {cpu_s:.0f} s of CPU"
        )
        print(f"{cpu_s / report['requests'] * 1e6:.0f} µs a request, peak RSS {used.ru_maxrss / 1024:.0f} MiB")
        print(
            f"P99 {report['latency_ms']['e2e']['p99']} ms; by NumPy {np.quantile(np.fromfile(latencies), 0.99):.7f} ms"
        )


if __name__ == "__main__":
    main()
